"""The look that all figures share: colours and markers, legends, and grids of panels.

Draw within `paper_style()`. `create_panels` makes a plain grid, `panels_by_task` one with a column
for each task, and `panels_by_task_and_split` one that also has a row for each test split.
"""

import warnings
from collections.abc import Iterable, Iterator, Sequence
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
from earthadapt.report.names import Line
from earthadapt.tiles.splits import GEOGRAPHIC_TEST, RANDOM_TEST, SPATIAL_CV, TRAIN, TUNING, VAL

INK = "#222222"
GREY = "#8C8C8C"
# Okabe and Ito's colour-blind safe set, then Tol's. Markers repeat the distinction.
COLOURS = (
    "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9",
    "#332288", "#882255", "#999933", "#44AA99", "#AA4499", "#117733",
)  # fmt: skip
MARKERS = "osD^vP<>XphdH*"
# These differ in lightness as well as hue, and none is an encoder's colour.
SPLIT_COLOURS = {
    TRAIN: "#D0D0D0",
    VAL: "#DDAA33",
    TUNING: "#6699CC",
    RANDOM_TEST: "#222255",
    SPATIAL_CV: "#225555",
    GEOGRAPHIC_TEST: "#BB5566",
}
SHIFT_COLOURS = ("#EE7733", "#33BBEE", "#AA3377", "#66AA55", "#997700")
METHOD_COLOURS = (GREY, "#DDAA33", "#222255", "#BB5566", "#225522", "#6699CC", "#EE7733", "#000000")
KIND_COLOURS = {
    "mean": "#BBBBBB", "trees": "#117733", "forest": "#999933", "ridge": "#CC79A7",
    "lp": "#56B4E9", "ft": "#0072B2", "jt": "#000000", "ttt": "#E69F00", "ttt_geo": "#D55E00",
    "assimilate": "#882255", "ttt_input": "#8C6D31", "fused": "#44AA99",
    "ttt_smooth": "#332288", "tent": "#8C8C8C",
}  # fmt: skip
MAX_LARGE_MARKERS = 5
MAX_WIDE_PANELS = 3

# In inches.
PAGE_WIDTH = 6.9  # the text width of a two-column paper
MIN_PANEL_WIDTH = 1.3
LEGEND_ROW_HEIGHT = 0.19
LEGEND_LETTER_WIDTH = 0.062
LEGEND_MARKER_WIDTH = 0.55  # with the spaces around it

# In letters.
TITLE_WIDTH = 62  # across all panels
MIN_TITLE_WIDTH = 12

Style = dict[str, Any]  # keyword arguments of `Axes.plot`


@dataclass(frozen=True)
class CaptionedFigure:
    """What a function that draws one of the report's figures returns."""

    figure: Figure
    caption: str


@contextmanager
def paper_style() -> Iterator[None]:
    """Set matplotlib's fonts, sizes and grid for print, within a `with` block."""
    import seaborn as sns

    overrides: dict[Any, Any] = {
        "font.size": 8,
        "font.sans-serif": ["DejaVu Sans"],  # ships with matplotlib, so all machines draw alike
        "legend.fontsize": 8,
        "grid.color": "#E6E6E6",
        "lines.markersize": 4.5,
        "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
        "text.parse_math": False,  # a $ in a name is a dollar sign
    }
    base = sns.axes_style("ticks") | sns.plotting_context("paper")
    with mpl.rc_context(base | overrides), warnings.catch_warnings():
        mpl.rc("axes", titlesize=8.5, titleweight="bold", labelsize=8, linewidth=0.7, grid=True)
        mpl.rc("axes.spines", top=False, right=False)
        mpl.rc("xtick", labelsize=7.5)
        mpl.rc("ytick", labelsize=7.5)
        mpl.rc("xtick.major", size=3, width=0.7)
        mpl.rc("ytick.major", size=3, width=0.7)
        # A letter that the font lacks is drawn as a box, and the text beside the figure has it.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        yield


def encoder_style(content: Content, encoder: str) -> Style:
    """Return an encoder's colour and marker. It shares its colour with its `twin_of`."""
    if encoder == NO_ENCODER:
        return {"color": INK, "marker": "o"}
    twin_of = content.settings.encoders
    families = list(dict.fromkeys(twin or name for name, twin in twin_of.items()))
    return {
        "color": COLOURS[families.index(twin_of[encoder] or encoder) % len(COLOURS)],
        "marker": MARKERS[list(twin_of).index(encoder) % len(MARKERS)],
    }


def method_style(index: int) -> Style:
    """Return the style of the method with this index among those of a figure."""
    colour = METHOD_COLOURS[index % len(METHOD_COLOURS)]
    marker = MARKERS[index % len(MARKERS)]
    return {"color": colour, "marker": marker, "markersize": 3.2, "linewidth": 0.9}


def line_styles(content: Content) -> dict[Line, Style]:
    """Return a colour of its own for each line of the study. A kind's first has the kind's."""
    lines, unused = content.by_line(content.settings.runs), dict(KIND_COLOURS)
    colours = {line: unused.pop(content.settings.kinds[line.method], "") for line in lines}
    others = [line for line in lines if not colours[line]]
    colours |= dict(zip(others, distinct_colours(len(others)), strict=True))
    return {line: method_style(i) | {"color": colours[line]} for i, line in enumerate(lines)}


def distinct_colours(count: int, preferred: Sequence[str] = ()) -> Sequence[str]:
    """Return the preferred colours if they are enough, or else evenly spaced hues."""
    import seaborn as sns

    return preferred[:count] if count <= len(preferred) else sns.husl_palette(count).as_hex()


def marker_size(count: int, small: float = 3) -> Style:
    """Return a smaller size if `count` markers side by side would be crowded."""
    crowded = {"markersize": small, "markeredgewidth": 0.6, "linewidth": 0.8}
    return crowded if count > MAX_LARGE_MARKERS else {}


def split_colours(splits: Iterable[str]) -> dict[str, str]:
    """Return the colours of the splits in their usual order, and then those of the shifts."""
    names = dict.fromkeys(splits)
    shifts = zip((name for name in names if name not in SPLIT_COLOURS), cycle(SHIFT_COLOURS))
    return {name: colour for name, colour in SPLIT_COLOURS.items() if name in names} | dict(shifts)


def dodge(count: int, spread: float = 0.6) -> np.ndarray:
    """Return the offsets that set `count` markers side by side around a tick."""
    return (np.arange(count) - (count - 1) / 2) * spread / max(count, 1)


def wrap_name(name: str, width: int = 22) -> str:
    """Break a name into lines of `width` letters. Only a much longer word is itself broken."""
    is_too_long = any(len(word) > 1.5 * width for word in name.split())
    return fill(name, width, break_on_hyphens=False, break_long_words=is_too_long)


def legend_entry(label: str, **style: Any) -> Line2D:
    """Return an entry for `add_legend`."""
    defaults: Style = {"linestyle": "none", "color": INK}
    return Line2D([], [], label=label, **defaults | style)


def encoder_entries(content: Content, encoders: Iterable[str]) -> list[Line2D]:
    return [
        legend_entry(content.names.encoder(name), **encoder_style(content, name))
        for name in encoders
    ]


def add_legend(figure: Figure, entries: Sequence[Artist], max_columns: int = 5) -> None:
    """Put a legend below the panels, in as many columns as fit, and heighten the figure for it."""
    if not entries:
        return
    lengths = np.array([len(str(entry.get_label())) for entry in entries])
    columns = min(len(entries), max_columns)
    while columns > 1 and _legend_width(lengths, columns) > figure.get_figwidth():
        columns -= 1
    figure.set_figheight(figure.get_figheight() + LEGEND_ROW_HEIGHT * ceil(len(entries) / columns))
    figure.legend(handles=entries, loc="outside lower center", ncols=columns, frameon=False)


def _legend_width(lengths: np.ndarray, columns: int) -> float:
    letters = sum(column.max() for column in np.array_split(lengths, columns))
    return float(LEGEND_MARKER_WIDTH * columns + LEGEND_LETTER_WIDTH * letters)


def create_panels(
    rows: int, columns: int, height: float, **options: Any
) -> tuple[Figure, np.ndarray]:
    """Return a figure as wide as the page and `height` inches high, and a 2-D array of its axes."""
    figure = Figure((PAGE_WIDTH, height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def panels_by_task(
    content: Content, rows: int, height: float, **options: Any
) -> tuple[Figure, np.ndarray]:
    """Like `create_panels`, with a titled column for each task."""
    figure, axes = create_panels(rows, len(content.tasks), height, **options)
    figure.set_figwidth(max(PAGE_WIDTH, MIN_PANEL_WIDTH * len(content.tasks)))
    width = max(MIN_TITLE_WIDTH, TITLE_WIDTH // len(content.tasks))
    for panel, task in zip(axes[0], content.tasks, strict=True):
        panel.set_title(wrap_name(content.names.task(task), width))
    for panel in axes.flat:
        panel.xaxis.set_major_locator(MaxNLocator(3 if is_narrow(content) else 6, steps=[1, 2, 5]))
        panel.yaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5]))
    return figure, axes


def panels_by_task_and_split(
    content: Content, row_height: float, **options: Any
) -> tuple[Figure, dict[tuple[str, str], Axes]]:
    """Return a figure with a titled row for each test split, and its axes by (task, split)."""
    splits = content.splits
    figure, axes = panels_by_task(content, len(splits), row_height * len(splits) + 0.5, **options)
    for panel, split in zip(axes[:, -1], splits, strict=True):
        title = wrap_name(content.names.split(split), 18 if row_height > 1.5 else 11)
        panel.text(
            1.02, 0.5, title, transform=panel.transAxes, rotation=270, va="center", ma="center"
        )
    return figure, {
        (task, split): axes[row, column]
        for row, split in enumerate(splits)
        for column, task in enumerate(content.tasks)
    }


def is_narrow(content: Content) -> bool:
    """Return whether there are so many tasks that their panels are narrow."""
    return len(content.tasks) > MAX_WIDE_PANELS


def label_axes(content: Content, panel: Axes, task: str, split: str, x: str, y: str) -> None:
    """Label x in the bottom row, and y unless a narrow panel's left neighbour has its metric."""
    if split == content.splits[-1]:
        panel.set_xlabel(x)
    column = content.tasks.index(task)
    repeats = column > 0 and content.metrics[content.tasks[column - 1]] == content.metrics[task]
    if not (repeats and is_narrow(content)):
        panel.set_ylabel(y)


def label_rows(panel: Axes, names: Sequence[str]) -> None:
    """Make the y axis a list of names, with the first at the top."""
    panel.set_yticks(range(len(names)), names)
    panel.set_ylim(len(names) - 0.4, -0.6)
    panel.grid(False, axis="y")
