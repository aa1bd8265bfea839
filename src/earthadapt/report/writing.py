"""Writing a report's files: the figures, the LaTeX tables, results.tex and the HTML page.

Both `report.build` and the agents' report call these functions.
"""

import re
from base64 import b64encode
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from io import BytesIO
from pathlib import Path
from string import punctuation
from typing import Any

from jinja2 import DictLoader, Environment, StrictUndefined
from PIL import Image

from earthadapt.report.items import Table
from earthadapt.report.latex import escape, render
from earthadapt.report.style import CaptionedFigure, paper_style
from earthadapt.runtime import locations
from earthadapt.runtime.job import Job
from earthadapt.runtime.locations import FIGURE_SUFFIXES, figure_file, table_file

PRINT_DPI = 250


def write_figures(
    job: Job, study: str, drawers: Mapping[str, Callable[[], CaptionedFigure]], caveat: str
) -> tuple[dict[str, str], dict[str, str]]:
    """Draw each figure, and write it as PNG and PDF, with `caveat` added to its caption.

    Returns the pictures for the page, in base64, and the captions, both by the figure's name.
    """
    pictures, captions = {}, {}
    with paper_style():
        for done, (name, draw) in enumerate(drawers.items(), start=1):
            drawn = draw()
            pdf, png = (job.staged(figure_file(study, name, suffix)) for suffix in FIGURE_SUFFIXES)
            drawn.figure.savefig(png, dpi=PRINT_DPI)
            drawn.figure.set_layout_engine("none")  # laying out is most of the cost of drawing
            # Without a date, the same records give the same bytes.
            drawn.figure.savefig(pdf, metadata={"CreationDate": None})
            pictures[name] = _encode_picture(png)
            captions[name] = drawn.caption + caveat
            # Snakemake reads a caption as a template of reStructuredText, and names must stay text.
            literal = re.sub(f"[{re.escape(punctuation)}]", r"\\\g<0>", captions[name])
            job.staged(locations.caption_file(study, name)).write_text(literal, "utf-8")
            job.progress(done, len(drawers), "figure")
    return pictures, captions


def _encode_picture(png: Path) -> str:
    """Return a picture in base64 and in 256 colours, which keeps the page small."""
    picture = BytesIO()
    with Image.open(png) as image:
        image.convert("RGB").quantize(method=Image.Quantize.FASTOCTREE).save(picture, "png")
    return b64encode(picture.getvalue()).decode()


def write_tables(
    job: Job, study: str, tables: Mapping[str, Table], caveat: str
) -> dict[str, Table]:
    """Add `caveat` to each table's caption, write the tables as LaTeX, and return them."""
    tables = {name: replace(t, caption=t.caption + caveat) for name, t in tables.items()}
    for name, table in tables.items():
        job.staged(table_file(study, name)).write_text(render(table, f"{study}-{name}"), "utf-8")
    return tables


def latex_definitions(
    results: Iterable[tuple[str, object]], captions: Mapping[str, str], tables: Iterable[str]
) -> str:
    """Return the text of results.tex, from which the manuscript takes its numbers and captions."""
    lines = [
        *(rf"\defineresult{{{key}}}{{{escape(str(value))}}}" for key, value in results),
        *(rf"\definefigure{{{name}}}{{{escape(text)}}}" for name, text in captions.items()),
        *(rf"\definetable{{{name}}}" for name in tables),
    ]
    return "\n".join(["% Written by earthadapt's report; edits are lost.", *lines, ""])


def write_page(job: Job, study: str, **values: Any) -> None:
    """Write the page from the input `template`, or from an input `page` that extends it."""
    loader = DictLoader({"page": job.inputs["template"].read_text("utf-8")})
    jinja = Environment(autoescape=True, trim_blocks=True, undefined=StrictUndefined, loader=loader)
    template = job.inputs.get("page", job.inputs["template"]).read_text("utf-8")
    page = jinja.from_string(template).render(**values)
    job.staged(locations.page_file(study)).write_text(page + "\n", encoding="utf-8")


def remove_outdated(study: str, current: Iterable[Path]) -> None:
    """Delete the previous report's figures and tables that are not in `current`.

    The previous results.tex says which those are, so the user's own files stay.
    """
    macros = locations.macros_file(study)
    text = macros.read_text("utf-8") if macros.exists() else ""
    figures = re.findall(r"^\\definefigure{([\w-]+)}", text, re.MULTILINE)
    tables = re.findall(r"^\\definetable{([\w-]+)}", text, re.MULTILINE)
    previous = {figure_file(study, name, suffix) for name in figures for suffix in FIGURE_SUFFIXES}
    previous |= {table_file(study, name) for name in tables}
    for path in previous - set(current):
        path.unlink(missing_ok=True)
