"""A source of made-up stripes. A test copies it into the package, as one would add a source."""

from pathlib import Path
from typing import Literal

import numpy as np

from earthadapt.keys import stages
from earthadapt.keys.artifact import Artifact
from earthadapt.sources.interface import FixedModality, Source, SourceSettings, TaskSettings
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.writer import Placement, write_store


class StripeSettings(SourceSettings):
    kind: Literal["stripes"]
    heights: Path
    tile_size: int = 4

    @property
    def modalities(self):
        return {"image": FixedModality(bands=("grey",))}


class StripeTask(TaskSettings):
    kind: Literal["tile_regression"] = "tile_regression"
    credit: str = ""


class StripeSource(Source):
    settings_class = StripeSettings

    @classmethod
    def read_task(cls, entry, settings):
        return StripeTask.model_validate(entry)

    def tiles(self):
        settings, inputs = {"size": self.tile_size}, {"heights": self.settings.heights}
        return Artifact(stages.TILES, self.name, f"{__name__}:make_store", settings, inputs)


def make_store(job, size):
    heights = np.loadtxt(job.inputs["heights"])
    lon, lat = np.full(len(heights), 20.0), np.linspace(10, 55, len(heights))
    transforms = np.array([[0.01, 0, x, 0, -0.01, y] for x, y in zip(lon, lat, strict=True)])
    placement = Placement(size, lon, lat, ["EPSG:4326"] * len(heights), transforms)
    image = StoredModality("image", 1, per_pixel=True, bands=("grey",))
    label = StoredModality("label", 1, per_pixel=False, bands=("label",))
    pixels = heights[:, None, None, None] * (np.indices((size, size))[0] % 2)
    blocks = [{"image": pixels, "label": heights}]
    write_store(job.output, "tile_regression", placement, [image], label, blocks)
