"""Where the tiles of each split lie."""

import numpy as np
import shapely
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from scipy.spatial import KDTree

from earthadapt.report.content import Content
from earthadapt.report.style import PAGE_WIDTH, SPLIT_COLOURS, Plate, add_legend, key, panels
from earthadapt.tiles.regions import read_continents
from earthadapt.tiles.splits import TRAIN, VAL, Splits

TITLES = {TRAIN: "Train", VAL: "Validation"}
PANEL_HEIGHT = 2.75
LARGEST_MARK = 9  # points


def draw(content: Content) -> Plate:
    tasks_by_layout: dict[bytes, list[str]] = {}
    for task, splits in content.results.splits.items():
        layout = b"|".join(
            splits.lon[r].tobytes() + splits.lat[r].tobytes() for r in splits.rows.values()
        )
        tasks_by_layout.setdefault(layout, []).append(task)
    outlines = shapely.get_rings(
        shapely.get_parts(list(read_continents(content.inputs["continents"]).values()))
    )
    columns = 1 if len(tasks_by_layout) <= 2 else 2
    rows = -(-len(tasks_by_layout) // columns)
    figure, axes = panels(rows, columns, (PANEL_HEIGHT / columns + 0.45) * rows)
    for spare in axes.flat[len(tasks_by_layout) :]:
        spare.remove()
    counts = []
    for panel, tasks in zip(axes.flat, tasks_by_layout.values(), strict=False):
        splits = content.results.splits[tasks[0]]
        _draw_tiles(panel, splits, 1 / columns)
        lines = [shapely.get_coordinates(ring) for ring in outlines]
        panel.add_collection(
            LineCollection(lines, colors="#555555", linewidths=0.35), autolim=False
        )
        panel.set_title(", ".join(tasks))
        sizes = (f"{len(rows):,} {name.replace('_', ' ')}" for name, rows in splits.rows.items())
        counts.append(f"{', '.join(tasks)}: {', '.join(sizes)}")
    add_legend(
        figure,
        [
            key(TITLES.get(name) or content.split_title(name), marker="s", color=colour)
            for name, colour in SPLIT_COLOURS.items()
        ],
    )
    return Plate(
        figure,
        f"The tiles of each split. {content.settings.hold_out} is held out; the other tiles are "
        f"divided at random, without a spatial buffer. Tiles in {'; '.join(counts)}. "
        "Outlines: Natural Earth.",
    )


def _draw_tiles(panel: Axes, splits: Splits, scale: float) -> None:
    points = np.stack([splits.lon, splits.lat], axis=1)
    placed = points[np.isfinite(points).all(axis=1)]
    spacing = np.median(KDTree(placed).query(placed, k=2)[0][:, 1])
    margin = 0.01 * np.ptp(placed, axis=0).max() + spacing
    low, high = placed.min(axis=0) - margin, placed.max(axis=0) + margin
    inches_per_degree = min(np.array([PAGE_WIDTH - 0.6, PANEL_HEIGHT - 0.3]) / (high - low))
    side = np.clip(0.95 * 72 * scale * inches_per_degree * spacing, 1.2, LARGEST_MARK)
    for name, rows in splits.rows.items():
        lon, lat = points[rows].T
        panel.scatter(
            lon,
            lat,
            s=side**2,
            marker="s",
            linewidths=0,
            c=SPLIT_COLOURS[name],
            rasterized=len(points) > 5000,
        )
    panel.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]), aspect="equal")
    panel.set(xlabel="Longitude (°)", ylabel="Latitude (°)")
    panel.grid(False)
