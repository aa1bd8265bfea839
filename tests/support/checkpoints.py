"""Random weights, saved as each encoder's makers save theirs, without the package's loaders."""

from argparse import Namespace
from itertools import product
from pathlib import Path
from pkgutil import resolve_name

import timm
import torch
from safetensors.torch import save_file

ELEVATION = "Copernicus Digital Elevation Model"


def shrink(monkeypatch, classes):
    """Override the arguments of tensor network class, given as {import path: arguments}."""
    for path, arguments in classes.items():
        monkeypatch.setattr(f"{path}.__init__", _overriding(resolve_name(path).__init__, arguments))


def _overriding(init, arguments):
    return lambda self, **keywords: init(self, **keywords | arguments)


def jittered(module):
    """Return the state dict with noise. Constant biases would hide a tensor that is not loaded."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.01 * torch.randn_like(parameter))
    return module.state_dict()


def optimizer_state():
    weight = torch.nn.Parameter(torch.ones(3))
    optimizer, weight.grad = torch.optim.AdamW([weight], betas=(0.9, 0.95)), torch.ones(3)
    optimizer.step()
    return optimizer.state_dict()


def scale_mae(path, settings):
    from torchgeo.models import scalemae_large_patch16

    torch.save(jittered(scalemae_large_patch16(num_classes=0)), path)


def dinov3(path, settings):
    architecture = f"vit_{settings.get('size', 'large')}_patch16_dinov3"
    state = jittered(timm.create_model(architecture))
    if path.suffix == ".safetensors":
        save_file(state, path)
        return
    width = state["cls_token"].shape[-1]
    periods = (100 ** (torch.arange(16) / 16)).bfloat16()
    meta = {"mask_token": torch.zeros(1, width), "rope_embed.periods": periods}
    meta |= {f"local_cls_norm.{part}": torch.ones(width) for part in ("weight", "bias")}
    for name, tensor in state.items():
        for timm_name, meta_name in (
            ("reg_token", "storage_tokens"),
            ("gamma_1", "ls1.gamma"),
            ("gamma_2", "ls2.gamma"),
        ):
            name = name.replace(timm_name, meta_name)
        meta[name] = tensor
        if name.endswith("qkv.weight"):
            meta[name.replace("weight", "bias")] = torch.zeros(3 * width)
            meta[name.replace("weight", "bias_mask")] = torch.zeros(3 * width)
    torch.save(meta, path)


def satlas(path, settings):
    from torchvision.models import swin_v2_b, swin_v2_t

    network = swin_v2_t() if settings.get("size") == "tiny" else swin_v2_b()
    network.features[0][0] = torch.nn.Conv2d(9, network.features[0][0].out_channels, 4, 4)
    torch.save(jittered(network), path)


def mpmae(path, settings):
    """In the names and shapes of the sparse network that was pretrained."""
    shapes = {}

    def convolution(name, *kernel):
        shapes.update({f"{name}.kernel": kernel, f"{name}.bias": (1, kernel[-1])})

    def layer(name, *weight):
        shapes.update({f"{name}.weight": weight, f"{name}.bias": weight[:1]})

    convolution("initial_conv.0", 9, 12, 40)
    layer("initial_conv.1.ln", 40)
    convolution("stem.0", 1, 40)
    layer("stem.1.ln", 40)
    for stage, (width, depth) in enumerate(zip((40, 80, 160, 320), (2, 2, 6, 2), strict=True)):
        if stage:
            layer(f"downsample_layers.{stage - 1}.0.ln", width // 2)
            convolution(f"downsample_layers.{stage - 1}.1", 4, width // 2, width)
        for block in (f"stages.{stage}.{number}" for number in range(depth)):
            convolution(f"{block}.dwconv", 49, width)
            layer(f"{block}.norm.ln", width)
            layer(f"{block}.pwconv1.linear", 4 * width, width)
            layer(f"{block}.pwconv2.linear", width, 4 * width)
            shapes.update({f"{block}.grn.{part}": (1, 4 * width) for part in ("gamma", "beta")})
    state = {f"encoder.{name}": 0.05 * torch.randn(shape) for name, shape in shapes.items()}
    state |= {"mask_token": torch.zeros(1, 512, 1, 1), "proj.weight": torch.zeros(512, 320, 1, 1)}
    modalities = {"sentinel2": ["B1", "B2"], "biome": "all"}
    arguments = Namespace(patch_size=8, data_dir=Path("/data/1M"), out_modalities=modalities)
    scaler = {"scale": 65536.0, "growth_factor": 2.0, "growth_interval": 2000}
    others = {"optimizer": optimizer_state(), "epoch": 199, "scaler": scaler, "args": arguments}
    torch.save({"model": state, **others}, path)


def dense_kernel(kernel, side):
    """A sparse kernel (positions, in, out) as (out, in, row, column), value by value."""
    weight = torch.empty(kernel.shape[2], kernel.shape[1], side, side)
    for row, column in product(range(side), repeat=2):
        weight[:, :, row, column] = kernel[column * side + row].T
    return weight


def terramind(path, settings):
    from terratorch.registry import BACKBONE_REGISTRY

    torch.set_float32_matmul_precision("highest")
    name = f"terramind_v1_{settings.get('size', 'base')}"
    modalities = ["S2L2A", "S2L1C", "S1GRD", "S1RTC", "DEM", "RGB"]
    state = jittered(BACKBONE_REGISTRY.build(name, pretrained=False, modalities=modalities))
    torch.save(state | {"decoder.0.norm1.weight": torch.ones(3)}, path)


def copernicus_fm(path, settings):
    from torchgeo.models import copernicusfm_base

    state = jittered(copernicusfm_base())
    torch.save({name: tensor for name, tensor in state.items() if "fc_norm" not in name}, path)
    torch.save({ELEVATION: torch.randn(2048), "Other": torch.randn(2048)}, settings["embeddings"])


def galileo(path, settings):
    from rslearn.models.galileo.single_file_galileo import Encoder

    width, depth, heads = (128, 4, 8) if settings.get("size") == "nano" else (768, 12, 12)
    network = Encoder(embedding_size=width, depth=depth, num_heads=heads, mlp_ratio=4)
    torch.save(jittered(network), path)
