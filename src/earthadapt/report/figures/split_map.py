"""Where the tiles of each split lie."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from textwrap import fill
from typing import Any

import numpy as np
import shapely
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from earthadapt.report.content import Content
from earthadapt.report.exhibits import exhibit
from earthadapt.report.style import PAGE_WIDTH, Plate, add_legend, key, panels, split_colours
from earthadapt.tiles.regions import read_continents
from earthadapt.tiles.splits import RANDOM_TEST, SPATIAL_CV, TRAIN, TUNING, VAL, Splits

TITLES = {TRAIN: "Train", VAL: "Validation", TUNING: "Tuning region"}
FOLD_COLOURS = ("#332288", "#88CCEE", "#117733", "#DDCC77", "#777777", "#44AA99", "#999933")
PANEL_HEIGHT = 2.75
TITLE_WIDTH = 70  # letters
LARGEST_MARK = 9  # points


@exhibit("split_map", title="Map of the splits")
def draw(content: Content) -> Plate:
    names = content.names
    tasks_by_layout: dict[bytes, list[str]] = {}
    unplaced = [t for t, each in content.results.splits.items() if np.isnan(each.lon).all()]
    without = f"The tiles of {names.tasks(unplaced)} have no positions." if unplaced else ""
    if len(unplaced) == len(content.tasks):
        figure = Figure((PAGE_WIDTH, 0.4))
        figure.text(0.5, 0.5, "No map: the tiles have no positions.", ha="center", va="center")
        return Plate(figure, without)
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
    return Plate(figure, " ".join(filter(None, sentences)))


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
