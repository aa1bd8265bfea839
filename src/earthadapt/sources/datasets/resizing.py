"""Bringing a whole chip to the tile size."""

import numpy as np
from PIL import Image


def resized_image(values: np.ndarray, size: int) -> np.ndarray:
    """Bilinear, with antialiasing. A pixel is NaN if most of what it covers is."""
    values = values.astype(np.float32, copy=False)
    if values.shape[1:] == (size, size):
        return values
    return np.stack([_resized_band(band, size) for band in values])


def resized_mask(codes: np.ndarray, size: int) -> np.ndarray:
    """Each pixel takes the code at its centre."""
    rows, columns = ((2 * np.arange(size) + 1) * length // (2 * size) for length in codes.shape)
    return codes[np.ix_(rows, columns)]


def _resized_band(band: np.ndarray, size: int) -> np.ndarray:
    valid = ~np.isnan(band)
    if valid.all():
        return _bilinear(band, size)
    weight = _bilinear(valid.astype(np.float32), size)
    return _bilinear(np.nan_to_num(band), size) / np.where(weight >= 0.5, weight, np.nan)


def _bilinear(band: np.ndarray, size: int) -> np.ndarray:
    return np.asarray(Image.fromarray(band).resize((size, size), Image.Resampling.BILINEAR))
