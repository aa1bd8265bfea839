"""EarthShift's figures: the gap under each shift, and shifted against in-distribution scores."""

from collections import Counter
from itertools import product
from math import ceil, isnan

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from earthadapt.evaluation.bootstrap import MIN_BLOCKS
from earthadapt.evaluation.results import MIN_LINE_POINTS, REFITS, fit_line, line_band
from earthadapt.evaluation.settings import NO_ENCODER
from earthadapt.report import style
from earthadapt.report.content import Content, select
from earthadapt.report.items import format_number, report_item
from earthadapt.report.names import METRIC_NAMES
from earthadapt.report.settings import ReportSettings
from earthadapt.report.style import GREY, INK, CaptionedFigure

MAX_COLUMNS = 5


@report_item(
    "shift_gaps",
    when=lambda settings: settings.shifts and settings.runs_with_gaps,
    title="Gaps under shifts",
)
def draw_gaps(content: Content) -> CaptionedFigure:
    """Draw a panel for each kind of shift, a row for each task, and a bar for each method."""
    table = content.robustness
    table = table.assign(line=content.line_names(table))
    gaps = table.groupby(["shift", "task", "line"], sort=False)["gap"].agg(["mean", "std"])
    gaps = gaps.reset_index()
    styles = {content.names.line(line): look for line, look in style.line_styles(content).items()}
    looks = {name: look for name, look in styles.items() if name in set(gaps["line"])}
    kinds = gaps.groupby("shift", sort=False)
    sizes = kinds["task"].nunique().tolist() or [1]
    height = 0.3 + 0.45 * len(sizes) + (0.1 + 0.07 * len(looks)) * sum(sizes)
    figure, axes = style.create_panels(len(sizes), 1, height, height_ratios=sizes)
    for panel, (kind, rows) in zip(axes[:, 0], kinds, strict=False):
        tasks = list(rows["task"].unique())
        for offset, (line, look) in zip(style.dodge(len(looks), 0.8), looks.items(), strict=True):
            bars = select(rows, line=line)
            y = bars["task"].map(tasks.index).to_numpy(float) + offset
            panel.barh(y, bars["mean"], 0.7 / len(looks), color=look["color"], alpha=0.35, lw=0)
            panel.errorbar(bars["mean"], y, xerr=bars["std"].fillna(0), linestyle="none", **look)
        panel.axvline(0, color=INK, linewidth=0.7)
        panel.use_sticky_edges = False
        panel.set_title(str(kind).capitalize(), loc="left")
        style.label_rows(panel, [style.wrap_name(content.names.gap(task), 32) for task in tasks])
    axes[-1, 0].set_xlabel("Gap: score in distribution minus score under the shift")
    legend = [style.legend_entry(name, **look) for name, look in looks.items()]
    style.add_legend(figure, legend, 7)
    return CaptionedFigure(
        figure,
        "The gap of each task under each shift with all labels: mean and standard deviation over "
        f"encoders. Each kind of shift has its own scale. {_describe_metrics(content)} "
        + content.describe_seeds("for each encoder"),
    )


def _methods_with_a_line(settings: ReportSettings) -> set[str]:
    """Return the methods that have enough points for a fitted line under some kind of shift."""
    cells = {(run.task, run.encoder, run.method) for run in settings.runs_with_gaps}
    points = Counter(
        (gap.shift, method)
        for gap, (task, encoder, method) in product(settings.gaps, cells)
        if task == gap.task and encoder != NO_ENCODER
    )
    return {method for (_, method), count in points.items() if count >= MIN_LINE_POINTS}


@report_item(
    "robustness",
    when=lambda settings: (
        (settings.shifts or settings.compares_encoders) and _methods_with_a_line(settings)
    ),
    title="Scores under shifts",
)
def draw_robustness(content: Content) -> CaptionedFigure:
    """Draw shifted against in-distribution scores, in a panel for each kind of shift and method."""
    table = content.robustness
    table = table[table["method"].isin(_methods_with_a_line(content.settings))]
    kinds, methods = list(table["shift"].unique()), list(table["method"].unique())
    rows_per_kind = ceil(len(methods) / MAX_COLUMNS)
    rows = rows_per_kind * len(kinds)
    columns = ceil(len(methods) / rows_per_kind)
    height = (1.65 if columns > 3 else 2.2) * rows + 0.15 + 0.3 * rows_per_kind
    figure, axes = style.create_panels(rows, columns, height)
    by_kind = axes.reshape(len(kinds), -1)
    for (row, kind), (index, method) in product(enumerate(kinds), enumerate(methods)):
        panel, points = by_kind[row, index], select(table, shift=kind).dropna(subset="gap")
        panel.set(xlim=_limits(points["id"]), ylim=_limits(points["ood"], headroom=2.5))
        _draw_points(content, panel, select(points, method=method))
        is_leftmost = index % columns == 0
        panel.tick_params(labelleft=is_leftmost)
        panel.set_ylabel(f"OOD, {kind}" if is_leftmost else "")
        panel.xaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5]))
        if row == 0 or rows_per_kind > 1:
            title = style.wrap_name(content.names.method(method), 95 // columns)
            panel.set_title(title, fontsize=7 if columns > 3 else None)
    for spare in by_kind[:, len(methods) :].flat:
        spare.remove()
    for panel in axes[-1]:
        panel.set_xlabel("ID")
    lines = [
        style.legend_entry("Fitted line", linestyle="-"),
        style.legend_entry("No gap", linestyle=":", color=GREY),
    ]
    style.add_legend(figure, style.encoder_entries(content, table["encoder"].unique()) + lines)
    return CaptionedFigure(
        figure,
        "Score under a shift (OOD) against score in distribution (ID) with all labels: a point for "
        "each task and encoder. The line is fitted by least squares to three points or more, and "
        f"its 95% band comes from {REFITS:,} refits on resampled points, if there are {MIN_BLOCKS} "
        f"or more. Methods without a line are left out. {_describe_metrics(content)} "
        + content.describe_seeds("without errors"),
    )


def _limits(scores: pd.Series, headroom: float = 1) -> tuple[float, float]:
    low, high = (scores.min(), scores.max()) if len(scores) else (0, 1)
    margin = 0.1 * (high - low) + 0.01
    return low - margin, high + headroom * margin


def _draw_points(content: Content, panel: Axes, points: pd.DataFrame) -> None:
    """Draw the diagonal, the fitted line with its band and equation, and the points."""
    panel.plot(panel.get_xlim(), panel.get_xlim(), linestyle=":", color=GREY, linewidth=0.9)
    inside, outside = points["id"].to_numpy(), points["ood"].to_numpy()
    slope, intercept = fit_line(inside, outside)
    if not isnan(slope):
        x = np.linspace(inside.min(), inside.max(), 30)
        if len(inside) >= MIN_BLOCKS:
            panel.fill_between(x, *line_band(inside, outside, x), color=GREY, alpha=0.2, lw=0)
        panel.plot(x, slope * x + intercept, color=INK, linewidth=0.9)
        sign = "\N{MINUS SIGN}" if intercept < 0 else "+"
        equation = f"{format_number(slope, 2)} ID {sign} {abs(intercept):.2f}"
        box = {"facecolor": "white", "alpha": 0.7, "linewidth": 0, "pad": 0.5}
        panel.text(0.04, 0.98, equation, transform=panel.transAxes, va="top", size=6.5, bbox=box)
    for encoder, marks in points.groupby("encoder", sort=False):
        look = style.encoder_style(content, str(encoder)) | style.marker_size(len(content.encoders))
        panel.plot(marks["id"], marks["ood"], linestyle="none", zorder=4, **look)


def _describe_metrics(content: Content) -> str:
    """Return a sentence that names the gaps' metric, or that of each task if they differ."""
    tasks: dict[str, dict[str, None]] = {}  # by metric
    for gap in content.settings.gaps:
        tasks.setdefault(METRIC_NAMES[gap.metric], {})[gap.task] = None
    by_task = [f"{metric} for {content.names.tasks(tasks[metric])}" for metric in tasks]
    return f"The score is {'; '.join(by_task if len(tasks) > 1 else tasks)}."
