"""`assimilate`: a `jt` checkpoint, corrected in closed form for each tile on its own.

The algorithm is in `adaptation.assimilation`. It is fitted to the training and validation tiles.
"""

from collections.abc import Mapping
from itertools import chain

import torch
from torch import Tensor

from earthadapt.adaptation.assimilation import Assimilation
from earthadapt.methods.features import non_location_modalities
from earthadapt.methods.interface import Arrays, Context, Predictions, Predictor
from earthadapt.methods.networks import Batch, TrainedModel
from earthadapt.methods.plugin import LabelledData, labelled_data
from earthadapt.methods.settings import AssimilationSettings
from earthadapt.models.decoder import ModalityDecoder
from earthadapt.models.encoders.base import Encoder
from earthadapt.models.model import Head
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.subset import Tiles
from earthadapt.tiles.task_kinds import TASK_KINDS


class Assimilate:
    """`assimilate` as a class plug-in, which a study can also name by its import path.

    It uses the modalities that `trees` does, except for the date and the encoder's own inputs.
    """

    @torch.no_grad()
    def __init__(
        self, encoder: Encoder, head: Head, decoder: ModalityDecoder, data: LabelledData
    ) -> None:
        self.encoder, self.head = encoder, head
        link = TASK_KINDS[data.task_kind].link
        used = {m.name for m in usable_modalities(data.modalities)} - set(encoder.inputs)
        batches = (
            (features := encoder(inputs), targets, head.logits(features), labels, regions)
            for inputs, targets, labels, regions in chain(data.train, data.val)
        )
        self.correct = Assimilation(decoder, batches, link, without=data.modalities.keys() - used)

    def predict(self, inputs: Batch, targets: Batch) -> Tensor:
        return _predict(self.encoder, self.head, self.correct, inputs, targets)


@torch.no_grad()
def _predict(
    encoder: Encoder, head: Head, correct: Assimilation, inputs: Batch, targets: Batch
) -> Tensor:
    features = encoder(inputs)
    return head.from_logits(correct(features, targets, head.logits(features)))


def usable_modalities(modalities: Mapping[str, StoredModality]) -> list[StoredModality]:
    """Return the modalities that tell neither a tile's location nor its date."""
    return [m for m in non_location_modalities(modalities) if not m.encodes]


def predictor(settings: AssimilationSettings, context: Context) -> Predictor:
    """Fit the correction to the labelled tiles, and apply it to each batch."""
    trained = TrainedModel(context.job)
    encoder, head = trained.encoder, trained.head

    def fit() -> Arrays:
        data = labelled_data(trained, context, settings.batch_size)
        correct = Assimilate(encoder, head, trained.decoder, data).correct
        context.job.log.info(f"leaving out regions chose a strength of {correct.strength:g}")
        return correct.to_arrays()

    correct = Assimilation.from_arrays(trained.decoder, context.fit_once("assimilate", fit))

    def predict(tiles: Tiles) -> Predictions:
        for indices in tiles.batches(settings.batch_size):
            predictions = _predict(encoder, head, correct, *trained.load(tiles, indices))
            yield indices, predictions.cpu().numpy()

    return Predictor(predict, trained, {"strength": correct.strength})
