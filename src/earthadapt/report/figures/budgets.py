"""Score against label budget."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from earthadapt.evaluation.runs import NO_ENCODER
from earthadapt.report.content import Content, summarise
from earthadapt.report.exhibits import Subjects, exhibit
from earthadapt.report.figures.facets import is_narrow, label_scale, task_by_split
from earthadapt.report.settings import ReportSettings
from earthadapt.report.style import GREY, INK, Plate, add_legend, key, look

DOTTED, DASHED = (0, (1, 1.2)), (0, (3, 1.5))


def _swept_methods_or_baselines(settings: ReportSettings) -> list[Subjects]:
    if settings.swept_methods:
        return [(method,) for method in settings.swept_methods]
    return [()] if len({run.budget for run in settings.runs}) > 1 else []


def _methods_with_twins(settings: ReportSettings) -> list[Subjects]:
    methods = settings.swept_methods or settings.trained
    return [(method,) for method in methods if settings.twin_pairs(method)]


@exhibit(
    "budgets",
    when=lambda settings: settings.is_a_benchmark or settings.has_budgets,
    for_each=_swept_methods_or_baselines,
    title="Score by label budget",
)
def draw(content: Content, method: str | None = None) -> Plate:
    scores = content.scores
    is_baseline = scores["encoder"] == NO_ENCODER
    shown = scores[is_baseline | (scores["method"] == method)]
    baselines = zip(scores.loc[is_baseline, "method"].unique(), cycle("x*+1"), cycle((GREY, INK)))
    styles = {
        name: _style(content, name) for name in shown["encoder"].unique() if name != NO_ENCODER
    }
    styles |= {name: {"linestyle": DOTTED, "marker": m, "color": c} for name, m, c in baselines}
    lines = shown.assign(
        line=shown["encoder"].where(shown["encoder"] != NO_ENCODER, shown["method"])
    )
    subject = content.names.phrase(method) if method else "the baselines"
    return Plate(
        _lines(content, lines, styles),
        f"Score of {subject} against label budget. Baselines are dotted. Smaller "
        "budgets nest in larger ones and train for as many epochs. Each panel has its own scale. "
        + content.seeds_note("with its standard error"),
    )


@exhibit("multimodal", for_each=_methods_with_twins, title="Multimodal input")
def draw_twins(content: Content, method: str) -> Plate:
    pairs = content.settings.twin_pairs(method)
    styles = {run.encoder: _style(content, run.encoder) for pair in pairs for run in pair[::-1]}
    shown = content.rows_of(run for pair in pairs for run in pair)
    return Plate(
        _lines(content, shown.assign(line=shown["encoder"]), styles, legend_rows=2),
        f"Multimodal input (solid) against the same encoder on fewer modalities (dashed), with "
        f"{content.names.phrase(method)}. Each panel has its own scale. "
        + content.seeds_note("with its standard error"),
    )


def _style(content: Content, encoder: str) -> dict[str, Any]:
    twins = content.settings.encoders
    fewer_modalities = {"linestyle": DASHED, "markerfacecolor": "white"}
    return look(encoder, twins) | (fewer_modalities if twins[encoder] else {"linestyle": "-"})


def _lines(
    content: Content,
    scores: pd.DataFrame,
    styles: Mapping[str, Mapping[str, Any]],
    legend_rows: int = 1,
) -> Figure:
    means = summarise(scores, ["task", "split", "line", "budget"])
    figure, facets = task_by_split(content, row_height=1.8, sharex=True)
    sizes: dict[str, Any] = {"linewidth": 0.9, "markersize": 3.2} if is_narrow(content) else {}
    for (task, split), panel in facets.items():
        here = means[(means["task"] == task) & (means["split"] == split)]
        for name, line in here.sort_values("budget").groupby("line", sort=False):
            style = {**styles[str(name)], **sizes}
            panel.errorbar(line["budget"], line["mean"], line["sem"].fillna(0), **style)
        panel.set(xscale="log", xlim=(content.budgets[0] / 1.2, content.budgets[-1] * 1.2))
        panel.set_xticks(content.budgets, map(str, content.budgets))
        panel.xaxis.set_minor_locator(NullLocator())
        panel.tick_params(axis="x", labelrotation=90 * is_narrow(content))
        label_scale(content, panel, task, content.metric_title(task))
        if split == content.splits[-1]:
            panel.set_xlabel("Labels (%)")
    names, encoders = content.names, set(scores["encoder"])
    keys = [
        key(names.encoder(line) if line in encoders else names.method(line), **style)
        for line, style in styles.items()
    ]
    add_legend(figure, keys, min(5, -(-len(keys) // legend_rows)))
    return figure
