"""The job that writes a study's figures, tables and report.html."""

from base64 import b64encode
from collections.abc import Callable
from functools import partial
from io import BytesIO

from jinja2 import Environment, StrictUndefined
from matplotlib.figure import Figure

from earthadapt.evaluation.comparisons import power_warnings
from earthadapt.report import latex, tables
from earthadapt.report.content import Content
from earthadapt.report.figures import (
    budgets,
    examples,
    gains,
    random_vs_geographic,
    ranks,
    split_map,
)
from earthadapt.report.style import Plate, paper_style
from earthadapt.runtime.job import Job
from earthadapt.study.locations import figure_file, page_file, table_file
from earthadapt.study.report_settings import FIGURE_SUFFIXES, ReportSettings

PRINT_DPI, PAGE_DPI = 250, 160


def write_report(job: Job, settings: ReportSettings) -> None:
    content = Content.read(settings, job.inputs)
    drawers: dict[str, Callable[[Content], Plate]] = {
        "split_map": split_map.draw,
        "budgets": budgets.draw,
        "random_vs_geographic": random_vs_geographic.draw,
        "gains": gains.draw,
        "ranks": ranks.draw,
    } | {f"examples_{task}": partial(examples.draw, task=task) for task in settings.tasks}
    makers: dict[str, Callable[[Content], tables.Table]] = {
        "scores": tables.scores,
        "tests": tables.tests,
        "ranks": tables.mean_ranks,
    } | {f"budgets_{task}": partial(tables.budgets, task=task) for task in settings.tasks}

    figures = {}
    with paper_style():
        for name in settings.figures:
            plate = drawers[name](content)
            pdf, png = (job.staged(figure_file(settings.study, name, e)) for e in FIGURE_SUFFIXES)
            # Without a date, the same records give the same bytes.
            plate.figure.savefig(pdf, metadata={"CreationDate": None})
            plate.figure.savefig(png, dpi=PRINT_DPI)
            figures[name] = _embedded(plate.figure), plate.caption
    made = {name: makers[name](content) for name in settings.tables}
    for name, table in made.items():
        text = latex.render(table, label=f"{settings.study}-{name}")
        job.staged(table_file(settings.study, name)).write_text(text, encoding="utf-8")

    pages = Environment(autoescape=True, trim_blocks=True, undefined=StrictUndefined)
    page = pages.from_string(job.inputs["template"].read_text("utf-8")).render(
        settings=settings, figures=figures, tables=made, warnings=power_warnings(content.tests)
    )
    job.staged(page_file(settings.study)).write_text(page + "\n", encoding="utf-8")
    _remove_outdated(settings)


def _embedded(figure: Figure) -> str:
    picture = BytesIO()
    figure.savefig(picture, format="png", dpi=PAGE_DPI)
    return b64encode(picture.getvalue()).decode()


def _remove_outdated(settings: ReportSettings) -> None:
    """Files that a wider grid left would pass for this one's. The user's own files stay."""
    study = settings.study
    optional = [
        figure_file(study, n, e)
        for n in ("budgets", "gains", "examples_*")
        for e in FIGURE_SUFFIXES
    ]
    optional += [table_file(study, name) for name in ("tests", "budgets_*")]
    for pattern in optional:
        for path in set(pattern.parent.glob(pattern.name)) - set(settings.files):
            path.unlink()
