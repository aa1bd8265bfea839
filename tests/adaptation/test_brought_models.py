"""`adapted` takes the same steps on a model, however its author has wrapped it."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from earthadapt import Modality, ModalityDecoder, adapted
from earthadapt.adaptation.ttt import task_loss_by_step

MODALITIES = [Modality("bands", 3, per_pixel=True), Modality("climate", 2, per_pixel=False)]


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 3, padding=1)
        self.body = nn.Sequential(nn.GELU(), nn.Conv2d(16, 16, 3, padding=1), nn.GELU())

    def forward(self, image):
        return self.body(self.stem((image - 1) / 2))


class FreezesItself(Plain):
    def train(self, mode=True):
        self.requires_grad_(False)
        return super().train(mode)


class ChangesItsInput(Plain):
    def forward(self, image):
        return self.body(self.stem(image.sub_(1).div_(2)))


class Checkpointed(Plain):
    def forward(self, image):
        return checkpoint(self.body, self.stem((image - 1) / 2), use_reentrant=True)


class CheckpointedFromItsInput(Plain):
    def forward(self, image):
        layers = [self.stem, *self.body]
        return checkpoint_sequential(layers, 2, (image - 1) / 2, use_reentrant=True)


def fall_in_loss(kind, dtype=torch.float32, wrap=lambda encoder: encoder, **options):
    torch.manual_seed(0)
    encoder, decoder = kind().to(dtype), ModalityDecoder(16, MODALITIES, tile_size=8).to(dtype)
    image = torch.randn(4, 3, 8, 8).to(dtype)
    targets = {"bands": image.clone(), "climate": torch.randn(4, 2).to(dtype)}
    weights = [weight.detach().clone() for weight in encoder.parameters()]

    def loss():
        exact, head = Plain(), ModalityDecoder(16, MODALITIES, tile_size=8)
        exact.load_state_dict(encoder.state_dict())
        head.load_state_dict(decoder.state_dict())
        exact_targets = {name: values.float() for name, values in targets.items()}
        losses = head.losses(exact(exact_targets["bands"]), exact_targets)
        return sum(part.mean().item() for part in losses.values())

    before = loss()
    with adapted(wrap(encoder), decoder, image, targets, 5, **options):
        after = loss()
    assert torch.equal(image, targets["bands"])
    assert all(map(torch.equal, weights, encoder.parameters()))
    return before - after


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    "kind", [FreezesItself, ChangesItsInput, Checkpointed, CheckpointedFromItsInput]
)
def test_the_steps_are_those_of_the_plain_model(kind, batched):
    expected = fall_in_loss(Plain)
    assert expected > 0.005
    assert fall_in_loss(kind, batched=batched) == pytest.approx(expected, rel=1e-3)


def test_a_compiled_model_takes_the_same_steps():
    compiled = fall_in_loss(Plain, wrap=lambda encoder: torch.compile(encoder, backend="aot_eager"))
    assert compiled == pytest.approx(fall_in_loss(Plain), rel=1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_keeps_its_steps_and_repeats_them(dtype):
    falls = [fall_in_loss(Plain, dtype, step_size=0.002) for _ in range(2)]
    assert falls[0] == falls[1] == pytest.approx(fall_in_loss(Plain, step_size=0.002), rel=0.15)


@pytest.mark.parametrize(
    "kind", [FreezesItself, ChangesItsInput, Checkpointed, CheckpointedFromItsInput]
)
def test_validation_sees_the_losses_of_the_plain_model(kind):
    def losses_of(kind):
        torch.manual_seed(0)
        encoder, decoder = kind(), ModalityDecoder(16, MODALITIES, tile_size=8)
        image = torch.randn(4, 3, 8, 8)
        targets = {"bands": image.clone(), "climate": torch.randn(4, 2)}
        return task_loss_by_step(encoder, decoder, image, targets, torch.std, 3, 0.1)

    expected = losses_of(Plain)
    assert len(set(expected)) == 4
    assert losses_of(kind) == pytest.approx(expected, rel=1e-5)
