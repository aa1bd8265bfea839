"""A fitted model's input schema, and the check of new values against it.

The schema is read from the model's tile store: each modality's bands or columns, its units and
classes, and its range in training. A source's extractor matches new files to it by name. This
module then refuses a layer whose values cannot be the quantity that the model learnt from.
"""

from collections.abc import Collection, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from earthadapt.evaluation.scoring import to_label_units
from earthadapt.labels.point_set import Points
from earthadapt.methods.interface import Arrays
from earthadapt.runtime.errors import UserError
from earthadapt.sources.extraction import TileExtractor
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.quantities import FILL_VALUES
from earthadapt.tiles.store import LABEL, TileStore
from earthadapt.tiles.subset import Tiles, TrainingData
from earthadapt.tiles.task_kinds import TASK_KINDS

SAMPLED_VALUES = 4_000_000
MIN_SAMPLED_TILES, MAX_SAMPLED_TILES = 50, 5000
CHECKED_TILES = 200  # about how many tiles of a new layer are cut, at the plots and elsewhere
RANGE_QUANTILES = (0.005, 0.995)
MAX_SHARE_OUTSIDE = 0.9
MIN_TILES = 5  # fewer may all be unusual, and are refused only if they are far out
FAR_OUT = 10  # widths of the range


def describe_values(data: TrainingData) -> Arrays:
    """Return what the checks need of the training values, for each continuous modality and label.

    `range.NAME` is (bands, 5): the least and greatest value, the RANGE_QUANTILES, and a small
    magnitude. `real.NAME` is (FILL_VALUES, bands), with NaN for those that did not occur.
    """
    train = data.train
    sample, arrays = train.subsample(_sample_size(train)), {}
    for name, modality in train.modalities.items():
        if not modality.categorical:
            arrays[f"range.{name}"] = np.array([_range_of(band) for band in _by_band(sample, name)])
        if not (modality.categorical or modality.per_pixel):
            bands = _by_band(train, name)
            occurs = [np.isin(np.array(FILL_VALUES, "f4"), band) for band in bands]
            arrays[f"real.{name}"] = np.where(occurs, FILL_VALUES, np.nan).T
    if TASK_KINDS[data.task_kind].is_regression and not data.label.per_pixel:
        labels = to_label_units(train.labels(np.arange(len(train))), data.label)
        arrays[f"range.{LABEL}"] = np.array([_range_of(labels)])
    return arrays


def _sample_size(tiles: Tiles) -> int:
    values = sum(layer.channels for layer in tiles.modalities.values()) * tiles.tile_size**2
    return int(np.clip(SAMPLED_VALUES // values, MIN_SAMPLED_TILES, MAX_SAMPLED_TILES))


def _range_of(values: np.ndarray) -> list[float]:
    values = values[np.isfinite(values)]
    if not values.any():
        return [np.nan] * 5
    small = np.quantile(np.abs(values[values != 0]), 0.05)
    return [values.min(), values.max(), *np.quantile(values, RANGE_QUANTILES), small]


class InputSchema:
    """A model's modalities, with the `values` of `describe_values`.

    `store` is the study's tile store. An exported model has none, and so no plots to compare at.
    """

    def __init__(self, train: Tiles, values: Arrays, store: TileStore | None) -> None:
        self.modalities = train.modalities
        self._train, self._values, self._store = train, values, store

    def real_fill_values(self, name: str) -> np.ndarray:
        return self._values.get(f"real.{name}", np.empty((0, 1)))

    def check_layers(self, extractor: TileExtractor, names: Sequence[str], points: Points) -> None:
        """Refuse new layers that are offset or scaled at the plots, or out of range at `points`."""
        if not (names := self._continuous(names)):
            return
        step = max(1, len(points) // CHECKED_TILES)
        with TemporaryDirectory() as folder:
            at_plots, elsewhere = Path(folder, "plots.nc"), Path(folder, "places.nc")
            if self._store and np.isfinite(self._train.lon).all():
                plots = self._train.subsample(CHECKED_TILES)
                rows = extractor.cut(plots.lon, plots.lat, at_plots, self._store.date[plots.rows])
                new_plots = Tiles(TileStore(at_plots), rows)
                names = [n for n in names if not self._agrees_at_plots(n, plots, new_plots)]
            days = None if points.days is None else points.days[::step]
            rows = extractor.cut(points.lon[::step], points.lat[::step], elsewhere, days)
            self.check_ranges(Tiles(TileStore(elsewhere), rows), names)
        extractor.clear_remarks()

    def check_ranges(self, tiles: Tiles, names: Collection[str]) -> None:
        """Refuse those of these modalities that lie almost wholly outside their training range."""
        tiles = tiles.subsample(_sample_size(tiles))
        for name in self._continuous(names):
            self._check_bands(name, self.modalities[name].bands, _by_band(tiles, name))

    def check_labels(self, labels: np.ndarray, label: StoredModality) -> None:
        """Refuse a regression's new labels, (tiles, 1), if they lie almost wholly out of range."""
        self._check_bands(LABEL, [LABEL], to_label_units(labels, label)[None])

    def _check_bands(self, name: str, bands: Sequence[str], values: np.ndarray) -> None:
        for band, old, new in zip(bands, self._values[f"range.{name}"], values, strict=True):
            tile_count = np.isfinite(new).any(axis=1).sum()
            new = new[np.isfinite(new)]
            if len(new) and _is_out_of_range(old[2], old[3], old[4], new, tile_count):
                finding = (
                    f"it runs from {new.min():.4g} to {new.max():.4g}, and ran from "
                    f"{old[0]:.4g} to {old[1]:.4g} in training"
                )
                raise _units_error(name, band, finding)

    def _agrees_at_plots(self, name: str, old_plots: Tiles, new_plots: Tiles) -> bool:
        """Whether a new layer follows the old one. A reordered, scaled or offset one is refused."""
        bands = self.modalities[name].bands
        old_bands, new_bands = _by_band(old_plots, name), _by_band(new_plots, name)
        if moved := _find_moved_band(old_bands, new_bands):
            raise UserError(
                f"{name}: at the plots, its band {moved[0] + 1} has the values that "
                f"{bands[moved[1]]} had in training. Put the bands in the order "
                f"{', '.join(bands[:20])}. If they are right, give --as-given {name}."
            )
        agrees = True
        for band, old, new in zip(bands, old_bands, new_bands, strict=True):
            both = np.isfinite(old) & np.isfinite(new)
            old, new = old[both], new[both]
            if both.any(axis=1).sum() < MIN_TILES or not (old.std() and new.std()):
                agrees = False
                continue
            shift, scale = (new - old).mean(), new.std() / old.std()
            is_correlated = np.corrcoef(old, new)[0, 1] > 0.98
            if is_correlated and not 2 / 3 < scale < 3 / 2:
                finding = f"at the plots it varies {scale:.3g} times as much as then"
                raise _units_error(name, band, finding)
            if abs(shift) > max(0.1 * old.std(), 3 * (new - old).std()):
                finding = f"at the plots it is offset by {shift:.4g} since training"
                raise _units_error(name, band, finding)
            agrees &= is_correlated
        return agrees

    def _continuous(self, names: Collection[str]) -> list[str]:
        return [n for n in names if n in self.modalities and not self.modalities[n].categorical]


def _by_band(tiles: Tiles, name: str) -> np.ndarray:
    """Return a modality's values as (bands, tiles, pixels)."""
    values = tiles.read([name], np.arange(len(tiles)))[name].astype(np.float64)
    return values.reshape(*values.shape[:2], -1).swapaxes(0, 1)


def _find_moved_band(old: np.ndarray, new: np.ndarray) -> tuple[int, int] | None:
    """Return a band's new and old index, if another order of the bands fits far better."""
    both = np.isfinite(old).all(axis=0) & np.isfinite(new).all(axis=0)
    if both.any(axis=1).sum() < MIN_TILES:
        return None
    distances = cdist(new[:, both], old[:, both])
    actual, best = linear_sum_assignment(distances)
    actual, best = actual[actual != best], best[actual != best]
    is_far_better = 2 * distances[actual, best].sum() < distances[actual, actual].sum()
    return (actual[0], best[0]) if is_far_better else None


def _is_out_of_range(
    low: float, high: float, small_value: float, new: np.ndarray, tile_count: int
) -> bool:
    if not low < high:
        return False
    margin = (high - low) * (0.05 if tile_count >= MIN_TILES else FAR_OUT)
    is_outside = np.mean((new < low - margin) | (new > high + margin)) > MAX_SHARE_OUTSIDE
    # Reflectances from 0 to 1 lie within a range from 0 to 10,000, and are not its values.
    is_tiny = tile_count >= MIN_TILES and 0 < FAR_OUT * np.abs(new).max() < small_value
    return bool(is_outside or is_tiny)


def _units_error(name: str, band: str, finding: str) -> UserError:
    subject = name if band == name else f"{name}: {band}"
    return UserError(
        f"{subject}: {finding}, so it seems to be in other units, or another quantity. Convert it. "
        f"If its values are right, give --as-given {name}."
    )
