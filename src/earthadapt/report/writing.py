"""results.tex: the captions and the numbers that paper/manuscript.tex draws on.

Writing a report's figures, tables and page.
"""

import re
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from io import BytesIO
from pathlib import Path
from string import punctuation
from typing import Any

from jinja2 import DictLoader, Environment, StrictUndefined
from PIL import Image

from earthadapt.evaluation.comparisons import ALPHA, power_warnings
from earthadapt.report import latex
from earthadapt.report.content import Content
from earthadapt.report.items import Table, number, short
from earthadapt.report.latex import escape
from earthadapt.report.settings import ALL_TASKS
from earthadapt.report.style import CaptionedFigure, paper_style
from earthadapt.report.tables.paper import agreement, encoder_order, fine_tuning_scores
from earthadapt.runtime.job import Job
from earthadapt.runtime.locations import (
    FIGURE_SUFFIXES,
    caption_file,
    figure_file,
    macros_file,
    page_file,
    table_file,
)


def render(
    content: Content, findings: str, captions: Mapping[str, str], tables: Iterable[str]
) -> str:
    return definitions([*_results(content), ("findings", findings.strip())], captions, tables)


def definitions(
    results: Iterable[tuple[str, object]], captions: Mapping[str, str], tables: Iterable[str]
) -> str:
    lines = [
        *(rf"\defineresult{{{key}}}{{{escape(str(value))}}}" for key, value in results),
        *(rf"\definefigure{{{name}}}{{{escape(text)}}}" for name, text in captions.items()),
        *(rf"\definetable{{{name}}}" for name in tables),
    ]
    return "\n".join(["% Written by earthadapt's report; edits are lost.", *lines, ""])


def listed(path: Path, what: str) -> list[str]:
    """The figures or the tables of an earlier report."""
    text = path.read_text("utf-8") if path.exists() else ""
    return re.findall(rf"^\\define{what}{{([\w-]+)}}", text, re.MULTILINE)


def _results(content: Content) -> Iterator[tuple[str, object]]:
    settings, tests, names = content.settings, content.tests, content.names
    yield from {
        "study": settings.study,
        "description": settings.description,
        "hold-out": names.region if settings.hold_out else f"the folds of {names.validation}",
        "splits": content.splits_in_words(),
        "runs": f"{len(settings.runs):,}",
        "tasks": names.tasks(content.tasks),
        "encoders": ", ".join(map(names.encoder, content.encoders)) or "none",
        "seeds": ", ".join(map(str, sorted(content.scores["seed"].unique()))),
        "budgets": ", ".join(f"{budget}%" for budget in content.budgets),
        "top-budget": f"{content.budgets[-1]}%",
    }.items()
    if settings.missing:
        yield "missing", f"{len(settings.missing):,}"
    for (method, split), score in content.at_top_budget.groupby(["method", "split"])["value"]:
        yield f"score/{method}/{short(str(split))}", number(score.mean(), 2)
    for split in content.splits:
        if order := encoder_order(
            fine_tuning_scores(content), split, ALL_TASKS, settings.options.ties_by_name
        ):
            yield f"best/{short(split)}", names.encoder(order[0])
        if found := agreement(content, split, ALL_TASKS):
            yield f"tau/{short(split)}", number(found.tau, 2)
    for (method, baseline, split), rows in tests.groupby(["method", "baseline", "split"]):
        yield f"gain/{method}/{baseline}/{short(str(split))}", number(rows["mean_gain"].mean())
    if len(tests):
        yield from {
            "tests": len(tests),
            "significant": (tests["p_holm"] < ALPHA).sum(),
            "alpha": ALPHA,
            "power": " ".join(power_warnings(tests)),
        }.items()


PRINT_DPI = 250


def write_figures(
    job: Job, study: str, drawers: Mapping[str, Callable[[], CaptionedFigure]], caveat: str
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
    figures, tables = (listed(macros_file(study), what) for what in ("figure", "table"))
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
