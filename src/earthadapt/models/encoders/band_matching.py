"""Which of the data's bands stands for which of a network's. Planning may import this: no torch."""

from collections.abc import Mapping, Sequence

import numpy as np

from earthadapt.runtime.errors import UserError
from earthadapt.tiles.wavelengths import wavelength_of

RGB = ("B4", "B3", "B2")
TWELVE_BANDS = ("B1", "B2", "B3", "B4", "B5", "B6", "B7", "B8", "B8A", "B9", "B11", "B12")


def wavelengths_of(bands: Sequence[str], given: Mapping[str, float], required: bool) -> np.ndarray:
    """In micrometres. Unless they are `required`, all may be NaN, but never only some."""
    found = np.array([given.get(band, wavelength_of(band)) for band in bands])
    unknown = [band for band, each in zip(bands, found, strict=True) if np.isnan(each)]
    if unknown and (required or len(unknown) < len(bands)):
        raise UserError(
            f"wavelengths: the encoder knows none for {', '.join(unknown)}. Give them in "
            f"micrometres, as in wavelengths: {{{unknown[0]}: 0.665}}, or choose other `bands`."
        )
    return found


def distances(wavelengths: np.ndarray, expected: Sequence[str]) -> np.ndarray:
    """(the network's bands, the data's)"""
    return np.abs(np.array([wavelength_of(band) for band in expected])[:, None] - wavelengths)


def matching(wavelengths: np.ndarray, expected: Sequence[str]) -> np.ndarray:
    """(the network's bands, the data's): each takes the nearest, or else they are dealt in turn."""
    if np.isfinite(wavelengths).all():
        return np.eye(len(wavelengths))[distances(wavelengths, expected).argmin(axis=1)]
    shares = np.zeros((len(expected), len(wavelengths)))
    turns = np.arange(max(shares.shape))
    shares[turns % len(expected), turns % len(wavelengths)] = 1
    return shares / shares.sum(axis=1, keepdims=True)
