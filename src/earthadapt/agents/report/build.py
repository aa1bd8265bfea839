"""What the figures and tables of both benchmarks share.

EarthRecord's figures and tables.

EO-Gym's figure and table.

The job that scores each of a study's benchmarks.

The job that writes an agent study's figures, tables and report.html.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from math import isnan
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from earthadapt.agents.record.analysis import ALL, ALL_PASSES, DRAWS
from earthadapt.agents.record.questions import INSUFFICIENT
from earthadapt.agents.study.locations import gym_scores_file, record_files
from earthadapt.agents.study.report_settings import AgentReport
from earthadapt.report.items import ABSENT, Table, arrange, number
from earthadapt.report.style import (
    GREY,
    INK,
    CaptionedFigure,
    add_legend,
    dodge,
    key,
    method_look,
    name_rows,
    panels,
)
from earthadapt.report.writing import (
    definitions,
    remove_outdated,
    write_figures,
    write_page,
    write_tables,
)
from earthadapt.runtime.importing import load
from earthadapt.runtime.job import Job
from earthadapt.runtime.locations import macros_file


def read_results(path: Path) -> pd.DataFrame:
    """Read a table of results, in which an agent may well be called "null"."""
    return pd.read_csv(path, keep_default_na=False, na_values=[""], dtype={"class": str})


def percentages(table: pd.DataFrame) -> list[str]:
    return [
        number(100 * value, 1) + (f" [{100 * low:.0f}, {100 * high:.0f}]" if not isnan(low) else "")
        for value, low, high in table[["value", "ci_low", "ci_high"]].to_numpy(float)
    ]


def draw_shares(
    panel: Axes, table: pd.DataFrame, by: str, taken: int = 0
) -> dict[str, dict[str, Any]]:
    """A row for each agent, with a mark for each value of `by`. Returns how those look.

    `taken` counts the looks that another panel has used.
    """
    agents, groups = list(table["agent"].unique()), table.groupby(by, sort=False)
    looks = {}
    for place, (offset, (name, own)) in enumerate(zip(dodge(len(groups)), groups, strict=True)):
        style: dict[str, Any] = method_look(taken + place + 1) | {"markersize": 4.5}
        looks[str(name)] = style
        y = own["agent"].map(agents.index).to_numpy(float) + offset
        panel.hlines(y, 100 * own["ci_low"], 100 * own["ci_high"], style["color"], linewidth=0.9)
        panel.plot(100 * own["value"], y, linestyle="none", zorder=3, **style)
    panel.set_xlim(-3, 103)
    name_rows(panel, agents)
    return looks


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


def draw_scores(settings: AgentReport) -> CaptionedFigure:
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
    return CaptionedFigure(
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


def draw_controls(settings: AgentReport) -> CaptionedFigure:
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
    return CaptionedFigure(figure, ON_CASES)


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


TOOL_USE = ("any_order", "in_order", "exact", "parameters")
ON_PASSING = (
    "pass@k is the chance that one of k rollouts is right, and first@k whether one of the first k "
    "is. The tool metrics compare the calls with the gold ones. Intervals are 95%, over questions."
)


def draw(settings: AgentReport) -> CaptionedFigure:
    scores = read_results(gym_scores_file(settings.study))
    passes = list(scores.loc[scores["metric"].str.startswith("pass@"), "metric"].unique())
    figure, axes = panels(1, 2, 0.8 + 0.42 * scores["agent"].nunique(), sharey=True)
    keys: list[Line2D] = []
    groups = {"Right answers": (passes[0], passes[-1]), "Gold tools": TOOL_USE}
    for panel, (title, metrics) in zip(axes[0], groups.items(), strict=True):
        looks = draw_shares(panel, scores[scores["metric"].isin(metrics)], "metric", len(keys))
        keys += [key(name, **style) for name, style in looks.items()]
        panel.set(title=title, xlabel="%")
    add_legend(figure, keys, 6)
    return CaptionedFigure(figure, f"EO-Gym. {ON_PASSING}")


def table(settings: AgentReport) -> Table:
    scores = read_results(gym_scores_file(settings.study))
    texts = [
        number(value, 2) if metric == "efficiency" else text
        for metric, value, text in zip(
            scores["metric"], scores["value"], percentages(scores), strict=True
        )
    ]
    cells = scores.assign(group="", column=scores["agent"], text=texts)
    caption = f"EO-Gym in percent; efficiency is calls to a gold step. {ON_PASSING}"
    return arrange(cells, ["metric"], caption)


def write_scores(job: Job, parts: Mapping[str, tuple[str, Mapping[str, Any]]]) -> None:
    """Score each part: a function with its settings. Its inputs' roles begin with its name."""
    for name, (function, settings) in parts.items():
        roles = (role for role in job.inputs if role.startswith(f"{name} "))
        inputs = {role.removeprefix(f"{name} "): job.inputs[role] for role in roles}
        load(function)(replace(job, inputs=inputs), **settings)


FIGURES = {
    "earthrecord": draw_scores,
    "controls": draw_controls,
    "eogym": draw,
}
TABLES = {
    "earthrecord": scores,
    "behaviour": behaviour,
    "controls": controls,
    "eogym": table,
}
TITLES = {
    "earthrecord": "Scores on EarthRecord",
    "behaviour": "Behaviour on EarthRecord",
    "controls": "Controls",
    "eogym": "Scores on EO-Gym",
}


def write_report(job: Job, settings: AgentReport) -> None:
    study, caveat = settings.study, " Made-up data." if settings.made_up else ""
    drawers = {name: partial(FIGURES[name], settings) for name in settings.figures}
    pictures, captions = write_figures(job, study, drawers, caveat)
    tables = write_tables(job, study, {n: TABLES[n](settings) for n in settings.tables}, caveat)
    results = {"study": study, "description": settings.description}
    job.staged(macros_file(study)).write_text(
        definitions(results.items(), captions, tables), "utf-8"
    )
    write_page(
        job,
        study,
        settings=settings,
        pictures=pictures,
        captions=captions,
        tables=tables,
        figure_titles=TITLES,
        table_titles=TITLES,
    )
    remove_outdated(study, settings.files)
