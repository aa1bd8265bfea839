"""The comparison of the batched adaptation step with the looped one, for any encoder."""

import torch
from torch.nn.utils import parameters_to_vector

from earthadapt import Modality, ModalityDecoder, adapted
from earthadapt.adaptation import fast_backward

MODALITIES = [
    Modality("bands", 2, per_pixel=True),
    Modality("absent", 1, per_pixel=False),
    Modality("biome", 3, per_pixel=False, categorical=True),
]


def assert_batching_changes_no_step(encoder, two_tiles):
    decoder = ModalityDecoder(encoder.width, MODALITIES, tile_size=8)
    targets = {
        "bands": torch.randn(2, 2, 8, 8),
        "absent": torch.full((2, 1), torch.nan),
        "biome": torch.tensor([-1, 2]),
    }

    def weights():
        return parameters_to_vector(p.detach().contiguous() for p in encoder.parameters())

    before, steps = weights(), []
    for batched in (False, True):
        with adapted(encoder, decoder, two_tiles, targets, 1, step_size=1, batched=batched):
            steps.append(weights() - before)
    assert encoder not in fast_backward._REDUCED_CHUNK_SIZES
    assert (steps[1] - steps[0]).norm() < 1e-3 * steps[0].norm()
