"""Grids of panels, by task and test split."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from earthadapt.report.content import Content
from earthadapt.report.style import PAGE_WIDTH, key, look, panels, wrapped

MARGINS = 0.5  # inches, for the titles and the axis below
MOST_WIDE_PANELS = 3
TITLE_LETTERS = 62  # that fit across all panels
SHORTEST_TITLE_LINE = 12
NARROWEST_PANEL = 1.3  # inches
LOW_ROW = 1.5  # inches: too low for a split's name on one line


def by_task(
    content: Content, rows: int, height: float, **options: Any
) -> tuple[Figure, np.ndarray]:
    figure, axes = panels(rows, len(content.tasks), height, **options)
    figure.set_figwidth(max(PAGE_WIDTH, NARROWEST_PANEL * len(content.tasks)))
    width = max(SHORTEST_TITLE_LINE, TITLE_LETTERS // len(content.tasks))
    for panel, task in zip(axes[0], content.tasks, strict=True):
        panel.set_title(wrapped(content.names.task(task), width))
    for panel in axes.flat:
        panel.xaxis.set_major_locator(MaxNLocator(3 if is_narrow(content) else 6, steps=[1, 2, 5]))
        panel.yaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5]))
    return figure, axes


def task_by_split(
    content: Content, row_height: float, **sharing: Any
) -> tuple[Figure, dict[tuple[str, str], Axes]]:
    """Return panels with a row for each test split."""
    splits = content.splits
    figure, axes = by_task(content, len(splits), row_height * len(splits) + MARGINS, **sharing)
    for panel, split in zip(axes[:, -1], splits, strict=True):
        title = wrapped(content.split_title(split), 18 if row_height > LOW_ROW else 11)
        panel.text(
            1.02, 0.5, title, transform=panel.transAxes, rotation=270, va="center", ma="center"
        )
    return figure, {
        (task, split): axes[row, column]
        for row, split in enumerate(splits)
        for column, task in enumerate(content.tasks)
    }


def is_narrow(content: Content) -> bool:
    return len(content.tasks) > MOST_WIDE_PANELS


def label_scale(content: Content, panel: Axes, task: str, text: str) -> None:
    """Label a panel's y axis, unless it is narrow and its neighbour has the same label."""
    place = content.tasks.index(task)
    neighbour = content.tasks[place - 1]
    if not (place and is_narrow(content) and content.metrics[neighbour] == content.metrics[task]):
        panel.set_ylabel(text)


def encoder_keys(content: Content, shown: Sequence[str]) -> list[Line2D]:
    twins = content.settings.encoders
    return [key(content.names.encoder(encoder), **look(encoder, twins)) for encoder in shown]


def name_rows(panel: Axes, names: Sequence[str]) -> None:
    panel.set_yticks(range(len(names)), names)
    panel.set_ylim(len(names) - 0.4, -0.6)
    panel.grid(False, axis="y")
