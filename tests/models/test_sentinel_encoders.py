"""The paper's encoders, on checkpoints in the official layouts.

`pytest tests/models/test_sentinel_encoders.py --full-size` uses the paper's sizes.
"""

import gc
import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from earthadapt import Modality, ModalityDecoder, adapted
from earthadapt.evaluation.records import Record
from earthadapt.models.encoders.loading import import_terratorch_backbone, read_weights
from earthadapt.models.encoders.terramind import TrueColour
from earthadapt.models.inputs import RadarPass, UnitRange, as_channels, as_tensors, unit_range
from earthadapt.models.model import Checkpoint, TaskModel
from earthadapt.models.registry import ENCODER_KINDS
from earthadapt.models.spec import ModelSpec
from earthadapt.runtime.errors import UserError
from earthadapt.sources.release.settings import MODALITIES
from earthadapt.study.loading import load_grid
from earthadapt.study.plan import Plan
from earthadapt.tiles.splits import Splits
from earthadapt.tiles.store import TileStore
from earthadapt.training.module import encode
from tests.support import checkpoints
from tests.support.adapting import assert_batching_changes_no_step
from tests.support.release import write_release
from tests.support.tiny import build, record_of, splits_of, tiles_of

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("encoders")]

# The paper's feature map, and the settings and width of a small official variant.
ENCODERS = {
    "ConvNeXtV2A": ((320, 4), {}, 320),
    "ConvNeXtV2AMM": ((320, 4), {}, 320),
    "ScaleMAE": ((1024, 8), {}, 1024),
    "DINOv3Web": ((1024, 8), {"size": "small"}, 384),
    "DINOv3Sat": ((1024, 8), {}, 1024),
    "SatlasNet": ((1024, 4), {"size": "tiny"}, 768),
    "MPMAE": ((320, 15), {}, 320),
    "TerraMind": ((768, 8), {"size": "tiny"}, 192),
    "TerraMindS2": ((768, 8), {"size": "tiny"}, 192),
    "CopernicusFM": ((768, 8), {}, 768),
    "CopernicusFMS2": ((768, 8), {}, 768),
    "Galileo": ((768, 8), {"size": "nano"}, 128),
    "GalileoS2": ((768, 8), {"size": "nano"}, 128),
}

# These have no small variant, so they lose all but one block. Features are recorded at this size.
SHORTENED = {
    "torchgeo.models.scale_mae.ScaleMAE": {"depth": 1},
    "torchgeo.models.copernicusfm.CopernicusFM": {"depth": 1},
    "timm.models.eva.Eva": {"depth": 1},
}
# The still smaller networks of the fixture `narrow`.
NARROWED = {
    "torchgeo.models.scale_mae.ScaleMAE": {"embed_dim": 64, "num_heads": 2},
    "torchgeo.models.copernicusfm.CopernicusFM": {"embed_dim": 48, "num_heads": 2},
    "timm.models.eva.Eva": {"embed_dim": 64, "num_heads": 1},
    "torchvision.models.SwinTransformer": {"embed_dim": 24, "depths": [2, 1, 1, 1]},
    "terratorch.models.backbones.terramind.model.terramind_vit.TerraMindViT": {"encoder_depth": 1},
    "rslearn.models.galileo.single_file_galileo.Encoder": {"depth": 1},
}

# What `paper` turns on, to follow its authors. Results are recorded without them.
WITHOUT_QUIRKS = {
    "dinov3": dict.fromkeys(["fixed_attention_biases", "bfloat16_periods"], False),
    "galileo": dict.fromkeys(["fallback_scaling", "without_ndvi", "fills_in_cover_mean"], False),
}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoders")
    write_release(folder / "release", ["soil_pH"], count=10)
    write_release(folder / "small_tiles", ["soil_pH"], count=10, size=32)
    return folder


@pytest.fixture
def full_size(request):
    return request.config.getoption("--full-size")


@pytest.fixture(autouse=True)
def at_home(home, monkeypatch, full_size):
    monkeypatch.chdir(home)
    if not full_size:
        checkpoints.shrink(monkeypatch, SHORTENED)
    yield
    gc.unfreeze()  # jobs freeze the collector, which would keep each test's models
    if full_size:
        gc.collect()
    for path in (*home.glob("weights.*"), *home.glob("data/checkpoints/**/*.safetensors")):
        path.unlink()


@pytest.fixture
def narrow(monkeypatch, full_size):
    import_terratorch_backbone("terramind")  # which undoes the import's side effects
    if not full_size:
        checkpoints.shrink(monkeypatch, NARROWED)


@cache
def papers_encoders():
    return load_grid({"study": "paper"}).study.encoders


def plan_with(name, full_size=False, quirks=False, release="release", **settings):
    """A jt and a ttt run of one of the paper's encoders, with made-up official weights."""
    entry = {**({} if full_size else ENCODERS[name][1]), "methods": None, **settings}
    kind = papers_encoders()[name].kind
    entry |= {} if quirks else WITHOUT_QUIRKS.get(kind, {})
    if kind == "copernicus_fm":
        entry.setdefault("embeddings", "weights.embeddings.pt")
    if hasattr(checkpoints, kind) and "weights" not in entry:
        entry["weights"] = "weights.safetensors" if name == "DINOv3Sat" else "weights.pth"
        getattr(checkpoints, kind)(Path(entry["weights"]), entry)
    study = {
        "extends": "paper",
        "sources": {"release": {"folder": release}},
        "encoders": {name: entry},
        "methods": {"ttt": {"max_steps": 1, "without": [*MODALITIES][1:-1]}},
        "training": {"epochs": 1, "warmup_epochs": 0},
        "machine": {"workers": 0},
    }
    Path("study.yaml").write_text(json.dumps(study))
    selection = {"tasks": "soil_pH", "encoders": name, "methods": "ttt", "seeds": 41}
    return Plan(load_grid({"study": "study.yaml", **selection}))


def build_encoder(plan):
    """Return the encoder as training starts with it, a batch of four tiles, and the spec."""
    splits, store = Splits.read(build(splits_of(plan))), TileStore(tiles_of(plan).path)
    settings = plan.grid.study.encoders[plan.grid.encoders[0]]
    spec = ModelSpec(
        settings,
        store.task_kind,
        store.tile_size,
        store.modalities,
        store.label,
        splits.statistics(100),
        False,
        0,
    )
    encoder = TaskModel(spec, settings.weight_files()).encoder.eval()
    names = [*store.modalities, "lon", "lat", "date"]
    return encoder, as_tensors({n: store.read(n, np.arange(4)) for n in names}, "cpu"), spec


@pytest.mark.parametrize("name", [name for name in ENCODERS if not name.endswith("S2")])
def test_features_have_the_papers_shape_and_stay_the_same(name, full_size, recording):
    torch.manual_seed(0)
    plans = {name: plan_with(name, full_size)}
    if (twin := f"{name}S2") in ENCODERS:
        plans[twin] = plan_with(twin, full_size, weights="weights.pth")
    for variant, plan in plans.items():
        encoder, batch, spec = build_encoder(plan)
        (width, side), _, small_width = ENCODERS[variant]
        with torch.no_grad():
            features = encoder({key: batch[key] for key in encoder.inputs})
        assert features.shape == (4, width if full_size else small_width, side, side)
        assert features.isfinite().all()
        assert encoder.width == features.shape[1]
        if not full_size:
            stages = [ENCODER_KINDS[spec.encoder.kind].build]
            recording.check("encoders", variant, stages, [features])


@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoder_loads_trains_and_adapts(name, full_size, narrow):
    torch.manual_seed(0)
    plan = plan_with(name, full_size, release="release" if full_size else "small_tiles")
    encoder, batch, spec = build_encoder(plan)
    assert (encoder.inputs == ("Sentinel2",)) == (
        name not in ("ConvNeXtV2AMM", "TerraMind", "CopernicusFM", "Galileo")
    )
    if path := spec.encoder.weight_files().get("weights"):
        stored = read_weights(path)
        sizes = np.array([0, *(tensor.double().abs().sum() for tensor in stored.values())])
        for key, parameter in encoder.named_parameters():
            assert np.isclose(sizes, parameter.double().abs().sum().item(), rtol=1e-9).any(), key
    if not name.endswith("S2"):  # its twin has the same network
        assert_batching_changes_no_step(encoder, {key: batch[key][:2] for key in encoder.inputs})

    after_steps, joint = (Record.read(build(record_of(plan, method))) for method in ("ttt", "jt"))
    trained = Checkpoint.read(record_of(plan, "jt").inputs["checkpoint"].path).part("encoder")
    moved = [not torch.equal(trained[key], value) for key, value in encoder.named_parameters()]
    assert np.mean(moved) > 0.4  # the rest serves inputs that this variant is not inputs
    before, after = (r.splits["geographic_test"]["prediction"] for r in (joint, after_steps))
    assert np.isfinite(after).all()
    assert not np.array_equal(before, after)


def network_input(encoder, batch):
    return encoder.normalise(encoder.bands(batch))


def test_satlas_saturates_as_in_the_paper_unless_told_otherwise(narrow):
    encoder, batch, _ = build_encoder(plan_with("SatlasNet"))
    actual, reflectance = network_input(encoder, batch)[0], batch["Sentinel2"][0]
    assert (actual[:3] == 1).all()
    torch.testing.assert_close(actual[3:], reflectance[[4, 5, 6, 7, 10, 11]] / 8160)
    encoder, *_ = build_encoder(plan_with("SatlasNet", rgb_full_scale=None, weights="weights.pth"))
    torch.testing.assert_close(network_input(encoder, batch)[0, :3], reflectance[[3, 2, 1]] / 3558)


def test_mpmae_takes_b8a_first_and_its_kernels_the_right_way_round():
    encoder, batch, _ = build_encoder(plan_with("MPMAE"))
    expected = (batch["Sentinel2"][0, 8] - 3149.5) / 1816.6
    torch.testing.assert_close(network_input(encoder, batch)[0, 7], expected)
    sparse = read_weights(Path("weights.pth"))
    for layer, name, side in (
        (encoder.network.stem[0], "initial_conv.0", 3),
        (encoder.network.stages[2].downsample[1], "downsample_layers.1.1", 2),
        (encoder.network.stages[2].blocks[5].conv_dw, "stages.2.5.dwconv", 7),
    ):
        kernel = sparse[f"encoder.{name}.kernel"]
        kernel = kernel if kernel.ndim == 3 else kernel[:, None]
        assert torch.equal(layer.weight, checkpoints.dense_kernel(kernel, side))
    assert encoder.network.stages[0].blocks[0].mlp.grn.eps == 1e-4


def test_the_multimodal_stem_equals_repeating_per_tile_channels():
    encoder, batch, _ = build_encoder(plan_with("ConvNeXtV2AMM"))
    batch = {name: values[:2] for name, values in batch.items()}
    scaled = encoder.scale(batch)
    layers = [as_channels(m, scaled) for m in (*encoder.maps, *encoder.vectors)]
    image = torch.cat(
        [x if x.ndim == 4 else x[..., None, None].expand(-1, -1, 128, 128) for x in layers], 1
    )
    assert image.shape[1] == 46 + 880 and image[0, -1].all(), "the first tile has no ecoregion"
    torch.testing.assert_close(
        encoder(batch), encoder.network(encoder.stem(image)), atol=1e-4, rtol=0
    )


def test_galileo_gets_its_own_normalisation_masks_and_month():
    encoder, batch, _ = build_encoder(plan_with("Galileo"))
    (space_time, space, time, static), masks, months = encoder.prepare(batch)
    red, infrared = batch["Sentinel2"][0, 3], batch["Sentinel2"][0, 7]
    close = {"atol": 1e-3, "rtol": 0}
    torch.testing.assert_close(
        space_time[0, ..., 0, 4], (red - 1343.1 + 2 * 1092.7) / (4 * 1092.7), **close
    )
    torch.testing.assert_close(space_time[0, ..., 0, 12], (infrared - red) / (infrared + red))
    assert space_time[3, ..., :2].numpy() == pytest.approx(0.5), "no radar, so its mean"
    assert torch.equal(space[0, ..., 2:11].argmax(-1), batch["DynamicWorld"][0])
    torch.testing.assert_close(static[0, 4:13], space[0, ..., 2:11].mean((0, 1)))
    torch.testing.assert_close(static[:, 3], batch["lat"].deg2rad().sin())
    assert time[1, 0, 0].item() == pytest.approx(
        (batch["temperature"][1, 4].item() - 271.57) / 319.2 + 0.5, 1e-3
    )
    assert [mask.flatten(0, -2)[0].tolist() for mask in masks] == [
        [0] * 7,
        [0, 0, 1],
        [0, 1, 1],
        [1, 0, 0, 1],
    ]
    torch.testing.assert_close(
        torch.cos(torch.pi * (months[:, 0] + 1) / 6), batch["month_encoding"][:, 0]
    )
    _, masks, months = build_encoder(plan_with("GalileoS2"))[0].prepare(batch)
    assert masks[0][0, 0, 0, 0].tolist() == [1, *[0] * 6]
    assert all(mask.all() for mask in masks[1:])
    assert (months == 5).all()


def test_galileo_is_fed_as_by_the_papers_authors():
    encoder, batch, _ = build_encoder(plan_with("Galileo", quirks=True))
    (space_time, space, time, static), _, _ = encoder.prepare(batch)
    for actual, expected in (
        (space_time[0, ..., 0, 0], (batch["Sentinel1"][0, 4] - 25) / 25),
        (space_time[0, ..., 0, 4], batch["Sentinel2"][0, 3] / 1e4),
        (space_time[1, 0, 0, 0, 4], torch.tensor(0.13430988)),  # filled before it is scaled
        (space[0, ..., :2], batch["ASTER_GDEM"][0].permute(1, 2, 0) / torch.tensor([2000, 50])),
        (time[1, 0, 0], (batch["temperature"][1, 4] + 272.15) / 35),
        (time[1, 0, 1], batch["precipitation"][1, 1] / 0.03),
        (static[1, 4:13], space[1, ..., 2:11].mean((0, 1))),  # this tile has a gap
    ):
        torch.testing.assert_close(actual, expected)
    _, masks, _ = build_encoder(plan_with("GalileoS2", quirks=True))[0].prepare(batch)
    assert masks[0][0, 0, 0, 0].tolist() == [1, 0, 0, 0, 0, 0, 1]


def test_dinov3_keeps_metas_periods_and_never_moves_its_masked_biases():
    encoder, batch, _ = build_encoder(plan_with("DINOv3Web", quirks=True))
    stored = torch.load("weights.pth")["rope_embed.periods"]
    assert torch.equal(encoder.network.rope.periods, stored.float())
    attention = encoder.network.blocks[0].attn
    decoder = ModalityDecoder(encoder.width, [Modality("m", 1, per_pixel=False)], 128)
    weight = attention.qkv.weight.clone()
    with adapted(encoder, decoder, batch, {"m": torch.ones(4, 1)}, steps=1):
        assert not torch.equal(attention.qkv.weight, weight)
        assert not attention.q_bias.any() and not attention.v_bias.any()


def test_scale_maes_positions_keep_their_precision_in_bfloat16():
    plan = plan_with("ScaleMAE")
    encoder, batch, _ = build_encoder(plan)
    tokens = []
    encoder.network.blocks.register_forward_pre_hook(lambda _, inputs: tokens.append(inputs[0]))
    with torch.no_grad():
        for precision in ("float32", "bfloat16"):
            encode(encoder, batch, precision)
    assert (tokens[1] - tokens[0]).abs().max() < 0.05
    in_bfloat16 = Plan(load_grid({"study": "paper", "training": {"precision": "bfloat16"}}))
    corrected = {run.encoder for job, run in in_bfloat16.jobs_of_runs.items() if job.corrections}
    assert corrected == {"ScaleMAE", "none"}  # the baselines have a correction of their own
    assert "corrections" not in record_of(plan, "jt").inputs["checkpoint"].recipe


def test_copernicus_fm_is_told_of_each_sensor_place_and_date(narrow):
    encoder, batch, _ = build_encoder(plan_with("CopernicusFM"))
    calls = []
    encoder.network.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
    encoder(batch)
    ((_, optical), _), (_, radar), ((elevation, fixed), variable) = calls
    expected = torch.stack([batch["lon"], batch["lat"], batch["date"], torch.full([4], 0.0256)], 1)
    torch.testing.assert_close(optical, expected)
    assert radar["wavelengths"] == (5e7, 5e7)
    assert (fixed[:, 2] == 16436).all()
    torch.testing.assert_close(elevation[0, 0], batch["ASTER_GDEM"][0, 0] / 10_000)
    stored = torch.load("weights.embeddings.pt")[checkpoints.ELEVATION]
    assert torch.equal(variable["language_embed"], stored)


def test_the_radar_pass_with_more_values_is_taken():
    _, batch, spec = build_encoder(plan := plan_with("ConvNeXtV2A"))
    chosen = RadarPass(spec, plan.grid.study.encoders["Galileo"])(batch)
    assert torch.equal(chosen[0], batch["Sentinel1"][0, 4:6]), "only descending"
    torch.testing.assert_close(chosen[1], batch["Sentinel1"][1, :2], equal_nan=True, msg="a tie")


@pytest.mark.parametrize("kind", ["scale_mae", "dinov3"])
def test_only_the_papers_entries_discard_a_tiles_brightness(kind):
    entries = load_grid({"study": "paper", "encoders": {"own": {"kind": kind}}}).study.encoders
    spec = SimpleNamespace(
        modalities={"Sentinel2": SimpleNamespace(categorical=False, bands=("B2", "B3", "B4"))},
        statistics={"Sentinel2": SimpleNamespace(mean=np.full(3, 900), std=np.full(3, 700))},
    )
    image = 1000 * torch.rand(1, 3, 4, 4)
    torch.testing.assert_close(unit_range(entries["own"], spec)(2 * image), image / 1500)
    stretch = unit_range(entries["ScaleMAE" if kind == "scale_mae" else "DINOv3Sat"], spec)
    torch.testing.assert_close(stretch(2 * image), stretch(image))


def test_stretches():
    image = torch.tensor([[2.0, 4, 6, torch.nan], [5, 5, 5, 5], [torch.nan] * 4])[None, :, None]
    expected = torch.tensor([[0, 0.5, 1, torch.nan], [0] * 4, [torch.nan] * 4])[None, :, None]
    torch.testing.assert_close(UnitRange(None)(image), expected, equal_nan=True)
    for scale in (2500, 6000):
        tile = np.random.default_rng(0).uniform(300, scale, (3, 20, 20))
        values = tile - 1000
        low, high = np.quantile(values, [0.02, 0.98])
        values = np.where(values > high, high + (values - high) / 2, values)
        values = np.where(values < low, low - (low - values) / 2, values)
        black = 0 if np.median(values) < 1000 else np.quantile(values, 0.002)
        white = max(2000, np.quantile(values, 0.998))
        expected = np.clip(255 * (values - black) / (white - black), 0, 255)
        np.testing.assert_allclose(
            TrueColour(1000)(torch.tensor(tile[None]))[0], expected, atol=1e-6
        )


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("norm.bias"), "1 missing, such as norm.bias"),
        (lambda state: state.update({"norm.bias": torch.ones(3)}), "1 of another shape"),
        (
            lambda state: state.update({"blocks.9.w": torch.ones(3)}),
            "1 left over, such as blocks.9",
        ),
        (lambda state: state.clear(), "do not fit Galileo nano"),
        (
            lambda state: state.update(trap=Trap()),
            r"Python objects, which are never loaded \(it holds posix.mkdir",
        ),
    ],
)
def test_weights_that_do_not_fit_are_refused(change, message):
    plan = plan_with("GalileoS2")
    state = torch.load("weights.pth")
    change(state)
    torch.save(state, "weights.pth")
    with pytest.raises(UserError, match=f"{message}.*official file"):
        build_encoder(plan)
    assert not Path("sprung").exists()


def test_absent_and_truncated_weights_are_refused():
    plan = plan_with("MPMAE")
    os.truncate("weights.pth", 5000)
    with pytest.raises(UserError, match=r"weights\.pth: weights: not readable"):
        build_encoder(plan)
    with pytest.raises(UserError, match=r"weights: there is no file absent\.pth"):
        plan_with("MPMAE", weights="absent.pth")


def test_the_extra_is_imported_only_when_asked_for():
    script = (
        "import pkgutil, sys\n"
        "from earthadapt.models.registry import ENCODER_KINDS\n"
        "[pkgutil.resolve_name(kind.build) for kind in ENCODER_KINDS.values()]\n"
        "print({'torchgeo', 'terratorch', 'rslearn'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
