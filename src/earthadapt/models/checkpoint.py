"""Checkpoints: safetensors files that describe their own model."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import isclose
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from earthadapt.models.encoders.base import Weights
from earthadapt.models.model import TaskModel
from earthadapt.models.spec import ModelSpec
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.formats import require_known_format, unreadable

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Checkpoint:
    """A trained model. `tensors` has the prefixes `encoder`, `head` and `decoder`."""

    spec: ModelSpec
    tensors: Mapping[str, Tensor]
    notes: dict[str, Any]

    @cached_property
    def digest(self) -> str:
        """A hash of the weights alone, so that an exact repeat of a run has the same one."""
        digest = hashlib.sha256()
        for name in sorted(self.tensors):
            digest.update(name.encode())
            digest.update(self.tensors[name].reshape(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def part(self, prefix: str) -> dict[str, Tensor]:
        return {
            name.removeprefix(f"{prefix}."): tensor
            for name, tensor in self.tensors.items()
            if name.startswith(f"{prefix}.")
        }

    def model(self, weights: Weights) -> TaskModel:
        """Rebuild the model. A probe's encoder comes from `weights` or from the seed."""
        model = TaskModel(self.spec, weights)
        model.head.load_state_dict(self.part("head"))
        if self.part("encoder"):
            model.encoder.load_state_dict(self.part("encoder"))
        elif not isclose(fingerprint(model.encoder), self.notes["frozen_encoder"], rel_tol=1e-6):
            raise UserError(
                "the frozen encoder is not the one that this linear probe was trained on: its "
                "weights or a library changed. Delete the probe's checkpoint and run again."
            )
        return model.eval()

    def write(self, path: Path) -> None:
        metadata = {
            "format_version": str(FORMAT_VERSION),
            "spec": json.dumps(self.spec.to_json()),
            "notes": json.dumps(self.notes),
            "digest": self.digest,
        }
        path.touch()
        mode = path.stat().st_mode
        save_file({name: t.contiguous() for name, t in self.tensors.items()}, path, metadata)
        path.chmod(mode)  # safetensors makes its files private, whatever the umask

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                version = int(metadata["format_version"])
                require_known_format(path, "checkpoint", version, FORMAT_VERSION)
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (OSError, KeyError, SafetensorError) as error:
            raise unreadable(path, "checkpoint", error) from error
        spec = ModelSpec.from_json(json.loads(metadata["spec"]))
        checkpoint = cls(spec, tensors, json.loads(metadata["notes"]))
        if metadata.get("digest", checkpoint.digest) != checkpoint.digest:
            raise unreadable(path, "checkpoint", "its weights are not those that were written")
        return checkpoint


def fingerprint(module: nn.Module) -> float:
    """Sum the weights. A hash will not do: a seeded start differs in its last bits by processor."""
    return sum(p.detach().abs().sum(dtype=torch.float64).item() for p in module.parameters())
