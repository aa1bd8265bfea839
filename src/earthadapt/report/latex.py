"""Tables as LaTeX. They need the packages booktabs and graphicx."""

from earthadapt.report.tables.base import Table

MOST_ROWS_AT_FULL_SIZE = 44

ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",  # after a line break, LaTeX would read a length
        "\n": " ",
        "²": r"\textsuperscript{2}",
        "°": r"\textdegree{}",
        "≥": r"$\geq$",
        "±": r"$\pm$",
        "\N{MINUS SIGN}": "$-$",
        "\N{EN DASH}": "--",
    }
)


def escape(text: str) -> str:
    return text.translate(ESCAPES)


def render(table: Table, label: str) -> str:
    groups, rules, start = [], [], 1
    for title, span in table.groups:
        groups.append(rf"\multicolumn{{{span}}}{{c}}{{{escape(title)}}}")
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
        _row([title for _, title in table.columns]),
        r"\midrule",
        *map(_row, table.rows),
        r"\bottomrule",
        r"\end{tabular}}}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"


def _row(cells: list[str]) -> str:
    return " & ".join(map(escape, cells)) + r" \\"
