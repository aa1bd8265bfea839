"""Reads a table's columns from rasters, so that a model of a table can make a map.

Each `--layer NAME=RASTER` gives some bands, which are matched to the model's columns. A place takes
the values of the pixel under it. The map has the first layer's pixels.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from earthadapt.labels.columns import class_key
from earthadapt.labels.table import parse_codes, spelling
from earthadapt.runtime.errors import UserError, unknown_name_message
from earthadapt.sources.extraction import UNLABELLED_TASK_KIND, ExtractionRequest, unlabelled_points
from earthadapt.sources.rasters.description import TrainedLayer
from earthadapt.sources.rasters.extraction import RasterExtractor
from earthadapt.sources.rasters.files import BandStack, native_grid, open_files, read_band_names
from earthadapt.sources.rasters.layers import Layer
from earthadapt.sources.rasters.settings import ModalityLayer
from earthadapt.sources.table.rows import write_store
from earthadapt.sources.table.settings import ColumnGroup
from earthadapt.tiles.memory import Cells, MemoryStore
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.quantities import matches_any
from earthadapt.tiles.settings import UTM, TileGrid
from earthadapt.tiles.store import TileStore, decode_values

MAX_LISTED = 12


class ColumnRasters(RasterExtractor):
    """The `TileExtractor` of a table's model that is given rasters. `groups` are those it reads."""

    def __init__(self, groups: Mapping[str, ColumnGroup], request: ExtractionRequest) -> None:
        self._trained = request.trained.modalities
        given = {name: paths for name, paths in request.replacements.items() if paths}
        if unknown := sorted(request.replacements.keys() - given.keys() - groups.keys()):
            raise UserError(f"--without: {unknown_name_message('modality', unknown[0], groups)}")
        self.groups = {n: g for n, g in groups.items() if request.replacements.get(n, True)}
        self._codes = {n: _class_codes(m) for n, m in self._trained.items() if n in self.groups}
        self._unknown_codes: dict[str, set[float]] = {name: set() for name in self.groups}
        # A column goes by its name in the file, or by its band's.
        self._columns = {
            spelling(alias): column
            for name, group in self.groups.items()
            for aliases in (group.bands, group.all_columns)
            for alias, column in zip(aliases, group.all_columns, strict=True)
        }
        self._sources: dict[str, tuple[str, int]] = {}  # each column's layer and band
        request.require_files([path for paths in given.values() for path in paths])
        layers = {
            f"layer{number}": self._open(f"layer{number}", name, paths, request)
            for number, (name, paths) in enumerate(given.items())
        }
        self._require_every_column()
        grid = {"crs": UTM, "tile_size": 1} | native_grid(layers["layer0"].description.files)
        modalities = {key: layer.modality for key, layer in layers.items()}
        super().__init__(TileGrid.model_validate(grid), layers, modalities, needs_dates=False)

    def _open(
        self, key: str, name: str, paths: Sequence[Path], request: ExtractionRequest
    ) -> Layer:
        """Open one --layer under `key`, and note which columns its bands give."""
        files = open_files(paths, name, name, request.exit_stack)
        firsts = [part[0] for part in BandStack.of(files, None).parts]
        count = sum(file.band_count for file in firsts)
        names = self._stated_order(name, count, request) or read_band_names(firsts)
        found = {band: self._columns.get(spelling(text)) for band, text in enumerate(names or ())}
        if not any(found.values()):
            bands = f"its bands are {_listed(names)}" if names else "its bands have no names"
            raise UserError(
                f"{files[0].origin}: {bands}, and the model's columns are "
                f"{_listed(list(dict.fromkeys(self._columns.values())))}. Name the bands in their "
                f"order, as in --layer a,b,c={paths[0].name}."
            )
        for band, column in found.items():
            if column in self._sources:
                raise UserError(f"{files[0].origin}: an earlier band gives {column!r} too.")
            if column:
                self._sources[column] = key, band
        # Numbers that look like fill values, but that the table had as real ones.
        valid = [code for codes in self._codes.values() for code in codes]
        for modality, group in self.groups.items():
            learnt = request.real_fill_values(modality)
            valid += [*parse_codes(group.valid), *learnt[np.isfinite(learnt)].tolist()]
        bands_in_order = tuple(f"band{number + 1}" for number in range(count))
        settings = ModalityLayer.model_validate(
            {"raster": paths, "bands": bands_in_order, "resampling": "nearest", "valid": valid}
        )
        stored = StoredModality(key, count, per_pixel=True, bands=bands_in_order)
        training = TrainedLayer(stored, source_bands=(), matches_by_name=False)
        return Layer(name, settings, paths, None, request.exit_stack, training)

    def _stated_order(self, name: str, count: int, request: ExtractionRequest) -> Sequence[str]:
        """Return the bands' names if the layer's own name states them, and else none."""
        group = self.groups.get(name)
        if group and (name in request.as_given or count == len(group.all_columns) == 1):
            names: Sequence[str] = group.all_columns
        elif count == 1 and spelling(name) in self._columns:
            names = [name]
        else:
            names = name.split(",") if "," in name else []
        if names and len(names) != count:
            raise UserError(
                f"--layer {name}: it has {count} bands, for the {len(names)} columns "
                f"{_listed(names)}. Give one name for each band."
            )
        return names

    def _require_every_column(self) -> None:
        for name, group in self.groups.items():
            if absent := [column for column in group.all_columns if column not in self._sources]:
                raise UserError(
                    f"--layer: no band is named {_listed(absent)}, which the model learnt from. "
                    f"Add --layer {absent[0]}=FILE, or do --without {name}."
                )

    def cut(
        self, lon: np.ndarray, lat: np.ndarray, path: Path, days: np.ndarray | None = None
    ) -> np.ndarray:
        pixels = path.with_stem(f"{path.stem}_pixels")
        rows = super().cut(lon, lat, pixels)
        values = self._read_columns(TileStore(pixels), rows)
        write_store(path, unlabelled_points(lon, lat), values, UNLABELLED_TASK_KIND)
        return rows

    def cut_cells(self, cells: Cells, path: Path) -> tuple[MemoryStore, np.ndarray]:
        store, rows = super().cut_cells(cells, path)
        by_cell = {m.name: decode_values(m, v) for m, v in self._read_columns(store, rows).items()}
        return MemoryStore(cells, self._trained, by_cell=by_cell), rows

    def _read_columns(
        self, store: TileStore | MemoryStore, rows: np.ndarray
    ) -> dict[StoredModality, np.ndarray]:
        """Return each modality as a table's store holds it. A row needs half of the columns."""
        bands = {key: store.read(key, rows)[..., 0, 0] for key in store.modalities}
        columns = {column: bands[key][:, band] for column, (key, band) in self._sources.items()}
        is_covered = np.mean(~np.isnan(list(columns.values())), axis=0) >= 0.5
        values = {}
        for name, modality in self._trained.items():
            table = np.full((len(rows), 1 if modality.categorical else modality.channels), np.nan)
            if group := self.groups.get(name):
                read = np.column_stack([columns[column] for column in group.all_columns])
                is_known = is_covered[:, None] & ~matches_any(read, parse_codes(group.missing))
                table[is_known] = read[is_known]
            values[modality] = (
                self._as_classes(name, table[:, 0]) if modality.categorical else table
            )
        return values

    def _as_classes(self, name: str, codes: np.ndarray) -> np.ndarray:
        """Turn a raster's codes into the numbers of the table's classes, or else NaN."""
        known = self._codes.get(name, {})
        distinct, inverse = np.unique(codes, return_inverse=True)
        if unknown := set(distinct[~np.isnan(distinct)].tolist()) - known.keys():
            self._unknown_codes[name] |= unknown
        return np.array([known.get(code, np.nan) for code in distinct.tolist()])[inverse]

    def remarks(self) -> list[str]:
        return [
            f"{name} has codes that training did not see, taken as missing: "
            f"{_listed([f'{code:.10g}' for code in sorted(codes)])}"
            for name, codes in self._unknown_codes.items()
            if codes
        ]


def _class_codes(modality: StoredModality) -> dict[int, int]:
    """Return the number of each class that is named by a raster's code. Numbers have none."""
    keys = list(map(class_key, modality.bands)) if modality.categorical else []
    codes = {int(key): n for n, key in enumerate(keys) if key.removeprefix("-").isdecimal()}
    if keys and not codes:
        raise UserError(
            f"--layer: the classes of {modality.name} are words, such as {modality.bands[0]!r}, "
            f"and a raster holds numbers. Train on its codes, or do --without {modality.name}."
        )
    return codes


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - MAX_LISTED:,} more" if len(names) > MAX_LISTED else ""
    return ", ".join(names[:MAX_LISTED]) + more
