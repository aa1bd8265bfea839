"""Each task's gap under each shift, and how much of it adaptation recovers.

Scores under shifts against scores in distribution, and what lies off the line.
"""

from itertools import product
from math import ceil, isnan
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from earthadapt.evaluation.results import REFITS, fitted_line, line_band
from earthadapt.report.content import Content
from earthadapt.report.items import number, report_item
from earthadapt.report.settings import ReportSettings
from earthadapt.report.style import (
    GREY,
    INK,
    CaptionedFigure,
    add_legend,
    dodge,
    encoder_keys,
    key,
    look,
    mark_size,
    method_look,
    name_rows,
    panels,
    wrapped,
)
from earthadapt.report.tables import shifts


@report_item("shift_gaps", when=ReportSettings.scores_shifts, title="Gaps under shifts")
def draw_gaps(content: Content) -> CaptionedFigure:
    groups = content.robustness.groupby(["shift", "task", "method"], sort=False)["gap"]
    table = groups.agg(value="mean", spread="std").reset_index()
    figure, _ = _bars(content, table, "Gap: score in distribution minus score under the shift")
    return CaptionedFigure(
        figure,
        "The gap of each task under each shift with all labels: mean and standard deviation over "
        f"encoders. Each kind of shift has its own scale. {content.gap_metrics()} "
        + content.seeds_note("for each encoder"),
    )


@report_item("recovery", when=shifts.adapts_under_a_shift, title="Share of the gap recovered")
def draw_recovery(content: Content) -> CaptionedFigure:
    table = shifts.gap_recovery(content).rename(columns={"share": "value"}).assign(spread=np.nan)
    figure, axes = _bars(content, table, "Share of the gap that adaptation recovers (%)")
    for kind, panel in axes.items():
        tasks = table[table["shift"] == kind].groupby("task", sort=False)
        for y, (_, own) in enumerate(tasks):
            if own["value"].isna().all():
                note = f" no gap to speak of: {number(own['gap'].mean())}"
                panel.text(0, y, note, va="center", color=GREY, size=7)
        low, high = panel.get_xlim()
        panel.set_xlim(min(low, -10), max(high, 100))
    return CaptionedFigure(figure, shifts.describe_recovery(content))


def _bars(content: Content, table: pd.DataFrame, label: str) -> tuple[Figure, dict[str, Axes]]:
    """A panel for each kind of shift, a row for each task, and a bar for each method."""
    methods = list(table["method"].unique())
    every = [
        *content.adaptation_methods,
        *(m for m in methods if m not in content.adaptation_methods),
    ]
    looks: dict[str, dict[str, Any]] = {name: method_look(every.index(name)) for name in methods}
    tasks = {
        str(kind): list(own["task"].unique()) for kind, own in table.groupby("shift", sort=False)
    }
    sizes = [len(names) for names in tasks.values()] or [1]
    height = 0.3 + 0.45 * len(sizes) + (0.1 + 0.07 * len(methods)) * sum(sizes)
    figure, axes = panels(len(sizes), 1, height, height_ratios=sizes)
    for panel, (kind, names) in zip(axes[:, 0], tasks.items(), strict=False):
        for offset, method in zip(dodge(len(methods), 0.8), methods, strict=True):
            own = table[(table["shift"] == kind) & (table["method"] == method)]
            y, style = own["task"].map(names.index).to_numpy(float) + offset, looks[method]
            panel.barh(y, own["value"], 0.7 / len(methods), color=style["color"], alpha=0.35, lw=0)
            panel.errorbar(own["value"], y, xerr=own["spread"].fillna(0), linestyle="none", **style)
        panel.axvline(0, color=INK, linewidth=0.7)
        panel.use_sticky_edges = False
        panel.set_title(kind.capitalize(), loc="left")
        name_rows(panel, [wrapped(content.names.gap(name), 32) for name in names])
    axes[-1, 0].set_xlabel(label)
    add_legend(figure, [key(content.names.method(m), **style) for m, style in looks.items()], 7)
    return figure, dict(zip(tasks, axes[:, 0], strict=False))


MOST_COLUMNS = 5
MOST_CELLS_ACROSS = 14


@report_item("robustness", when=ReportSettings.scores_shifts, title="Scores under shifts")
def draw_lines(content: Content) -> CaptionedFigure:
    table = shifts.of_encoders(content)
    kinds, methods = list(table["shift"].unique()), list(table["method"].unique())
    rows_a_kind = ceil(len(methods) / MOST_COLUMNS)
    columns, rows = ceil(len(methods) / rows_a_kind), rows_a_kind * len(kinds)
    figure, axes = panels(
        rows, columns, (1.65 if columns > 3 else 2.2) * rows + 0.15 + 0.3 * rows_a_kind
    )
    by_kind = axes.reshape(len(kinds), -1)
    for (row, kind), (place, method) in product(enumerate(kinds), enumerate(methods)):
        panel, points = by_kind[row, place], table[table["shift"] == kind].dropna(subset="gap")
        panel.set(xlim=_limits(points["id"]), ylim=_limits(points["ood"], headroom=2.5))
        _draw_points(panel, points[points["method"] == method], content)
        panel.tick_params(labelleft=not place % columns)
        panel.set_ylabel(f"OOD, {kind}" if not place % columns else "")
        panel.xaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5]))
        if row == 0 or rows_a_kind > 1:
            title = wrapped(content.names.method(method), 95 // columns)
            panel.set_title(title, fontsize=7 if columns > 3 else None)
    for spare in by_kind[:, len(methods) :].flat:
        spare.remove()
    for panel in axes[-1]:
        panel.set_xlabel("ID")
    keys = encoder_keys(content, content.encoders)
    lines = [key("Fitted line", linestyle="-"), key("No gap", linestyle=":", color=GREY)]
    add_legend(figure, keys + lines)
    return CaptionedFigure(
        figure,
        "Score under a shift (OOD) against score in distribution (ID) with all labels: a point for "
        "each task and encoder. The line is fitted by least squares to three points or more, and "
        f"its 95% band comes from {REFITS:,} refits on resampled points. {content.gap_metrics()} "
        + content.seeds_note("without errors"),
    )


def _limits(scores: pd.Series, headroom: float = 1) -> tuple[float, float]:
    low, high = (scores.min(), scores.max()) if len(scores) else (0, 1)
    margin = 0.1 * (high - low) + 0.01
    return low - margin, high + headroom * margin


def _draw_points(panel: Axes, points: pd.DataFrame, content: Content) -> None:
    panel.plot(panel.get_xlim(), panel.get_xlim(), linestyle=":", color=GREY, linewidth=0.9)
    inside, outside = points["id"].to_numpy(), points["ood"].to_numpy()
    slope, intercept = fitted_line(inside, outside)
    if not isnan(slope):
        at = np.linspace(inside.min(), inside.max(), 30)
        panel.fill_between(at, *line_band(inside, outside, at), color=GREY, alpha=0.2, linewidth=0)
        panel.plot(at, slope * at + intercept, color=INK, linewidth=0.9)
        sign = "\N{MINUS SIGN}" if intercept < 0 else "+"
        equation = f"{number(slope, 2)} ID {sign} {abs(intercept):.2f}"
        paper = {"facecolor": "white", "alpha": 0.7, "linewidth": 0, "pad": 0.5}
        panel.text(0.04, 0.98, equation, transform=panel.transAxes, va="top", size=6.5, bbox=paper)
    for encoder, own in points.groupby("encoder", sort=False):
        style = look(str(encoder), content.settings.encoders) | mark_size(len(content.encoders))
        panel.plot(own["id"], own["ood"], linestyle="none", zorder=4, **style)


@report_item("effective_robustness", when=shifts.has_a_fitted_line)
def draw_table(content: Content) -> CaptionedFigure:
    import seaborn as sns

    means = shifts.mean_robustness(content)
    methods = list(means.index.unique("method"))
    most_columns = min(3, MOST_CELLS_ACROSS // len(means.columns))
    rows = ceil(len(methods) / most_columns)
    height = 0.9 + 0.19 * means.groupby("method").size().max()
    figure, axes = panels(rows, ceil(len(methods) / rows), height * rows)
    reach = max(1, means.abs().fillna(0).to_numpy().max())
    for panel, method in zip(axes.flat, methods, strict=False):
        table = means.loc[method].rename(index=content.names.encoder)
        sns.heatmap(
            table,
            annot=table.map(number, digits=1),
            annot_kws={"size": 7},
            fmt="",
            cmap="RdBu",
            vmin=-reach,
            vmax=reach,
            cbar=False,
            linewidths=0.4,
            xticklabels=True,
            yticklabels=True,
            ax=panel,
        )
        panel.set(title=wrapped(content.names.method(method), 20), xlabel="", ylabel="")
        panel.grid(False)
        panel.tick_params(length=0, labelrotation=0)
        panel.tick_params(axis="x", labelrotation=35, labelrotation_mode="xtick")
    for spare in axes.flat[len(methods) :]:
        spare.remove()
    return CaptionedFigure(figure, shifts.describe_robustness(content))
