"""The user's own adaptation method, named by import path."""

import torch
from torch import Tensor, nn

from earthadapt.adaptation.ttt import restored_afterwards
from earthadapt.methods.interface import Context, Predictions, Predictor
from earthadapt.methods.joint import JointModel, batches_of
from earthadapt.methods.settings import PluginMethodSettings
from earthadapt.models.device import device_name
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.plugins import METHOD_ARGUMENTS, with_options
from earthadapt.tiles.subset import Tiles


def predictor(settings: PluginMethodSettings, context: Context) -> Predictor:
    method = with_options(settings.kind, METHOD_ARGUMENTS, settings.options)
    joint, label = JointModel(context), context.data.label
    modules = joint.encoder, joint.head, joint.decoder
    torch.manual_seed(context.seed)

    def predict(tiles: Tiles) -> Predictions:
        pixels = (tiles.tile_size, tiles.tile_size) if label.per_pixel else ()
        for positions in batches_of(tiles, settings.batching, settings.batch_size, context.seed):
            # Whatever the method changes, the next batch starts from the checkpoint.
            with restored_afterwards(nn.ModuleList(modules), joint.decoder):
                predictions = method(*modules, *joint.load(tiles, positions))
                shape = (len(positions), label.channels, *pixels)
                if not isinstance(predictions, Tensor) or predictions.shape != shape:
                    raise UserError(
                        f"kind: {settings.kind} must return a tensor of shape {shape}, as "
                        "head(encoder(inputs)) does."
                    )
                values = predictions.detach().float().cpu().numpy().copy()
            yield positions, values

    return Predictor(
        predict, device_name(joint.device), joint.notes(), adapts_to=settings.batch_size
    )
