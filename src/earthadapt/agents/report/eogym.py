"""EO-Gym's figure and table."""

from matplotlib.lines import Line2D

from earthadapt.agents.report.common import draw_shares, percentages, read_results
from earthadapt.agents.study.locations import gym_scores_file
from earthadapt.agents.study.report_settings import AgentReport
from earthadapt.report.style import Plate, add_legend, key, panels
from earthadapt.report.tables.base import Table, arrange, number

TOOL_USE = ("any_order", "in_order", "exact", "parameters")
ON_PASSING = (
    "pass@k is the chance that one of k rollouts is right, and first@k whether one of the first k "
    "is. The tool metrics compare the calls with the gold ones. Intervals are 95%, over questions."
)


def draw(settings: AgentReport) -> Plate:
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
    return Plate(figure, f"EO-Gym. {ON_PASSING}")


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
