"""From a tile's columns, with gaps, to a complete row of the regression that corrects it."""

import torch
from torch import Tensor

LEAST_SPREAD = 0.1  # keeps a column that hardly varies, such as a rare class, from being blown up
LANDMARKS, KERNEL_WEIGHT = 256, 10
SHRINKAGE = 0.01  # of the covariance that fills gaps


class TileDesign:
    """Standardises the columns, fills their gaps, and adds the tile's likeness to some others."""

    def __init__(self, columns: Tensor) -> None:
        """Learn from the labelled tiles' columns, (tiles, columns) with NaN."""
        columns = columns.double()
        self._mean = columns.nanmean(dim=0).nan_to_num(0)
        variance = (columns - self._mean).square().nanmean(dim=0).nan_to_num(0)
        self._spread = (variance + LEAST_SPREAD**2).sqrt()
        scores = ((columns - self._mean) / self._spread).nan_to_num(0)
        self._range = scores.amin(dim=0), scores.amax(dim=0)
        covariance = scores.T @ scores / len(scores) + SHRINKAGE * torch.eye(scores.shape[1])
        self._precision = torch.linalg.inv(covariance)
        chosen = torch.linspace(0, len(columns) - 1, min(LANDMARKS, len(columns))).long()
        self._landmarks = self._scores(columns[chosen])
        distances = torch.cdist(self._landmarks, self._landmarks).square()
        self._width = distances.median().clamp(min=LEAST_SPREAD**2)
        # With this, a ridge on the likenesses is a kernel ridge regression (Nyström's method).
        values, vectors = torch.linalg.eigh((-distances / self._width).exp())
        self._whitening = KERNEL_WEIGHT * vectors / values.clamp(min=1e-6).sqrt()

    def __call__(self, columns: Tensor) -> Tensor:
        scores = self._scores(columns.double())
        likeness = (-torch.cdist(scores, self._landmarks).square() / self._width).exp()
        return torch.cat([scores, likeness @ self._whitening, torch.ones(len(scores), 1)], dim=1)

    def _scores(self, columns: Tensor) -> Tensor:
        """A gap gets its expected value given the rest. No score leaves the labelled range."""
        absent = columns.isnan()
        scores = ((columns - self._mean) / self._spread).clamp(*self._range).nan_to_num(0)
        patterns, pattern_of = absent.unique(dim=0, return_inverse=True)
        for number, gaps in enumerate(patterns):
            if gaps.any():
                rows, precision = (pattern_of == number).nonzero()[:, 0], self._precision[gaps]
                expected = torch.linalg.solve(precision[:, gaps], -precision @ scores[rows].T)
                scores[rows[:, None], gaps] = expected.T
        return scores
