"""The modality decoder of a workflow model, with the scaling of its targets."""

from typing import Self

from torch import nn

from earthadapt.models.checkpoint import Checkpoint
from earthadapt.models.decoder import ModalityDecoder
from earthadapt.models.model import TaskModel
from earthadapt.models.scaling import ReconstructionTargets


class Reconstruction(nn.Module):
    def __init__(self, model: TaskModel) -> None:
        super().__init__()
        modalities = list(model.spec.modalities.values())
        self.decoder = ModalityDecoder(model.encoder.width, modalities, model.spec.tile_size)
        self.targets = ReconstructionTargets(model.spec)

    @classmethod
    def restored(cls, checkpoint: Checkpoint, model: TaskModel) -> Self:
        reconstruction = cls(model)
        reconstruction.decoder.load_state_dict(checkpoint.part("decoder"))
        return reconstruction.eval()
