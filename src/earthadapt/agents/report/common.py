"""What the figures and tables of both benchmarks share."""

from math import isnan
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from earthadapt.report.figures.facets import name_rows
from earthadapt.report.style import dodge, method_look
from earthadapt.report.tables.base import number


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
