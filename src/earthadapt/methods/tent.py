"""`tent`: entropy minimisation at test time (Wang et al., arXiv:2006.10726), for tasks of classes.

On each batch, Adam moves the scales and shifts of the normalisation layers towards confident
predictions, and batch normalisation uses the batch's own statistics. The batch is predicted after
its steps. Each test split starts again from the trained weights.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from earthadapt.adaptation.ttt import restored_afterwards
from earthadapt.methods.interface import Context, Predictions, Predictor
from earthadapt.methods.networks import TrainedModel, adaptation_batches
from earthadapt.methods.settings import TentSettings
from earthadapt.runtime.errors import UserError
from earthadapt.tiles.subset import Tiles

BATCH_NORM = nn.modules.batchnorm._BatchNorm
NORMS = (BATCH_NORM, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


def predictor(settings: TentSettings, context: Context) -> Predictor:
    trained = TrainedModel(context.job)
    norms = [layer for layer in trained.model.modules() if isinstance(layer, NORMS)]
    parameters = [parameter for layer in norms for parameter in layer.parameters()]
    if not parameters:
        raise UserError("methods: tent adapts normalisation layers, and this network has none.")
    has_one_class = context.data.label.categorical

    @contextmanager
    def fresh_optimizer() -> Iterator[torch.optim.Optimizer]:
        with restored_afterwards(trained.model), torch.enable_grad():
            trained.model.requires_grad_(False)
            for parameter in parameters:
                parameter.requires_grad_()
            yield torch.optim.Adam(parameters, settings.rate)

    def predict(tiles: Tiles) -> Predictions:
        batches = adaptation_batches(tiles, "random", settings.batch_size, context.seed)
        for episode in [[batch] for batch in batches] if settings.episodic else [batches]:
            with fresh_optimizer() as optimizer:
                for indices in episode:
                    for layer in norms:  # a lone tile has no statistics to go by
                        layer.train(isinstance(layer, BATCH_NORM) and len(indices) > 1)
                    inputs = trained.load_inputs(tiles, indices)
                    for _ in range(settings.steps):
                        optimizer.zero_grad()
                        entropy(
                            trained.head.logits(trained.encoder(inputs)), has_one_class
                        ).backward()
                        optimizer.step()
                    yield indices, trained.predict(inputs)

    return Predictor(predict, trained, adapts_to=settings.batch_size)


def entropy(logits: Tensor, has_one_class: bool) -> Tensor:
    """Return the mean entropy of the predictions. Several classes are each present or absent."""
    if not has_one_class:
        logits = torch.stack([logits, torch.zeros_like(logits)], dim=1)
    return -(logits.softmax(dim=1) * logits.log_softmax(dim=1)).sum(dim=1).mean()
