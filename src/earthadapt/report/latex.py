"""Tables as LaTeX. They need the packages booktabs and graphicx."""

from collections.abc import Iterable
from textwrap import wrap

from earthadapt.report.tables.base import Table
from earthadapt.report.tex_text import escape

MOST_ROWS_AT_FULL_SIZE = 44
HEADING_WIDTH = 11  # letters


def render(table: Table, label: str) -> str:
    groups, rules, start = [], [], 1
    for title, span in table.groups:
        groups.append(rf"\multicolumn{{{span}}}{{c}}{{{_heading(title, span)}}}")
        if title:
            rules.append(rf"\cmidrule(lr){{{start}-{start + span - 1}}}")
        start += span
    alignment = "l" * table.text_columns + "r" * (len(table.columns) - table.text_columns)
    lines = [
        r"\begin{table*}",
        r"\centering\small",
        rf"\caption{{{escape(table.caption)}}}",
        rf"\label{{tab:{label}}}\smallskip",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\scalebox{{{min(1, MOST_ROWS_AT_FULL_SIZE / max(1, len(table.rows))):.2f}}}{{%",
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        " & ".join(groups) + r" \\",
        " ".join(rules),
        _row(_heading(title) for _, title in table.columns),
        r"\midrule",
        *(_row(map(escape, row)) for row in table.rows),
        r"\bottomrule",
        r"\end{tabular}}}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"


def _heading(title: str, columns: int = 1) -> str:
    """Break a long heading into lines, which keeps the table narrow."""
    lines = wrap(title, HEADING_WIDTH * columns, break_long_words=False, break_on_hyphens=False)
    if len(lines) < 2:
        return escape(title)
    stacked = r"\\".join(map(escape, lines))
    return rf"\begin{{tabular}}[b]{{@{{}}c@{{}}}}{stacked}\end{{tabular}}"


def _row(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"
