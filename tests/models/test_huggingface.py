"""The encoder `huggingface` gives the features of the library's own model and image processor."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from earthadapt import adapted, load_model, load_study
from earthadapt.models.encoders.any_image_settings import HuggingFaceSettings
from earthadapt.models.model import TaskModel
from earthadapt.models.registry import ENCODER_KINDS
from earthadapt.models.spec import ModelSpec
from earthadapt.runtime.errors import UserError
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.splits import Moments
from tests.support.tiny import build, plan_of

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("encoders")]
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VIT = SMALL | {"intermediate_size": 32, "image_size": 32, "patch_size": 8}
# By the library's class: its config, the tokens before the patches, and the side of the map.
FAMILIES = {
    "ViTForImageClassification": (VIT, 1, 4),
    "Dinov2WithRegistersModel": (VIT | {"num_register_tokens": 2}, 3, 4),
    "ViTMAEModel": (VIT, 1, 4),
    "CLIPModel": ({"vision_config": VIT, "text_config": SMALL | {"intermediate_size": 8}}, 1, 4),
    "SwinModel": ({"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1], "window_size": 2}, 0, 4),
    "ResNetForImageClassification": ({"hidden_sizes": [8, 8], "depths": [1, 1]}, 0, 4),
}
MEAN, STD = [0.5, 0.4, 0.3], [0.2, 0.3, 0.4]


def save_model(family, folder):
    import transformers

    torch.manual_seed(0)
    model_class = getattr(transformers, family)
    model = model_class(model_class.config_class(**FAMILIES[family][0])).eval()
    model.save_pretrained(folder)
    transformers.ViTImageProcessor(image_mean=MEAN, image_std=STD).save_pretrained(folder)
    return model


def encoder_in(folder, bands=("red", "green", "blue"), **options):
    weights = folder / "model.safetensors"
    settings = HuggingFaceSettings(kind="huggingface", model="a/b", full_scale=255, **options)
    files = {"config": "config.json", "preprocessor": "preprocessor_config.json"}
    spec = ModelSpec(
        settings,
        "tile_regression",
        32,
        {"image": StoredModality("image", 3, True, bands=bands)},
        StoredModality("label", 1, False),
        {"image": Moments(np.zeros(3), np.ones(3))},
        standardise_labels=False,
        seed=0,
        configs={role: json.loads((folder / name).read_text()) for role, name in files.items()},
    )
    return TaskModel(spec, {"weights": weights}).encoder.eval()


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_features_are_the_librarys_own(family, tmp_path):
    model, (_, prefix, side) = save_model(family, tmp_path), FAMILIES[family]
    image = torch.randint(256, (2, 3, 32, 32)).float()
    pixels = (image / 255 - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]
    tower = getattr(model, "vision_model", model.base_model)
    options = {}
    if family == "ViTMAEModel":
        model.config.mask_ratio, options = 0.0, {"noise": torch.arange(16).expand(2, -1)}
    expected = tower(pixel_values=pixels, **options).last_hidden_state
    if expected.ndim == 3:
        expected = expected[:, prefix:].mT.unflatten(2, (side, side))
    torch.testing.assert_close(
        encoder_in(tmp_path, size=32)({"image": image}), expected, atol=1e-4, rtol=1e-4
    )
    reordered = encoder_in(tmp_path, ("blue", "green", "red"), size=32)
    torch.testing.assert_close(reordered({"image": image.flip(1)}), expected, atol=1e-4, rtol=1e-4)


def test_what_does_not_fit_is_refused(tmp_path):
    save_model("ViTForImageClassification", tmp_path)
    with pytest.raises(UserError, match="multiples of 8 px"):
        encoder_in(tmp_path, size=36)
    config = json.loads((tmp_path / "config.json").read_text())
    for changes, message in {
        "num_hidden_layers": (2, "do not fit"),
        "hidden_size": (8, "do not fit"),
        "model_type": ("remote_code", "own code is never run"),
    }.items():
        (tmp_path / "config.json").write_text(json.dumps(config | {changes: message[0]}))
        with pytest.raises(UserError, match=message[1]):
            encoder_in(tmp_path, size=32)


@pytest.mark.downloads
def test_dinov2_by_name_is_probed_and_exported(tiny, recording):
    import transformers

    encoder = {"kind": "huggingface", "model": "facebook/dinov2-small", "size": 28}
    changes = {"encoders": {"cnn": None, "dino": encoder | {"full_scale": 3000}}, "methods": ["lp"]}
    Path("dino.yaml").write_text(json.dumps({"extends": "tiny.yaml"} | changes))
    for record in plan_of(study="dino.yaml").evaluations:
        build(record)
    model = load_model(load_study("dino.yaml").model(method="lp").export("dino.model"))
    image = 3000 * torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    resized = torch.nn.functional.interpolate(image / 3000, 28, mode="bilinear", antialias=True)
    processor = transformers.AutoImageProcessor.from_pretrained("facebook/dinov2-small")
    as_they_are = {"do_resize": False, "do_center_crop": False, "do_rescale": False}
    pixels = processor(list(resized), return_tensors="pt", **as_they_are)
    with torch.no_grad():
        hidden = transformers.AutoModel.from_pretrained("facebook/dinov2-small")(**pixels)[0]
        features = model.embed({"image": image})
    torch.testing.assert_close(features, hidden[:, 1:].mean(dim=1), atol=1e-3, rtol=1e-3)
    recording.check("encoders", "dinov2", [ENCODER_KINDS["huggingface"].build], [features])


def test_a_local_model_is_trained_jointly_and_adapts(tiny):
    save_model("Dinov2WithRegistersModel", tiny / "own")
    encoder = {
        "kind": "huggingface",
        "model": "a/b",
        "size": 16,
        "weights": "own/model.safetensors",
    }
    changes = {"encoders": {"cnn": None, "own": encoder}, "methods": ["jt"]}
    Path("own.yaml").write_text(json.dumps({"extends": "tiny.yaml"} | changes))
    for record in plan_of(study="own.yaml").evaluations:
        build(record)
    study = load_study("own.yaml")
    model = load_model(study.model(method="jt").export("own.model"))
    batch = torch.utils.data.default_collate(list(study.dataset("height", "val")))
    before = model(batch)
    with adapted(model.encoder, model.decoder, batch, model.targets(batch), 2, 0.1):
        assert not torch.allclose(model(batch), before)
