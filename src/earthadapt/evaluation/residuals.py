"""Residuals of a map's labelled pixels, summed in narrow bins of the label."""

import numpy as np


def bin_width(label_std: float) -> float:
    """A power of ten, so that round edges chosen later fall between bins."""
    return float(10 ** np.floor(np.log10(label_std / 2)))


class ResidualBins:
    def __init__(self, width: float) -> None:
        self._width = width
        self._sums: dict[int, np.ndarray] = {}

    def add(self, labels: np.ndarray, predictions: np.ndarray) -> None:
        labelled = np.isfinite(labels)
        truth = labels[labelled].astype(np.float64)
        residuals = predictions[labelled] - truth
        bins, members = np.unique(np.floor(truth / self._width), return_inverse=True)
        sums = [np.bincount(members, residuals**power, len(bins)) for power in (0, 1, 2)]
        for number, row in zip(bins, np.transpose(sums), strict=True):
            self._sums[int(number)] = self._sums.get(int(number), 0) + row

    def rows(self) -> list[list[float]]:
        """Each bin's centre, its count, and the sums of its residuals and of their squares."""
        return [
            [float(f"{value:.7g}") for value in ((number + 0.5) * self._width, *sums)]
            for number, sums in sorted(self._sums.items())
        ]
