"""Matching the data's bands to those that a pretrained network expects, by wavelength.

Planning checks a study's wavelengths with this module, so it must not import torch.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from earthadapt.runtime.errors import UserError
from earthadapt.tiles.modality import wavelength_of


def look_up_wavelengths(
    bands: Sequence[str], known: Mapping[str, float], required: bool
) -> np.ndarray:
    """Return the bands' wavelengths in micrometres, from `known` or else from their names.

    An unknown one is an error, unless all are unknown and not `required`: then all are NaN.
    """
    wavelengths = np.array([known.get(band, wavelength_of(band)) for band in bands])
    unknown = [band for band, value in zip(bands, wavelengths, strict=True) if np.isnan(value)]
    if unknown and (required or len(unknown) < len(bands)):
        raise UserError(
            f"wavelengths: the encoder knows none for {', '.join(unknown)}. Give them in "
            f"micrometres, as in wavelengths: {{{unknown[0]}: 0.665}}, or choose other `bands`."
        )
    return wavelengths


def wavelength_distances(wavelengths: np.ndarray, network_bands: Sequence[str]) -> np.ndarray:
    """Return the absolute differences in wavelength, of shape (network bands, data bands)."""
    return np.abs(np.array([wavelength_of(band) for band in network_bands])[:, None] - wavelengths)


def matching_weights(wavelengths: np.ndarray, network_bands: Sequence[str]) -> np.ndarray:
    """Return the weights, of shape (network bands, data bands), that map the data to the network.

    Each network band takes the nearest data band. Without wavelengths, bands are paired
    round-robin, and several that meet in one network band are averaged.
    """
    if np.isfinite(wavelengths).all():
        nearest = wavelength_distances(wavelengths, network_bands).argmin(axis=1)
        return np.eye(len(wavelengths))[nearest]
    weights = np.zeros((len(network_bands), len(wavelengths)))
    steps = np.arange(max(weights.shape))
    weights[steps % len(network_bands), steps % len(wavelengths)] = 1
    return weights / weights.sum(axis=1, keepdims=True)
