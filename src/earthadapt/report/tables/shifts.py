"""Tables on shifts: each encoder's effective robustness, and how much adaptation recovers."""

import pandas as pd

from earthadapt.report.content import Content
from earthadapt.report.items import Table, arrange_cells, format_number, report_item, ungrouped
from earthadapt.report.settings import MIN_COMPARED_ENCODERS, ReportSettings, count_encoders

MIN_GAP = 0.01  # a share of less would be mostly noise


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
    table = content.names.apply_to(gap_recovery(content))
    cells = []
    for shift, task, method, gap, gain, share in table.itertuples(index=False):
        for column, value, digits in (("Gap", gap, 3), ("Gain", gain, 3), ("%", share, 0)):
            cells.append((shift, task, method, column, format_number(value, digits)))
    return arrange_cells(
        pd.DataFrame(cells, columns=["shift", "task", "group", "column", "text"]),
        ["shift", "task"],
        "The share of each gap that adaptation recovers: its gain under the shift, over the gap of "
        "the joint training that it starts from. Both are means over encoders. A gap below "
        f"{MIN_GAP} has no share. " + content.describe_seeds("without errors"),
    )


def gap_recovery(content: Content) -> pd.DataFrame:
    """Return the columns `shift`, `task`, `method`, `gap`, `gain` and `share` (in percent).

    `gap` is that of the run that adaptation starts from. Means are over the encoders with both.
    """
    table = content.robustness
    adapted = table.assign(start=table["method"].map(content.settings.starting_points))
    starts = table.rename(columns={"method": "start"})
    pairs = adapted.dropna(subset="start").merge(
        starts, on=["shift", "task", "encoder", "start"], suffixes=("_adapted", "")
    )
    pairs["gain"] = pairs["ood_adapted"] - pairs["ood"]
    groups = pairs.dropna(subset=["gap", "gain"]).groupby(["shift", "task", "method"], sort=False)
    means = groups[["gap", "gain"]].mean()
    share = 100 * means["gain"] / means["gap"].where(means["gap"] >= MIN_GAP)
    return means.assign(share=share).reset_index()
