"""A look at one tile store."""

from dataclasses import replace
from pathlib import Path
from textwrap import shorten

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_rgb
from rich.console import Console
from rich.table import Table
from rich.text import Text

from earthadapt.report.figures.data import SPLIT_TITLES, draw_places, groups_of
from earthadapt.report.style import INK, SPLIT_COLOURS, add_legend, key, panels, paper_style
from earthadapt.runtime.formats import SIGNATURE
from earthadapt.runtime.locations import CONTINENT_OUTLINES
from earthadapt.tiles.modality import MISSING_CLASS, StoredModality
from earthadapt.tiles.splits import Splits
from earthadapt.tiles.store import LABEL, TileStore
from earthadapt.tiles.summary import measure

DPI, SHOWN_TILES, MOST_SHOWN_LAYERS = 200, 8, 24
NO_DATA_COLOUR = "#FF00FF"
COLOUR_BANDS = (("red", "green", "blue"), ("b4", "b3", "b2"), ("b04", "b03", "b02"))


class Inspection:
    def __init__(self, path: Path, splits: Path | None) -> None:
        self._store = store = TileStore(path)
        self._groups = {"tiles": (np.arange(len(store)), INK)}
        if splits:
            self._groups = groups_of(Splits.read(splits))
        elif store.prescribes_splits:
            rows = store.prescription().rows
            self._groups = {name: (each, SPLIT_COLOURS[name]) for name, each in rows.items()}

    def print(self) -> None:
        store, console = self._store, Console(highlight=False, width=120)
        crs, transforms = store.grids()
        systems = crs[0][:40] if len(set(crs)) == 1 else f"{len(set(crs))} CRSs"
        grid = f" at {transforms[0, 0]:.6g} in {systems}" if crs[0] else ""
        print(
            f"{store.path}: {store.task_kind}, {len(store):,} tiles of {store.tile_size} px{grid}\n"
        )
        table = Table("variable", "per", "holds", box=None, pad_edge=False)
        for title in ("least", "greatest", "tiles without", "values missing"):
            table.add_column(title, justify="right")
        for name, each in {**store.modalities, LABEL: store.label}.items():
            shares, statistics = measure(store, name)
            ends = np.fmin.reduce(statistics[:, 2]), np.fmax.reduce(statistics[:, 3])
            cells = [name, "pixel" if each.per_pixel else "tile", _holds(each)]
            cells += ["" if each.categorical or np.isnan(end) else f"{end:.5g}" for end in ends]
            by_band = (
                not each.categorical and 1 < each.channels <= MOST_SHOWN_LAYERS and each.per_pixel
            )
            cells[3:] = ["", ""] if by_band else cells[3:]
            table.add_row(*map(Text, [*cells, *(f"{share:.1%}" for share in shares)]))
            for band, (_, _, low, high) in (
                zip(each.bands, statistics, strict=True) if by_band else ()
            ):
                table.add_row(*map(Text, ["", "", band, f"{low:.5g}", f"{high:.5g}"]))
        console.print(table)
        sizes = ", ".join(f"{name} {len(rows):,}" for name, (rows, _) in self._groups.items())
        none = "none in the file. With --config, those of a study are shown"
        print(f"\nsplits: {none if 'tiles' in self._groups else sizes}")

    def draw_map(self, picture: Path) -> None:
        with paper_style():
            figure, ((panel,),) = panels(1, 1, 3.4)
            if np.isfinite(self._store.lon).any():
                draw_places(
                    panel, self._store.lon, self._store.lat, self._groups, CONTINENT_OUTLINES
                )
            keys = [
                key(SPLIT_TITLES.get(n, n), marker="s", color=c)
                for n, (_, c) in self._groups.items()
            ]
            add_legend(figure, keys, 6)
            figure.savefig(picture, format="png", dpi=DPI, metadata={"Software": SIGNATURE})

    def draw_tiles(self, picture: Path) -> None:
        store = self._store
        rows = np.unique((2 * np.arange(SHOWN_TILES) + 1) * len(store) // (2 * SHOWN_TILES))
        labels = store.read_labels(rows)
        maps = [each for each in store.modalities.values() if each.per_pixel][:MOST_SHOWN_LAYERS]
        layers: dict[str, np.ndarray] = {}
        for each in maps:
            layers |= _lines_of(
                each, store.read(each.name, rows), MOST_SHOWN_LAYERS - len(maps) + 1
            )
        if store.kind.is_class_map:
            labels = np.where(np.isnan(labels[:, 0]), MISSING_CLASS, labels.argmax(axis=1))
        layers |= {LABEL: _pictures(store.label, labels)} if store.label.per_pixel else {}
        with paper_style():
            count = max(1, len(layers))
            figure, axes = panels(count, SHOWN_TILES, 0.85 * count + 0.5)
            for panel in axes.flat:
                panel.set(xticks=[], yticks=[], frame_on=False)
            for line, (name, pictures) in zip(axes, layers.items(), strict=False):
                line[0].set_ylabel("\n".join(part[:14] for part in name.split("\n")), fontsize=6.5)
                for panel, tile in zip(line, pictures, strict=False):
                    panel.imshow(tile, interpolation="nearest")
            for panel, row, label in zip(axes[0], rows, labels, strict=False):
                panel.set_title(
                    f"tile {row}\n{_in_words(store.label, label)}", fontsize=6, fontweight="normal"
                )
            add_legend(figure, [key("No data", marker="s", color=NO_DATA_COLOUR)])
            figure.savefig(picture, format="png", dpi=DPI, metadata={"Software": SIGNATURE})


def _holds(modality: StoredModality) -> str:
    names = ", ".join(modality.bands)
    if modality.categorical or modality.channels > 1:
        names = f"{modality.channels} {'classes' if modality.categorical else 'bands'}: {names}"
    scale = modality.encodes if modality.name == LABEL else ""
    return "; ".join(filter(None, [shorten(names, 50, placeholder=" ..."), modality.units, scale]))


def _in_words(label: StoredModality, values: np.ndarray) -> str:
    if label.per_pixel:
        return ""
    if label.categorical:
        return label.bands[int(values.argmax())][:16]
    return f"{values[0]:.4g}" if label.channels == 1 else f"{np.nansum(values):.0f} classes"


def _lines_of(modality: StoredModality, values: np.ndarray, most: int) -> dict[str, np.ndarray]:
    """Return one line of tiles for a picture or a class map, and otherwise one for each band."""
    names = {name.lower() for name in modality.bands}
    is_a_picture = any(set(trio) <= names for trio in COLOUR_BANDS)
    if modality.categorical or is_a_picture or not 1 < modality.channels <= most:
        return {modality.name: _pictures(modality, values)}
    return {
        f"{modality.name}\n{band}": _pictures(replace(modality, bands=(band,)), values[:, [place]])
        for place, band in enumerate(modality.bands)
    }


def _pictures(modality: StoredModality, values: np.ndarray) -> np.ndarray:
    """(tiles, y, x, RGB). Bands are stretched over these tiles together."""
    if modality.categorical:
        absent, colours = values == MISSING_CLASS, colormaps["tab20"](values % 20)[..., :3]
    else:
        names = [name.lower() for name in modality.bands]
        filled = np.flatnonzero(~np.isnan(values).all(axis=(0, 2, 3))).tolist() or [0]
        named = ([*map(names.index, trio)] for trio in COLOUR_BANDS if set(trio) <= set(names))
        shown = np.moveaxis(values[:, next(named, filled[: 3 if len(filled) >= 3 else 1])], 1, 3)
        absent = np.isnan(shown).any(axis=3)
        low, high = np.percentile(shown[~absent], [2, 98], axis=0) if not absent.all() else (0, 1)
        colours = np.nan_to_num((shown - low) / np.maximum(high - low, 1e-12)).clip(0, 1)
        if colours.shape[3] == 1:
            colours = colormaps["viridis"](colours[..., 0])[..., :3]
    return np.where(absent[..., None], to_rgb(NO_DATA_COLOUR), colours)
