"""Test-time training with multimodal reconstruction, and the workflow that evaluates it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from earthadapt.adaptation.assimilation import Assimilation
    from earthadapt.adaptation.batching import geographic_batches
    from earthadapt.adaptation.local_labels import LocalCorrection
    from earthadapt.adaptation.ttt import adapted
    from earthadapt.api.model import load_model
    from earthadapt.api.study import load_study
    from earthadapt.models.decoder import ModalityDecoder
    from earthadapt.runtime.errors import UserError
    from earthadapt.tiles.modality import Modality

__all__ = [
    "Assimilation",
    "LocalCorrection",
    "Modality",
    "ModalityDecoder",
    "UserError",
    "adapted",
    "geographic_batches",
    "load_model",
    "load_study",
]

# Imported on first use, so that the Snakefile and the light jobs never load torch.
_HOMES = {
    "Assimilation": "earthadapt.adaptation.assimilation",
    "LocalCorrection": "earthadapt.adaptation.local_labels",
    "Modality": "earthadapt.tiles.modality",
    "ModalityDecoder": "earthadapt.models.decoder",
    "adapted": "earthadapt.adaptation.ttt",
    "geographic_batches": "earthadapt.adaptation.batching",
}
# No job's result depends on these, so a plug-in that has such a name keeps its keys.
_UNKEYED_HOMES = {
    "UserError": "earthadapt.runtime.errors",
    "load_model": "earthadapt.api.model",
    "load_study": "earthadapt.api.study",
}


def __getattr__(name: str) -> Any:
    if not (home := (_HOMES | _UNKEYED_HOMES).get(name)):
        raise AttributeError(f"module 'earthadapt' has no attribute {name!r}")
    return getattr(import_module(home), name)


def __dir__() -> list[str]:
    return list(__all__)
