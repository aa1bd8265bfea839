"""The look that all figures share.

Grids of panels, by task and test split.
"""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle
from math import ceil
from textwrap import fill
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from earthadapt.evaluation.settings import NO_ENCODER
from earthadapt.report.content import Content
from earthadapt.tiles.splits import GEOGRAPHIC_TEST, RANDOM_TEST, SPATIAL_CV, TRAIN, TUNING, VAL

PAGE_WIDTH = 6.9  # inches: the text width of a two-column paper
# Okabe and Ito's colour-blind safe set, then Tol's. Markers repeat the distinction.
COLOURS = (
    "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00",
    "#56B4E9", "#332288", "#882255", "#999933", "#44AA99",
    "#AA4499", "#117733",
)  # fmt: skip
MARKERS = "osD^vP<>XphdH*"
# Apart in lightness as well as hue, and none is an encoder's colour.
SPLIT_COLOURS = {
    TRAIN: "#D0D0D0",
    VAL: "#DDAA33",
    TUNING: "#6699CC",
    RANDOM_TEST: "#222255",
    SPATIAL_CV: "#225555",
    GEOGRAPHIC_TEST: "#BB5566",
}
SHIFT_COLOURS = ("#EE7733", "#33BBEE", "#AA3377", "#66AA55", "#997700")
METHOD_COLOURS = (
    "#8C8C8C",
    "#DDAA33",
    "#222255",
    "#BB5566",
    "#225522",
    "#6699CC",
    "#EE7733",
    "#000000",
)
MOST_LARGE_MARKS = 5
LEGEND_ROW_HEIGHT = 0.19
LEGEND_LETTER, LEGEND_MARK = 0.062, 0.55  # inches: a letter's width, and a mark's with its spaces
ROW_NAME_WIDTH = 22  # letters
INK, GREY = "#222222", "#8C8C8C"


@dataclass(frozen=True)
class CaptionedFigure:
    figure: Figure
    caption: str


@contextmanager
def paper_style() -> Iterator[None]:
    import seaborn as sns

    sizes = {"font.size": 8, "axes.titlesize": 8.5, "axes.labelsize": 8, "legend.fontsize": 8}
    ticks = {
        f"{axis}tick.{name}": value
        for axis in "xy"
        for name, value in (("labelsize", 7.5), ("major.size", 3), ("major.width", 0.7))
    }
    details: dict[Any, Any] = {
        **sizes,
        **ticks,
        "font.sans-serif": ["DejaVu Sans"],  # ships with matplotlib, so all machines draw alike
        "grid.color": "#E6E6E6",
        "axes.grid": True,
        "axes.linewidth": 0.7,
        "axes.titleweight": "bold",
        "axes.spines.top": False,
        "axes.spines.right": False,
        "lines.markersize": 4.5,
        "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
        "text.parse_math": False,  # a $ in a name is a dollar sign
    }
    style = sns.axes_style("ticks") | sns.plotting_context("paper")
    with mpl.rc_context(style), warnings.catch_warnings():
        mpl.rcParams.update(details)
        # A letter that the font lacks is drawn as a box, and the text beside the figure has it.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        yield


def panels(rows: int, columns: int, height: float, **options: Any) -> tuple[Figure, np.ndarray]:
    figure = Figure((PAGE_WIDTH, height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def look(encoder: str, twins: Mapping[str, str | None]) -> dict[str, Any]:
    """An encoder's colour and marker, by its place in the study. Twins share the colour."""
    if encoder == NO_ENCODER:
        return {"color": INK, "marker": "o"}
    families = list(dict.fromkeys(twin or name for name, twin in twins.items()))
    return {
        "color": COLOURS[families.index(twins[encoder] or encoder) % len(COLOURS)],
        "marker": MARKERS[list(twins).index(encoder) % len(MARKERS)],
    }


def split_colours(names: Iterable[str]) -> dict[str, str]:
    """Return the splits' colours in the usual order, and then those of the shifts."""
    given = dict.fromkeys(names)
    shifts = zip((name for name in given if name not in SPLIT_COLOURS), cycle(SHIFT_COLOURS))
    return {name: colour for name, colour in SPLIT_COLOURS.items() if name in given} | dict(shifts)


def method_look(place: int) -> dict[str, Any]:
    colour, marker = METHOD_COLOURS[place % len(METHOD_COLOURS)], MARKERS[place % len(MARKERS)]
    return {"color": colour, "marker": marker, "markersize": 3.2, "linewidth": 0.9}


def mark_size(neighbours: int, small: float = 3) -> dict[str, Any]:
    crowded = {"markersize": small, "markeredgewidth": 0.6, "linewidth": 0.8}
    return crowded if neighbours > MOST_LARGE_MARKS else {}


def key(label: str, **style: Any) -> Line2D:
    defaults: dict[str, Any] = {"linestyle": "none", "color": INK}
    return Line2D([], [], label=label, **defaults | style)


def wrapped(name: str, width: int = ROW_NAME_WIDTH) -> str:
    """Break a name into lines of at most `width` letters, unless a short word is longer."""
    is_too_long = any(len(word) > 1.5 * width for word in name.split())
    return fill(name, width, break_on_hyphens=False, break_long_words=is_too_long)


def add_legend(figure: Figure, keys: Sequence[Artist], most_columns: int = 5) -> None:
    if keys:
        lengths = np.array([len(str(each.get_label())) for each in keys])
        columns = min(len(keys), most_columns)
        while columns > 1 and _legend_width(lengths, columns) > figure.get_figwidth():
            columns -= 1
        figure.set_figheight(figure.get_figheight() + LEGEND_ROW_HEIGHT * ceil(len(keys) / columns))
        figure.legend(handles=keys, loc="outside lower center", ncols=columns, frameon=False)


def _legend_width(lengths: np.ndarray, columns: int) -> float:
    longest = [column.max() for column in np.array_split(lengths, columns)]
    return float(LEGEND_MARK * columns + LEGEND_LETTER * sum(longest))


def dodge(count: int, spread: float = 0.6) -> np.ndarray:
    """Offsets that set `count` marks side by side around a tick."""
    return (np.arange(count) - (count - 1) / 2) * spread / max(count, 1)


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
