"""A grid of panels: a column for each task, and a row for each test split."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from earthadapt.report.content import Content
from earthadapt.report.style import panels

MARGINS = 0.7  # inches, for the titles and the legend


def task_by_split(
    content: Content, row_height: float, share_scale: bool
) -> tuple[Figure, dict[tuple[str, str], Axes]]:
    splits, tasks = content.splits, content.tasks
    height = row_height * len(splits) + MARGINS
    figure, axes = panels(len(splits), len(tasks), height, sharex=True, sharey=share_scale)
    for panel, task in zip(axes[0], tasks, strict=True):
        panel.set_title(task)
    for panel, split in zip(axes[:, -1], splits, strict=True):
        title = content.split_title(split).replace(" (", "\n(")
        panel.text(
            1.02, 0.5, title, transform=panel.transAxes, rotation=270, va="center", ma="center"
        )
    return figure, {
        (task, split): axes[row, column]
        for row, split in enumerate(splits)
        for column, task in enumerate(tasks)
    }
