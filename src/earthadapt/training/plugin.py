"""The user's own training objective, named by import path."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from earthadapt.models.decoder import ModalityDecoder
from earthadapt.models.model import TaskModel
from earthadapt.models.scaling import ReconstructionTargets
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.plugins import OBJECTIVE_ARGUMENTS, with_options
from earthadapt.runtime.settings import PluginSettings
from earthadapt.tiles.settings import COORDINATES
from earthadapt.tiles.store import LABEL
from earthadapt.training.data import TileBatches
from earthadapt.training.fit import TrainingRun
from earthadapt.training.objective import Batch, Objective, encode


class PluginObjective(Objective):
    def __init__(
        self,
        model: TaskModel,
        decoder: ModalityDecoder | None,
        precision: str,
        settings: PluginSettings,
    ) -> None:
        super().__init__()
        self.encoder, self.head, self.decoder = model.encoder, model.head, decoder
        self.targets = ReconstructionTargets(model.spec)
        self.precision, self.kind = precision, settings.kind
        self.function: Callable[..., Any] = with_options(
            settings.kind, OBJECTIVE_ARGUMENTS, settings.options
        )

    def features(self, batch: Batch) -> Tensor:
        return encode(self.encoder, batch, self.precision)

    def loss(self, part: Batch, whole: Batch) -> Tensor:
        inputs, labels = {name: part[name] for name in part if name != LABEL}, part[LABEL]
        with torch.autocast(labels.device.type, torch.bfloat16, self.precision == "bfloat16"):
            loss = self.function(
                self.encoder, self.head, self.decoder, inputs, self.targets(inputs), labels
            )
        if not (isinstance(loss, Tensor) and loss.ndim == 0 and loss.requires_grad):
            raise UserError(
                f"objective: {self.kind} must return one number with a gradient, as "
                "head.loss(encoder(inputs), labels) does."
            )
        return loss * len(labels) / len(whole[LABEL])


def fit_with_plugin(
    run: TrainingRun, settings: PluginSettings, decoder: ModalityDecoder | None
) -> None:
    model = run.model
    everything = dict.fromkeys([*model.spec.modalities, *model.encoder.inputs, *COORDINATES])
    run.fit(
        PluginObjective(model, decoder, run.training.precision, settings),
        TileBatches(run.data.train, list(everything)),
        TileBatches(run.data.val, model.encoder.inputs),
    )
