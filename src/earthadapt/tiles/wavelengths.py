"""The wavelengths of bands with well-known names, for encoders that are told them."""

import re
from math import nan

# In micrometres. Radar has the stand-in values that Clay was trained with.
WAVELENGTHS = {
    **{"b1": 0.443, "b2": 0.49, "b3": 0.56, "b4": 0.665, "b5": 0.705, "b6": 0.74, "b7": 0.783},
    **{"b8": 0.842, "b8a": 0.865, "b9": 0.945, "b10": 1.375, "b11": 1.61, "b12": 2.19},
    **{"blue": 0.49, "green": 0.56, "red": 0.665, "nir": 0.842, "vv": 3.5, "vh": 4.0},
}
SUFFIX = " stand-ins"  # with a space, which no modality's name has
RGB = ("B4", "B3", "B2")
TWELVE_BANDS = ("B1", "B2", "B3", "B4", "B5", "B6", "B7", "B8", "B8A", "B9", "B11", "B12")


def wavelength_of(band: str) -> float:
    """Return a band's wavelength, or NaN if its name says nothing. B2 and B02 are Sentinel-2's."""
    return WAVELENGTHS.get(re.sub(r"^b0", "b", band.lower()), nan)


def stand_ins_of(modality: str) -> str:
    """The input (tiles, bands) that holds NaN, or the wavelength of a band that a shift put in."""
    return modality + SUFFIX
