"""Test-time training with multimodal reconstruction, and the workflow that evaluates it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from earthadapt.adaptation.assimilation import Assimilation
    from earthadapt.adaptation.batching import geographic_batches
    from earthadapt.adaptation.ttt import adapted
    from earthadapt.models.decoder import ModalityDecoder
    from earthadapt.tiles.modality import Modality

__all__ = ["Assimilation", "Modality", "ModalityDecoder", "adapted", "geographic_batches"]

# Imported on first use, so that the Snakefile and the light jobs never load torch.
_HOMES = {
    "Assimilation": "earthadapt.adaptation.assimilation",
    "Modality": "earthadapt.tiles.modality",
    "ModalityDecoder": "earthadapt.models.decoder",
    "adapted": "earthadapt.adaptation.ttt",
    "geographic_batches": "earthadapt.adaptation.batching",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'earthadapt' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
