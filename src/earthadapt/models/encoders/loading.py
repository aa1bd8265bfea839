"""Importing makers' networks, and reading, renaming and strictly loading their weights."""

import os
import re
from argparse import Namespace
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path, PurePosixPath
from pickle import UnpicklingError
from types import ModuleType
from typing import Any

import torch
from safetensors.torch import load_file
from timm.layers import resample_abs_pos_embed
from torch import Tensor, nn

from earthadapt.runtime.errors import UserError

REMEDY = "Give the official file under `weights`; if it was downloaded, delete it and run again"
OLD_CUDNN = "TORCH_CUDNN_V8_API_DISABLED"
# Training scripts store their arguments, paths among them. A pure path cannot reach the disk.
PLAIN_OBJECTS: list[Any] = [
    Namespace,
    (PurePosixPath, "pathlib.PosixPath"),
    (PurePosixPath, "pathlib._local.PosixPath"),  # its name in Python 3.13
]


def read_weights(path: Path) -> Mapping[str, Any]:
    """Read tensors and plain containers only."""
    content: Any
    try:
        if path.suffix == ".safetensors":
            content = load_file(path)
        else:
            with torch.serialization.safe_globals(PLAIN_OBJECTS):
                content = torch.load(path, map_location="cpu", weights_only=True)
    except UnpicklingError as error:
        refused = re.search(r"GLOBAL (\S+)", str(error))
        raise UserError(
            f"{path}: weights: not a checkpoint, or one with Python objects, which are never "
            f"loaded{f' (it holds {refused[1]})' if refused else ''}. {REMEDY}."
        ) from error
    except Exception as error:  # a damaged archive fails in many ways
        cause = " ".join(str(error).split())[:100]
        raise UserError(f"{path}: weights: not readable ({cause}). {REMEDY}.") from error
    for wrapper in ("state_dict", "model"):
        if isinstance(content, Mapping) and isinstance(content.get(wrapper), Mapping):
            content = content[wrapper]
    if not isinstance(content, Mapping) or not all(isinstance(name, str) for name in content):
        raise UserError(f"{path}: weights: the file holds no named tensors. {REMEDY}.")
    return content


def load_strictly(
    network: nn.Module,
    found: Mapping[str, Any],
    path: Path,
    what: str,
    spare: tuple[str, ...] | None = (),
) -> None:
    """Load weights that hold every tensor of `network`, and no more for any of its parts.

    Other parts, such as a pretraining decoder, are passed over, and so are the `spare` prefixes.
    With `spare=None`, nothing is.
    """
    wanted = network.state_dict()
    parts = {name.partition(".")[0] for name in wanted}
    faults = {
        "missing": [name for name in wanted if not isinstance(found.get(name), Tensor)],
        "of another shape": [
            name
            for name, tensor in wanted.items()
            if isinstance(found.get(name), Tensor) and found[name].shape != tensor.shape
        ],
        "left over": [
            name
            for name in found
            if name not in wanted
            and (spare is None or (name.partition(".")[0] in parts and not name.startswith(spare)))
        ],
    }
    listed = [
        f"{len(names)} {fault}, such as {names[0]}" for fault, names in faults.items() if names
    ]
    if listed:
        raise UserError(
            f"{path}: weights: these tensors do not fit {what}: {'; '.join(listed)}. {REMEDY}."
        )
    network.load_state_dict({name: found[name] for name in wanted})


def under(found: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {n.removeprefix(prefix): each for n, each in found.items() if n.startswith(prefix)}


def renamed(found: Mapping[str, Any], patterns: Mapping[str, str]) -> dict[str, Any]:
    """Rename the tensors, by replacing each regular expression in turn."""
    names = list(found)
    for pattern, replacement in patterns.items():
        names = [re.sub(pattern, replacement, name) for name in names]
    return dict(zip(names, found.values(), strict=True))


def resize_positions(network: Any, side: int) -> None:
    """Resize the positions to `side` patches. Call it after loading, which checks the shape."""
    positions = resample_abs_pos_embed(network.pos_embed.detach(), [side, side])
    network.pos_embed = nn.Parameter(positions.contiguous(), network.pos_embed.requires_grad)


def backbone_module(name: str) -> ModuleType:
    os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")
    # Importing terratorch changes both of these for the whole process.
    precision, old_cudnn = torch.get_float32_matmul_precision(), OLD_CUDNN in os.environ
    module = import_module(f"terratorch.models.backbones.{name}")
    torch.set_float32_matmul_precision(precision)
    if not old_cudnn:
        os.environ.pop(OLD_CUDNN, None)
    return module
