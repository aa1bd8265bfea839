"""Kriging: a Gaussian process on covariates and position, fitted by maximum likelihood.

The kernel is the sum of a constant, a linear and a Gaussian term in the covariates, an exponential
term in distance, and a nugget. Far from all plots the term in distance vanishes, and the covariates
alone predict.

The process is exact up to `MAX_EXACT_ROWS`. With more, a random `ANCHORS` of them carry it (FITC:
Snelson and Ghahramani, 2006), and what they miss between close plots is kriged with a covariance of
compact support. Both parts are continuous, so a map has no seams.

Covariates are (rows, features), with a total variance of about 1. Positions are unit vectors, with
NaN where unknown. Labels are (rows, outputs), centred and with a variance of about 1.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy import linalg, sparse
from scipy.optimize import minimize
from scipy.sparse.linalg import cg
from scipy.spatial import KDTree
from scipy.spatial.distance import pdist, squareform

from earthadapt.adaptation.gaussian_process import Kernel, Term
from earthadapt.methods.interface import Arrays

MAX_LIKELIHOOD_ROWS = 500
MAX_EXACT_ROWS = 2000
ANCHORS = 1000
ANCHOR_JITTER = 0.05  # of the nugget; it keeps the anchors' kernel well conditioned
ROWS_PER_BLOCK = 5000
NEIGHBOURS = 60  # of an average plot, within the compact support
MAX_NEAR_SHARE = 0.9  # of the residuals' variance, which the near plots may explain
PRIOR_STD = 2  # of each parameter's logarithm
# Of those logarithms. The least nugget outweighs the rounding of a kernel in single precision.
LOG_BOUNDS = [(-6, 3), (-7, 3), (-7, 3), (-3, 6), (-7, 3), (-9, 0.7)]
FAR_AWAY = 1e3  # in Earth radii; a row without a position is put there


class Covariance(NamedTuple):
    """The kernel's parameters. All but the two lengths are variances."""

    nugget: float = 0.3
    linear: float = 0.3
    gaussian: float = 0.3
    squared_length: float = 4  # of the Gaussian term
    spatial: float = 0.3
    range: float = 0.3  # in Earth radii; during the fit, as a share of the median distance

    @classmethod
    def fit(cls, covariates: np.ndarray, positions: np.ndarray, labels: np.ndarray) -> Self:
        """Maximise the likelihood of some rows, under a wide prior around the defaults."""
        is_placed = has_positions(positions)
        rows = _likelihood_rows(positions, is_placed)
        covariates, labels = covariates[rows].astype(np.float64), labels[rows]
        products, squares = covariates @ covariates.T, squareform(pdist(covariates, "sqeuclidean"))
        distances = squareform(pdist(positions[rows])) if is_placed else np.zeros(products.shape)
        median = float(np.median(distances[distances > 0])) if distances.any() else 1
        start = np.log(cls())

        def loss(logs: np.ndarray) -> tuple[float, np.ndarray]:
            trial = cls(*np.exp(logs))
            exponents = squares / (2 * trial.squared_length), distances / (median * trial.range)
            nugget, linear = trial.nugget * np.eye(len(rows)), trial.linear * products
            gaussian = trial.gaussian * np.exp(-exponents[0])
            spatial = is_placed * trial.spatial * np.exp(-exponents[1])
            factor = linalg.cho_factor(1 + nugget + linear + gaussian + spatial)
            inverse = linalg.cho_solve(factor, np.eye(len(rows)))
            duals, outputs = inverse @ labels, labels.shape[1]
            value = np.vdot(labels, duals) / 2 + outputs * np.log(factor[0].diagonal()).sum()
            # The kernel's derivatives by each logarithm.
            derivatives = [nugget, linear, gaussian, gaussian * exponents[0]]
            derivatives += [spatial, spatial * exponents[1]]
            weights = (outputs * inverse - duals @ duals.T) / 2
            gradient = np.array([np.vdot(weights, derivative) for derivative in derivatives])
            prior = (logs - start) / PRIOR_STD
            return value + prior @ prior / 2, gradient + prior / PRIOR_STD

        best = minimize(loss, start, jac=True, bounds=LOG_BOUNDS, method="L-BFGS-B", tol=1e-6)
        fitted = cls(*np.exp(best.x))
        return fitted._replace(spatial=is_placed * fitted.spatial, range=median * fitted.range)


def has_positions(positions: np.ndarray) -> bool:
    """Whether every row has a position, and they are not all the same."""
    return bool(np.isfinite(positions).all() and np.ptp(positions, axis=0).any())


def _likelihood_rows(positions: np.ndarray, is_placed: bool) -> np.ndarray:
    """Return random rows, and a close neighbour of each, without which a short range is unseen."""
    rows = np.random.default_rng(0).permutation(len(positions))[:MAX_LIKELIHOOD_ROWS]
    if len(rows) == len(positions) or not is_placed:
        return rows
    half = rows[: len(rows) // 2]
    # The very nearest is too often a second sample of the same plot.
    return np.union1d(half, KDTree(positions).query(positions[half], k=[3])[1])


def fit_process(
    covariance: Covariance, covariates: np.ndarray, positions: np.ndarray, labels: np.ndarray
) -> Arrays:
    """Return the arrays of a `Process`. It holds `positions` only if it has a term in distance."""
    is_exact = len(labels) <= MAX_EXACT_ROWS
    order = np.random.default_rng(0).permutation(len(labels))
    anchors = np.arange(len(labels)) if is_exact else order[:ANCHORS]
    arrays = {"covariance": np.array(covariance), "covariates": covariates[anchors]}
    if covariance.spatial:
        arrays["positions"] = positions[anchors]
    process = Process(arrays)
    kernel = process.kernel(covariates[anchors], positions[anchors])
    if is_exact:
        noise = covariance.nugget * np.eye(len(labels))
        return arrays | {"duals": linalg.solve(kernel + noise, labels, assume_a="pos")}
    root = linalg.cholesky(kernel + ANCHOR_JITTER * covariance.nugget * np.eye(ANCHORS), lower=True)
    precision, weighted = np.eye(ANCHORS), np.zeros((ANCHORS, labels.shape[1]))
    for start in range(0, len(labels), ROWS_PER_BLOCK):
        rows = slice(start, start + ROWS_PER_BLOCK)
        block = process.kernel(covariates[rows], positions[rows])
        whitened = linalg.solve_triangular(root, block.T, lower=True)
        # What the anchors cannot explain of a row's variance counts as noise.
        missed = process.variances(covariates[rows]) - (whitened**2).sum(axis=0)
        noise = np.sqrt(covariance.nugget + missed.clip(min=0))
        whitened /= noise
        precision += whitened @ whitened.T
        weighted += whitened @ (labels[rows] / noise[:, None])
    solution = linalg.solve(precision, weighted, assume_a="pos")
    arrays["duals"] = linalg.solve_triangular(root.T, solution)
    if covariance.spatial:
        arrays |= _krige_residuals(positions, labels - Process(arrays)(covariates, positions))
    return arrays


def _krige_residuals(positions: np.ndarray, residuals: np.ndarray) -> Arrays:
    """Return the distinct `places`, their `near_duals`, and the `radius` of their covariance."""
    places, place_of_row = np.unique(positions, axis=0, return_inverse=True)
    if len(places) <= NEIGHBOURS or not residuals.any():
        return {}
    sums = np.column_stack([np.bincount(place_of_row, column) for column in residuals.T])
    residuals = sums / np.bincount(place_of_row)[:, None]
    tree = KDTree(places)
    sample = KDTree(places[np.random.default_rng(0).permutation(len(places))[:ANCHORS]])
    radii = np.geomspace(1e-7, 1, 140) * np.median(tree.query(sample.data, k=[NEIGHBOURS])[0])
    # In clusters a usual radius would hold far more pairs than memory does.
    is_affordable = sample.count_neighbors(tree, radii) <= NEIGHBOURS * sample.n
    radius = radii[max(0, is_affordable.sum() - 1)]
    distances, nearest = (column[:, 0] for column in tree.query(places, k=[2]))
    expected = _compact(distances / radius)
    observed = (residuals * residuals[nearest]).sum(axis=1) / (residuals**2).sum(axis=1).mean()
    if not (share := min(observed @ expected / (expected @ expected), MAX_NEAR_SHARE)) > 0:
        return {}
    matrix = _near_kernel(places, tree, radius).tocsr()
    matrix += (1 - share) / share * sparse.eye_array(len(places))
    duals = np.column_stack([cg(matrix, column, rtol=1e-8)[0] for column in residuals.T])
    return {"places": places, "near_duals": duals, "radius": radius}


def _compact(distances: np.ndarray) -> np.ndarray:
    """Return Askey's correlation, which is 0 from a distance of 1."""
    return (1 - distances).clip(min=0) ** 2


def _near_kernel(positions: np.ndarray, places: KDTree, radius: float) -> sparse.coo_array:
    pairs = KDTree(positions).sparse_distance_matrix(places, radius, output_type="ndarray")
    values = _compact(pairs["v"] / radius)
    return sparse.coo_array((values, (pairs["i"], pairs["j"])), (len(positions), places.n))


class Process:
    """A fitted process, rebuilt from the arrays of `fit_process`. Call it to predict."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays
        self.covariance = covariance = Covariance(*arrays["covariance"].tolist())
        self._anchors, self._is_placed = arrays["covariates"], "positions" in arrays
        scaled = self._scale(self._anchors, arrays.get("positions", np.empty(0)))
        terms = [Term(covariance.gaussian, scaled[0], is_exponential=False)]
        if self._is_placed:
            terms.append(Term(covariance.spatial, scaled[1], is_exponential=True))
        self._kernel = Kernel(terms, constant=1)
        self._places = KDTree(arrays["places"]) if "places" in arrays else None

    def __call__(self, covariates: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Return the posterior means, of shape (rows, outputs)."""
        duals = self._arrays["duals"]
        means = self._kernel.times(self._scale(covariates, positions), duals)
        means += covariates @ (self.covariance.linear * self._anchors.T @ duals)
        if self._places is not None:
            positions = np.nan_to_num(positions, nan=FAR_AWAY)
            for start in range(0, len(means), ROWS_PER_BLOCK):
                rows = slice(start, start + ROWS_PER_BLOCK)
                near = _near_kernel(positions[rows], self._places, float(self._arrays["radius"]))
                means[rows] += near @ self._arrays["near_duals"]
        return means

    def kernel(self, covariates: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Return the covariances of these rows with the anchors, without the nugget."""
        linear = self.covariance.linear * covariates.astype(np.float64) @ self._anchors.T
        return self._kernel.matrix(self._scale(covariates, positions)) + linear

    def variances(self, covariates: np.ndarray) -> np.ndarray:
        """Return each row's prior variance, without the nugget."""
        return self._kernel.variance + self.covariance.linear * (covariates**2).sum(axis=1)

    def _scale(self, covariates: np.ndarray, positions: np.ndarray) -> list[np.ndarray]:
        scaled = [covariates / (2 * self.covariance.squared_length) ** 0.5]
        if self._is_placed:
            offsets = np.nan_to_num(positions, nan=FAR_AWAY) - self._arrays["positions"][0]
            scaled.append(offsets / self.covariance.range)
        return scaled


def fit_posterior(features: np.ndarray, positions: np.ndarray, labels: np.ndarray) -> Arrays:
    """Return the arrays of a `Posterior`, from up to `MAX_EXACT_ROWS` rows with positions.

    `features` may have any one scale, and `labels`, of shape (rows,), any units.
    """
    centre, spread = features.mean(axis=0), np.sqrt(features.var(axis=0).sum()) or 1
    moments = np.array([labels.mean(), labels.std() or 1])
    covariates = ((features - centre) / spread).astype(np.float32)
    inputs = covariates, positions, (labels[:, None] - moments[0]) / moments[1]
    arrays = fit_process(Covariance.fit(*inputs), *inputs)
    return arrays | {"centre": centre, "spread": np.array(spread), "moments": moments}


class Posterior:
    """The joint distribution of the labels at new rows, from the arrays of `fit_posterior`."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays, self._process = arrays, Process(arrays)
        kernel = self._process.kernel(arrays["covariates"], arrays["positions"])
        noise = self._process.covariance.nugget * np.eye(len(kernel))
        self._root = linalg.cholesky(kernel + noise, lower=True)

    def __call__(
        self, features: np.ndarray, positions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the means, (rows,), and the covariances with the nugget, (rows, rows)."""
        arrays, (mean, std) = self._arrays, self._arrays["moments"]
        covariates = ((features - arrays["centre"]) / arrays["spread"]).astype(np.float32)
        among_rows = Process(arrays | {"covariates": covariates, "positions": positions})
        prior = among_rows.kernel(covariates, positions)
        prior += self._process.covariance.nugget * np.eye(len(prior))
        kernel = self._process.kernel(covariates, positions)
        whitened = linalg.solve_triangular(self._root, kernel.T, lower=True)
        means = mean + std * (kernel @ arrays["duals"])[:, 0]
        return means, std**2 * (prior - whitened.T @ whitened)
