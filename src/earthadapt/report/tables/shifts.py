"""Tables on shifts: scores by region, effective robustness, and how much adaptation recovers."""

from itertools import product

import numpy as np
import pandas as pd

from earthadapt.evaluation.settings import Run
from earthadapt.methods.registry import FULL_BUDGET
from earthadapt.report import items
from earthadapt.report.content import Content
from earthadapt.report.items import Table, arrange_cells, format_number, report_item, ungrouped
from earthadapt.report.settings import MIN_COMPARED_ENCODERS, ReportSettings, count_encoders
from earthadapt.tiles.splits import GEOGRAPHIC_TEST, RANDOM_TEST

MIN_GAP = 0.01  # a share of less would be mostly noise
RECOVERY_COLUMNS = ("Gap", "Gain in distribution", "Gain under the shift", "Recovered (%)")


@report_item(
    "regions", for_each=lambda settings: settings.region_subjects, title="Scores by region"
)
def region_scores(content: Content, task: str = "") -> Table:
    task = task or content.tasks[0]
    lines, split = content.lines([task]), content.region_split(task)
    rows = []
    for regions in content.region_sets(task):
        scores = (content.resampled.mean(runs, split, *regions).value for runs in lines.values())
        rows.append([*_region_cells(content, task, regions), *map(format_number, scores)])
    if split == GEOGRAPHIC_TEST:
        regions = tuple(content.results.regions[task])
        if tiles := content.results.within(task, RANDOM_TEST, *regions).sum():
            means = (content.resampled.mean(runs, RANDOM_TEST, *regions) for runs in lines.values())
            texts = (format_number(mean.value) for mean in means)
            rows.append(["Random test tiles in these regions", f"{tiles:,}", *texts])
    return Table(
        ungrouped("Region", "Tiles", *map(content.names.line, lines)),
        rows,
        1,
        f"{content.describe_regions(task)} {content.describe_seeds('without errors')}",
    )


@report_item(
    "region_gains",
    when=lambda settings: settings.adapted_pairs,
    for_each=lambda settings: settings.region_subjects,
    title="Gains by region",
)
def region_gains(content: Content, task: str = "") -> Table:
    task = task or content.tasks[0]
    lines = {
        line: pairs
        for line, runs in content.lines([task]).items()
        if (pairs := content.adapted_pairs(runs))
    }
    split, rows = content.region_split(task), []
    for regions in content.region_sets(task):
        rows.append(_region_cells(content, task, regions))
        for pairs in lines.values():
            gain, low, high, _ = content.resampled.gain(pairs, split, *regions)
            rows[-1] += [items.format_signed(gain), items.format_interval(low, high)]
    gains = [(content.names.line(line), title) for line in lines for title in ("Gain", "Interval")]
    tested = content.region_tests(task)
    return Table(
        ungrouped("Region", "Tiles") + gains,
        rows,
        1,
        f"The paired gain in {content.metric_phrase(task)} on {content.names.task(task)} of each "
        f"method over the model that it adapts, by region. {content.describe_intervals(tested)} "
        + content.describe_seeds("as in the table of scores"),
    )


def _region_cells(content: Content, task: str, regions: tuple[str, ...]) -> list[str]:
    title, rows = content.region_sets(task)[regions], content.results.regions[task]
    is_marked = len(regions) == 1 and content.is_development(task, regions)
    tiles = sum(len(rows[name]) for name in regions or rows)
    return [f"{title} (development)" if is_marked else title, f"{tiles:,}"]


@report_item(
    "effective_robustness",
    when=lambda settings: count_encoders(settings.runs_with_gaps) >= MIN_COMPARED_ENCODERS,
)
def effective_robustness(content: Content) -> Table:
    """Tabulate EarthShift's Figure 5: each method's encoders by kind of shift, best first."""
    table, names = content.robustness, content.names
    kinds = list(table["shift"].unique())
    rows = []
    for method, points in table.groupby("method", sort=False):
        if points["encoder"].nunique() >= MIN_COMPARED_ENCODERS:
            by_kind = points.groupby(["encoder", "shift"], sort=False)["effective_robustness"]
            means = 100 * by_kind.mean().unstack("shift").reindex(columns=kinds)
            means["mean"] = means.mean(axis=1)
            means = means.sort_values("mean", ascending=False, kind="stable")
            for encoder, *values in means.itertuples():
                texts = [format_number(value, 1) for value in values]
                rows.append([names.method(str(method)), names.encoder(encoder), *texts])
    return Table(
        ungrouped("Method", "Encoder", *map(str.capitalize, kinds), "Mean"),
        rows,
        2,
        "Effective robustness in points: the score under a shift, minus what the line of that kind "
        "of shift and that method expects from the score in distribution. Mean over tasks, and "
        "then over kinds. Each fit's values sum to zero and change with the encoders in the study, "
        "so compare within a method only. " + content.describe_seeds("without errors"),
    )


def _adapts_under_a_shift(settings: ReportSettings) -> bool:
    return not {run for run, _ in settings.adapted_pairs}.isdisjoint(settings.runs_with_gaps)


@report_item("recovery", when=_adapts_under_a_shift, title="Share of the gap recovered")
def recovery(content: Content) -> Table:
    cells = []
    for shift, title, line, *values in gap_recovery(content).itertuples(index=False):
        for column, value in zip(RECOVERY_COLUMNS, values, strict=True):
            text = format_number(value, 0 if column == "Recovered (%)" else 3)
            cells.append((shift, content.names.gap(title), line, "", column, text))
    index = ["shift", "task", "method"]
    return arrange_cells(
        pd.DataFrame(cells, columns=[*index, "group", "column", "text"]),
        index,
        "The share of each gap that adaptation recovers. The gap is that of the model that it "
        "starts from. Only the part of the gain under the shift that exceeds any gain in "
        f"distribution counts as recovered. A gap below {MIN_GAP} has no share. Encoders are "
        "pooled. " + content.describe_seeds("without errors"),
    )


def gap_recovery(content: Content) -> pd.DataFrame:
    """Return `shift`, `task`, `line`, `gap`, `gain_id`, `gain_ood` and `share` (in percent).

    `gap` is that of the runs that adaptation starts from. Means are over the pairs of runs.
    """
    scores = content.scores_of_every_metric.set_index([*Run._fields, "split", "metric"])["value"]
    score_of, rows = scores.to_dict(), []
    for gap, (run, start) in product(content.settings.gaps, content.start_of.items()):
        if (run.task, run.budget) == (gap.task, FULL_BUDGET):
            before, after = (
                np.array([score_of[*r, split, gap.metric] for split in (gap.inside, gap.outside)])
                for r in (start, run)
            )
            line = content.names.line(content.line_of(run.method, run.encoder))
            rows.append((gap.shift, gap.title, line, before[0] - before[1], *(after - before)))
    pairs = pd.DataFrame(rows, columns=["shift", "task", "line", "gap", "gain_id", "gain_ood"])
    means = pairs.dropna().groupby(["shift", "task", "line"], sort=False).mean()
    recovered = means["gain_ood"] - means["gain_id"].clip(lower=0)
    share = 100 * recovered / means["gap"].where(means["gap"] >= MIN_GAP)
    return means.assign(share=share).reset_index()
