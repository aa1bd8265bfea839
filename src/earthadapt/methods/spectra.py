"""Finding a spectrum among a modality's bands, and reducing it to principal components.

Hundreds of nearly equal bands would crowd out every other feature of `forest`. So they are replaced
by the components of the standardised spectrum and of its Savitzky-Golay first derivative, which
shows absorption features whatever the brightness.
"""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from scipy.linalg import svd
from scipy.ndimage import correlate1d

from earthadapt.methods.interface import Arrays

MIN_BANDS = 40
MIN_ROWS = 5
MIN_NEIGHBOUR_CORRELATION = 0.95  # as a median; a series of dates has less
MAX_COMPONENTS = 100
# Savitzky and Golay's first derivative over 11 bands, up to a factor. For a parabola it is a ramp.
DERIVATIVE = np.arange(-5.0, 6.0)


def numbered_bands(bands: Sequence[str]) -> np.ndarray:
    """Return the indices of the most bands that are named alike, as wl_400 is, by their number.

    With fewer than `MIN_BANDS`, there are none.
    """
    by_stem = defaultdict(list)
    for index, band in enumerate(bands):
        if match := re.fullmatch(r"(.*?)(\d+(?:[.,]\d+)?)(\D*)", band):
            by_stem[match[1], match[3]].append((float(match[2].replace(",", ".")), index))
    runs = [sorted(run) for run in by_stem.values() if len(run) >= MIN_BANDS]
    return np.array([index for _, index in max(runs, key=len)] if runs else [], dtype=int)


def fit_components(values: np.ndarray, bands: np.ndarray) -> Arrays:
    """Return the arrays for `components`, or none if those `bands` of (rows, bands) are rough."""
    spectra = _fill_gaps(values[:, bands])
    spectra = spectra[np.isfinite(spectra[:, 0])]
    if len(spectra) < MIN_ROWS:
        return {}
    mean = spectra.mean(axis=0)
    spectra -= mean
    gains = _inverse_std(spectra)
    standardised = spectra * gains
    correlations = (standardised[:, 1:] * standardised[:, :-1]).mean(axis=0)
    if np.median(correlations) < MIN_NEIGHBOUR_CORRELATION:
        return {}
    slopes = correlate1d(spectra, DERIVATIVE, axis=1, mode="constant")
    slope_gains = _inverse_std(slopes)
    slope_gains[:5] = slope_gains[-5:] = 0  # where the window reaches past an end
    _, lengths, axes = svd(np.hstack([standardised, slopes * slope_gains]), full_matrices=False)
    axes = axes[lengths > 1e-6 * lengths[0]][:MAX_COMPONENTS]
    axes *= np.sign(axes[np.arange(len(axes)), np.abs(axes).argmax(axis=1)])[:, None]
    of_values, of_slopes = np.hsplit(axes, 2)
    # The derivative is linear, so its transpose folds it into one projection.
    of_slopes = correlate1d(of_slopes * slope_gains, DERIVATIVE[::-1], axis=1, mode="constant")
    return {"bands": bands, "mean": mean, "projection": (of_values * gains + of_slopes).T}


def components(fitted: Arrays, values: np.ndarray) -> np.ndarray:
    """Turn (rows, all bands) into (rows, components). A row without a spectrum gets NaN."""
    return (_fill_gaps(values[:, fitted["bands"]]) - fitted["mean"]) @ fitted["projection"]


def _fill_gaps(spectra: np.ndarray) -> np.ndarray:
    """Interpolate each spectrum's missing bands from its own others, if it has at least half."""
    spectra = spectra.astype(np.float64)
    known = np.isfinite(spectra)
    shares = known.mean(axis=1)
    spectra[shares < 0.5] = np.nan
    steps = np.arange(spectra.shape[1])
    for row in np.flatnonzero((shares >= 0.5) & (shares < 1)):
        spectra[row] = np.interp(steps, steps[known[row]], spectra[row, known[row]])
    return spectra


def _inverse_std(centred: np.ndarray) -> np.ndarray:
    std = centred.std(axis=0)
    return np.divide(1, std, out=np.zeros(len(std)), where=std > 1e-9 * std.max())
