"""The main result in one picture: a few methods, at home and in the held-out region.

Score against label budget.

How much is lost in the held-out region.

Mean rank of each method.

The study's scores against published ones.
"""

from collections.abc import Mapping
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import NullLocator

from earthadapt.evaluation.settings import NO_ENCODER
from earthadapt.report.content import Content, summarise
from earthadapt.report.findings import (
    extent,
    labels_in_words,
    mean_score,
    metrics_in_words,
    shared_runs,
    side_by_side,
)
from earthadapt.report.items import Subjects, number, report_item
from earthadapt.report.published_scores import PublishedScore, read_published_scores
from earthadapt.report.settings import ReportSettings
from earthadapt.report.style import (
    GREY,
    INK,
    SPLIT_COLOURS,
    CaptionedFigure,
    add_legend,
    by_task,
    dodge,
    encoder_keys,
    is_narrow,
    key,
    label_scale,
    look,
    mark_size,
    name_rows,
    panels,
    task_by_split,
    wrapped,
)
from earthadapt.tiles.splits import GEOGRAPHIC_TEST, RANDOM_TEST

UNADAPTED = "jt"
TEST_TIME_TRAINING = (
    "Test-time training",
    "the published method: the network\nadapts to the unlabelled test tiles",
)
ROWS = {
    UNADAPTED: ("No adaptation", "the neural network as it was trained"),
    "ttt": TEST_TIME_TRAINING,
    "ttt_geo": TEST_TIME_TRAINING,
    "assimilate": (
        "Assimilation (ours)",
        "corrects the network's predictions\nwith the other data layers",
    ),
    "trees": ("Boosted trees", "no network; they read all\ndata layers as inputs"),
}
COLOURS = "#B9C0C9", SPLIT_COLOURS[GEOGRAPHIC_TEST]
SOFT_INK = "#555555"
BAR = 0.34  # of a row's height
FOOTNOTE_WIDTH = 115  # letters


def _tasks_with_a_gap(settings: ReportSettings) -> list[str]:
    """Return the tasks with a held-out region, if any of them has a run to adapt."""
    tasks = [gap.task for gap in settings.gaps if gap.outside == GEOGRAPHIC_TEST]
    is_trained = any(run.method == UNADAPTED and run.task in tasks for run in settings.runs)
    return tasks if is_trained else []


@report_item("summary", when=_tasks_with_a_gap, title="The main result")
def draw_summary(content: Content) -> CaptionedFigure:
    names = content.names
    held_out = _tasks_with_a_gap(content.settings)
    home = content.home_split(held_out[0])
    runs = side_by_side(content, held_out, (home, GEOGRAPHIC_TEST))
    # Of the paper's two ways of batching, show the one with more runs.
    counts = runs["method"].value_counts()
    papers = max(("ttt_geo", "ttt"), key=lambda method: counts.get(method, 0))
    shown = shared_runs(runs, (UNADAPTED, papers, "assimilate", "trees"))
    methods = list(shown["method"].unique())
    figure, ((panel,),) = panels(1, 1, 1.2 + 0.6 * len(methods))
    if not methods:
        panel.set_axis_off()
        panel.text(0.5, 0.5, "No run has a score on both test sets.", ha="center", va="center")
        return CaptionedFigure(
            figure, f"No run of {names.phrase(UNADAPTED)} has a score on both test sets."
        )

    _draw_bars(panel, shown, methods)
    for row, method in enumerate(methods):
        title, gloss = ROWS[method] if names.is_built_in(method) else (names.method(method), "")
        _label_row(panel, row, title, gloss)
    at_home = "Random test tiles" if home == RANDOM_TEST else "Cross-validation"
    labels = f"{at_home} in the training regions", f"{names.region}, held out from training"
    keys = [Patch(color=c, label=wrapped(t, 42)) for c, t in zip(COLOURS, labels, strict=True)]
    figure.legend(handles=keys, loc="outside upper center", ncols=2, frameon=False, fontsize=9.5)
    score = f"The score is {metrics_in_words(content, shown['task'].unique())}, and 1 is perfect."
    scope = f"Mean over {extent(shown)}, with {labels_in_words(content)}."
    plainly = scope.replace(" encoder", " network").replace(" seed", " random seed")
    footnote = f"{wrapped(score, FOOTNOTE_WIDTH)}\n{plainly}"
    figure.supxlabel(footnote, fontsize=7.5, color=SOFT_INK)
    panel.set_title(" Score (higher is better)", loc="left", fontsize=9, fontweight="normal")

    sentences = [
        f"Scores {names.place(home)} and {names.place(GEOGRAPHIC_TEST)}. {score} {scope}",
        f"No adaptation is {names.phrase(UNADAPTED)}." if names.is_built_in(UNADAPTED) else "",
        f"The paper's method is shown as {names.phrase(papers)}." if papers in methods else "",
    ]
    if len(shown) < runs["method"].isin(methods).sum():
        sentences.append(
            "Some of these methods have more runs. Only the tasks, encoders and seeds that all of "
            "them share are counted."
        )
    return CaptionedFigure(figure, " ".join(filter(None, sentences)))


def _draw_bars(panel: Axes, runs: pd.DataFrame, methods: list[str]) -> None:
    ends = [0.0]
    for place, colour in enumerate(COLOURS):
        scores = [mean_score(runs[runs["method"] == method], place) for method in methods]
        rows = [row + (place - 0.5) * BAR for row in range(len(methods))]
        panel.barh(rows, scores, 0.94 * BAR, color=colour, linewidth=0)
        for row, score in zip(rows, scores, strict=True):
            panel.annotate(
                number(score, 2),
                (max(score, 0), row),
                (4, 0),
                textcoords="offset points",
                va="center_baseline",
                fontsize=10,
                fontweight="bold" if place else "normal",
                color=colour if place else SOFT_INK,
            )
        ends += scores
    span = max(ends) - min(ends) or 1
    panel.set(xlim=(min(ends), max(ends) + 0.15 * span), ylim=(len(methods) - 0.5, -0.5))
    panel.set(xticks=[], yticks=[], frame_on=False)
    panel.axvline(0, color=INK, linewidth=0.7, clip_on=False)


def _label_row(panel: Axes, row: int, title: str, gloss: str) -> None:
    """Write a row's title left of the panel, with what it means below it."""
    rise = 1 + 4.5 * gloss.count("\n")  # points, so that the two are centred on the row
    for text, style in (
        (wrapped(title, 24), {"va": "bottom" if gloss else "center", "size": 10, "weight": "bold"}),
        (gloss, {"va": "top", "size": 8, "color": SOFT_INK}),
    ):
        panel.annotate(
            text,
            (0, row),
            (-8, rise - 1.5),
            xycoords=("axes fraction", "data"),
            textcoords="offset points",
            ha="right",
            **style,
        )


DOTTED, DASHED = (0, (1, 1.2)), (0, (3, 1.5))


def _swept_methods_or_baselines(settings: ReportSettings) -> list[Subjects]:
    if settings.swept_methods:
        return [(method,) for method in settings.swept_methods]
    return [()] if len({run.budget for run in settings.runs}) > 1 else []


def _methods_with_twins(settings: ReportSettings) -> list[Subjects]:
    methods = settings.swept_methods or settings.trained
    return [(method,) for method in methods if settings.twin_pairs(method)]


@report_item(
    "budgets",
    when=lambda settings: settings.is_a_benchmark or settings.has_budgets,
    for_each=_swept_methods_or_baselines,
    title="Score by label budget",
)
def draw_budgets(content: Content, method: str | None = None) -> CaptionedFigure:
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
    return CaptionedFigure(
        _lines(content, lines, styles),
        f"Score of {subject} against label budget. Baselines are dotted. Smaller "
        "budgets nest in larger ones and train for as many epochs. Each panel has its own scale. "
        + content.seeds_note("with its standard error"),
    )


@report_item("multimodal", for_each=_methods_with_twins, title="Multimodal input")
def draw_twins(content: Content, method: str) -> CaptionedFigure:
    pairs = content.settings.twin_pairs(method)
    styles = {run.encoder: _style(content, run.encoder) for pair in pairs for run in pair[::-1]}
    shown = content.rows_of(run for pair in pairs for run in pair)
    return CaptionedFigure(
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


@report_item(
    "random_vs_geographic",
    when=lambda settings: settings.hold_out or (settings.is_a_benchmark and not settings.shifts),
    title="Scores of every method",
)
def draw_random_vs_geographic(content: Content) -> CaptionedFigure:
    """Draw a row for each method."""
    scores, encoders = content.at_top_budget, content.encoders
    offsets = dict(zip(encoders, dodge(len(encoders), 0.8), strict=True))
    row_height = max(0.3, 0.2 + 0.05 * len(encoders))
    figure = _gaps(
        content, scores.assign(row=scores["method"].map(content.names.method)), offsets, row_height
    )
    return CaptionedFigure(figure, _caption(content, "Every method"))


@report_item(
    "gap",
    for_each=lambda settings: [(each,) for each in settings.swept_methods],
    title="Scores of every encoder",
)
def draw_encoders(content: Content, method: str) -> CaptionedFigure:
    """Draw a row for each encoder."""
    scores = content.at_top_budget
    is_baseline = scores["encoder"] == NO_ENCODER
    named = content.names.within(scores)
    rows = scores.assign(row=named["encoder"].where(~is_baseline, named["method"]))
    figure = _gaps(content, rows[is_baseline | (rows["method"] == method)], {}, row_height=0.18)
    return CaptionedFigure(figure, _caption(content, content.names.opening(method)))


def _gaps(
    content: Content, scores: pd.DataFrame, offsets: Mapping[str, float], row_height: float
) -> Figure:
    means = summarise(scores, ["task", "row", "encoder", "split"])
    rows = list(means["row"].unique())
    figure, axes = by_task(content, 1, 0.8 + row_height * len(rows), sharey=True)
    for panel, task in zip(axes[0], content.tasks, strict=True):
        here = means[means["task"] == task]
        for (row, encoder), pair in here.groupby(["row", "encoder"], sort=False):
            score = pair.set_index("split")["mean"]
            y = rows.index(row) + offsets.get(str(encoder), 0)
            style = look(str(encoder), content.settings.encoders) | mark_size(len(offsets))
            panel.plot(score, [y] * len(score), color=style["color"], alpha=0.5)
            for split in (each for each in content.splits if each in score):
                panel.plot(score[split], y, **style | _fill(split))
        panel.set(xlabel=content.metric_title(task))
        name_rows(panel, [wrapped(row) for row in rows])
    split_keys = [key(content.split_title(s), marker="o", **_fill(s)) for s in content.splits]
    add_legend(figure, split_keys + encoder_keys(content, list(offsets)), 4)
    return figure


def _fill(split: str) -> dict[str, str]:
    return {} if split == GEOGRAPHIC_TEST else {"markerfacecolor": "white"}


def _caption(content: Content, subject: str) -> str:
    has_gap = GEOGRAPHIC_TEST in content.splits
    gap = " The line between them is the generalisation gap." if has_gap else ""
    return (
        f"{subject} on {content.splits_in_words()}, with {content.budgets[-1]}% of the labels."
        f"{gap} Baselines are black. " + content.seeds_note("without error bars")
    )


@report_item("ranks", when=lambda settings: settings.ranks_methods, title="Mean ranks")
def draw_ranks(content: Content) -> CaptionedFigure:
    ranks = summarise(content.ranks, ["split", "encoder", "method"])
    # Third of three and third of ten must not share an axis.
    ranked = ranks.groupby("encoder")["method"].transform("nunique")
    ranks, is_partial = ranks[ranked == ranked.max()], ranked.nunique() > 1
    encoders = [each for each in content.encoders if each in set(ranks["encoder"])]
    methods = list(
        ranks.groupby("method", sort=False)["mean"].mean().sort_values(kind="stable").index
    )
    height = 0.8 + max(0.3, 0.18 + 0.04 * len(encoders)) * len(methods)
    figure, axes = panels(1, len(content.splits), height, sharex=True, sharey=True)
    for panel, split in zip(axes[0], content.splits, strict=True):
        groups = ranks[ranks["split"] == split].groupby("encoder", sort=False)
        for offset, (encoder, group) in zip(dodge(groups.ngroups, 0.8), groups, strict=True):
            y = np.array([methods.index(method) for method in group["method"]]) + offset
            style = look(str(encoder), content.settings.encoders) | mark_size(groups.ngroups)
            panel.errorbar(group["mean"], y, xerr=group["sem"].fillna(0), linestyle="none", **style)
        panel.set(title=content.split_title(split), xlabel="Mean rank (1 is best)")
        panel.set(xticks=range(1, len(methods) + 1), xlim=(0.6, len(methods) + 0.4))
        name_rows(panel, [wrapped(content.names.method(method)) for method in methods])
    add_legend(figure, encoder_keys(content, encoders))
    left_out = " Encoders with fewer methods are in the table only." if is_partial else ""
    return CaptionedFigure(figure, describe(content) + left_out)


def describe(content: Content) -> str:
    return (
        f"Mean rank of each method with {content.budgets[-1]}% of the labels. An encoder's methods "
        "and the baselines are ranked for each task and seed; ties share the better rank. The "
        "spread is the standard error over those ranks."
    )


MATCHED_BY = ["task", "encoder", "method", "budget", "split"]


@report_item("published_scores", when=lambda settings: settings.has_published_scores)
def draw_published(content: Content) -> CaptionedFigure:
    scores, unmatched = read_published_scores(
        content.inputs["published scores"], content.settings.runs
    )
    published = pd.DataFrame(scores, columns=PublishedScore._fields)
    unmatched += (~published["split"].isin(content.splits)).sum()
    theirs, ours = (t.groupby(MATCHED_BY)["value"].mean() for t in (published, content.all_scores))
    both = pd.DataFrame({"ours": ours, "theirs": theirs.reindex(ours.index)}).dropna().reset_index()
    figure, facets = task_by_split(content, row_height=1.4)
    for (task, split), panel in facets.items():
        here = both[(both["task"] == task) & (both["split"] == split)]
        for encoder, marks in here.groupby("encoder"):
            style = look(str(encoder), content.settings.encoders)
            panel.plot(marks["theirs"], marks["ours"], linestyle="none", markersize=3, **style)
        middle = here["ours"].mean() if len(here) else 0
        panel.axline((middle, middle), slope=1, color=GREY, linewidth=0.7, zorder=1)
        label_scale(content, panel, task, f"{content.metric_title(task)} here")
        if split == content.splits[-1]:
            panel.set_xlabel("Published")
    shown = [name for name in content.encoders if name in set(both["encoder"])]
    add_legend(figure, encoder_keys(content, shown))
    differences = (both["ours"] - both["theirs"]).astype(float)
    summary = (
        f"Over {len(both):,} scores, ours are {differences.mean():+.3f} from them on average, "
        f"{differences.abs().mean():.3f} in absolute terms, "
        f"and {differences.abs().max():.3f} at most."
    )
    return CaptionedFigure(
        figure,
        "Scores against the published ones that the study was given, as means over seeds: a point "
        f"for each encoder, method and budget. {summary if len(both) else 'None matches a run.'} "
        f"Rows that match no run: {unmatched:,}.",
    )
