"""LoRA adapters: one safetensors file, which names its own rank and scale."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import nn

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.formats import require_known_format, unreadable

FORMAT_VERSION = 1


def with_lora(model: Any, rank: int, alpha: float) -> Any:
    """Add LoRA to the language model's linear layers. The vision tower and head stay frozen."""
    language = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    layers = [n for n, m in model.named_modules() if isinstance(m, nn.Linear) and m in language]
    settings: dict[str, Any] = {"r": rank, "lora_alpha": alpha, "target_modules": layers}
    return get_peft_model(model, LoraConfig(**settings))


def write_adapter(path: Path, model: Any, notes: Mapping[str, Any]) -> None:
    settings = model.peft_config["default"]
    described = {"rank": settings.r, "alpha": settings.lora_alpha, **notes}
    tensors = get_peft_model_state_dict(model, save_embedding_layers=False)
    metadata = {"format_version": str(FORMAT_VERSION), "notes": json.dumps(described)}
    path.write_bytes(save({name: t.contiguous() for name, t in tensors.items()}, metadata))


def adapter_notes(path: Path) -> dict[str, Any]:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        require_known_format(path, "adapter", int(metadata["format_version"]), FORMAT_VERSION)
        return json.loads(metadata["notes"])
    except (OSError, KeyError, ValueError, SafetensorError) as error:
        raise unreadable(path, "adapter", error) from error


def adapted(model: Any, path: Path) -> Any:
    notes, tensors = adapter_notes(path), load_file(path)
    model = with_lora(model, notes["rank"], notes["alpha"])
    wanted = get_peft_model_state_dict(model, save_embedding_layers=False)
    if {n: t.shape for n, t in wanted.items()} != {n: t.shape for n, t in tensors.items()}:
        raise UserError(f"{path}: this adapter was trained on another model.")
    set_peft_model_state_dict(model, tensors)
    return model.merge_and_unload().eval()
