"""Figures of scores: the main result, by label budget, by test split, and published ones."""

from collections.abc import Mapping
from itertools import cycle
from math import ceil

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import NullLocator

from earthadapt.evaluation.settings import NO_ENCODER
from earthadapt.report import findings, style
from earthadapt.report.content import Content, select, summarise
from earthadapt.report.items import Subjects, format_number, report_item
from earthadapt.report.published_scores import PublishedScore, read_published_scores
from earthadapt.report.settings import ReportSettings
from earthadapt.report.style import GREY, INK, SPLIT_COLOURS, CaptionedFigure, Style
from earthadapt.tiles.splits import GEOGRAPHIC_TEST, RANDOM_TEST

UNADAPTED = "jt"
TEST_TIME_TRAINING = (
    "Test-time training",
    "the published method: the network\nadapts to the unlabelled test tiles",
)
# The title and the explanation of each method in the figure `summary`.
SUMMARY_ROWS = {
    UNADAPTED: ("No adaptation", "the neural network as it was trained"),
    "ttt": TEST_TIME_TRAINING,
    "ttt_geo": TEST_TIME_TRAINING,
    "assimilate": (
        "Assimilation (ours)",
        "corrects the network's predictions\nwith the other data layers",
    ),
    "trees": ("Boosted trees", "no network; they read all\ndata layers as inputs"),
}
BAR_COLOURS = {"home": "#B9C0C9", "target": SPLIT_COLOURS[GEOGRAPHIC_TEST]}
BAR_HEIGHT = 0.34  # in rows
SOFT_INK = "#555555"
DOTTED = (0, (1, 1.2))
DASHED = (0, (3, 1.5))


def _held_out_tasks(settings: ReportSettings) -> list[str]:
    """Return the tasks with a held-out region, if any of them has a run to adapt."""
    tasks = [gap.task for gap in settings.gaps if gap.outside == GEOGRAPHIC_TEST]
    is_trained = any(run.method == UNADAPTED and run.task in tasks for run in settings.runs)
    return tasks if is_trained else []


@report_item("summary", when=_held_out_tasks, title="The main result")
def draw_summary(content: Content) -> CaptionedFigure:
    """Draw up to four methods' mean scores in the training regions and in the held-out region."""
    names, tasks = content.names, _held_out_tasks(content.settings)
    home = content.home_split(tasks[0])
    runs = findings.scores_side_by_side(content, tasks, home, GEOGRAPHIC_TEST)
    # Of the paper's two ways of batching, show the one with more runs.
    ttt = max(("ttt_geo", "ttt"), key=lambda method: (runs["method"] == method).sum())
    shown = findings.shared_runs(runs, (UNADAPTED, ttt, "assimilate", "trees"))
    methods = list(shown["method"].unique())
    figure, ((panel,),) = style.create_panels(1, 1, 1.2 + 0.6 * len(methods))
    if not methods:
        panel.set_axis_off()
        panel.text(0.5, 0.5, "No run has a score on both test sets.", ha="center", va="center")
        caption = f"No run of {names.phrase(UNADAPTED)} has a score on both test sets."
        return CaptionedFigure(figure, caption)

    _draw_bars(panel, shown, methods)
    for row, method in enumerate(methods):
        texts = SUMMARY_ROWS[method] if names.is_built_in(method) else (names.method(method), "")
        _label_row(panel, row, *texts)
    at_home = "Random test tiles" if home == RANDOM_TEST else "Cross-validation"
    labels = {
        "home": f"{at_home} in the training regions",
        "target": f"{names.region}, held out from training",
    }
    legend = [Patch(color=c, label=style.wrap_name(labels[b], 42)) for b, c in BAR_COLOURS.items()]
    figure.legend(handles=legend, loc="outside upper center", ncols=2, frameon=False, fontsize=9.5)
    metrics = findings.describe_metrics(content, shown)
    scope = f"Mean over {findings.describe_scope(shown)}, with {findings.describe_budget(content)}."
    plain_scope = scope.replace(" encoder", " network").replace(" seed", " random seed")
    footnote = f"{style.wrap_name(metrics, 115)}\n{plain_scope}"
    figure.supxlabel(footnote, fontsize=7.5, color=SOFT_INK)
    panel.set_title(" Score (higher is better)", loc="left", fontsize=9, fontweight="normal")

    sentences = [
        f"Scores {names.on_split(home)} and {names.on_split(GEOGRAPHIC_TEST)}. {metrics} {scope}",
        f"No adaptation is {names.phrase(UNADAPTED)}." if names.is_built_in(UNADAPTED) else "",
        f"The paper's method is shown as {names.phrase(ttt)}." if ttt in methods else "",
    ]
    if len(shown) < runs["method"].isin(methods).sum():
        sentences.append(
            "Some of these methods have more runs. Only the tasks, encoders and seeds that all of "
            "them share are counted."
        )
    return CaptionedFigure(figure, " ".join(filter(None, sentences)))


def _draw_bars(panel: Axes, runs: pd.DataFrame, methods: list[str]) -> None:
    ends = [0.0]
    for column, colour in BAR_COLOURS.items():
        is_target = column == "target"
        scores = [findings.mean_score(select(runs, method=method), column) for method in methods]
        rows = [row + (0.5 if is_target else -0.5) * BAR_HEIGHT for row in range(len(methods))]
        panel.barh(rows, scores, 0.94 * BAR_HEIGHT, color=colour, linewidth=0)
        for row, score in zip(rows, scores, strict=True):
            panel.annotate(
                format_number(score, 2),
                (max(score, 0), row),
                (4, 0),
                textcoords="offset points",
                va="center_baseline",
                fontsize=10,
                fontweight="bold" if is_target else "normal",
                color=colour if is_target else SOFT_INK,
            )
        ends += scores
    span = max(ends) - min(ends) or 1
    panel.set(xlim=(min(ends), max(ends) + 0.15 * span), ylim=(len(methods) - 0.5, -0.5))
    panel.set(xticks=[], yticks=[], frame_on=False)
    panel.axvline(0, color=INK, linewidth=0.7, clip_on=False)


def _label_row(panel: Axes, row: int, title: str, note: str) -> None:
    """Write a row's title left of the panel, with a note below it."""
    rise = 4.5 * note.count("\n") - 0.5  # points, so that the two are centred on the row
    anchor: Style = {
        "xy": (0, row),
        "xycoords": ("axes fraction", "data"),
        "xytext": (-8, rise),
        "textcoords": "offset points",
        "ha": "right",
    }
    alignment = "bottom" if note else "center"
    panel.annotate(style.wrap_name(title, 24), va=alignment, size=10, weight="bold", **anchor)
    panel.annotate(note, va="top", size=8, color=SOFT_INK, **anchor)


@report_item(
    "budgets",
    when=lambda settings: settings.has_budgets,
    for_each=lambda settings: [(method,) for method in settings.swept_methods] or [()],
    title="Score by label budget",
)
def draw_budgets(content: Content, method: str | None = None) -> CaptionedFigure:
    """Draw MMEarth-Bench's Figure 4: a line for each encoder of `method`, and for each baseline."""
    scores = content.scores
    is_baseline = scores["encoder"] == NO_ENCODER
    scores = scores.assign(line=scores["encoder"].mask(is_baseline, scores["method"]))
    encoders = scores.loc[~is_baseline & (scores["method"] == method), "encoder"].unique()
    looks = {encoder: _line_style(content, encoder) for encoder in encoders}
    baselines = zip(scores.loc[is_baseline, "method"].unique(), cycle("x*+1"), cycle((GREY, INK)))
    looks |= {name: {"linestyle": DOTTED, "marker": m, "color": c} for name, m, c in baselines}
    subject = content.names.phrase(method) if method else "the baselines"
    return CaptionedFigure(
        _draw_lines(content, scores[is_baseline | (scores["method"] == method)], looks),
        f"Score of {subject} against label budget. Baselines are dotted. Smaller "
        "budgets nest in larger ones and train for as many epochs. Each panel has its own scale. "
        + content.describe_seeds("with its standard error"),
    )


def _methods_with_twins(settings: ReportSettings) -> list[Subjects]:
    methods = settings.swept_methods or settings.trained
    return [(method,) for method in methods if settings.twin_pairs(method)]


@report_item("multimodal", for_each=_methods_with_twins, title="Multimodal input")
def draw_multimodal(content: Content, method: str) -> CaptionedFigure:
    """Draw MMEarth-Bench's Figure 6: each encoder against itself on fewer modalities."""
    runs = [run for fewer, every in content.settings.twin_pairs(method) for run in (every, fewer)]
    looks = {run.encoder: _line_style(content, run.encoder) for run in runs}
    scores = content.scores_of(runs)
    return CaptionedFigure(
        _draw_lines(content, scores.assign(line=scores["encoder"]), looks, legend_rows=2),
        f"Multimodal input (solid) against the same encoder on fewer modalities (dashed), with "
        f"{content.names.phrase(method)}. Each panel has its own scale. "
        + content.describe_seeds("with its standard error"),
    )


def _line_style(content: Content, encoder: str) -> Style:
    look = style.encoder_style(content, encoder)
    if content.settings.encoders[encoder]:  # it is another encoder on fewer modalities
        return look | {"linestyle": DASHED, "markerfacecolor": "white"}
    return look | {"linestyle": "-"}


def _draw_lines(
    content: Content, scores: pd.DataFrame, looks: Mapping[str, Style], legend_rows: int = 1
) -> Figure:
    """Draw score against budget, with a line for each value of the column `line`."""
    means = summarise(scores, ["task", "split", "line", "budget"])
    means = means.sort_values("budget", kind="stable")
    figure, axes = style.panels_by_task_and_split(content, row_height=1.8, sharex=True)
    sizes: Style = {"linewidth": 0.9, "markersize": 3.2} if style.is_narrow(content) else {}
    for (task, split), panel in axes.items():
        for name, line in select(means, task=task, split=split).groupby("line", sort=False):
            look = looks[str(name)] | sizes
            panel.errorbar(line["budget"], line["mean"], line["sem"].fillna(0), **look)
        panel.set(xscale="log", xlim=(content.budgets[0] / 1.2, content.budgets[-1] * 1.2))
        panel.set_xticks(content.budgets, map(str, content.budgets))
        panel.xaxis.set_minor_locator(NullLocator())
        panel.tick_params(axis="x", labelrotation=90 if style.is_narrow(content) else 0)
        style.label_axes(content, panel, task, split, "Labels (%)", content.metric_name(task))
    names, encoders = content.names, set(scores["encoder"])
    legend = [
        style.legend_entry(names.encoder(line) if line in encoders else names.method(line), **look)
        for line, look in looks.items()
    ]
    style.add_legend(figure, legend, min(5, ceil(len(legend) / legend_rows)))
    return figure


@report_item(
    "random_vs_geographic",
    when=lambda settings: settings.hold_out or (settings.is_a_benchmark and not settings.shifts),
    title="Scores of every method",
)
def draw_random_vs_geographic(content: Content) -> CaptionedFigure:
    """Draw the scores on both test splits, with a row for each method."""
    scores, encoders = content.at_top_budget, content.encoders
    rows = scores.assign(row=scores["method"].map(content.names.method))
    offsets = dict(zip(encoders, style.dodge(len(encoders), 0.8), strict=True))
    return _draw_gaps(content, rows, "Every method", offsets, max(0.3, 0.2 + 0.05 * len(encoders)))


@report_item(
    "gap",
    for_each=lambda settings: [(method,) for method in settings.swept_methods],
    title="Scores of every encoder",
)
def draw_encoders(content: Content, method: str) -> CaptionedFigure:
    """Draw MMEarth-Bench's Figure 5: the same, with a row for each encoder and each baseline."""
    scores = content.at_top_budget
    is_baseline = scores["encoder"] == NO_ENCODER
    named = content.names.apply_to(scores)
    rows = scores.assign(row=named["encoder"].mask(is_baseline, named["method"]))
    rows = rows[is_baseline | (rows["method"] == method)]
    return _draw_gaps(content, rows, content.names.capitalised_phrase(method), {}, row_height=0.18)


def _draw_gaps(
    content: Content,
    scores: pd.DataFrame,
    subject: str,
    offsets: Mapping[str, float],
    row_height: float,
) -> CaptionedFigure:
    """Join each encoder's scores on the test splits. `offsets` separate those of one `row`."""
    means = summarise(scores, ["task", "row", "encoder", "split"])
    rows = list(means["row"].unique())
    hollow = {"markerfacecolor": "white"}
    fills = {split: {} if split == GEOGRAPHIC_TEST else hollow for split in content.splits}
    figure, axes = style.panels_by_task(content, 1, 0.8 + row_height * len(rows), sharey=True)
    for panel, task in zip(axes[0], content.tasks, strict=True):
        for (row, name), pair in select(means, task=task).groupby(["row", "encoder"], sort=False):
            score = pair.set_index("split")["mean"]
            y = rows.index(row) + offsets.get(str(name), 0)
            look = style.encoder_style(content, str(name)) | style.marker_size(len(offsets))
            panel.plot(score, [y] * len(score), color=look["color"], alpha=0.5)
            for split, fill in fills.items():
                if split in score:
                    panel.plot(score[split], y, **look | fill)
        panel.set(xlabel=content.metric_name(task))
        style.label_rows(panel, [style.wrap_name(row) for row in rows])
    legend = [style.legend_entry(content.names.split(s), marker="o", **fills[s]) for s in fills]
    style.add_legend(figure, legend + style.encoder_entries(content, offsets), 4)
    gap = " The line between them is the generalisation gap." if GEOGRAPHIC_TEST in fills else ""
    return CaptionedFigure(
        figure,
        f"{subject} on {content.describe_splits()}, with {content.budgets[-1]}% of the labels."
        f"{gap} Baselines are black. " + content.describe_seeds("without error bars"),
    )


@report_item("published_scores", when=lambda settings: settings.has_published_scores)
def draw_published(content: Content) -> CaptionedFigure:
    """Draw the study's scores against those in `report.published_scores`."""
    path = content.inputs["published scores"]
    scores, unmatched = read_published_scores(path, content.settings.runs)
    published = pd.DataFrame(scores, columns=PublishedScore._fields)
    unmatched += (~published["split"].isin(content.splits)).sum()
    fields = ["task", "encoder", "method", "budget", "split"]
    means = content.all_scores.groupby(fields)[["value"]].mean()
    means["published"] = published.groupby(fields)["value"].mean().reindex(means.index)
    pairs = means.dropna().reset_index()
    figure, axes = style.panels_by_task_and_split(content, row_height=1.4)
    for (task, split), panel in axes.items():
        points = select(pairs, task=task, split=split)
        for encoder, marks in points.groupby("encoder"):
            look = style.encoder_style(content, str(encoder))
            panel.plot(marks["published"], marks["value"], linestyle="none", markersize=3, **look)
        middle = points["value"].mean() if len(points) else 0
        panel.axline((middle, middle), slope=1, color=GREY, linewidth=0.7, zorder=1)
        metric = content.metric_name(task)
        style.label_axes(content, panel, task, split, "Published", f"{metric} here")
    shown = [name for name in content.encoders if name in set(pairs["encoder"])]
    style.add_legend(figure, style.encoder_entries(content, shown))
    differences = (pairs["value"] - pairs["published"]).astype(float)
    summary = (
        f"Over {len(pairs):,} scores, ours are {differences.mean():+.3f} from them on average, "
        f"{differences.abs().mean():.3f} in absolute terms, "
        f"and {differences.abs().max():.3f} at most."
    )
    return CaptionedFigure(
        figure,
        "Scores against the published ones that the study was given, as means over seeds: a point "
        f"for each encoder, method and budget. {summary if len(pairs) else 'None matches a run.'} "
        f"Rows that match no run: {unmatched:,}.",
    )
