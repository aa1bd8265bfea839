"""Any text as plain ASCII that pdflatex compiles, with no package and only its basic fonts.

Tables as LaTeX. They need the packages booktabs and graphicx.
"""

import re
import unicodedata
from collections.abc import Iterable
from itertools import groupby
from textwrap import wrap

from earthadapt.report.items import Table

_GREEK = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi omicron pi rho "
    "varsigma sigma tau upsilon varphi chi psi omega"
)
_GREEK_CAPITALS = (
    "A B Gamma Delta E Z H Theta I K Lambda M N Xi O Pi P - Sigma T Upsilon Phi X Psi Omega"
)
_MATHS = {
    "≤": "leq", "≥": "geq", "≠": "neq", "≈": "approx", "±": "pm", "÷": "div", "·": "cdot",
    "∞": "infty", "√": "surd", "→": "rightarrow", "←": "leftarrow", "↑": "uparrow",
    "↓": "downarrow", "↔": "leftrightarrow", "•": "bullet", "\N{MULTIPLICATION SIGN}": "times",
    "\N{INCREMENT}": "Delta",
}  # fmt: skip
_LETTERS = {
    "ß": "ss", "æ": "ae", "Æ": "AE", "œ": "oe", "Œ": "OE", "ø": "o", "Ø": "O", "ł": "l", "Ł": "L",
    "\N{LATIN SMALL LETTER DOTLESS I}": "i", "°": "textdegree", "§": "S", "£": "pounds",
    "€": "texteuro", "©": "copyright", "®": "textregistered", "‰": "textperthousand",
    "¡": "textexclamdown", "¿": "textquestiondown", "\\": "textbackslash", "~": "textasciitilde",
    "^": "textasciicircum", "<": "textless", ">": "textgreater", "|": "textbar",
}  # fmt: skip
_IN_T1 = {
    "þ": "th", "Þ": "TH", "ð": "dh", "Ð": "DH", "đ": "dj", "Đ": "DJ", "ŋ": "ng", "Ŋ": "NG",
    "«": "guillemotleft", "»": "guillemotright", "„": "quotedblbase", '"': "textquotedbl",
}  # fmt: skip
_T1 = r"{\fontencoding{T1}\selectfont%s}"
SYMBOLS = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: f"$\\{name}$" for character, name in _MATHS.items()},
    **{character: f"\\{name}{{}}" for character, name in _LETTERS.items()},
    **{character: _T1 % f"\\{name}" for character, name in _IN_T1.items()},
    **{
        chr(code): "$o$" if name == "omicron" else f"$\\{name}$"
        for code, name in enumerate(_GREEK.split(), start=0x3B1)
    },
    **{
        chr(code): name if len(name) == 1 else f"$\\{name}$"
        for code, name in enumerate(_GREEK_CAPITALS.split(), start=0x391)
    },
    "[": "{[}",  # after a line break, LaTeX would take these two for its options
    "*": "{*}",
    "`": "{`}",
    "“": "{``}",
    "”": "{''}",
    "\N{LEFT SINGLE QUOTATION MARK}": "{`}",
    "\N{RIGHT SINGLE QUOTATION MARK}": "{'}",
    "\N{MINUS SIGN}": "$-$",
    "\N{HYPHEN}": "-",
    "\N{EN DASH}": "--",
    "\N{EM DASH}": "---",
    "\N{FRACTION SLASH}": "/",
}
ACCENTS = {
    "\u0300": "`", "\u0301": "'", "\u0302": "^", "\u0303": "~", "\u0304": "=", "\u0306": "u",
    "\u0307": ".", "\u0308": '"', "\u030a": "r", "\u030b": "H", "\u030c": "v", "\u0323": "d",
    "\u0326": "textcommabelow", "\u0327": "c", "\u0331": "b",
}  # fmt: skip
GREEK_ACCENTS = {"\u0301": "acute", "\u0308": "ddot"}
OGONEK = "\u0328"
# The places of the letters in wncyr10, the Cyrillic font that comes with the AMS fonts.
CYRILLIC = {
    letter: rf"\char{place}"
    for start, letters in (
        (0, "ЊЉЏЭІЄЂЋњљџэієђћЮЖЙЁѴѲЅЯюжйёѵѳѕя"),
        (65, "АБЦДЕФГХИЈКЛМНОПЧРСТУВЩШЫЗ"),
        (94, "ЬЪ"),
        (97, "абцдефгхијклмнопчрстувщшыз"),
        (126, "ьъ"),
    )
    for place, letter in enumerate(letters, start)
} | {"ї": r"\accent32\char61", "Ї": r"\accent32\char4"}
_CYRILLIC_FONT = (
    r"\protect\DeclareFontFamily{U}{wncy}{}"
    r"\protect\DeclareFontShape{U}{wncy}{m}{n}{<->wncyr10}{}\usefont{U}{wncy}{m}{n}"
)


def escape(text: str) -> str:
    """Return LaTeX that shows `text`. A character that it cannot show becomes [U+4E2D]."""
    parts = []
    apart = re.sub(r"-(?=-)|'(?=')", "\\g<0>\0", unicodedata.normalize("NFC", text))
    for is_cyrillic, run in groupby(apart, CYRILLIC.__contains__):
        if is_cyrillic:
            # The braces and the box keep the font from joining letters, as t and s to ts.
            letters = "{}".join(CYRILLIC[letter] for letter in run)
            parts.append(rf"\mbox{{{_CYRILLIC_FONT}{letters}}}")
        else:
            parts += ("{}" if each == "\0" else _shown(each) or _marked(each) for each in run)
    return "".join(parts)


def _shown(character: str) -> str | None:
    if character in SYMBOLS:
        return SYMBOLS[character]
    if character.isspace():
        return " "
    if character.isascii():
        return character if character.isprintable() else None
    if unicodedata.category(character) == "Cf" or character == "\N{VARIATION SELECTOR-16}":
        return "{}"  # these only join or style their neighbours
    form, *codes = unicodedata.decomposition(character).split() or [""]
    if form.startswith("<"):  # another form of plainer characters, such as ² or a ligature
        parts = [_shown(chr(int(code, 16))) for code in codes]
        plain = "".join(filter(None, parts))
        command = {"<super>": r"\textsuperscript", "<sub>": r"\textsubscript"}.get(form, "")
        return f"{command}{{{plain}}}" if all(parts) else None
    base, *accents = list(unicodedata.normalize("NFD", character))
    return _accented(base, accents) if accents else None


def _accented(base: str, accents: list[str]) -> str | None:
    if not (base.isalpha() and (base.isascii() or base in SYMBOLS)):
        return None
    shown = SYMBOLS.get(base, base)
    if accents == [OGONEK]:
        return _T1 % rf"\k{{{shown}}}"
    is_maths = shown.startswith("$")
    commands, shown = GREEK_ACCENTS if is_maths else ACCENTS, shown.strip("$")
    if not set(accents) <= set(commands):
        return None
    for accent in accents:
        shown = rf"\{commands[accent]}{{{shown}}}"
    return f"${shown}$" if is_maths else shown


def _marked(character: str) -> str:
    return rf"\texttt{{[U+{ord(character):04X}]}}\allowbreak{{}}"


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
