"""The last two jobs of an agent study.

`write_scores` runs each benchmark's scoring, which writes CSV files under results/. `write_report`
reads those, and writes the figures, the tables and report.html.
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

from earthadapt.agents.gym.scoring import TOOL_METRICS
from earthadapt.agents.record.analysis import ALL, ALL_PASSES, RESAMPLES
from earthadapt.agents.record.questions import INSUFFICIENT
from earthadapt.agents.study.gym_settings import gym_files
from earthadapt.agents.study.record_settings import record_files
from earthadapt.agents.study.schema import AgentReport
from earthadapt.report import style, writing
from earthadapt.report.items import ABSENT, Table, arrange_cells, format_number
from earthadapt.report.style import CaptionedFigure
from earthadapt.runtime.importing import load
from earthadapt.runtime.job import Job
from earthadapt.runtime.locations import macros_file

TITLES = {
    "earthrecord": "Scores on EarthRecord",
    "behaviour": "Behaviour on EarthRecord",
    "controls": "Controls",
    "eogym": "Scores on EO-Gym",
}
CASE_COLOURS = {
    "moved": "#BB5566",
    "held": "#DDAA33",
    "beyond": "#222255",
    "unmoved": "#6699CC",
    "wrong_on_original": "#D0D0D0",
}
BEHAVIOUR_TITLES = {
    "right": "Right in a run",
    "abstained": "Abstains",
    "secondary": "Secondary score",
    "confidence_auroc": "AUROC of confidence",
}
CASES_CAPTION = (
    "A case is a question with an altered or a placebo view. Of those that an agent solves on the "
    "original, it is moved if it fails on that view; held if it does not, but solves it with a "
    "closed book too or the answer is no change; and otherwise beyond."
)
GYM_CAPTION = (
    "pass@k is the chance that one of k rollouts is right, and first@k whether one of the first k "
    "is. The tool metrics compare the calls with the gold ones. Intervals are 95%, over questions."
)


def write_scores(job: Job, parts: Mapping[str, tuple[str, Mapping[str, Any]]]) -> None:
    """Run each benchmark's scoring function, with the inputs whose roles start with its name.

    `parts` maps a benchmark's name to that function's import path and settings.
    """
    for name, (function, settings) in parts.items():
        roles = (role for role in job.inputs if role.startswith(f"{name} "))
        inputs = {role.removeprefix(f"{name} "): job.inputs[role] for role in roles}
        load(function)(replace(job, inputs=inputs), **settings)


def write_report(job: Job, settings: AgentReport) -> None:
    """Write the figures and tables that `settings` names, their LaTeX macros and the page."""
    figure_makers = {"earthrecord": _draw_record, "controls": _draw_controls, "eogym": _draw_gym}
    table_makers = {
        "earthrecord": _record_table,
        "behaviour": _behaviour_table,
        "controls": _controls_table,
        "eogym": _gym_table,
    }
    study = settings.study
    caveat = " Made-up data." if settings.made_up else ""
    drawers = {name: partial(figure_makers[name], settings) for name in settings.figures}
    pictures, captions = writing.write_figures(job, study, drawers, caveat)
    tables = {name: table_makers[name](settings) for name in settings.tables}
    tables = writing.write_tables(job, study, tables, caveat)
    results = {"study": study, "description": settings.description}
    macros = writing.latex_definitions(results.items(), captions, tables)
    job.staged(macros_file(study)).write_text(macros, "utf-8")
    writing.write_page(
        job,
        study,
        settings=settings,
        pictures=pictures,
        captions=captions,
        tables=tables,
        figure_titles=TITLES,
        table_titles=TITLES,
    )
    writing.remove_outdated(study, settings.files)


def _read_results(path: Path) -> pd.DataFrame:
    # An agent may be called "null" or "NA", which pandas would take for a missing value.
    return pd.read_csv(path, keep_default_na=False, na_values=[""], dtype={"class": str})


def _percentages(table: pd.DataFrame) -> list[str]:
    """Format each row's value in percent, with its interval if it has one."""
    return [
        format_number(100 * value, 1)
        + (f" [{100 * low:.0f}, {100 * high:.0f}]" if not isnan(low) else "")
        for value, low, high in table[["value", "ci_low", "ci_high"]].to_numpy(float)
    ]


def _plot_shares(panel: Axes, table: pd.DataFrame, by: str, styles_used: int = 0) -> dict[str, Any]:
    """Plot a row for each agent, with a marker and an interval for each value of the column `by`.

    Return each value's style. `styles_used` counts those that another panel has taken.
    """
    agents = list(table["agent"].unique())
    groups = table.groupby(by, sort=False)
    offsets = style.dodge(len(groups))
    looks = {}
    for index, (name, rows) in enumerate(groups):
        look: dict[str, Any] = style.method_style(styles_used + index + 1) | {"markersize": 4.5}
        y = rows["agent"].map(agents.index).to_numpy(float) + offsets[index]
        panel.hlines(y, 100 * rows["ci_low"], 100 * rows["ci_high"], look["color"], linewidth=0.9)
        panel.plot(100 * rows["value"], y, linestyle="none", zorder=3, **look)
        looks[str(name)] = look
    panel.set_xlim(-3, 103)
    style.label_rows(panel, agents)
    return looks


def _label(name: str) -> str:
    return name.replace("_", " ").capitalize()


def _read_solved(settings: AgentReport) -> pd.DataFrame:
    """Return the rows of EarthRecord's scores that hold pass^k."""
    table = _read_results(record_files(settings.study).scores)
    return table[table["metric"] == ALL_PASSES]


def _solved_caption(settings: AgentReport) -> str:
    return (
        f"pass^{settings.passes}: the percentage of questions that are right in every pass, with a "
        f"95% interval from {RESAMPLES:,} resamples of the questions."
    )


def _draw_record(settings: AgentReport) -> CaptionedFigure:
    table = _read_solved(settings)
    table = table[table["class"] == (ALL if ALL in set(table["class"]) else INSUFFICIENT)]
    is_baseline = table["setting"] == "baseline"
    agents, baselines = table[~is_baseline], table[is_baseline]
    figure, ((panel,),) = style.create_panels(1, 1, 0.7 + 0.36 * agents["agent"].nunique())
    looks = _plot_shares(panel, agents, "setting")
    handles = [style.legend_entry(_label(name), **look) for name, look in looks.items()]
    lines = ({"color": style.INK, "linestyle": ":"}, {"color": style.GREY, "linestyle": "--"})
    for name, value, line in zip(baselines["agent"], baselines["value"], lines, strict=True):
        panel.axvline(100 * value, linewidth=1, **line)
        handles.append(style.legend_entry(_label(name), linewidth=1, **line))
    panel.set_xlabel(f"pass^{settings.passes} (%)")
    style.add_legend(figure, handles)
    title = f"EarthRecord on {table['questions'].max():,} questions."
    return CaptionedFigure(figure, f"{title} {_solved_caption(settings)} Lines are baselines.")


def _record_table(settings: AgentReport) -> Table:
    table = _read_solved(settings)
    columns = [f"{_label(name)} ({n:,})" for name, n in table[["class", "questions"]].values]
    caption = f"{_solved_caption(settings)} All leaves out the questions that cannot be answered."
    return _by_agent_and_setting(table.assign(column=columns, text=_percentages(table)), caption)


def _behaviour_table(settings: AgentReport) -> Table:
    table = _read_results(record_files(settings.study).scores)
    table = table[table["metric"].isin(BEHAVIOUR_TITLES) & (table["class"] == ALL)]
    texts = [format_number(value, 2) for value in table["value"]]
    cells = table.assign(column=table["metric"].map(BEHAVIOUR_TITLES), text=texts)
    caption = "Means over the runs of questions that can be answered."
    return _by_agent_and_setting(cells, f"{caption} AUROC needs right and wrong runs.")


def _by_agent_and_setting(cells: pd.DataFrame, caption: str) -> Table:
    cells = cells.assign(setting=cells["setting"].str.replace("_", " "), group="")
    return arrange_cells(cells, ["agent", "setting"], caption)


def _count_cases(cases: pd.DataFrame) -> pd.DataFrame:
    """Count the cases by version and agent. `unmoved` has a column only if it occurs."""
    names = [name for name in CASE_COLOURS if name != "unmoved" or name in set(cases["case"])]
    flags = pd.DataFrame({name: cases["case"] == name for name in names})
    return flags.groupby([cases["version"], cases["agent"]], sort=False).sum()


def _draw_controls(settings: AgentReport) -> CaptionedFigure:
    counts = _count_cases(_read_results(record_files(settings.study).controls))
    versions = sorted(counts.index.unique("version"))
    height = 0.8 + 0.25 * len(counts) / len(versions)
    figure, axes = style.create_panels(1, len(versions), height, sharey=True)
    for panel, version in zip(axes[0], versions, strict=True):
        bars = counts.loc[version]
        for case, starts in (bars.cumsum(axis=1) - bars).items():
            colour = CASE_COLOURS[str(case)]
            panel.barh(range(len(bars)), bars[case], 0.65, starts, color=colour, linewidth=0)
        longest = bars.sum(axis=1).max()
        panel.set(title=f"{_label(version)} views", xlabel="Cases", xlim=(0, longest))
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
        style.label_rows(panel, list(bars.index))
    handles = [
        style.legend_entry(_label(case), marker="s", color=CASE_COLOURS[case])
        for case in counts.columns
    ]
    style.add_legend(figure, handles)
    return CaptionedFigure(figure, CASES_CAPTION)


def _controls_table(settings: AgentReport) -> Table:
    cases = _read_results(record_files(settings.study).controls)
    counts = _count_cases(cases)
    changes = cases.groupby(["version", "agent"])[["with_alteration", "against"]].sum(min_count=1)
    rows = []
    for names, row in counts.sort_index(level=0, sort_remaining=False).iterrows():
        solved = row.sum() - row["wrong_on_original"]
        moved = format_number(100 * row["moved"] / solved, 0) if solved else ABSENT
        directions = (format_number(count, 0) for count in changes.loc[names])
        rows.append([*names, *map(str, row), moved, *directions])
    columns = [("", "View"), ("", "Agent"), *(("Cases", _label(name)) for name in counts.columns)]
    columns += [("", "Moved (%)"), *(("Changes of direction", way) for way in ("With", "Against"))]
    caption = " Changes of direction are counted pass by pass, with or against the alteration."
    return Table(columns, rows, 2, CASES_CAPTION + caption)


def _draw_gym(settings: AgentReport) -> CaptionedFigure:
    scores_file, *_ = gym_files(settings.study)
    scores = _read_results(scores_file)
    passes = list(scores.loc[scores["metric"].str.startswith("pass@"), "metric"].unique())
    figure, axes = style.create_panels(1, 2, 0.8 + 0.42 * scores["agent"].nunique(), sharey=True)
    handles: list[Line2D] = []
    groups = {"Right answers": (passes[0], passes[-1]), "Gold tools": TOOL_METRICS}
    for panel, (title, metrics) in zip(axes[0], groups.items(), strict=True):
        looks = _plot_shares(panel, scores[scores["metric"].isin(metrics)], "metric", len(handles))
        handles += [style.legend_entry(name, **look) for name, look in looks.items()]
        panel.set(title=title, xlabel="%")
    style.add_legend(figure, handles, 6)
    return CaptionedFigure(figure, f"EO-Gym. {GYM_CAPTION}")


def _gym_table(settings: AgentReport) -> Table:
    scores_file, *_ = gym_files(settings.study)
    scores = _read_results(scores_file)
    cells = scores.assign(group="", column=scores["agent"], text=_percentages(scores))
    is_ratio = cells["metric"] == "efficiency"
    ratios = cells.loc[is_ratio, "value"]
    cells.loc[is_ratio, "text"] = [format_number(ratio, 2) for ratio in ratios]
    caption = f"EO-Gym in percent; efficiency is calls to a gold step. {GYM_CAPTION}"
    return arrange_cells(cells, ["metric"], caption)
