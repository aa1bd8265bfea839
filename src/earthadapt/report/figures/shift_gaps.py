"""Each task's gap under each shift, and how much of it adaptation recovers."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from earthadapt.report import shifts
from earthadapt.report.content import Content
from earthadapt.report.exhibits import exhibit
from earthadapt.report.figures.facets import name_rows
from earthadapt.report.settings import ReportSettings
from earthadapt.report.style import (
    GREY,
    INK,
    Plate,
    add_legend,
    dodge,
    key,
    method_look,
    panels,
    wrapped,
)
from earthadapt.report.tables.base import number


@exhibit("shift_gaps", when=ReportSettings.scores_shifts, title="Gaps under shifts")
def draw_gaps(content: Content) -> Plate:
    groups = content.robustness.groupby(["shift", "task", "method"], sort=False)["gap"]
    table = groups.agg(value="mean", spread="std").reset_index()
    figure, _ = _bars(content, table, "Gap: score in distribution minus score under the shift")
    return Plate(
        figure,
        "The gap of each task under each shift with all labels: mean and standard deviation over "
        f"encoders. Each kind of shift has its own scale. {content.gap_metrics()} "
        + content.seeds_note("for each encoder"),
    )


@exhibit("recovery", when=shifts.adapts_under_a_shift, title="Share of the gap recovered")
def draw_recovery(content: Content) -> Plate:
    table = shifts.recovery(content).rename(columns={"share": "value"}).assign(spread=np.nan)
    figure, axes = _bars(content, table, "Share of the gap that adaptation recovers (%)")
    for kind, panel in axes.items():
        tasks = table[table["shift"] == kind].groupby("task", sort=False)
        for y, (_, own) in enumerate(tasks):
            if own["value"].isna().all():
                note = f" no gap to speak of: {number(own['gap'].mean())}"
                panel.text(0, y, note, va="center", color=GREY, size=7)
        low, high = panel.get_xlim()
        panel.set_xlim(min(low, -10), max(high, 100))
    return Plate(figure, shifts.describe_recovery(content))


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
