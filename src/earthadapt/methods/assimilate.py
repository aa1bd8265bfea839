"""`assimilate`: a jointly trained checkpoint, corrected in closed form for each tile on its own."""

from itertools import chain

import torch
from torch import Tensor

from earthadapt.adaptation.assimilation import Assimilation
from earthadapt.methods.features import usable
from earthadapt.methods.interface import Context, Predictions, Predictor
from earthadapt.methods.networks import Batch, JointModel
from earthadapt.methods.plugin import SeenData, seen_data
from earthadapt.methods.settings import AssimilationSettings
from earthadapt.models.decoder import ModalityDecoder
from earthadapt.models.device import device_name
from earthadapt.models.encoders.base import Encoder
from earthadapt.models.model import Head
from earthadapt.tiles.subset import Tiles
from earthadapt.tiles.task_kinds import TASK_KINDS


class Assimilate:
    """It is written as a plug-in would be, and a study can name it as one."""

    @torch.no_grad()
    def __init__(
        self, encoder: Encoder, head: Head, decoder: ModalityDecoder, data: SeenData
    ) -> None:
        self.encoder, self.head, kind = encoder, head, TASK_KINDS[data.task_kind]
        of_classes = "softmax" if kind.has_one_class else "sigmoid"
        used = {m.name for m in usable(data.modalities) if not m.encodes} - set(encoder.inputs)
        batches = (
            (features := encoder(inputs), targets, head.logits(features), labels, regions)
            for inputs, targets, labels, regions in chain(data.train, data.val)
        )
        link = "identity" if kind.is_regression else of_classes
        self.correct = Assimilation(decoder, batches, link, data.modalities.keys() - used)

    @torch.no_grad()
    def predict(self, inputs: Batch, targets: Batch) -> Tensor:
        features = self.encoder(inputs)
        return self.head.from_logits(self.correct(features, targets, self.head.logits(features)))


def predictor(settings: AssimilationSettings, context: Context) -> Predictor:
    joint = JointModel(context)
    data = seen_data(joint, context, settings.batch_size)
    method = Assimilate(joint.encoder, joint.head, joint.decoder, data)
    strength = method.correct.strength
    context.job.log.info(f"leaving out regions chose a strength of {strength:g}")

    def predict(tiles: Tiles) -> Predictions:
        for positions in tiles.batches(settings.batch_size):
            yield positions, method.predict(*joint.load(tiles, positions)).cpu().numpy()

    return Predictor(predict, device_name(joint.device), joint.notes() | {"strength": strength})
