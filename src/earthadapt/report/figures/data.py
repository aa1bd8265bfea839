"""Where the tiles of each split lie.

How the labels of each split are distributed.

How much of each modality is missing.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from textwrap import fill
from typing import Any

import numpy as np
import pandas as pd
import shapely
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from earthadapt.report.content import Content
from earthadapt.report.items import report_item
from earthadapt.report.style import (
    PAGE_WIDTH,
    CaptionedFigure,
    add_legend,
    key,
    panels,
    split_colours,
    wrapped,
)
from earthadapt.tiles.regions import read_continents
from earthadapt.tiles.splits import RANDOM_TEST, SPATIAL_CV, TRAIN, TUNING, VAL, Splits

SPLIT_TITLES = {TRAIN: "Train", VAL: "Validation", TUNING: "Tuning region"}
FOLD_COLOURS = ("#332288", "#88CCEE", "#117733", "#DDCC77", "#777777", "#44AA99", "#999933")
PANEL_HEIGHT = 2.75
TITLE_WIDTH = 70  # letters
LARGEST_MARK = 9  # points


@report_item("split_map", title="Map of the splits")
def draw_split_map(content: Content) -> CaptionedFigure:
    names = content.names
    tasks_by_layout: dict[bytes, list[str]] = {}
    unplaced = [t for t, each in content.results.splits.items() if np.isnan(each.lon).all()]
    without = f"The tiles of {names.tasks(unplaced)} have no positions." if unplaced else ""
    if len(unplaced) == len(content.tasks):
        figure = Figure((PAGE_WIDTH, 0.4))
        figure.text(0.5, 0.5, "No map: the tiles have no positions.", ha="center", va="center")
        return CaptionedFigure(figure, without)
    for task, splits in content.results.splits.items():
        if task in unplaced:
            continue
        layout = b"|".join(
            splits.lon[r].tobytes() + splits.lat[r].tobytes() for r in splits.rows.values()
        )
        tasks_by_layout.setdefault(layout, []).append(task)
    columns = 1 if len(tasks_by_layout) <= 2 else 2
    rows = -(-len(tasks_by_layout) // columns)
    figure, axes = panels(rows, columns, (PANEL_HEIGHT / columns + 0.45) * rows)
    for spare in axes.flat[len(tasks_by_layout) :]:
        spare.remove()
    counts = []
    colours: dict[str, str] = {}
    for panel, tasks in zip(axes.flat, tasks_by_layout.values(), strict=False):
        splits = content.results.splits[tasks[0]]
        groups = groups_of(
            splits, (n for each in content.results.splits.values() for n in each.rows)
        )
        draw_places(
            panel, splits.lon, splits.lat, groups, content.inputs["continents"], 1 / columns
        )
        panel.set_title(fill(names.tasks(tasks), TITLE_WIDTH // columns))
        colours |= {name: colour for name, (_, colour) in groups.items()}
        counts.append(f"{names.tasks(tasks)}: {_sizes(content, splits)}")
    titles = {n: n.capitalize() if n.startswith("fold ") else names.split(n) for n in colours}
    add_legend(figure, [key(titles[n], marker="s", color=c) for n, c in colours.items()], 6)
    sentences = [
        "The tiles of each split.",
        f"{names.region} is held out." if content.settings.hold_out else "",
        "The random test has no spatial buffer." if RANDOM_TEST in colours else "",
        f"Apart from {names.phrase('forest')}, no method learns from a tile that overlaps its "
        "test fold."
        if "fold 1" in colours
        else "",
        f"Tiles in {'; '.join(counts)}. Outlines: Natural Earth.",
        without,
    ]
    return CaptionedFigure(figure, " ".join(filter(None, sentences)))


def groups_of(splits: Splits, every_split: Iterable[str] = ()) -> dict[str, tuple[np.ndarray, str]]:
    """Rows and their colour, by split. Cross-validation is shown fold by fold."""
    groups, colours = {}, split_colours([*every_split, *splits.rows])
    for name, rows in splits.shown.items():
        if name == SPATIAL_CV and splits.folds is not None:
            for fold in np.unique(splits.folds):
                colour = FOLD_COLOURS[fold % len(FOLD_COLOURS)]
                groups[f"fold {fold + 1}"] = rows[splits.folds == fold], colour
        else:
            groups[name] = rows, colours[name]
    return groups


def _sizes(content: Content, splits: Splits) -> str:
    uses = {
        TRAIN: "for training",
        VAL: "for validation",
        TUNING: "for tuning",
        RANDOM_TEST: "in the random test",
    }
    return ", ".join(
        f"{len(rows):,} in {splits.blocks_in_words}"
        if name == SPATIAL_CV
        else f"{len(rows):,} {uses.get(name) or content.names.place(name)}"
        for name, rows in splits.shown.items()
    )


def draw_places(
    panel: Axes,
    lon: np.ndarray,
    lat: np.ndarray,
    groups: Mapping[str, tuple[np.ndarray, Any]],
    continents: Path,
    scale: float = 1,
) -> None:
    from scipy.spatial import KDTree

    placed = np.isfinite(lon) & np.isfinite(lat)
    # Plots on both sides of the date line stay together.
    across = np.ptp(lon[placed] % 360) < min(90, np.ptp(lon[placed]) - 1)
    points = np.stack([lon % 360 if across else lon, lat], axis=1)
    distinct = np.unique(points[placed], axis=0)
    spacing = np.median(KDTree(distinct).query(distinct, k=2)[0][:, 1]) if len(distinct) > 1 else 1
    extent = np.ptp(distinct, axis=0).max()
    margin = (0.01 if extent > 90 else 0.1) * extent + spacing
    low, high = distinct.min(axis=0) - margin, distinct.max(axis=0) + margin
    inches_per_degree = min(np.array([PAGE_WIDTH - 0.6, PANEL_HEIGHT - 0.3]) / (high - low))
    smallest = 1.2 if len(points) > 1000 else 3.5
    side = np.clip(0.95 * 72 * scale * inches_per_degree * spacing, smallest, LARGEST_MARK)
    for rows, colour in groups.values():
        x, y = points[rows].T
        panel.scatter(
            x, y, side**2, colour, marker="s", linewidths=0, rasterized=len(points) > 5000
        )
    rings = shapely.get_rings(shapely.get_parts(list(read_continents(continents).values())))
    turns = np.array([[0, 0], [360, 0]][: 1 + across])
    lines = [shapely.get_coordinates(ring) + turn for ring in rings for turn in turns]
    panel.add_collection(LineCollection(lines, colors="#555555", linewidths=0.35), autolim=False)
    panel.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]), aspect="equal")
    panel.set(xlabel="Longitude (°)", ylabel="Latitude (°)")
    if extent < 5:  # its ticks have many digits
        panel.locator_params(axis="x", nbins=4)
    panel.grid(False)


MOST_COLUMNS, BINS = 3, 25
NOT_SHOWN = {VAL, TUNING}
Lines = list[tuple[np.ndarray, dict[str, Any]]]  # each split's rows and style


@report_item("labels", when=lambda settings: settings.summarised)
def draw_labels(content: Content) -> CaptionedFigure:
    drawers: list[tuple[str, str, Callable[[Axes, Lines], None]]] = []
    for task, summary in content.summaries.items():
        labels, units = summary.tile_labels, summary.label.units
        if labels.shape[1] > 1:
            counts = partial(_histogram, labels.sum(axis=1))
            if not summary.label.categorical:
                drawers.append((task, "Classes in a tile", counts))
            drawers.append((task, "Class, commonest first", partial(_frequencies, labels)))
        else:
            name = "Mean label of a tile" if summary.label.per_pixel else "Label"
            title = f"{name} ({units})" if units else name
            title += f", as {summary.label.encodes}" if summary.label.encodes else ""
            drawers.append((task, title, partial(_histogram, labels[:, 0])))
    columns = min(len(drawers), MOST_COLUMNS)
    rows = -(-len(drawers) // columns)
    figure, axes = panels(rows, columns, 1.9 * rows)
    present = (name for splits in content.results.splits.values() for name in splits.shown)
    styles: dict[str, dict[str, Any]] = {
        name: {"color": colour, "linestyle": "-", "linewidth": 3 if name == TRAIN else 1.1}
        for name, colour in split_colours(present).items()
        if name not in NOT_SHOWN
    }
    for panel, (task, title, drawer) in zip(axes.flat, drawers, strict=False):
        shown = content.results.splits[task].shown
        drawer(
            panel, [(members, styles[name]) for name, members in shown.items() if name in styles]
        )
        panel.set(xlabel=title, ylabel=f"{_counted(content, task)} of the split (%)")
        panel.set_title(wrapped(content.names.task(task), 72 // columns))
    for panel in axes.flat[len(drawers) :]:
        panel.remove()
    add_legend(figure, [key(content.split_title(name), **style) for name, style in styles.items()])
    return CaptionedFigure(figure, "Labels of the training tiles and of each test split.")


def _counted(content: Content, task: str) -> str:
    return "Area" if content.metrics[task] == "miou" else "Tiles"


def _histogram(values: np.ndarray, panel: Axes, lines: Lines) -> None:
    import seaborn as sns

    known = values[np.isfinite(values)]
    edges = np.histogram_bin_edges(known, BINS)
    if (known % 1 == 0).all() and np.ptp(known) <= 2 * BINS:
        edges = np.arange(known.min(), known.max() + 2) - 0.5
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    for rows, style in lines:
        options = {"stat": "percent", "element": "step", "fill": False} | style
        sns.histplot(x=values[rows], bins=edges, ax=panel, **options)


def _frequencies(labels: np.ndarray, panel: Axes, lines: Lines) -> None:
    order = np.argsort(-np.nansum(labels, axis=0), kind="stable")
    for rows, style in lines:
        shares = 100 * np.nanmean(labels[rows], axis=0)[order]
        panel.stairs(shares, np.arange(len(order) + 1) + 0.5, baseline=None, **style)
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    panel.set_ylim(0, 1.05 * panel.get_ylim()[1])


MISSING_TITLES = ("Tiles without the modality (%)", "Missing values (%)")


@report_item("missing_values", when=lambda settings: settings.summarised)
def draw_missing_values(content: Content) -> CaptionedFigure:
    import seaborn as sns

    slanted = len(content.summaries) > 2
    names = {task: content.names.task(task) for task in content.summaries}
    if not slanted:
        names = {task: wrapped(name, 20) for task, name in names.items()}
    shares = [
        pd.DataFrame(
            {
                task: {name: 100 * pair[place] for name, pair in summary.missing.items()}
                for task, summary in content.summaries.items()
            }
        ).rename(index=content.names.of, columns=names)
        for place in range(len(MISSING_TITLES))
    ]
    below = 0.045 * max(map(len, names.values())) if slanted else 0.1  # inches
    figure, axes = panels(1, 2, 0.6 + below + 0.19 * len(shares[0]), sharey=True)
    for panel, table, title in zip(axes[0], shares, MISSING_TITLES, strict=True):
        options = {"cmap": "Greys", "vmin": 0, "vmax": 100, "cbar": False, "linewidths": 0.4}
        sns.heatmap(table, annot=True, fmt=".1f", linecolor="#E6E6E6", ax=panel, **options)
        panel.set_title(title)
        panel.grid(False)
        panel.tick_params(length=0, labelrotation=0)
        if slanted:
            panel.tick_params(axis="x", labelrotation=50, labelrotation_mode="xtick")
    return CaptionedFigure(figure, "Gaps in each modality, over all of a task's tiles and bands.")
