"""The kernel of a Gaussian process, between any rows and the labelled ones that anchor it.

`local_labels` and `methods.kriging` each fit such a process in their own way. A prediction is the
kernel times the fitted dual weights.
"""

from collections.abc import Iterator, Sequence

import numpy as np

VALUES_PER_BLOCK = 100_000  # of the kernel, which then stay in the processor's cache


class Term:
    """`variance` times exp(-d²), or times exp(-d) if it `is_exponential`, at the distance d.

    `anchors`, of shape (anchors, dimensions), are already divided by the length scale. Distances
    are computed in their precision.
    """

    def __init__(self, variance: float, anchors: np.ndarray, is_exponential: bool) -> None:
        self.variance, self.is_exponential = np.float32(variance), is_exponential
        # With these two more dimensions, one matrix product gives minus the squared distances.
        norms = (anchors**2).sum(axis=1)
        self._anchors = np.vstack([2 * anchors.T, -norms, -np.ones_like(norms)])

    def __len__(self) -> int:
        return self._anchors.shape[1]

    def augment(self, rows: np.ndarray) -> np.ndarray:
        """Return the rows, which are scaled like the anchors, as `correlations` takes them."""
        augmented = np.ones((len(rows), len(self._anchors)), self._anchors.dtype)
        augmented[:, :-2] = rows
        augmented[:, -1] = np.einsum("ij,ij->i", rows, rows)
        return augmented

    def correlations(self, augmented: np.ndarray) -> np.ndarray:
        """Return the term without its variance, as (rows, anchors) in single precision."""
        values = (augmented @ self._anchors).astype(np.float32, copy=False)
        if self.is_exponential:
            np.negative(np.sqrt(np.abs(values, out=values), out=values), out=values)
        return np.exp(values, out=values)


class Kernel:
    """A sum of terms with the same anchors. Its methods take one array of rows for each term."""

    def __init__(self, terms: Sequence[Term], constant: float = 0) -> None:
        self._terms, self._constant = terms, constant
        self.variance = constant + sum(float(term.variance) for term in terms)

    def blocks(self, inputs: Sequence[np.ndarray]) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield some rows at a time, with their kernel of shape (rows, anchors)."""
        augmented = [term.augment(rows) for term, rows in zip(self._terms, inputs, strict=True)]
        for rows in self._slices(len(inputs[0])):
            kernel, *others = (
                term.variance * term.correlations(values[rows])
                for term, values in zip(self._terms, augmented, strict=True)
            )
            for values in (*others, self._constant):
                kernel += values
            yield rows, kernel

    def matrix(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        """Return the whole kernel, of shape (rows, anchors), in double precision."""
        return np.vstack([block for _, block in self.blocks(inputs)], dtype=np.float64)

    def times(self, inputs: Sequence[np.ndarray], duals: np.ndarray) -> np.ndarray:
        """Return the kernel times `duals`, of shape (anchors, outputs), without adding it up."""
        products = np.tile(self._constant * duals.sum(axis=0), (len(inputs[0]), 1))
        for term, values in zip(self._terms, inputs, strict=True):
            augmented, weights = term.augment(values), (term.variance * duals).astype(np.float32)
            for rows in self._slices(len(values)):
                products[rows] += term.correlations(augmented[rows]) @ weights
        return products

    def _slices(self, count: int) -> Iterator[slice]:
        step = max(64, VALUES_PER_BLOCK // len(self._terms[0]))
        return (slice(start, start + step) for start in range(0, count, step))
