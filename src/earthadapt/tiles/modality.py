"""Modalities, which are the named layers of a tile, and the wavelengths of well-known bands.

`Modality` is part of the public interface. Encoders that take wavelengths get them by band name.
"""

import re
from dataclasses import asdict, dataclass
from math import nan
from typing import Any, Self

MISSING_CLASS = -1
LOGARITHM = "log10(1 + x)"  # what a label on a log scale `encodes`
# In micrometres. Radar has the stand-in values that Clay was trained with.
WAVELENGTHS = {
    "b1": 0.443, "b2": 0.49, "b3": 0.56, "b4": 0.665, "b5": 0.705, "b6": 0.74, "b7": 0.783,
    "b8": 0.842, "b8a": 0.865, "b9": 0.945, "b10": 1.375, "b11": 1.61, "b12": 2.19,
    "blue": 0.49, "green": 0.56, "red": 0.665, "nir": 0.842, "vv": 3.5, "vh": 4.0,
}  # fmt: skip
STAND_IN_SUFFIX = " stand-ins"  # with a space, which no modality's name has
RGB = ("B4", "B3", "B2")
TWELVE_BANDS = ("B1", "B2", "B3", "B4", "B5", "B6", "B7", "B8", "B8A", "B9", "B11", "B12")


@dataclass(frozen=True)
class Modality:
    """A layer to reconstruct. `channels` counts its bands, or its classes if it is categorical."""

    name: str
    channels: int
    per_pixel: bool
    categorical: bool = False

    def __post_init__(self) -> None:
        if self.channels < 1:
            raise ValueError(f"modality {self.name!r} needs at least one channel")


@dataclass(frozen=True)
class StoredModality(Modality):
    """A modality as a tile store describes it. `bands` names its bands or its classes."""

    bands: tuple[str, ...] = ()
    codes: tuple[int, ...] = ()  # of the classes, ascending
    units: str = ""
    encodes: str = ""  # such as "location"; encoded values are never standardised

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        tuples: dict[str, Any] = {name: tuple(fields[name]) for name in ("bands", "codes")}
        return cls(**fields | tuples)


def wavelength_of(band: str) -> float:
    """Return a band's wavelength, or NaN if its name says nothing. B2 and B02 are Sentinel-2's."""
    return WAVELENGTHS.get(re.sub(r"^b0", "b", band.lower()), nan)


def stand_in_key(modality: str) -> str:
    """Return the name of the input that tells an encoder which bands a shift has replaced.

    The input has the shape (tiles, bands), and holds each stand-in's wavelength, or else NaN.
    """
    return modality + STAND_IN_SUFFIX
