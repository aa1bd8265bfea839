"""What `earthadapt inspect` shows of one tile store: a table, a map and a few example tiles."""

from dataclasses import replace
from pathlib import Path
from textwrap import shorten

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_rgb
from rich.console import Console
from rich.table import Table
from rich.text import Text

from earthadapt.report import style
from earthadapt.report.figures.data import draw_locations, split_groups
from earthadapt.report.style import INK, SPLIT_COLOURS
from earthadapt.runtime.formats import SIGNATURE
from earthadapt.runtime.locations import CONTINENT_OUTLINES
from earthadapt.tiles.modality import MISSING_CLASS, StoredModality
from earthadapt.tiles.splits import TRAIN, TUNING, VAL, Splits
from earthadapt.tiles.store import LABEL, TileStore
from earthadapt.tiles.summary import measure_variable

DPI = 200
SHOWN_TILES = 8
MAX_SHOWN_LAYERS = 24
NO_DATA_COLOUR = "#FF00FF"
RGB_BANDS = (("red", "green", "blue"), ("b4", "b3", "b2"), ("b04", "b03", "b02"))
SPLIT_TITLES = {TRAIN: "Train", VAL: "Validation", TUNING: "Tuning region"}


class Inspection:
    """The tile store at `path`, divided by the file `splits`, or else by any splits of its own."""

    def __init__(self, path: Path, splits: Path | None) -> None:
        self._store = store = TileStore(path)
        self._groups = {"tiles": (np.arange(len(store)), INK)}
        if splits:
            self._groups = split_groups(Splits.read(splits))
        elif store.has_predefined_splits:
            rows = store.predefined_splits().rows
            self._groups = {name: (indices, SPLIT_COLOURS[name]) for name, indices in rows.items()}

    def print(self) -> None:
        """Print the grid, each variable's range and gaps, and the sizes of the splits."""
        store = self._store
        crs, transforms = store.grids()
        systems = crs[0][:40] if len(set(crs)) == 1 else f"{len(set(crs))} CRSs"
        grid = f" at {transforms[0, 0]:.6g} in {systems}" if crs[0] else ""
        tiles = f"{len(store):,} tiles of {store.tile_size} px{grid}"
        print(f"{store.path}: {store.task_kind}, {tiles}\n")
        table = Table("variable", "per", "holds", box=None, pad_edge=False)
        for title in ("least", "greatest", "tiles without", "values missing"):
            table.add_column(title, justify="right")
        for name, modality in {**store.modalities, LABEL: store.label}.items():
            for row in _table_rows(name, modality, *measure_variable(store, name)):
                table.add_row(*map(Text, row))
        Console(highlight=False, width=120).print(table)
        sizes = ", ".join(f"{name} {len(rows):,}" for name, (rows, _) in self._groups.items())
        no_splits = "none in the file. With --config, those of a study are shown"
        print(f"\nsplits: {no_splits if 'tiles' in self._groups else sizes}")

    def draw_map(self, picture: Path) -> None:
        """Write a PNG of where the tiles of each split lie."""
        store = self._store
        with style.paper_style():
            figure, ((panel,),) = style.create_panels(1, 1, 3.4)
            if np.isfinite(store.lon).any():
                draw_locations(panel, store.lon, store.lat, self._groups, CONTINENT_OUTLINES)
            legend = [
                style.legend_entry(SPLIT_TITLES.get(name, name), marker="s", color=colour)
                for name, (_, colour) in self._groups.items()
            ]
            style.add_legend(figure, legend, 6)
            figure.savefig(picture, format="png", dpi=DPI, metadata={"Software": SIGNATURE})

    def draw_tiles(self, picture: Path) -> None:
        """Write a PNG with a column for each of a few evenly spaced tiles, and a row per layer."""
        store = self._store
        indices = np.unique((2 * np.arange(SHOWN_TILES) + 1) * len(store) // (2 * SHOWN_TILES))
        maps = [m for m in store.modalities.values() if m.per_pixel][:MAX_SHOWN_LAYERS]
        max_bands = MAX_SHOWN_LAYERS - len(maps) + 1
        layers: dict[str, np.ndarray] = {}
        for modality in maps:
            layers |= _layers(modality, store.read(modality.name, indices), max_bands)
        labels = store.read_labels(indices)
        if store.kind.is_class_map:
            labels = np.where(np.isnan(labels[:, 0]), MISSING_CLASS, labels.argmax(axis=1))
        if store.label.per_pixel:
            layers[LABEL] = _to_rgb(store.label, labels)
        with style.paper_style():
            rows = max(1, len(layers))
            figure, axes = style.create_panels(rows, SHOWN_TILES, 0.85 * rows + 0.5)
            for panel in axes.flat:
                panel.set(xticks=[], yticks=[], frame_on=False)
            for row, (name, pictures) in zip(axes, layers.items(), strict=False):
                row[0].set_ylabel("\n".join(part[:14] for part in name.split("\n")), fontsize=6.5)
                for panel, tile in zip(row, pictures, strict=False):
                    panel.imshow(tile, interpolation="nearest")
            for panel, index, label in zip(axes[0], indices, labels, strict=False):
                title = f"tile {index}\n{_describe_label(store.label, label)}"
                panel.set_title(title, fontsize=6, fontweight="normal")
            no_data = style.legend_entry("No data", marker="s", color=NO_DATA_COLOUR)
            style.add_legend(figure, [no_data])
            figure.savefig(picture, format="png", dpi=DPI, metadata={"Software": SIGNATURE})


def _table_rows(
    name: str, modality: StoredModality, missing: np.ndarray, statistics: np.ndarray
) -> list[list[str]]:
    """Return a variable's row, and then a row for each band if it is a map with a few of them."""
    extremes = np.fmin.reduce(statistics[:, 2]), np.fmax.reduce(statistics[:, 3])
    ends = ["" if modality.categorical or np.isnan(end) else f"{end:.5g}" for end in extremes]
    bands = []
    has_a_few_bands = 1 < modality.channels <= MAX_SHOWN_LAYERS
    if modality.per_pixel and not modality.categorical and has_a_few_bands:
        ends = ["", ""]
        for band, (_, _, low, high) in zip(modality.bands, statistics, strict=True):
            bands.append(["", "", band, f"{low:.5g}", f"{high:.5g}"])
    row = [name, "pixel" if modality.per_pixel else "tile", _describe_bands(modality), *ends]
    return [row + [f"{share:.1%}" for share in missing], *bands]


def _describe_bands(modality: StoredModality) -> str:
    names = ", ".join(modality.bands)
    if modality.categorical or modality.channels > 1:
        names = f"{modality.channels} {'classes' if modality.categorical else 'bands'}: {names}"
    scale = modality.encodes if modality.name == LABEL else ""
    return "; ".join(filter(None, [shorten(names, 50, placeholder=" ..."), modality.units, scale]))


def _describe_label(label: StoredModality, values: np.ndarray) -> str:
    if label.per_pixel:
        return ""
    if label.categorical:
        return label.bands[int(values.argmax())][:16]
    return f"{values[0]:.4g}" if label.channels == 1 else f"{np.nansum(values):.0f} classes"


def _layers(modality: StoredModality, values: np.ndarray, max_bands: int) -> dict[str, np.ndarray]:
    """Return a modality's pictures by title: one layer for RGB or classes, or else one per band."""
    if modality.categorical or _rgb_indices(modality) or not 1 < modality.channels <= max_bands:
        return {modality.name: _to_rgb(modality, values)}
    return {
        f"{modality.name}\n{band}": _to_rgb(replace(modality, bands=(band,)), values[:, [index]])
        for index, band in enumerate(modality.bands)
    }


def _rgb_indices(modality: StoredModality) -> list[int]:
    """Return the indices of the red, green and blue bands, or none if it lacks one."""
    names = [name.lower() for name in modality.bands]
    bands = next((bands for bands in RGB_BANDS if set(bands) <= set(names)), ())
    return [names.index(band) for band in bands]


def _to_rgb(modality: StoredModality, values: np.ndarray) -> np.ndarray:
    """Return pictures of shape (tiles, y, x, 3). Bands are stretched over these tiles together."""
    if modality.categorical:
        absent = values == MISSING_CLASS
        colours = colormaps["tab20"](values % 20)[..., :3]
    else:
        filled = np.flatnonzero(~np.isnan(values).all(axis=(0, 2, 3))).tolist() or [0]
        bands = _rgb_indices(modality) or (filled[:3] if len(filled) >= 3 else filled[:1])
        shown = np.moveaxis(values[:, bands], 1, 3)
        absent = np.isnan(shown).any(axis=3)
        low, high = np.percentile(shown[~absent], [2, 98], axis=0) if not absent.all() else (0, 1)
        colours = np.nan_to_num((shown - low) / np.maximum(high - low, 1e-12)).clip(0, 1)
        if colours.shape[3] == 1:
            colours = colormaps["viridis"](colours[..., 0])[..., :3]
    return np.where(absent[..., None], to_rgb(NO_DATA_COLOUR), colours)
