"""Which of the data's bands stands for which of a network's. Planning may import this: no torch."""

from collections.abc import Mapping, Sequence

import numpy as np

from earthadapt.runtime.errors import UserError
from earthadapt.tiles.modality import wavelength_of


def wavelengths_of(bands: Sequence[str], given: Mapping[str, float], required: bool) -> np.ndarray:
    """Return the bands' wavelengths in micrometres. Unless `required`, all or none may be NaN."""
    found = np.array([given.get(band, wavelength_of(band)) for band in bands])
    unknown = [band for band, each in zip(bands, found, strict=True) if np.isnan(each)]
    if unknown and (required or len(unknown) < len(bands)):
        raise UserError(
            f"wavelengths: the encoder knows none for {', '.join(unknown)}. Give them in "
            f"micrometres, as in wavelengths: {{{unknown[0]}: 0.665}}, or choose other `bands`."
        )
    return found


def distances(wavelengths: np.ndarray, expected: Sequence[str]) -> np.ndarray:
    """Return the differences in wavelength, as (the network's bands, the data's)."""
    return np.abs(np.array([wavelength_of(band) for band in expected])[:, None] - wavelengths)


def matching(wavelengths: np.ndarray, expected: Sequence[str]) -> np.ndarray:
    """Return weights (the network's bands, the data's): the nearest, or else dealt in turn."""
    if np.isfinite(wavelengths).all():
        return np.eye(len(wavelengths))[distances(wavelengths, expected).argmin(axis=1)]
    shares = np.zeros((len(expected), len(wavelengths)))
    turns = np.arange(max(shares.shape))
    shares[turns % len(expected), turns % len(wavelengths)] = 1
    return shares / shares.sum(axis=1, keepdims=True)
