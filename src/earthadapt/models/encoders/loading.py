"""Loading published weights into a network: reading them safely, renaming them, and checking them.

A file that does not fit the network exactly is refused, so no layer stays random unnoticed.
"""

import os
import re
from argparse import Namespace
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path, PurePosixPath
from pickle import UnpicklingError
from types import ModuleType
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from earthadapt.models.encoders.base import Weights
from earthadapt.runtime.errors import UserError

StateDict = Mapping[str, Any]

REMEDY = "Give the official file under `weights`; if it was downloaded, delete it and run again"
CUDNN_VARIABLE = "TORCH_CUDNN_V8_API_DISABLED"
# Training scripts store their arguments, paths among them. A pure path cannot reach the disk.
SAFE_GLOBALS: list[Any] = [
    Namespace,
    (PurePosixPath, "pathlib.PosixPath"),
    (PurePosixPath, "pathlib._local.PosixPath"),  # its name in Python 3.13
]


def load_pretrained(
    network: nn.Module,
    weights: Weights,
    network_name: str,
    convert: Callable[[StateDict], StateDict] = dict,
    unused: tuple[str, ...] | None = (),
) -> None:
    """Load the file `weights["weights"]`, if there is one, into `network`.

    `convert` turns the file's state dict into the network's layout. It must then hold every
    tensor of the network. Further tensors are allowed in top-level modules that the network lacks,
    such as a pretraining decoder, and under the prefixes in `unused`. `unused=None` allows none.
    """
    if not (path := weights.get("weights")):
        return
    state = convert(read_weights(path))
    expected = network.state_dict()
    shapes = {name: value.shape for name, value in state.items() if isinstance(value, Tensor)}
    extra = [name for name in state if name not in expected]
    if unused is not None:
        modules = {name.partition(".")[0] for name in expected}
        extra = [n for n in extra if n.partition(".")[0] in modules and not n.startswith(unused)]
    mismatches = {
        "missing": [name for name in expected if name not in shapes],
        "of another shape": [n for n in expected if n in shapes and shapes[n] != expected[n].shape],
        "left over": extra,
    }
    errors = [f"{len(keys)} {kind}, such as {keys[0]}" for kind, keys in mismatches.items() if keys]
    if errors:
        raise UserError(
            f"{path}: weights: these tensors do not fit {network_name}: {'; '.join(errors)}. "
            f"{REMEDY}."
        )
    network.load_state_dict({name: state[name] for name in expected})


def read_weights(path: Path) -> StateDict:
    """Read a state dict from a safetensors or torch file, without running any pickled code."""
    content: Any
    try:
        if path.suffix == ".safetensors":
            content = load_file(path)
        else:
            with torch.serialization.safe_globals(SAFE_GLOBALS):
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


def strip_prefix(state: StateDict, prefix: str) -> dict[str, Any]:
    """Keep only the tensors whose names begin with `prefix`, and remove it from their names."""
    return {n.removeprefix(prefix): tensor for n, tensor in state.items() if n.startswith(prefix)}


def rename_tensors(state: StateDict, patterns: Mapping[str, Any]) -> dict[str, Any]:
    """Rename the tensors, by applying `re.sub` for each pattern and replacement in turn."""
    names = list(state)
    for pattern, replacement in patterns.items():
        names = [re.sub(pattern, replacement, name) for name in names]
    return dict(zip(names, state.values(), strict=True))


def import_terratorch_backbone(name: str) -> ModuleType:
    """Import `terratorch.models.backbones.NAME`, and undo the import's changes to the process."""
    os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")
    precision = torch.get_float32_matmul_precision()
    had_variable = CUDNN_VARIABLE in os.environ
    module = import_module(f"terratorch.models.backbones.{name}")
    torch.set_float32_matmul_precision(precision)
    if not had_variable:
        os.environ.pop(CUDNN_VARIABLE, None)
    return module
