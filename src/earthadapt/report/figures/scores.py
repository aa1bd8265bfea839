"""Figures of scores: the main result, by label budget, by test split, and published ones."""

from collections.abc import Mapping
from itertools import cycle, groupby
from math import ceil

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from earthadapt.evaluation.settings import NO_ENCODER, Run
from earthadapt.report import findings, style
from earthadapt.report.content import Content, select, summarise
from earthadapt.report.items import Subjects, format_number, report_item
from earthadapt.report.names import Line
from earthadapt.report.published_scores import PublishedScore, read_published_scores
from earthadapt.report.settings import ReportSettings
from earthadapt.report.style import GREY, INK, SPLIT_COLOURS, CaptionedFigure, Style
from earthadapt.tiles.splits import GEOGRAPHIC_TEST

ROW_HEIGHT = 0.2  # inches, in `draw_scores`
DOTTED = (0, (1, 1.2))
DASHED = (0, (3, 1.5))


def _held_out_tasks(settings: ReportSettings) -> list[str]:
    """Return the tasks with one held-out region, if any of them has a run to adapt."""
    tasks = [gap.task for gap in settings.gaps if gap.outside == GEOGRAPHIC_TEST]
    tasks = [task for task in tasks if task not in settings.with_regions]
    return tasks if any(run.task in tasks for run in settings.of_kind("jt")) else []


@report_item("summary", when=_held_out_tasks, title="The main result")
def draw_summary(content: Content) -> CaptionedFigure:
    """Draw the mean scores at home and in the held-out region, in a panel for each metric."""
    groups = findings.group_tasks(content, _held_out_tasks(content.settings))
    heights = [scores_height(content, tasks) for tasks in groups]
    figure, axes = style.create_panels(len(groups), 1, sum(heights), height_ratios=heights)
    figure.set_layout_engine("constrained", h_pad=0.08)
    for panel, tasks in zip(axes[:, 0], groups, strict=True):
        draw_scores(content, panel, tasks)
    tested = [(t, split) for tasks in groups for t in tasks for split in content.main_splits(t)]
    return CaptionedFigure(
        figure,
        f"Scores with {findings.describe_budget(content)}, as means over a panel's tasks and over "
        "encoders and seeds. The mean label is left out, and so is a method that lacks a task. "
        + content.describe_intervals(tested),
    )


def compared_lines(content: Content, tasks: list[str]) -> dict[Line, list[Run]]:
    """Return the lines that have every scored task, but for the mean label."""
    lines = content.lines(tasks, *content.main_splits(tasks[0]))
    scored = {run.task for runs in lines.values() for run in runs}
    return {
        line: runs
        for line, runs in lines.items()
        if {run.task for run in runs} == scored and content.settings.kinds[line.method] != "mean"
    }


def scores_height(content: Content, tasks: list[str]) -> float:
    lines = compared_lines(content, tasks)
    return 0.9 + ROW_HEIGHT * (len(lines) + len({line.encoder for line in lines}))


def draw_scores(content: Content, panel: Axes, tasks: list[str]) -> None:
    """Draw a row for each method under its encoder's name, with the numbers to the right."""
    names, splits = content.names, content.main_splits(tasks[0])
    lines = compared_lines(content, tasks)
    rows: list[str | Line] = []
    for encoder, group in groupby(lines, lambda line: line.encoder):
        rows += [names.group(encoder), *group]

    def write(text: str, row: float, column: int, colour: str = INK) -> None:
        place: Style = {"xycoords": panel.get_yaxis_transform(), "textcoords": "offset points"}
        panel.annotate(
            text, (1, row), (30 * column + 30, 0), ha="right", va="center", color=colour, **place
        )

    for column, (split, offset) in enumerate(zip(splits, style.dodge(len(splits)), strict=True)):
        colour = SPLIT_COLOURS[split]
        look: Style = {"color": colour, "marker": "o", "markersize": 3.8}
        look |= {} if split == splits[-1] else {"markerfacecolor": "white"}
        for line, runs in lines.items():
            row, mean = rows.index(line), content.resampled.mean(runs, split)
            panel.hlines(row + offset, mean.low, mean.high, colour, linewidth=1)
            panel.plot(mean.value, row + offset, **look)
            write(format_number(mean.value, 2), row, column, colour)
            if split == splits[-1]:
                write(str(mean.seeds), row, column + 1)
        panel.plot([], [], label=style.wrap_name(names.split(split), 32), **look)
    write("Seeds", 0, len(splits))
    titles = [names.method(row.method) if isinstance(row, Line) else row for row in rows]
    style.label_rows(panel, titles or ["No score"])
    for label, entry in zip(panel.get_yticklabels(), rows, strict=False):
        label.set_fontweight("normal" if isinstance(entry, Line) else "bold")
    panel.tick_params(axis="y", length=0)
    panel.set_xlabel(style.wrap_name(f"{content.metric_name(tasks[0])}: {names.tasks(tasks)}", 60))
    panel.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False, borderpad=0)


@report_item(
    "budgets",
    when=lambda settings: settings.has_budgets,
    for_each=lambda settings: [(method,) for method in settings.methods_with_budgets] or [()],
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
    methods = settings.methods_with_budgets or settings.trained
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


def _compares_splits(settings: ReportSettings) -> bool:
    has_splits = settings.hold_out or (settings.is_a_benchmark and not settings.shifts)
    return bool(has_splits) and settings.with_regions != list(settings.tasks)  # `regions` has it


@report_item("random_vs_geographic", when=_compares_splits, title="Scores of every method")
def draw_random_vs_geographic(content: Content) -> CaptionedFigure:
    """Draw the scores on both test splits, with a row for each method."""
    scores, encoders = content.at_top_budget, content.encoders
    rows = scores.assign(row=scores["method"].map(content.names.method))
    offsets = dict(zip(encoders, style.dodge(len(encoders), 0.8), strict=True))
    return _draw_gaps(content, rows, "Every method", offsets, max(0.3, 0.2 + 0.05 * len(encoders)))


@report_item(
    "gap",
    for_each=lambda settings: [(method,) for method in settings.methods_with_budgets],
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
        f"Over {len(pairs):,} scores, this study's are {differences.mean():+.3f} from them on "
        f"average, {differences.abs().mean():.3f} in absolute terms, "
        f"and {differences.abs().max():.3f} at most."
    )
    return CaptionedFigure(
        figure,
        "Scores against the published ones that the study was given, as means over seeds: a point "
        f"for each encoder, method and budget. {summary if len(pairs) else 'None matches a run.'} "
        f"Rows that match no run: {unmatched:,}.",
    )
