"""A fitted model's input schema, and the check of new values against it.

The schema is read from the model's tile store: each modality's bands or columns, its units and
classes, and its range in training. The cutters match new files to it by name. This module then
refuses a layer whose values cannot be the quantity that the model learnt from.
"""

from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from earthadapt.runtime.errors import UserError
from earthadapt.sources.extraction import TileExtractor
from earthadapt.tiles.store import TileStore
from earthadapt.tiles.subset import Tiles

SAMPLED_VALUES, MIN_SAMPLED_TILES, MAX_SAMPLED_TILES = 4_000_000, 50, 5000
RANGE_QUANTILES = (0.005, 0.995)
MAX_SHARE_OUTSIDE = 0.9
MIN_PLACES = 5  # fewer may all be unusual, and are refused only if they are far out
FAR_OUT = 10  # widths of the range


class InputSchema:
    def __init__(self, store: TileStore, train: Tiles) -> None:
        self.modalities, self._store, self._train = store.modalities, store, train
        values = sum(layer.channels for layer in self.modalities.values()) * store.tile_size**2
        self._count = int(np.clip(SAMPLED_VALUES // values, MIN_SAMPLED_TILES, MAX_SAMPLED_TILES))

    @cached_property
    def _sample(self) -> Tiles:
        return self._train.at_most(self._count)

    def require_in_range(self, tiles: Tiles, names: Collection[str]) -> None:
        """Refuse those of these modalities that lie almost wholly outside their training range."""
        tiles = tiles.at_most(self._count)
        for name in self._continuous(names):
            pairs = zip(_by_band(self._sample, name), _by_band(tiles, name), strict=True)
            for band, (learnt, new) in zip(self.modalities[name].bands, pairs, strict=True):
                places = np.isfinite(new).any(axis=1).sum()
                learnt, new = learnt[np.isfinite(learnt)], new[np.isfinite(new)]
                if len(learnt) and len(new) and _is_out_of_range(learnt, new, places):
                    raise _misfit(
                        name,
                        band,
                        f"it runs from {new.min():.4g} to {new.max():.4g}, and ran from "
                        f"{learnt.min():.4g} to {learnt.max():.4g} in training",
                    )

    def require_fitting_layers(
        self,
        cutter: TileExtractor,
        names: Collection[str],
        lon: np.ndarray,
        lat: np.ndarray,
        days: np.ndarray | None,
    ) -> None:
        """Refuse new layers that are offset or scaled at the plots, or else out of range."""
        if not (names := self._continuous(names)):
            return
        plots, step = self._sample.at_most(200), max(1, len(lon) // 200)
        with TemporaryDirectory() as folder:
            at_plots, at_places = Path(folder, "plots.nc"), Path(folder, "places.nc")
            rows = cutter.cut(plots.lon, plots.lat, at_plots, self._store.date[plots.rows])
            again = Tiles(TileStore(at_plots), rows)
            others = [name for name in names if not self._agrees_at_the_plots(name, plots, again)]
            days = None if days is None else days[::step]
            rows = cutter.cut(lon[::step], lat[::step], at_places, days)
            self.require_in_range(Tiles(TileStore(at_places), rows), others)
        cutter.forget_remarks()

    def _agrees_at_the_plots(self, name: str, plots: Tiles, again: Tiles) -> bool:
        """Whether a new layer has the old one's values at the plots. A shifted one is refused."""
        agrees, bands = True, self.modalities[name].bands
        then, now = _by_band(plots, name), _by_band(again, name)
        if moved := _moved_bands(then, now):
            raise UserError(
                f"{name}: at the plots, its band {moved[0] + 1} has the values that "
                f"{bands[moved[1]]} had in training. Put the bands in the order "
                f"{', '.join(bands[:20])}. If they are right, give --as-given {name}."
            )
        for band, old, new in zip(bands, then, now, strict=True):
            both = np.isfinite(old) & np.isfinite(new)
            if both.any(axis=1).sum() < MIN_PLACES or not (old[both].std() and new[both].std()):
                agrees = False
                continue
            old, new = old[both], new[both]
            shift, scale = (new - old).mean(), new.std() / old.std()
            is_alike = np.corrcoef(old, new)[0, 1] > 0.98
            if is_alike and not 2 / 3 < scale < 3 / 2:
                raise _misfit(
                    name, band, f"at the plots it varies {scale:.3g} times as much as then"
                )
            if abs(shift) > max(0.1 * old.std(), 3 * (new - old).std()):
                raise _misfit(
                    name, band, f"at the plots it is offset by {shift:.4g} since training"
                )
            agrees &= is_alike
        return agrees

    def _continuous(self, names: Collection[str]) -> list[str]:
        return [n for n in names if n in self.modalities and not self.modalities[n].categorical]


def _by_band(tiles: Tiles, name: str) -> np.ndarray:
    """Return (bands, tiles, pixels)."""
    values = tiles.read([name], np.arange(len(tiles)))[name].astype(np.float64)
    return values.reshape(*values.shape[:2], -1).swapaxes(0, 1)


def _moved_bands(old: np.ndarray, new: np.ndarray) -> tuple[int, int] | None:
    """Return a new band and the old one that it is, if another order fits the old far better."""
    both = np.isfinite(old).all(axis=0) & np.isfinite(new).all(axis=0)
    if both.any(axis=1).sum() < MIN_PLACES:
        return None
    distances = cdist(new[:, both], old[:, both])
    own, best = linear_sum_assignment(distances)
    own, best = own[own != best], best[own != best]
    is_far_better = 2 * distances[own, best].sum() < distances[own, own].sum()
    return (own[0], best[0]) if is_far_better else None


def _is_out_of_range(learnt: np.ndarray, new: np.ndarray, places: int) -> bool:
    low, high = np.quantile(learnt, RANGE_QUANTILES)
    if low == high:
        return False
    margin = (high - low) * (0.05 if places >= MIN_PLACES else FAR_OUT)
    is_outside = np.mean((new < low - margin) | (new > high + margin)) > MAX_SHARE_OUTSIDE
    # Reflectances from 0 to 1 lie within a range from 0 to 10,000, and are not its values.
    least_usual = np.quantile(np.abs(learnt[learnt != 0]), 0.05)
    is_tiny = places >= MIN_PLACES and 0 < FAR_OUT * np.abs(new).max() < least_usual
    return bool(is_outside or is_tiny)


def _misfit(name: str, band: str, finding: str) -> UserError:
    subject = name if band == name else f"{name}: {band}"
    return UserError(
        f"{subject}: {finding}, so it seems to be in other units, or another quantity. Convert it. "
        f"If its values are right, give --as-given {name}."
    )
