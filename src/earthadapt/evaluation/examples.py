"""A few test tiles with their reconstructions, stored so that figures need no model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from earthadapt.runtime.formats import read_archive, write_archive
from earthadapt.tiles.modality import StoredModality

FORMAT, FORMAT_VERSION = "examples file", 1


@dataclass(frozen=True)
class ExampleTiles:
    """Tiles in source units, or as class positions, with at most three bands."""

    rows: np.ndarray
    modalities: list[StoredModality]
    observed: dict[str, np.ndarray]
    reconstructed: dict[str, np.ndarray]

    def write(self, path: Path) -> None:
        header = {"modalities": [modality.to_json() for modality in self.modalities]}
        arrays = (
            {"rows": self.rows}
            | {f"observed.{name}": values for name, values in self.observed.items()}
            | {f"reconstructed.{name}": values for name, values in self.reconstructed.items()}
        )
        write_archive(path, FORMAT, FORMAT_VERSION, header, arrays)

    @classmethod
    def read(cls, path: Path) -> Self:
        header, arrays = read_archive(path, FORMAT, FORMAT_VERSION)
        modalities = [StoredModality.from_json(fields) for fields in header["modalities"]]
        observed, reconstructed = (
            {modality.name: arrays[f"{part}.{modality.name}"] for modality in modalities}
            for part in ("observed", "reconstructed")
        )
        return cls(arrays["rows"], modalities, observed, reconstructed)
