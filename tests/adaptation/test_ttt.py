"""The Python interface against the literal formulation."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from timm.layers.grn import GlobalResponseNorm
from torch import nn

from benchmarks.literal import literal_losses, literal_reconstruction_loss, literal_ttt_step
from earthadapt import Modality, ModalityDecoder, adapted
from earthadapt.adaptation.fast_backward import fast_layers
from earthadapt.adaptation.ttt import choose_step_count, task_loss_by_step
from earthadapt.training.fit import mean_reconstruction_loss

MODALITIES = [
    Modality("bands", 3, per_pixel=True),
    Modality("climate", 4, per_pixel=False),
    Modality("cover", 5, per_pixel=True, categorical=True),
    Modality("biome", 7, per_pixel=False, categorical=True),
]
BATCH, WIDTH = 4, 6
GAPS = ["none", "partly", "wholly"]


def setting(grid=(4, 4), size=16, gaps="partly", dtype=torch.float64):
    torch.manual_seed(0)
    encoder = nn.Sequential(
        nn.Conv2d(2, 5, 3, padding=1),
        nn.BatchNorm2d(5),
        nn.Tanh(),
        nn.Dropout(0.5),
        nn.Conv2d(5, WIDTH, 1),
    ).to(dtype)
    decoder = ModalityDecoder(width=WIDTH, modalities=MODALITIES, tile_size=size).to(dtype)
    targets = {
        "bands": torch.randn(BATCH, 3, size, size, dtype=dtype),
        "climate": torch.randn(BATCH, 4, dtype=dtype),
        "cover": torch.randint(5, (BATCH, size, size)),
        "biome": torch.randint(7, (BATCH,)),
    }
    if gaps != "none":
        targets["bands"][0] = targets["bands"][1, 2] = targets["bands"][2, :, ::2] = torch.nan
        targets["climate"][1] = targets["climate"][3, :2] = torch.nan
        targets["cover"][2] = targets["cover"][3, : size // 2] = targets["biome"][0] = -1
    if gaps == "wholly":
        targets["bands"][:], targets["biome"][:] = torch.nan, -1
    return encoder, decoder, torch.randn(BATCH, 2, *grid, dtype=dtype), targets


def flat(encoder):
    return torch.cat([parameter.detach().flatten() for parameter in encoder.parameters()])


def assert_equal_losses(decoder, features, targets):
    losses, expected = decoder.losses(features, targets), literal_losses(decoder, features, targets)
    assert list(losses) == list(expected)
    for name, by_tile in expected.items():
        oracle = [by_tile[i].item() if i in by_tile else float("nan") for i in range(BATCH)]
        assert losses[name].tolist() == pytest.approx(oracle, rel=1e-10, nan_ok=True)


@pytest.mark.parametrize("gaps", GAPS)
@pytest.mark.parametrize(("grid", "size"), [((4, 4), 16), ((15, 15), 128), ((3, 5), 8)])
@pytest.mark.parametrize("batched", [False, True])
def test_losses_and_updates_equal_the_literal_ones(grid, size, gaps, batched):
    encoder, decoder, inputs, targets = setting(grid, size, gaps)
    reference = copy.deepcopy(encoder).eval()
    assert_equal_losses(decoder, reference(inputs), targets)
    start = flat(encoder)
    for _ in range(3):
        literal_ttt_step(reference, decoder, inputs, targets, step_size=0.05)
    with adapted(encoder, decoder, inputs, targets, steps=3, step_size=0.05, batched=batched):
        torch.testing.assert_close(flat(encoder), flat(reference), rtol=0, atol=1e-11)
        assert (flat(encoder) - start).norm() > 0.01


@given(st.integers(1, 20), st.integers(1, 20), st.integers(2, 24))
def test_losses_are_equal_on_any_grid(height, width, size):
    encoder, decoder, inputs, targets = setting((height, width), size)
    assert_equal_losses(decoder, encoder.eval()(inputs), targets)


@pytest.mark.parametrize("gaps", GAPS)
def test_joint_loss_and_its_gradients_equal_the_literal_ones(gaps):
    encoder, decoder, inputs, targets = setting((15, 15), 32, gaps)
    features = encoder.eval()(inputs)
    parameters = [*encoder.parameters(), *decoder.parameters()]
    loss = mean_reconstruction_loss(decoder.losses(features, targets))
    literal = literal_reconstruction_loss(decoder, features, targets)
    torch.testing.assert_close(loss, literal)
    gradients = torch.autograd.grad(loss, parameters, retain_graph=True)
    assert all(gradient.isfinite().all() for gradient in gradients)
    torch.testing.assert_close(gradients, torch.autograd.grad(literal, parameters))


@pytest.mark.parametrize("chunk_size", [1, 2, 100])
def test_a_batched_step_takes_one_backward_pass_for_each_chunk_that_fits(chunk_size, monkeypatch):
    encoder, decoder, inputs, targets = setting()
    monkeypatch.setattr(
        "earthadapt.adaptation.fast_backward.CPU_MEMORY_BYTES", chunk_size * flat(encoder).nbytes
    )
    with adapted(encoder, decoder, inputs, targets, steps=1, batched=False):
        looped, passes = flat(encoder), []
    encoder[0].weight.register_hook(lambda _: passes.append(None))
    with adapted(encoder, decoder, inputs, targets, steps=1, batched=True):
        torch.testing.assert_close(flat(encoder), looped, rtol=0, atol=1e-12)
    assert len(passes) == {1: 4, 2: 2, 100: 1}[chunk_size]


def test_a_batched_pass_that_runs_out_of_memory_goes_on_in_smaller_chunks():
    encoder, decoder, inputs, targets = setting()
    with adapted(encoder, decoder, inputs, targets, steps=2, batched=False):
        looped, passes = flat(encoder), []

    def failing_once(_):
        passes.append(None)
        if len(passes) == 1:
            raise torch.OutOfMemoryError

    encoder[0].weight.register_hook(failing_once)
    with adapted(encoder, decoder, inputs, targets, steps=2, batched=True):
        torch.testing.assert_close(flat(encoder), looped, rtol=0, atol=1e-12)
    assert len(passes) == 1 + 2 * 2


@pytest.mark.parametrize("cut_off", [torch.no_grad(), lambda f: lambda x: f(x).detach()])
def test_an_encoder_that_no_gradient_reaches_is_refused(cut_off):
    encoder, decoder, inputs, targets = setting()
    encoder.forward = cut_off(encoder.forward)
    with pytest.raises(ValueError, match="no gradient"), adapted(encoder, decoder, inputs, targets):
        pytest.fail("nothing was adapted")


def test_an_encoder_that_cannot_be_batched_takes_the_loop_and_says_why_once(capsys):
    encoder, decoder, inputs, targets = setting()
    with adapted(encoder, decoder, inputs, targets, batched=False):
        looped = flat(encoder)
    # Reading a gradient's value is what `vmap` refuses.
    encoder[0].weight.register_hook(lambda gradient: gradient + 0 * gradient.sum().item())
    for _ in range(2):
        with adapted(encoder, decoder, inputs, targets, batched=True):
            assert torch.equal(flat(encoder), looped)
    (message,) = capsys.readouterr().err.splitlines()
    assert "one modality at a time" in message and ".item()" in message


@pytest.mark.parametrize("batched", [False, True])
def test_a_batch_without_any_modality_changes_nothing(batched):
    encoder, decoder, inputs, targets = setting(gaps="wholly")
    targets["climate"][:], targets["cover"][:] = torch.nan, -1
    start = flat(encoder)
    for offered in (targets, {}):
        with adapted(encoder, decoder, inputs, offered, batched=batched):
            assert torch.equal(flat(encoder), start)
    mean_reconstruction_loss(decoder.losses(encoder(inputs), targets)).backward()
    assert all(not parameter.grad.any() for parameter in encoder.parameters())


def test_a_modality_left_out_is_one_that_is_wholly_missing():
    encoder, decoder, inputs, targets = setting(gaps="wholly")
    with adapted(encoder, decoder, inputs, targets):
        expected = flat(encoder)
    with adapted(encoder, decoder, inputs, {name: targets[name] for name in ("climate", "cover")}):
        assert torch.equal(flat(encoder), expected)


def observable_state(encoder, decoder):
    return {
        "tensors": copy.deepcopy({**encoder.state_dict(), **decoder.state_dict()}),
        "modes": [float(module.training) for module in (*encoder.modules(), decoder)],
        "trainable": [float(p.requires_grad) for p in (*encoder.parameters(), decoder.weight)],
        "gradients": [copy.deepcopy(p.grad) for p in (*encoder.parameters(), decoder.weight)],
    }


@pytest.mark.parametrize("failure", [None, "in the block", "in the third step"])
def test_the_encoder_is_restored_exactly(failure):
    encoder, decoder, inputs, targets = setting(dtype=torch.float32)
    encoder[0].weight.requires_grad_(False)
    encoder(inputs).sum().backward()
    encoder[3].eval()
    before, frozen = observable_state(encoder, decoder), encoder[0].weight.clone()
    calls, caught = [], None

    def count_calls(*_):
        calls.append(None)
        if failure == "in the third step" and len(calls) == 3:
            raise KeyboardInterrupt(failure)

    encoder.register_forward_hook(count_calls)
    try:
        with adapted(encoder, decoder, inputs, targets):
            assert not any(module.training for module in (*encoder.modules(), decoder))
            assert not torch.equal(encoder[0].weight, frozen), "frozen parameters move too"
            encoder.train()(inputs).sum().backward()  # moves running statistics and gradients
            if failure:
                raise KeyboardInterrupt(failure)
    except KeyboardInterrupt as error:
        caught = str(error)
    assert caught == failure
    torch.testing.assert_close(observable_state(encoder, decoder), before, rtol=0, atol=0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_adapts_when_the_caller_has_turned_gradients_off(mode):
    encoder, decoder, inputs, targets = setting(size=11)
    with mode(), adapted(encoder, decoder, inputs + 0, {n: t + 0 for n, t in targets.items()}):
        weights = flat(encoder).clone()
    with adapted(encoder, decoder, inputs, targets):
        assert torch.equal(flat(encoder), weights)


def test_adapts_and_restores_under_autocast():
    encoder, decoder, inputs, targets = setting(dtype=torch.float32)
    encoder = nn.Conv2d(2, WIDTH, 1)
    with torch.autocast("cpu", torch.bfloat16):
        before = encoder(inputs)
        with adapted(encoder, decoder, inputs, targets, step_size=0.1):
            assert (encoder(inputs) - before).abs().max() > 0.05
        assert torch.equal(encoder(inputs), before)


def test_half_precision_does_not_overflow_into_a_missing_modality():
    decoder = ModalityDecoder(WIDTH, [Modality("bands", 12, per_pixel=True)], 128).half()
    features, target = torch.randn(2, WIDTH, 4, 4).half(), torch.randn(2, 12, 128, 128).half()
    assert decoder.losses(features, {"bands": target})["bands"].isfinite().all()


def test_caches_and_unusual_buffers_are_restored():
    class Unusual(nn.Conv2d):
        def __init__(self):
            super().__init__(2, WIDTH, 1)
            self.register_buffer("wide", torch.ones(1).expand(4))
            self.register_buffer("calls", torch.zeros(()))
            self.table = None

        def train(self, mode=True):  # as timm's TinyViT and LeViT do
            self.table = None if mode else self.table
            return super().train(mode)

        def forward(self, inputs):
            self.calls = self.calls + 1
            self.table = 2 * self.bias if self.table is None else self.table
            return super().forward(inputs) * self.table[:, None, None] * self.wide

    _, decoder, inputs, targets = setting(dtype=torch.float32)
    encoder = Unusual().eval()
    before = encoder(inputs)
    with adapted(encoder, decoder, inputs, targets), torch.no_grad():
        assert not torch.equal(encoder(inputs), before)
        assert torch.equal(encoder.table, 2 * encoder.bias)
    assert encoder.calls == 1
    assert torch.equal(encoder(inputs), before)


def test_an_encoder_may_take_a_dictionary_and_leave_parameters_unused():
    class Wrapper(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner, self.classifier = inner, nn.Linear(2, 2)

        def forward(self, inputs):
            return self.inner(inputs["image"])

    encoder, decoder, inputs, targets = setting()
    with adapted(encoder, decoder, inputs, targets):
        expected = flat(encoder)
    with adapted(Wrapper(encoder), decoder, {"image": inputs}, targets):
        torch.testing.assert_close(flat(encoder), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"band": torch.zeros(1)}, "Did you mean 'bands'"),
        ({"climate": torch.zeros(BATCH, 1)}, r"'climate' must be float with shape \(4, 4\)"),
        ({"biome": torch.zeros(BATCH)}, "'biome' must be int64"),
        ({"biome": torch.full((BATCH,), 7)}, "classes 0 to 6"),
    ],
)
def test_malformed_targets_are_named(change, message):
    encoder, decoder, inputs, targets = setting()
    with pytest.raises(ValueError, match=message):
        decoder.losses(encoder(inputs), targets | change)


def test_decoder_weights_are_in_the_documented_layout():
    _, decoder, _, _ = setting()
    assert (decoder.weight.shape, decoder.bias.shape) == ((19, WIDTH), (19,))


def test_validation_scores_each_step_after_its_update():
    encoder, decoder, inputs, targets = setting()
    losses = task_loss_by_step(encoder, decoder, inputs, targets, torch.mean, 3, 0.1)
    for steps, loss in enumerate(losses):
        with adapted(encoder, decoder, inputs, targets, steps, 0.1):
            assert loss == pytest.approx(encoder(inputs).mean().item(), rel=1e-12)
    assert len(losses) == 4


@pytest.mark.parametrize(
    ("losses", "steps"),
    [
        ([[3, 2, 1], [3, 1, 2]], 2),  # 2.5 rounds to even
        ([[1, 2, 3], [3, 1, 2]], 2),  # and so does 1.5
        ([[2, 1, 1]], 2),  # the first on a tie
        ([[2, float("nan"), 1]], 3),
    ],
)
def test_step_count(losses, steps):
    best_without_a_step = [[0, *batch] for batch in losses]
    assert choose_step_count(best_without_a_step, min_steps=1) == steps
    assert choose_step_count(best_without_a_step, min_steps=0) == 0


@pytest.mark.parametrize("channels_last", [True, False])
def test_the_fast_response_norm_has_timms_values_and_gradients(channels_last):
    torch.manual_seed(0)
    layer = GlobalResponseNorm(4, channels_last=channels_last).double()
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    values, grad = torch.randn(2, 3, 4, 4, 4, dtype=torch.float64)
    values[0] = 0  # the length of zeros has no gradient
    values.requires_grad_()

    def outcome():
        result = layer(values)
        return result, *torch.autograd.grad(result, [values, *layer.parameters()], grad)

    with fast_layers(layer):
        fast = outcome()
    usual = outcome()
    assert type(fast[0].grad_fn) is not type(usual[0].grad_fn)
    torch.testing.assert_close(fast, usual)
