"""What the figures and tables about shifts share.

Tables about shifts.
"""

from collections import Counter

import pandas as pd

from earthadapt.evaluation.results import FEWEST_POINTS
from earthadapt.evaluation.settings import NO_ENCODER
from earthadapt.methods.registry import FULL_BUDGET
from earthadapt.report.content import Content
from earthadapt.report.items import Table, arrange, number, pivot, report_item
from earthadapt.report.settings import ReportSettings

SMALLEST_GAP = 0.01  # a share of less would be mostly noise


def has_a_fitted_line(settings: ReportSettings) -> bool:
    points = Counter(
        (gap.shift, run.method)
        for run in {run._replace(seed=0) for run in settings.runs}
        for gap in settings.gaps
        if (run.task, run.budget) == (gap.task, FULL_BUDGET) and run.encoder != NO_ENCODER
    )
    return max(points.values(), default=0) >= FEWEST_POINTS


def adapts_under_a_shift(settings: ReportSettings) -> bool:
    return settings.scores_shifts(run for run, _ in settings.adapted_pairs)


def of_encoders(content: Content) -> pd.DataFrame:
    """Return the rows of robustness without baselines, unless there is nothing else."""
    table = content.robustness
    own = table[table["encoder"] != NO_ENCODER]
    return own if len(own) else table


def mean_robustness(content: Content) -> pd.DataFrame:
    """Return points by method and encoder, best first: for each kind of shift, and their `mean`."""
    table = of_encoders(content)
    has_a_line = table.groupby("method")["effective_robustness"].transform("count") > 0
    table = table[has_a_line] if has_a_line.any() else table
    by_kind = table.groupby(["method", "encoder", "shift"], sort=False)["effective_robustness"]
    means = 100 * by_kind.mean().unstack("shift")[table["shift"].unique()]
    means["mean"] = means.mean(axis=1)
    ordered = means.sort_values("mean", ascending=False, kind="stable")
    return pd.concat(ordered.loc[[method]] for method in table["method"].unique())


def gap_recovery(content: Content) -> pd.DataFrame:
    """Return the recovered shares by shift, task and method, over the encoders with both runs."""
    table = content.robustness
    adapted = table.assign(start=table["method"].map(content.settings.starting_points))
    starts = table.rename(columns={"method": "start"})
    pairs = adapted.dropna(subset="start").merge(
        starts, on=["shift", "task", "encoder", "start"], suffixes=("_adapted", "")
    )
    pairs["gain"] = pairs["ood_adapted"] - pairs["ood"]
    groups = pairs.dropna(subset=["gap", "gain"]).groupby(["shift", "task", "method"], sort=False)
    means = groups[["gap", "gain"]].mean()
    share = 100 * means["gain"] / means["gap"].where(means["gap"] >= SMALLEST_GAP)
    return means.assign(share=share).reset_index()


def describe_robustness(content: Content) -> str:
    return (
        "Effective robustness in points: the score under a shift, minus what the line of that kind "
        "of shift and that method expects from the score in distribution. Mean over tasks, and "
        "then over kinds. Each fit's values sum to zero and change with the encoders in the study, "
        "so compare within a method only. " + content.seeds_note("without errors")
    )


def describe_recovery(content: Content) -> str:
    return (
        "The share of each gap that adaptation recovers: its gain under the shift, over the gap of "
        "the joint training that it starts from. Both are means over encoders. A gap below "
        f"{SMALLEST_GAP} has no share. " + content.seeds_note("without errors")
    )


@report_item("shift_gaps", when=ReportSettings.scores_shifts, title="Gaps under shifts")
def gaps(content: Content) -> Table:
    means = content.robustness.groupby(["shift", "task", "method"], sort=False)[
        ["id", "ood"]
    ].mean()
    cells = means.rename(columns=str.upper).reset_index()
    cells = cells.melt(["shift", "task", "method"], var_name="column", ignore_index=False)
    return pivot(
        content.names.within(cells).sort_index(kind="stable").rename(columns={"method": "group"}),
        ["shift", "task"],
        "Scores in distribution (ID) and under each shift (OOD) with all labels, as means over "
        f"encoders and seeds. {content.gap_metrics()}",
        digits=2,
    )


@report_item("effective_robustness", when=has_a_fitted_line)
def effective_robustness(content: Content) -> Table:
    means, names = mean_robustness(content), content.names
    rows = [
        [names.method(method), names.encoder(encoder), *(number(each, 1) for each in values)]
        for (method, encoder), *values in means.itertuples()
    ]
    columns = [("", title.capitalize()) for title in ("method", "encoder", *means.columns)]
    return Table(columns, rows, 2, describe_robustness(content))


@report_item("recovery", when=adapts_under_a_shift, title="Share of the gap recovered")
def recovery(content: Content) -> Table:
    table = content.names.within(gap_recovery(content))
    titles = {"gap": ("Gap", 3), "gain": ("Gain", 3), "share": ("%", 0)}
    cells = table.melt(["shift", "task", "method"], list(titles), ignore_index=False)
    cells = cells.sort_index(kind="stable").reset_index(drop=True)
    texts = [number(value, titles[name][1]) for name, value in cells[["variable", "value"]].values]
    columns = [titles[name][0] for name in cells["variable"]]
    return arrange(
        cells.assign(group=cells["method"], column=columns, text=texts),
        ["shift", "task"],
        describe_recovery(content),
    )
