"""Figures on the tiles: where each split lies, and how its labels are distributed.

`draw_locations` also draws the map of the errors, and the map of `earthadapt inspect`.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from math import ceil
from pathlib import Path
from textwrap import fill
from typing import Any

import numpy as np
import shapely
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from earthadapt.report import style
from earthadapt.report.content import Content
from earthadapt.report.items import report_item
from earthadapt.report.style import PAGE_WIDTH, CaptionedFigure, Style
from earthadapt.tiles.regions import read_continents
from earthadapt.tiles.splits import (
    GEOGRAPHIC_TEST,
    RANDOM_TEST,
    SPATIAL_CV,
    TRAIN,
    TUNING,
    VAL,
    Splits,
)

FOLD_COLOURS = ("#332288", "#88CCEE", "#117733", "#DDCC77", "#CC6677", "#44AA99", "#999933")
MAP_HEIGHT = 2.75  # inches
MAX_MARKER_SIZE = 9  # points
MAX_COLUMNS = 3
HISTOGRAM_BINS = 25

Lines = list[tuple[np.ndarray, Style]]  # the indices of each split's tiles, and its style


@report_item("split_map", title="Map of the splits")
def draw_split_map(content: Content) -> CaptionedFigure:
    """Draw MMEarth-Bench's Figure 2. Tasks with the same tiles and splits share a panel."""
    names, splits_of = content.names, content.results.splits
    tasks_by_layout: dict[bytes, list[str]] = {}
    unplaced = []
    for task, splits in splits_of.items():
        if np.isnan(splits.lon).all():
            unplaced.append(task)
        else:
            lon, lat = splits.lon, splits.lat
            parts = (lon[rows].tobytes() + lat[rows].tobytes() for rows in splits.rows.values())
            tasks_by_layout.setdefault(b"|".join(parts), []).append(task)
    unplaced_note = f"The tiles of {names.tasks(unplaced)} have no positions." if unplaced else ""
    if not tasks_by_layout:
        figure = Figure((PAGE_WIDTH, 0.4))
        figure.text(0.5, 0.5, "No map: the tiles have no positions.", ha="center", va="center")
        return CaptionedFigure(figure, unplaced_note)

    columns = 1 if len(tasks_by_layout) <= 2 else 2
    rows = ceil(len(tasks_by_layout) / columns)
    figure, axes = style.create_panels(rows, columns, (MAP_HEIGHT / columns + 0.45) * rows)
    for spare in axes.flat[len(tasks_by_layout) :]:
        spare.remove()
    every_split = [name for splits in splits_of.values() for name in splits.rows]
    counts = []
    colours: dict[str, str] = {}
    for panel, tasks in zip(axes.flat, tasks_by_layout.values(), strict=False):
        splits = splits_of[tasks[0]]
        groups = split_groups(splits, every_split, content.results.regions.get(tasks[0], {}))
        outlines = content.inputs["continents"]
        draw_locations(panel, splits.lon, splits.lat, groups, outlines, 1 / columns)
        panel.set_title(fill(names.tasks(tasks), 70 // columns))
        colours |= {name: colour for name, (_, colour) in groups.items()}
        counts.append(f"{names.tasks(tasks)}: {_describe_sizes(content, splits)}")
    titles = {n: names.split(n) if n in every_split else n[0].upper() + n[1:] for n in colours}
    legend = [style.legend_entry(titles[name], marker="s", color=c) for name, c in colours.items()]
    style.add_legend(figure, legend, 6)
    has_folds = any(splits.folds is not None for splits in splits_of.values())
    in_turn = "The regions that are held out in turn. Their tiles are in the other splits too."
    has_regions = any(splits.regions is not None for splits in splits_of.values())
    sentences = [
        in_turn if has_regions else "The tiles of each split.",
        "The random test has no spatial buffer." if RANDOM_TEST in every_split else "",
        "No network learns from a tile that overlaps its test fold." if has_folds else "",
        f"Tiles in {'; '.join(counts)}. Outlines: Natural Earth.",
        unplaced_note,
    ]
    return CaptionedFigure(figure, " ".join(filter(None, sentences)))


def split_groups(
    splits: Splits, every_split: Iterable[str] = (), regions: Mapping[str, np.ndarray] = {}
) -> dict[str, tuple[np.ndarray, str]]:
    """Return the tile indices and the colour of each split, and of each fold or region in turn.

    `every_split` names the splits of all panels, so that a shift has one colour in all of them.
    """
    colours = style.split_colours([*every_split, *splits.rows])
    groups = {name: (rows, colours[name]) for name, rows in splits.shown.items()}
    folds = {f"held out: {name}": rows for name, rows in regions.items()}
    if splits.folds is not None:
        rows = groups.pop(SPATIAL_CV)[0]
        folds = folds or {f"fold {n + 1}": rows[splits.folds == n] for n in np.unique(splits.folds)}
    elif folds:  # they cover the tiles of the other splits
        pool = [groups.pop(name)[0] for name in (TRAIN, VAL, RANDOM_TEST, GEOGRAPHIC_TEST)]
        groups["in no region"] = np.concatenate(pool), colours[TRAIN]
    fold_colours = style.distinct_colours(len(folds), FOLD_COLOURS)
    return groups | dict(zip(folds, zip(folds.values(), fold_colours, strict=True), strict=True))


def _describe_sizes(content: Content, splits: Splits) -> str:
    uses = {
        TRAIN: "for training",
        VAL: "for validation",
        TUNING: "for tuning",
        RANDOM_TEST: "in the random test",
        SPATIAL_CV: f"in {splits.block_description}",
    }
    return ", ".join(
        f"{len(rows):,} {uses.get(name) or content.names.on_split(name)}"
        for name, rows in splits.shown.items()
    )


def draw_locations(
    panel: Axes,
    lon: np.ndarray,
    lat: np.ndarray,
    groups: Mapping[str, tuple[np.ndarray, Any]],
    continents: Path,
    scale: float = 1,
) -> None:
    """Draw tiles as squares about as wide as their spacing, under the continents' outlines.

    Each group has indices into `lon` and `lat`, and one colour or a colour for each tile. `scale`
    is the panel's share of the page's width.
    """
    from scipy.spatial import KDTree

    placed = np.isfinite(lon) & np.isfinite(lat)
    crosses_date_line = np.ptp(lon[placed] % 360) < min(90, np.ptp(lon[placed]) - 1)
    points = np.stack([lon % 360 if crosses_date_line else lon, lat], axis=1)
    distinct = np.unique(points[placed], axis=0)
    spacing = np.median(KDTree(distinct).query(distinct, k=2)[0][:, 1]) if len(distinct) > 1 else 1
    extent = np.ptp(distinct, axis=0).max()
    margin = (0.01 if extent > 90 else 0.1) * extent + spacing
    low, high = distinct.min(axis=0) - margin, distinct.max(axis=0) + margin
    inches_per_degree = min(np.array([PAGE_WIDTH - 0.6, MAP_HEIGHT - 0.3]) / (high - low))
    min_size = 1.2 if len(points) > 1000 else 3.5
    size = np.clip(0.95 * 72 * scale * inches_per_degree * spacing, min_size, MAX_MARKER_SIZE)
    is_crowded = len(points) > 5000
    for indices, colour in groups.values():
        x, y = points[indices].T
        panel.scatter(x, y, size**2, colour, marker="s", linewidths=0, rasterized=is_crowded)
    rings = shapely.get_rings(shapely.get_parts(list(read_continents(continents).values())))
    offsets = (0, 360) if crosses_date_line else (0,)
    lines = [shapely.get_coordinates(ring) + np.array([x, 0]) for ring in rings for x in offsets]
    panel.add_collection(LineCollection(lines, colors="#555555", linewidths=0.35), autolim=False)
    panel.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]), aspect="equal")
    panel.set(xlabel="Longitude (°)", ylabel="Latitude (°)")
    if extent < 5:  # its ticks have many digits
        panel.locator_params(axis="x", nbins=4)
    panel.grid(False)


@report_item("labels", when=lambda settings: settings.summarised)
def draw_labels(content: Content) -> CaptionedFigure:
    """Draw a histogram of each task's labels, or the frequencies of its classes, by split."""
    drawers: list[tuple[str, str, Callable[[Axes, Lines], None]]] = []  # task, x label, drawer
    for task, summary in content.summaries.items():
        labels, label = summary.tile_labels, summary.label
        if labels.shape[1] > 1:
            if not label.categorical:
                drawers.append((task, "Classes in a tile", partial(_histogram, labels.sum(axis=1))))
            drawers.append((task, "Class, commonest first", partial(_frequencies, labels)))
        else:
            title = "Mean label of a tile" if label.per_pixel else "Label"
            title += f" ({label.units})" if label.units else ""
            title += f", as {label.encodes}" if label.encodes else ""
            drawers.append((task, title, partial(_histogram, labels[:, 0])))
    columns = min(len(drawers), MAX_COLUMNS)
    rows = ceil(len(drawers) / columns)
    figure, axes = style.create_panels(rows, columns, 1.9 * rows)
    present = (name for splits in content.results.splits.values() for name in splits.shown)
    looks: dict[str, Style] = {
        name: {"color": colour, "linestyle": "-", "linewidth": 3 if name == TRAIN else 1.1}
        for name, colour in style.split_colours(present).items()
        if name not in (VAL, TUNING)
    }
    for panel, (task, title, draw) in zip(axes.flat, drawers, strict=False):
        shown = content.results.splits[task].shown
        draw(panel, [(indices, looks[name]) for name, indices in shown.items() if name in looks])
        unit = "Area" if content.metrics[task] == "miou" else "Tiles"
        panel.set(xlabel=title, ylabel=f"{unit} of the split (%)")
        panel.set_title(style.wrap_name(content.names.task(task), 72 // columns))
    for spare in axes.flat[len(drawers) :]:
        spare.remove()
    legend = [style.legend_entry(content.names.split(name), **looks[name]) for name in looks]
    style.add_legend(figure, legend)
    return CaptionedFigure(figure, "Labels of the training tiles and of each test split.")


def _histogram(values: np.ndarray, panel: Axes, lines: Lines) -> None:
    import seaborn as sns

    known = values[np.isfinite(values)]
    edges = np.histogram_bin_edges(known, HISTOGRAM_BINS)
    if (known % 1 == 0).all() and np.ptp(known) <= 2 * HISTOGRAM_BINS:
        edges = np.arange(known.min(), known.max() + 2) - 0.5
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    for indices, look in lines:
        options = {"stat": "percent", "element": "step", "fill": False} | look
        sns.histplot(x=values[indices], bins=edges, ax=panel, **options)


def _frequencies(labels: np.ndarray, panel: Axes, lines: Lines) -> None:
    order = np.argsort(-np.nansum(labels, axis=0), kind="stable")
    for indices, look in lines:
        shares = 100 * np.nanmean(labels[indices], axis=0)[order]
        panel.stairs(shares, np.arange(len(order) + 1) + 0.5, baseline=None, **look)
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    panel.set_ylim(0, 1.05 * panel.get_ylim()[1])
