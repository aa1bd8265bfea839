"""Text and tables as ASCII LaTeX that pdflatex compiles with its basic fonts.

`escape` needs no package, and `render` needs booktabs and graphicx.
"""

import re
import unicodedata
from collections.abc import Iterable
from textwrap import wrap

from anyascii import anyascii
from pylatexenc.latexencode import unicode_to_latex

from earthadapt.report.items import Table

# Latin, Greek and common signs. pylatexenc's commands for other characters need more packages.
HAS_COMMAND = re.compile(
    r"(?![ŉƕƞΐ])[ -~\xa0-\u024f\u0386-\u03ce\u2012-\u2030\u2070-\u209c\u2212€≤≥≠≈∞√∆←↑→↓↔]"
)
NEEDS_T1_ENCODING = "«»ÐÞðþĄąĐđĘęĮįŊŋŲų„\N{SINGLE LOW-9 QUOTATION MARK}"
OVERRIDES = {
    "[": "{[}",  # after a line break, LaTeX would take these two for its options
    "*": "{*}",
    "`": "{`}",
    "|": r"\textbar{}",
    '"': r"{\fontencoding{T1}\selectfont\textquotedbl}",
    "²": r"\textsuperscript{2}",  # pylatexenc's comes from a bitmap font
}
MAX_ROWS_AT_FULL_SIZE = 44
HEADING_WIDTH = 11  # letters


def escape(text: str) -> str:
    """Return LaTeX that shows `text` literally, and transliterates what the basic fonts lack."""
    escaped = "".join(map(_escape_character, unicodedata.normalize("NFC", text)))
    return re.sub(r"-(?=-)|'(?=')", r"\g<0>{}", escaped)  # LaTeX would join these pairs


def _escape_character(character: str) -> str:
    if character.isspace():
        return " "
    if character in OVERRIDES:
        return OVERRIDES[character]
    if HAS_COMMAND.match(character):
        command = unicode_to_latex(character, unknown_char_warning=False)
        if character in NEEDS_T1_ENCODING:
            return rf"{{\fontencoding{{T1}}\selectfont{command}}}"
        if command.isascii():
            return command
    return "" if character.isascii() else escape(anyascii(character))


def render(table: Table, label: str) -> str:
    """Return a `table*` environment, scaled down if it is too wide or too long for a page."""
    groups, rules = [], []
    start = 1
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
        rf"\scalebox{{{min(1, MAX_ROWS_AT_FULL_SIZE / max(1, len(table.rows))):.2f}}}{{%",
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        _row(groups),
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
