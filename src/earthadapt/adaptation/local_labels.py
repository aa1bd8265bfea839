"""Correcting any model's predictions in a new region, from a few labels of that region.

The model's errors at the labelled tiles are interpolated by a Gaussian process, in closed form:

1. Probabilities are tempered, so that one label can overturn a confident mistake.
2. Two tiles' errors are alike if their features, predictions or positions are.
3. The process is fitted with several amplitudes, from none to ten times the noise. They are
   averaged by how well each predicts the labels when those are left out in turn. So labels that
   say nothing of each other change little.

Every scale comes from the labelled tiles, so a tile's result does not depend on the other new ones.
"""

from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import pdist
from scipy.special import softmax

from earthadapt.adaptation.gaussian_process import Kernel, Term
from earthadapt.runtime.errors import unknown_name_message
from earthadapt.tiles.geography import unit_vectors

MIN_LABELS, MAX_LABELS = 3, 2000
LINKS = ("identity", "softmax", "sigmoid")
AMPLITUDES = np.array([0, 0.1, 0.3, 1, 3, 10])  # as variances, where the noise has 1
# The terms' weights. The blocks of features share a weight of 1.
CONSTANT_WEIGHT, PREDICTION_WEIGHT, POSITION_WEIGHT = 0.05, 0.2, 1
# The terms' length scales, as shares of the median distance between labelled tiles.
FEATURE_SCALE, POSITION_SCALE = 0.7, 0.35
MAX_Z_SCORE = 4
TEMPERATURE = 2
MIN_SHARE_KEPT = 0.01  # of a tempered probability, so that no class becomes impossible

Features = Any  # an array of (tiles, features), or several such blocks


class _Scaler(NamedTuple):
    """How the inputs of one of the kernel's terms are centred, and divided by its length scale."""

    reads: Literal["features", "predictions", "positions"]
    centre: np.ndarray
    gain: np.ndarray  # 0 for a feature that does not vary among the labelled tiles
    length: float = 1

    @classmethod
    def fit(cls, reads: Any, values: np.ndarray) -> Self:
        known = np.ma.masked_invalid(values.astype(np.float64))
        centre, std = known.mean(axis=0).filled(0), known.std(axis=0).filled(0)
        inverse_std = np.divide(1, std, out=0 * std, where=std > 1e-6 * np.abs(centre))
        scaler = cls(reads, centre, inverse_std if reads == "features" else np.ones(len(std)))
        distances = pdist(scaler.scale(values))
        median = float(np.median(distances[distances > 0])) if distances.any() else 1
        length = median * (POSITION_SCALE if reads == "positions" else FEATURE_SCALE)
        return scaler._replace(length=length)

    def scale(self, values: np.ndarray) -> np.ndarray:
        scaled = (values - self.centre) * self.gain
        if self.reads == "features":
            scaled[np.isnan(scaled)] = 0
            scaled.clip(-MAX_Z_SCORE, MAX_Z_SCORE, out=scaled)
        return scaled / self.length


class LocalCorrection:
    """A correction of a model's predictions, fitted to a few labelled tiles. Call it on new ones.

    `predictions` and `labels` are (tiles,) or (tiles, outputs). With the `link` "softmax" or
    "sigmoid", they are probabilities, and one-hot or 0 and 1. `features` are (tiles, features) in
    any units, with NaN for no data, or a list of such blocks, which then weigh equally. Positions
    are in degrees, and optional. With fewer than 3 labels, predictions stay as they are.

    `leave_one_out` holds each labelled tile's prediction, as corrected by the others.
    """

    def __init__(
        self,
        predictions: ArrayLike,
        labels: ArrayLike,
        features: Features,
        lon: ArrayLike | None = None,
        lat: ArrayLike | None = None,
        link: str = "identity",
    ) -> None:
        if link not in LINKS:
            raise ValueError(unknown_name_message("link", link, LINKS))
        predictions, labels = np.asarray(predictions, float), np.asarray(labels, float)
        if predictions.shape != labels.shape or not np.isfinite([predictions, labels]).all():
            raise ValueError(
                "predictions and labels must be finite, and of one shape. They are "
                f"{predictions.shape} and {labels.shape}"
            )
        if len(labels) > MAX_LABELS:
            raise ValueError(f"there are {len(labels):,} labels, and the limit is {MAX_LABELS:,}")
        self._link = link
        self._scalers: list[_Scaler] = []
        self.leave_one_out, self.leave_one_out_spread = predictions, np.ones(len(labels))
        if len(labels) < MIN_LABELS:
            return
        self._has_positions = lon is not None and bool(np.isfinite(np.array([lon, lat])).all())
        tempered = self._temper(predictions)
        blocks = self._blocks(tempered, features, lon, lat)
        count = len(blocks) - 1 - self._has_positions
        roles = [("features", 1 / count) for _ in range(count)]
        roles += [("predictions", PREDICTION_WEIGHT), ("positions", POSITION_WEIGHT)]
        self._scalers = [_Scaler.fit(role[0], b) for role, b in zip(roles, blocks, strict=False)]
        scaled = self._scale(blocks)
        terms = [
            Term(weight, values, is_exponential=reads == "positions")
            for (reads, weight), values in zip(roles, scaled, strict=False)
        ]
        self._kernel = Kernel(terms, CONSTANT_WEIGHT)
        kernel = self._kernel.matrix(scaled)
        corrections = self._fit(kernel, labels.reshape(tempered.shape) - tempered)
        self.leave_one_out = self._apply(tempered, corrections).reshape(predictions.shape)

    def _fit(self, kernel: np.ndarray, errors: np.ndarray) -> np.ndarray:
        """Fit each amplitude, and average them. Return the labelled tiles' left-out corrections."""
        values, vectors = np.linalg.eigh(kernel)
        # By amplitude, the eigenvalues of the inverse of the labels' covariance, and its diagonal.
        inverse = 1 / (1 + np.outer(AMPLITUDES, values.clip(min=0)))
        diagonal = inverse @ (vectors**2).T
        duals = vectors @ (inverse[..., None] * (vectors.T @ errors))
        left_out = duals / diagonal[..., None]  # (amplitudes, labels, outputs), of the errors
        squares = (left_out**2).sum(axis=2)
        totals = squares.sum(axis=1, keepdims=True)
        weights = _weigh(totals, len(errors))[:, 0]
        self._duals = np.tensordot(weights * AMPLITUDES, duals, axes=1).astype(np.float32)
        self._prior_variance = 1 + weights @ AMPLITUDES * kernel.diagonal().mean()
        self._whitening = (vectors * np.sqrt(weights * AMPLITUDES**2 @ inverse)).astype(np.float32)
        self.leave_one_out_spread = np.sqrt(weights @ (1 / diagonal) / self._prior_variance)
        # A tile's own error has no part in the weights that correct it.
        without_own = _weigh(totals - squares, len(errors) - 1)
        return errors - (without_own[..., None] * left_out).sum(axis=0)

    def __call__(
        self,
        predictions: ArrayLike,
        features: Features,
        lon: ArrayLike | None = None,
        lat: ArrayLike | None = None,
    ) -> np.ndarray:
        """Return the corrected predictions. Give features and positions as for the labels."""
        return self.with_spread(predictions, features, lon, lat)[0]

    def with_spread(
        self,
        predictions: ArrayLike,
        features: Features,
        lon: ArrayLike | None = None,
        lat: ArrayLike | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the corrected predictions, and the share of each tile's uncertainty that is left.

        That share is a ratio of standard deviations. It is 1 for a tile unlike all labelled ones.
        """
        predictions = np.asarray(predictions, float)
        if not (self._scalers and len(predictions)):
            return predictions, np.ones(len(predictions))
        tempered = self._temper(predictions)
        blocks = self._blocks(tempered, features, lon, lat)
        if [block.shape[1] for block in blocks] != [len(scaler.centre) for scaler in self._scalers]:
            raise ValueError("the predictions and features must have the labelled tiles' columns")
        corrections, explained = np.empty(tempered.shape), np.empty(len(tempered))
        for rows, kernel in self._kernel.blocks(self._scale(blocks)):
            corrections[rows] = kernel @ self._duals
            whitened = kernel @ self._whitening
            explained[rows] = np.einsum("ij,ij->i", whitened, whitened)
        variance = np.maximum(self._prior_variance - explained, 1)
        corrected = self._apply(tempered, corrections).reshape(predictions.shape)
        return corrected, np.sqrt(variance / self._prior_variance)

    def _blocks(
        self, tempered: np.ndarray, features: Features, lon: ArrayLike | None, lat: ArrayLike | None
    ) -> list[np.ndarray]:
        """Return what each term reads: the blocks of features, the predictions, any positions."""
        is_list = isinstance(features, list | tuple) and all(np.ndim(b) == 2 for b in features)
        blocks = [np.asarray(block) for block in (features if is_list else [features])]
        if any(block.ndim != 2 or len(block) != len(tempered) for block in blocks):
            raise ValueError("features must be (tiles, features), with a row for each prediction")
        if not self._has_positions:
            return [*blocks, tempered]
        if lon is None or not np.isfinite(positions := np.array([lon, lat], float)).all():
            raise ValueError("the labelled tiles have positions, so the new ones need them too")
        return [*blocks, tempered, unit_vectors(*positions)]

    def _scale(self, blocks: list[np.ndarray]) -> list[np.ndarray]:
        return [scaler.scale(block) for scaler, block in zip(self._scalers, blocks, strict=True)]

    def _temper(self, predictions: np.ndarray, exponent: float = 1 / TEMPERATURE) -> np.ndarray:
        """Return (tiles, outputs), with the odds of probabilities raised to this power."""
        values = predictions.reshape(len(predictions), -1)
        if self._link == "identity":
            return values
        values = values.clip(0, 1)
        powers = values**exponent
        if self._link == "softmax":
            return powers / powers.sum(axis=1, keepdims=True)
        return powers / (powers + (1 - values) ** exponent)

    def _apply(self, tempered: np.ndarray, corrections: np.ndarray) -> np.ndarray:
        if self._link == "identity":
            return tempered + corrections
        low, high = MIN_SHARE_KEPT * tempered, 1 - MIN_SHARE_KEPT * (1 - tempered)
        return self._temper((tempered + corrections).clip(low, high), TEMPERATURE)


def _weigh(squared_errors: np.ndarray, count: int) -> np.ndarray:
    """Return the amplitudes' weights along the first axis, from sums of `count` left-out errors.

    They are a Gaussian likelihood times a prior that favours small amplitudes.
    """
    log_likelihood = -count / 2 * np.log(np.maximum(squared_errors, np.finfo(float).tiny))
    return softmax(log_likelihood - np.log1p(AMPLITUDES)[:, None], axis=0)
