"""EarthShift's encoders, on checkpoints in the published layouts.

`pytest tests/models/test_any_image_encoders.py --full-size` uses the published sizes.
"""

import gc
import json
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from earthadapt.evaluation.records import Record
from earthadapt.models.encoders import loading
from earthadapt.models.encoders.band_matching import look_up_wavelengths, matching_weights
from earthadapt.models.model import Checkpoint, TaskModel
from earthadapt.models.registry import ENCODER_KINDS
from earthadapt.models.spec import ModelSpec
from earthadapt.runtime.errors import UserError
from earthadapt.tiles.modality import RGB, TWELVE_BANDS, StoredModality
from earthadapt.tiles.splits import Moments
from earthadapt.training.module import encode
from tests.support import any_image_checkpoints, checkpoints
from tests.support.adapting import assert_batching_changes_no_step
from tests.support.tiny import OTHER_TASKS, build, checkpoint_of, plan_of, record_of

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("encoders"),  # whose worker has imported the libraries
    pytest.mark.filterwarnings("ignore:enable_nested_tensor"),
]

PHOTO = ("red", "green", "blue")
TEN = ("B02", "B03", "B04", "B05", "B06", "B07", "B08", "B8A", "B11", "B12")
THIRTEEN = ("B01", *TEN[:8], "B09", "B10", *TEN[8:])
# Each with its tile size, and the brightness of its units.
IMAGES = [(PHOTO, 256, 100), ((*PHOTO, "nir"), 64, 2000), (TEN, 120, 2000), (THIRTEEN, 512, 2000)]
# The published width and side of the feature map, and the bands of the network.
KINDS = {
    "dofa": (768, 14, PHOTO),
    "croma": (768, 15, TWELVE_BANDS),
    "clay": (768, 32, PHOTO),
    "prithvi": (1024, 14, ("B2", "B3", "B4", "B8A", "B11", "B12")),
    "terrafm": (768, 14, TWELVE_BANDS),
    "clip": (768, 14, PHOTO),
    "resnet50": (2048, 7, PHOTO),
    "vit_b": (768, 14, PHOTO),
    "dinov3_image": (1024, 14, PHOTO),
    "terramind_image": (768, 14, TWELVE_BANDS),
    "galileo_image": (768, 14, TEN),
}
SMALL = {"dinov3_image": "small", "terramind_image": "tiny", "galileo_image": "nano"}
TERRATORCH = "terratorch.models.backbones"
SHRUNK = {
    "torchgeo.models.dofa.DOFA": {"depth": 1, "embed_dim": 48},
    "torchgeo.models.croma.ViT": {"depth": 1},
    f"{TERRATORCH}.clay_v1.modules.EmbeddingEncoder": {"depth": 1, "dim": 48, "heads": 1},
    f"{TERRATORCH}.prithvi_mae.PrithviViT": {"depth": 1, "embed_dim": 64},
    f"{TERRATORCH}.terramind.model.terramind_vit.TerraMindViT": {"encoder_depth": 1},
    "rslearn.models.galileo.single_file_galileo.Encoder": {"depth": 1},
    "timm.models.eva.Eva": {"depth": 1},
    "timm.models.resnet.ResNet": {"layers": (1, 1, 1, 1)},
    "timm.models.vision_transformer.VisionTransformer": {"depth": 2, "embed_dim": 48},
    "torchvision.models.VisionTransformer": {"num_layers": 2, "hidden_dim": 48, "mlp_dim": 192},
}
# For a test that compares with neither recorded features nor a maker's network.
NARROWED = {
    "torchgeo.models.croma.ViT": {"dim": 64},
    "timm.models.eva.Eva": {"embed_dim": 64, "num_heads": 1},
    "timm.models.resnet.ResNet": {"channels": (8, 16, 32, 64)},
}


@pytest.fixture
def full_size(request):
    return request.config.getoption("--full-size")


@pytest.fixture(autouse=True)
def shrunk(tmp_path, monkeypatch, full_size):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    loading.import_terratorch_backbone("clay_v1")
    if not full_size:
        checkpoints.shrink(monkeypatch, SHRUNK)
        resnet = resolve_name("torchvision.models.ResNet")
        bottleneck = resolve_name("torchvision.models.resnet.Bottleneck")
        monkeypatch.setattr("torchvision.models.resnet50", lambda: resnet(bottleneck, [1] * 4))
    yield
    gc.unfreeze()  # jobs freeze the collector
    for path in tmp_path.glob("weights.*"):
        path.unlink()


def spec_of(kind, stored=PHOTO, brightness=100, seed=0, small=True, **settings):
    if small and kind in SMALL:
        settings["variant"] = SMALL[kind]
    image = StoredModality("image", len(stored), per_pixel=True, bands=tuple(stored))
    label = StoredModality("label", 2, per_pixel=False, categorical=True, bands=("a", "b"))
    mean = brightness * np.linspace(1, 2, len(stored))
    encoder = ENCODER_KINDS[kind].settings.model_validate({"kind": kind, **settings})
    statistics = {"image": Moments(mean, mean / 4)}
    return ModelSpec(encoder, "single_label", 64, {"image": image}, label, statistics, False, seed)


def encoder_of(spec, weights=None):
    return TaskModel(spec, {"weights": weights} if weights else {}).encoder.eval()


def batch_of(spec, z_scores):
    moments = spec.statistics["image"]
    mean, std = (torch.tensor(x).float()[:, None, None] for x in (moments.mean, moments.std))
    stand_ins = torch.full(z_scores.shape[:2], torch.nan)
    return {"image": mean + std * z_scores, "image stand-ins": stand_ins}


def saved(content, spec):
    published = spec.encoder.published()
    path = Path("weights").with_suffix(Path(published.file or published.origin).suffix)
    (save_file if path.suffix == ".safetensors" else torch.save)(content, path)
    return path


@pytest.mark.parametrize(
    ("kind", "settings", "layout"),
    [
        *((kind, {}, {}) for kind in KINDS if kind not in SMALL),
        ("terrafm", {"level": "L2A"}, {"sensor": "s2_l2a"}),
        ("vit_b", {"publisher": "torchvision"}, {"publisher": "torchvision"}),
    ],
)
def test_published_weights_give_the_features_of_their_makers(kind, settings, layout, full_size):
    width, side, bands = KINDS[kind]
    content, reference = getattr(any_image_checkpoints, kind)(**layout)
    spec = spec_of(kind, bands, **settings)
    encoder = encoder_of(spec, saved(content, spec))
    z_scores = torch.randn(1, len(bands), spec.encoder.size, spec.encoder.size)
    with torch.no_grad():
        features, expected = encoder(batch_of(spec, z_scores)), reference(z_scores)
    assert features.shape == (1, width if full_size else encoder.width, side, side)
    torch.testing.assert_close(
        features.flatten(2).mT, expected, rtol=0, atol=1e-4 * expected.abs().max().item()
    )
    if full_size:
        count = sum(parameter.numel() for parameter in encoder.parameters())
        assert count / 1e6 == pytest.approx(spec.encoder.millions_of_parameters(), rel=0.01)


@pytest.mark.parametrize("kind", KINDS)
def test_features_stay_the_same_under_one_revision(kind, full_size, recording):
    if full_size:
        pytest.skip("they are recorded at the small sizes")
    spec = spec_of(kind, TEN, pretrained=False)
    z_scores = torch.arange(len(TEN) * 64 * 64).view(1, -1, 64, 64).double().sin().float()
    with torch.no_grad():
        features = encoder_of(spec)(batch_of(spec, z_scores))
    recording.check("encoders", kind, [ENCODER_KINDS[kind].build], [features])


@pytest.mark.parametrize("kind", SMALL)
def test_the_papers_networks_give_the_same_features_on_an_image(kind, full_size):
    width, side, bands = KINDS[kind]
    spec = spec_of(kind, bands, small=not full_size)
    plain, size, path = kind.removesuffix("_image"), spec.encoder.variant, Path("weights.pth")
    getattr(checkpoints, plain)(path, {"size": size})
    # Unvalidated, because it names no bands: only its network is used.
    settings = ENCODER_KINDS[plain].settings.model_construct(
        kind=plain, input=spec.encoder.input, bands=(), size=size, sentinel2_only=True
    )
    original = resolve_name(ENCODER_KINDS[plain].build)(settings, spec, {"weights": path}).eval()
    resized, z_scores = encoder_of(spec, path), torch.randn(1, len(bands), 224, 224)
    with torch.no_grad():
        features = resized(batch_of(spec, z_scores))
        if kind == "dinov3_image":
            expected = original.feature_map(z_scores)
        elif kind == "terramind_image":
            scale = original.readers["S2L2A"][1]
            expected = original(
                {"image": scale.mean[:, None, None] + scale.std[:, None, None] * z_scores}
            )
        else:
            scale = original.assemble.space_time
            scale.register_forward_pre_hook(lambda _, call: call[0].__delitem__("NDVI"))
            mean, std = scale.mean[2:12, None, None], scale.divisor[2:12, None, None] / 4
            expected = original({"image": mean + std * z_scores})
    assert features.shape == (1, width if full_size else resized.width, side, side)
    torch.testing.assert_close(features, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in SMALL])
def test_weights_that_do_not_fit_are_refused(kind):
    content, _ = getattr(any_image_checkpoints, kind)()
    state = content.get("s2_encoder") or content.get("state_dict") or content
    inner = [n for n in state if any(part in n for part in ("blocks.", "layer")) and "bias" in n]
    del state[inner[0]]
    state[inner[-1]], state[f"{inner[-1]}_too"] = torch.ones(5), torch.ones(5)
    spec = spec_of(kind, size=32)
    with pytest.raises(UserError, match=r"1 missing.* 1 of another shape.* left over.*official"):
        encoder_of(spec, saved(content, spec))
    with pytest.raises(UserError, match=r"do not fit .* missing"):
        encoder_of(spec, saved({"other.weight": torch.ones(3)}, spec))


@pytest.mark.parametrize("kind", KINDS)
def test_any_bands_tile_size_and_gaps_give_a_map_that_trains(kind, full_size, monkeypatch):
    if not full_size:
        checkpoints.shrink(monkeypatch, NARROWED)
    for bands, side, brightness in IMAGES:
        spec = spec_of(kind, bands, brightness, small=not full_size, size=64)
        encoder, batch = encoder_of(spec), batch_of(spec, torch.randn(2, len(bands), side, side))
        batch["image"][0, :, :9], batch["image"][1, 0] = torch.nan, torch.nan
        features, cells = encoder(batch), 64 // spec.encoder.stride
        assert features.shape == (2, encoder.width, cells, cells)
        assert features.isfinite().all()

    (features * torch.randn_like(features)).sum().backward()
    gradients = {n: p.grad for n, p in encoder.named_parameters() if p.grad is not None}
    assert len(gradients) > 10
    assert all(gradient.isfinite().all() for gradient in gradients.values())
    assert kind in ("dofa", "clay") or gradients["adapter"].all()
    assert_batching_changes_no_step(encoder, batch)

    with torch.no_grad():
        state = checkpoints.jittered(encoder)
        rebuilt = encoder_of(ModelSpec.from_json(json.loads(json.dumps(spec.to_json()))))
        rebuilt.load_state_dict(state)
        features = encoder(batch)
        assert torch.equal(rebuilt(batch), features)
        mixed = encode(encoder, batch, "bfloat16")
    assert (mixed - features).norm() < 0.05 * features.norm()


def adapter_of(bands, expected, **known):
    return matching_weights(look_up_wavelengths(bands, known, required=False), expected)


def test_each_of_a_networks_bands_starts_as_the_nearest():
    assert np.array_equal(adapter_of(PHOTO, RGB), np.eye(3))
    assert np.array_equal(adapter_of(TWELVE_BANDS, TWELVE_BANDS), np.eye(12))
    assert np.array_equal(adapter_of(THIRTEEN, RGB), np.eye(13)[[3, 2, 1]])
    assert np.array_equal(adapter_of(THIRTEEN, TWELVE_BANDS), np.delete(np.eye(13), 10, axis=0))
    chosen = [2, 2, 1, 0, 0, 0, 3, 3, 3, 3, 3, 3]
    assert np.array_equal(adapter_of((*PHOTO, "nir"), TWELVE_BANDS), np.eye(4)[chosen])
    assert np.array_equal(adapter_of(("x", "red"), RGB, x=0.5), np.eye(2)[[1, 0, 0]])


def test_bands_without_wavelengths_are_dealt_in_turn():
    assert np.array_equal(adapter_of("xyz", RGB), np.eye(3))
    assert np.array_equal(adapter_of("x", RGB), np.ones((3, 1)))
    assert adapter_of("wxyz", RGB).tolist() == [[0.5, 0, 0, 0.5], [0, 1, 0, 0], [0, 0, 1, 0]]


def test_the_adapter_ignores_the_seed_and_features_ignore_units_and_band_order():
    z_scores = torch.randn(1, 3, 20, 20)
    one, other = spec_of("vit_b", size=32), spec_of("vit_b", RGB[::-1], 3000, size=32)
    torch.testing.assert_close(
        encoder_of(one)(batch_of(one, z_scores)),
        encoder_of(other)(batch_of(other, z_scores.flip(1))),
    )
    for seed in (1, 2):
        assert torch.equal(encoder_of(spec_of("vit_b", seed=seed)).adapter, torch.eye(3))


@pytest.mark.parametrize(
    ("bands", "mask"),
    [
        (PHOTO, [1, 0, 1, 1, 1, 1, 1]),
        ((*PHOTO, "nir"), [1, 0, 1, 0, 1, 1, 1]),
        (THIRTEEN, [1, 0, 0, 0, 0, 0, 1]),
        (("VV", "VH"), [0, 1, 1, 1, 1, 1, 1]),
        (("height",), [1, 0, 1, 1, 1, 1, 1]),
    ],
)
def test_galileo_masks_the_groups_that_an_image_lacks(bands, mask):
    encoder = encoder_of(spec_of("galileo_image", bands))
    _, (space_time, *others) = encoder.prepare(torch.zeros(1, len(encoder.adapter), 16, 16))
    assert space_time[0, 0, 0, 0].tolist() == mask
    assert all(other.all() for other in others)


@pytest.mark.parametrize(("kind", "radar"), [("dofa", (3.75, 3.75)), ("clay", (3.5, 4.0))])
def test_a_stand_in_is_seen_at_its_own_wavelength(kind, radar):
    spec, explicit = (
        spec_of(kind, (*PHOTO, "nir"), size=32, bands=("nir", "red", "blue"), wavelengths=known)
        for known in ({}, {"nir": radar[0], "red": radar[1]})
    )
    encoder, expected = encoder_of(spec), encoder_of(explicit)
    batch = batch_of(spec, torch.randn(2, 4, 32, 32))
    shifted = batch | {"image stand-ins": torch.tensor([[4.0, 0.705, torch.nan, 3.5]] * 2)}
    assert encoder.inputs == ("image", "image stand-ins")
    assert torch.equal(encoder(shifted), expected(batch))
    assert not torch.allclose(encoder(shifted), encoder(batch), atol=1e-3)


@pytest.mark.parametrize(("kind", "bands"), [("dofa", ("x", "y")), ("vit_b", ("x", "y", "nir"))])
def test_wavelengths_that_cannot_be_guessed_are_asked_for(kind, bands):
    with pytest.raises(UserError, match=r"wavelengths: .* none for x, y\. Give them in micro"):
        encoder_of(spec_of(kind, bands))


def plan_with(tiny, methods=("ft",), **entry):
    study = {
        "extends": "tiny.yaml",
        "tasks": OTHER_TASKS,
        "encoders": {"new": entry},
        "methods": {"ttt": {"max_steps": 1}},
        "training": {"epochs": 1, "warmup_epochs": 0},
    }
    (tiny / "study.yaml").write_text(json.dumps(study))
    return plan_of(study="study.yaml", tasks="mean_height", encoders="new", methods=list(methods))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"kind": "clay", "size": 100}, r"new\.size: give a multiple of 8 px"),
        ({"kind": "dofa", "wavelengths": {"red": 665}}, r"wavelengths\.red: give micrometres"),
        ({"kind": "dofa", "wavelengths": {"rde": 0.6}}, r"new\.wavelengths: .*rde"),
        ({"kind": "dinov3_image", "variant": "small", "pretraining": "satellite"}, r"\.variant: "),
    ],
)
def test_unusable_settings_are_refused_in_planning(tiny, entry, message):
    with pytest.raises(UserError, match=message):
        plan_with(tiny, **entry)


def test_every_kind_is_planned_offline_as_it_comes(tiny, loopback_only):
    for kind in KINDS:
        download = checkpoint_of(plan_with(tiny, kind=kind), "ft").inputs["weights"]
        assert download.settings["revision"]
        assert not download.path.exists()


@pytest.mark.parametrize("kind", ["dofa", "vit_b"])
def test_the_workflow_probes_trains_and_adapts(tiny, kind, full_size):
    if full_size:
        pytest.skip("the sizes make no difference to this, and it would take long")
    content, _ = getattr(any_image_checkpoints, kind)()
    weights = str(saved(content, spec_of(kind)))
    plan = plan_with(tiny, ("lp", "ttt"), kind=kind, size=16, weights=weights)
    probed, joint, adapted = (
        Record.read(build(record_of(plan, method))).splits["random_test"]["prediction"]
        for method in ("lp", "jt", "ttt")
    )
    assert np.isfinite([probed, joint, adapted]).all()
    assert not np.array_equal(joint, adapted)
    Path(weights).unlink()
    trained = Checkpoint.read(checkpoint_of(plan, "jt").path).model({}).encoder
    assert kind == "dofa" or not torch.equal(trained.adapter, torch.eye(3))


def test_importing_terratorch_leaves_the_precision_alone(monkeypatch):
    lower = torch.set_float32_matmul_precision
    monkeypatch.setattr(loading, "import_module", lambda _: lower("medium"))
    before = torch.get_float32_matmul_precision()
    loading.import_terratorch_backbone("clay_v1")
    assert torch.get_float32_matmul_precision() == before != "medium"
