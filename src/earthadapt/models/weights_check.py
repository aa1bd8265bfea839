"""The job that loads an encoder's weights once, before a study's large downloads."""

from collections.abc import Sequence

import numpy as np

from earthadapt.models.encoders.base import weights_of
from earthadapt.models.encoders.settings import EncoderSettings
from earthadapt.models.model import TaskModel
from earthadapt.models.spec import ModelSpec
from earthadapt.runtime import plugins
from earthadapt.runtime.importing import require_library
from earthadapt.runtime.job import Job
from earthadapt.runtime.settings import PluginSettings
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.statistics import Moments
from earthadapt.tiles.store import LABEL


def load_weights(
    job: Job, encoder: EncoderSettings, tile_size: int, modalities: Sequence[StoredModality]
) -> None:
    for library in encoder.libraries:
        require_library(library, f"encoders.{job.label}")
    if isinstance(encoder, PluginSettings):
        plugins.allow(encoder.plugin)
    measured = (each for each in modalities if not each.categorical and not each.encodes)
    spec = ModelSpec(
        encoder=encoder,
        task_kind="tile_regression",
        tile_size=tile_size,
        modalities={each.name: each for each in modalities},
        label=StoredModality(LABEL, channels=1, per_pixel=False),
        statistics={m.name: Moments(np.zeros(m.channels), np.ones(m.channels)) for m in measured},
        standardise_labels=False,
        seed=0,
    )
    TaskModel(spec, weights_of(job))
    job.say("the weights load")
    job.output.touch()
