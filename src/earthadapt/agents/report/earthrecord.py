"""EarthRecord's figures and tables."""

import pandas as pd
from matplotlib.ticker import MaxNLocator

from earthadapt.agents.record.analysis import ALL, ALL_PASSES, DRAWS
from earthadapt.agents.record.questions import INSUFFICIENT
from earthadapt.agents.report.common import draw_shares, percentages, read_results
from earthadapt.agents.study.locations import record_files
from earthadapt.agents.study.report_settings import AgentReport
from earthadapt.report.figures.facets import name_rows
from earthadapt.report.style import GREY, INK, Plate, add_legend, key, panels
from earthadapt.report.tables.base import ABSENT, Table, arrange, number

CASES = {
    "moved": "#BB5566",
    "held": "#DDAA33",
    "beyond": "#222255",
    "unmoved": "#6699CC",
    "wrong_on_original": "#D0D0D0",
}
BEHAVIOUR = {
    "right": "Right in a run",
    "abstained": "Abstains",
    "secondary": "Secondary score",
    "confidence_auroc": "AUROC of confidence",
}
ON_CASES = (
    "A case is a question with an altered or a placebo view. Of those that an agent solves on the "
    "original, it is moved if it fails on that view; held if it does not, but solves it with a "
    "closed book too or the answer is no change; and otherwise beyond."
)


def _words(name: str) -> str:
    return name.replace("_", " ").capitalize()


def _solved(settings: AgentReport) -> pd.DataFrame:
    table = read_results(record_files(settings.study).scores)
    return table[table["metric"] == ALL_PASSES]


def _on_solving(settings: AgentReport) -> str:
    return (
        f"pass^{settings.passes}: the percentage of questions that are right in every pass, with a "
        f"95% interval from {DRAWS:,} resamples of the questions."
    )


def draw_scores(settings: AgentReport) -> Plate:
    table = _solved(settings)
    table = table[table["class"] == (ALL if ALL in set(table["class"]) else INSUFFICIENT)]
    is_baseline = table["setting"] == "baseline"
    figure, ((panel,),) = panels(1, 1, 0.7 + 0.36 * table.loc[~is_baseline, "agent"].nunique())
    looks = draw_shares(panel, table[~is_baseline], "setting")
    keys = [key(_words(name), **style) for name, style in looks.items()]
    lines = ({"color": INK, "linestyle": ":"}, {"color": GREY, "linestyle": "--"})
    for (name, value), line in zip(
        table.loc[is_baseline, ["agent", "value"]].values, lines, strict=True
    ):
        panel.axvline(100 * value, linewidth=1, **line)
        keys.append(key(_words(name), linewidth=1, **line))
    panel.set_xlabel(f"pass^{settings.passes} (%)")
    add_legend(figure, keys)
    count = table["questions"].max()
    return Plate(
        figure, f"EarthRecord on {count:,} questions. {_on_solving(settings)} Lines are baselines."
    )


def scores(settings: AgentReport) -> Table:
    table = _solved(settings)
    cells = table.assign(
        setting=table["setting"].str.replace("_", " "),
        group="",
        column=[
            f"{_words(name)} ({count:,})" for name, count in table[["class", "questions"]].values
        ],
        text=percentages(table),
    )
    caption = f"{_on_solving(settings)} All leaves out the questions that cannot be answered."
    return arrange(cells, ["agent", "setting"], caption)


def behaviour(settings: AgentReport) -> Table:
    table = read_results(record_files(settings.study).scores)
    table = table[table["metric"].isin(BEHAVIOUR) & (table["class"] == ALL)]
    cells = table.assign(
        setting=table["setting"].str.replace("_", " "),
        group="",
        column=table["metric"].map(BEHAVIOUR),
        text=[number(value, 2) for value in table["value"]],
    )
    caption = (
        "Means over the runs of questions that can be answered. AUROC needs right and wrong runs."
    )
    return arrange(cells, ["agent", "setting"], caption)


def _counts(cases: pd.DataFrame) -> pd.DataFrame:
    """Count the cases by version and agent."""
    shown = [name for name in CASES if name != "unmoved" or name in set(cases["case"])]
    flags = pd.DataFrame({name: cases["case"] == name for name in shown})
    return flags.groupby([cases["version"], cases["agent"]], sort=False).sum()


def draw_controls(settings: AgentReport) -> Plate:
    counts = _counts(read_results(record_files(settings.study).controls))
    versions = sorted(counts.index.unique("version"))
    figure, axes = panels(1, len(versions), 0.8 + 0.25 * len(counts) / len(versions), sharey=True)
    for panel, version in zip(axes[0], versions, strict=True):
        own = counts.loc[version]
        for case, starts in (own.cumsum(axis=1) - own).items():
            panel.barh(
                range(len(own)), own[case], 0.65, starts, color=CASES[str(case)], linewidth=0
            )
        panel.set(title=f"{_words(version)} views", xlabel="Cases", xlim=(0, own.sum(axis=1).max()))
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
        name_rows(panel, list(own.index))
    add_legend(
        figure, [key(_words(case), marker="s", color=CASES[case]) for case in counts.columns]
    )
    return Plate(figure, ON_CASES)


def controls(settings: AgentReport) -> Table:
    cases = read_results(record_files(settings.study).controls)
    counts = _counts(cases)
    changes = cases.groupby(["version", "agent"])[["with_alteration", "against"]].sum(min_count=1)
    rows = []
    for names, own in counts.sort_index(level=0, sort_remaining=False).iterrows():
        solved = own.sum() - own["wrong_on_original"]
        follows = number(100 * own["moved"] / solved, 0) if solved else ABSENT
        rows.append([*names, *map(str, own), follows, *(number(n, 0) for n in changes.loc[names])])
    columns = [("", "View"), ("", "Agent"), *(("Cases", _words(name)) for name in counts.columns)]
    columns += [
        ("", "Moved (%)"),
        ("Changes of direction", "With"),
        ("Changes of direction", "Against"),
    ]
    caption = " Changes of direction are counted pass by pass, with or against the alteration."
    return Table(columns, rows, 2, ON_CASES + caption)
