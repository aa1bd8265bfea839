"""Tables about shifts."""

from earthadapt.report import shifts
from earthadapt.report.content import Content
from earthadapt.report.exhibits import exhibit
from earthadapt.report.settings import ReportSettings
from earthadapt.report.tables.base import Table, arrange, number, pivot


@exhibit("shift_gaps", when=ReportSettings.scores_shifts, title="Gaps under shifts")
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


@exhibit("effective_robustness", when=shifts.has_a_fitted_line)
def effective_robustness(content: Content) -> Table:
    means, names = shifts.mean_robustness(content), content.names
    rows = [
        [names.method(method), names.encoder(encoder), *(number(each, 1) for each in values)]
        for (method, encoder), *values in means.itertuples()
    ]
    columns = [("", title.capitalize()) for title in ("method", "encoder", *means.columns)]
    return Table(columns, rows, 2, shifts.describe_robustness(content))


@exhibit("recovery", when=shifts.adapts_under_a_shift, title="Share of the gap recovered")
def recovery(content: Content) -> Table:
    table = content.names.within(shifts.recovery(content))
    titles = {"gap": ("Gap", 3), "gain": ("Gain", 3), "share": ("%", 0)}
    cells = table.melt(["shift", "task", "method"], list(titles), ignore_index=False)
    cells = cells.sort_index(kind="stable").reset_index(drop=True)
    texts = [number(value, titles[name][1]) for name, value in cells[["variable", "value"]].values]
    columns = [titles[name][0] for name in cells["variable"]]
    return arrange(
        cells.assign(group=cells["method"], column=columns, text=texts),
        ["shift", "task"],
        shifts.describe_recovery(content),
    )
