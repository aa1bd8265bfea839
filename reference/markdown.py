"""Pieces of Markdown."""

import re
from collections.abc import Iterable, Sequence


def link(heading: str, text: str = "") -> str:
    """Return a link to a heading on the same page."""
    anchor = re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-"))
    return f"[{text or heading}](#{anchor})"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table, or nothing if there are no rows."""
    titles, *lines = (
        "| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |"
        for row in (header, *rows)
    )
    return "\n".join([titles, "|---" * len(header) + "|", *lines]) if lines else ""


def one_line(text: str) -> str:
    return " ".join(text.split())


def paragraphs(parts: Iterable[str]) -> str:
    return "\n\n".join(part.strip() for part in parts if part)
