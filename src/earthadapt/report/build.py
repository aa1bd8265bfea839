"""The job that writes a study's figures, tables and report.html."""

import shutil
from base64 import b64encode
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from io import BytesIO
from pathlib import Path

from jinja2 import Environment, StrictUndefined
from PIL import Image

from earthadapt.evaluation.comparisons import power_warnings
from earthadapt.report import latex, macros
from earthadapt.report.content import Content
from earthadapt.report.figures import (
    budgets,
    cost,
    examples,
    gains,
    labels,
    leave_one_out,
    missing_values,
    published,
    random_vs_geographic,
    ranks,
    residuals,
    robustness,
    shift_gaps,
    split_map,
)
from earthadapt.report.style import Plate, paper_style
from earthadapt.report.tables import adaptation, aggregates, data, ranking, scores, shifts
from earthadapt.report.tables.base import Table
from earthadapt.runtime.job import Job
from earthadapt.study.locations import figure_file, ledger_file, macros_file, page_file, table_file
from earthadapt.study.report_settings import FIGURE_SUFFIXES, ReportSettings

PRINT_DPI = 250
# Each takes the content, and then the subjects of its item.
FIGURES: dict[str, Callable[..., Plate]] = {
    "split_map": split_map.draw,
    "budgets": budgets.draw,
    "gap": random_vs_geographic.draw_encoders,
    "multimodal": budgets.draw_twins,
    "random_vs_geographic": random_vs_geographic.draw,
    "robustness": robustness.draw_lines,
    "shift_gaps": shift_gaps.draw_gaps,
    "effective_robustness": robustness.draw_table,
    "recovery": shift_gaps.draw_recovery,
    "gains": gains.draw,
    "relative_gains": partial(gains.draw, relative=True),
    "cost": cost.draw,
    "ranks": ranks.draw,
    "residuals": residuals.draw,
    "leave_one_out": leave_one_out.draw,
    "published_scores": published.draw,
    "labels": labels.draw,
    "missing_values": missing_values.draw,
    "examples": examples.draw,
}
TABLES: dict[str, Callable[..., Table]] = {
    "scores": scores.scores,
    "tests": scores.tests,
    "shift_gaps": shifts.gaps,
    "effective_robustness": shifts.effective_robustness,
    "recovery": shifts.recovery,
    "interquartile_means": aggregates.interquartile_means,
    "groups": aggregates.groups,
    "ranks": scores.mean_ranks,
    "adaptation_ranks": adaptation.adaptation_ranks,
    "relative_gains": adaptation.relative_gains,
    "steps": adaptation.steps,
    "reconstruction": adaptation.reconstruction,
    "encoder_ranking": ranking.encoder_ranking,
    "splits": data.splits,
    "modalities": data.modalities,
    "overlap": data.overlap,
    "intervals": scores.intervals,
    "ledger": data.ledger,
    "classes": scores.classes,
    "budgets": scores.budgets,
    "seeds": scores.seeds,
}


def write_report(job: Job, settings: ReportSettings) -> None:
    content, study = Content.read(settings, job.inputs), settings.study
    caveat = f" Incomplete: {len(settings.missing):,} runs are missing." * bool(settings.missing)
    pictures, captions, tables = {}, {}, {}
    with paper_style():
        for done, item in enumerate(settings.figures, start=1):
            plate = FIGURES[item.kind](content, *item.subjects)
            pdf, png = (job.staged(figure_file(study, item.name, end)) for end in FIGURE_SUFFIXES)
            plate.figure.savefig(png, dpi=PRINT_DPI)
            plate.figure.set_layout_engine("none")  # laying out is most of the cost of drawing
            # Without a date, the same records give the same bytes.
            plate.figure.savefig(pdf, metadata={"CreationDate": None})
            pictures[item.name] = _embedded(png)
            captions[item.name] = plate.caption + caveat
            job.progress(done, len(settings.figures), "figure")
    for item in settings.tables:
        table = TABLES[item.kind](content, *item.subjects)
        tables[item.name] = replace(table, caption=table.caption + caveat)
        text = latex.render(tables[item.name], label=f"{study}-{item.name}")
        job.staged(table_file(study, item.name)).write_text(text, encoding="utf-8")
    job.staged(macros_file(study)).write_text(macros.render(content, captions, tables), "utf-8")
    for task in settings.with_ledger:
        shutil.copyfile(job.inputs[f"ledger {task}"], job.staged(ledger_file(study, task)))

    pages = Environment(autoescape=True, trim_blocks=True, undefined=StrictUndefined)
    page = pages.from_string(job.inputs["template"].read_text("utf-8")).render(
        settings=settings,
        pictures=pictures,
        captions=captions,
        tables=tables,
        warnings=power_warnings(content.tests),
    )
    job.staged(page_file(study)).write_text(page + "\n", encoding="utf-8")
    _remove_outdated(settings)


def _embedded(png: Path) -> str:
    """In 256 colours, which keeps the page small."""
    picture = BytesIO()
    with Image.open(png) as image:
        image.convert("RGB").quantize(method=Image.Quantize.FASTOCTREE).save(picture, "png")
    return b64encode(picture.getvalue()).decode()


def _remove_outdated(settings: ReportSettings) -> None:
    """Files that a wider grid left would pass for this one's. The user's own files stay."""
    study = settings.study
    figures, tables = (macros.listed(macros_file(study), what) for what in ("figure", "table"))
    earlier = {figure_file(study, name, end) for name in figures for end in FIGURE_SUFFIXES}
    earlier |= {table_file(study, name) for name in tables}
    for path in earlier - set(settings.files):
        path.unlink(missing_ok=True)
