"""Writing a report's figures, tables and page."""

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

from earthadapt.report import latex, macros
from earthadapt.report.style import Plate, paper_style
from earthadapt.report.tables.base import Table
from earthadapt.runtime.job import Job
from earthadapt.runtime.locations import (
    FIGURE_SUFFIXES,
    caption_file,
    figure_file,
    macros_file,
    page_file,
    table_file,
)

PRINT_DPI = 250


def write_figures(
    job: Job, study: str, drawers: Mapping[str, Callable[[], Plate]], caveat: str
) -> tuple[dict[str, str], dict[str, str]]:
    """Write the figures, and return the pictures for the page and the captions."""
    pictures, captions = {}, {}
    with paper_style():
        for done, (name, draw) in enumerate(drawers.items(), start=1):
            plate = draw()
            pdf, png = (job.staged(figure_file(study, name, end)) for end in FIGURE_SUFFIXES)
            plate.figure.savefig(png, dpi=PRINT_DPI)
            plate.figure.set_layout_engine("none")  # laying out is most of the cost of drawing
            # Without a date, the same records give the same bytes.
            plate.figure.savefig(pdf, metadata={"CreationDate": None})
            pictures[name], captions[name] = _embedded(png), plate.caption + caveat
            # Snakemake reads a caption as a template of reStructuredText, and names must stay text.
            literal = re.sub(f"[{re.escape(punctuation)}]", r"\\\g<0>", captions[name])
            job.staged(caption_file(study, name)).write_text(literal, "utf-8")
            job.progress(done, len(drawers), "figure")
    return pictures, captions


def write_tables(
    job: Job, study: str, tables: Mapping[str, Table], caveat: str
) -> dict[str, Table]:
    written = {name: replace(each, caption=each.caption + caveat) for name, each in tables.items()}
    for name, table in written.items():
        text = latex.render(table, label=f"{study}-{name}")
        job.staged(table_file(study, name)).write_text(text, encoding="utf-8")
    return written


def write_page(job: Job, study: str, **values: Any) -> None:
    """Write the page from the input `template`, or from an input `page` that extends it."""
    loader = DictLoader({"page": job.inputs["template"].read_text("utf-8")})
    pages = Environment(autoescape=True, trim_blocks=True, undefined=StrictUndefined, loader=loader)
    template = job.inputs.get("page", job.inputs["template"]).read_text("utf-8")
    page = pages.from_string(template).render(**values)
    job.staged(page_file(study)).write_text(page + "\n", encoding="utf-8")


def remove_outdated(study: str, current: Iterable[Path]) -> None:
    """Delete the figures and tables that a wider grid left. The user's own files stay."""
    figures, tables = (macros.listed(macros_file(study), what) for what in ("figure", "table"))
    earlier = {figure_file(study, name, end) for name in figures for end in FIGURE_SUFFIXES}
    earlier |= {table_file(study, name) for name in tables}
    for path in earlier - set(current):
        path.unlink(missing_ok=True)


def _embedded(png: Path) -> str:
    """Encode a picture in 256 colours, which keeps the page small."""
    picture = BytesIO()
    with Image.open(png) as image:
        image.convert("RGB").quantize(method=Image.Quantize.FASTOCTREE).save(picture, "png")
    return b64encode(picture.getvalue()).decode()
