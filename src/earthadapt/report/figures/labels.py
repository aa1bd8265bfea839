"""How the labels of each split are distributed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from earthadapt.report.content import Content
from earthadapt.report.exhibits import exhibit
from earthadapt.report.style import Plate, add_legend, key, panels, split_colours, wrapped
from earthadapt.tiles.splits import TRAIN, TUNING, VAL

MOST_COLUMNS, BINS = 3, 25
NOT_SHOWN = {VAL, TUNING}
Lines = list[tuple[np.ndarray, dict[str, Any]]]  # each split's rows and style


@exhibit("labels", when=lambda settings: settings.summarised)
def draw(content: Content) -> Plate:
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
    return Plate(figure, "Labels of the training tiles and of each test split.")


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
