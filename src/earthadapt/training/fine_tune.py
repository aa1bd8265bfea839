"""`ft`: the encoder and the task head train together."""

from collections.abc import Mapping

from torch import Tensor

from earthadapt.models.encoders.settings import EncoderSettings
from earthadapt.models.model import TaskModel
from earthadapt.runtime.job import Job
from earthadapt.runtime.settings import PluginSettings
from earthadapt.training.data import TileBatches
from earthadapt.training.fit import TrainingRun
from earthadapt.training.objective import Objective, encode
from earthadapt.training.plugin import fit_with_plugin
from earthadapt.training.settings import Training


class FineTuning(Objective):
    def __init__(self, model: TaskModel, precision: str) -> None:
        super().__init__()
        self.encoder, self.head = model.encoder, model.head
        self.precision = precision

    def features(self, batch: Mapping[str, Tensor]) -> Tensor:
        return encode(self.encoder, batch, self.precision)


def train(
    job: Job,
    encoder: EncoderSettings,
    training: Training,
    budget: int,
    seed: int,
    objective: PluginSettings | None = None,
) -> None:
    run = TrainingRun(job, encoder, training, budget, seed)
    if objective:
        fit_with_plugin(run, objective, decoder=None)
        return
    inputs = run.model.encoder.inputs
    run.fit(
        FineTuning(run.model, training.precision),
        TileBatches(run.data.train, inputs),
        TileBatches(run.data.val, inputs),
    )
