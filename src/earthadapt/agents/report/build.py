"""The job that writes an agent study's figures, tables and report.html."""

from functools import partial

from earthadapt.agents.report import earthrecord, eogym
from earthadapt.agents.study.report_settings import AgentReport
from earthadapt.report.macros import definitions
from earthadapt.report.writing import remove_outdated, write_figures, write_page, write_tables
from earthadapt.runtime.job import Job
from earthadapt.runtime.locations import macros_file

FIGURES = {
    "earthrecord": earthrecord.draw_scores,
    "controls": earthrecord.draw_controls,
    "eogym": eogym.draw,
}
TABLES = {
    "earthrecord": earthrecord.scores,
    "behaviour": earthrecord.behaviour,
    "controls": earthrecord.controls,
    "eogym": eogym.table,
}
TITLES = {
    "earthrecord": "Scores on EarthRecord",
    "behaviour": "Behaviour on EarthRecord",
    "controls": "Controls",
    "eogym": "Scores on EO-Gym",
}


def write_report(job: Job, settings: AgentReport) -> None:
    study, caveat = settings.study, " Made-up data." if settings.made_up else ""
    drawers = {name: partial(FIGURES[name], settings) for name in settings.figures}
    pictures, captions = write_figures(job, study, drawers, caveat)
    tables = write_tables(job, study, {n: TABLES[n](settings) for n in settings.tables}, caveat)
    results = {"study": study, "description": settings.description}
    job.staged(macros_file(study)).write_text(
        definitions(results.items(), captions, tables), "utf-8"
    )
    write_page(
        job,
        study,
        settings=settings,
        pictures=pictures,
        captions=captions,
        tables=tables,
        figure_titles=TITLES,
        table_titles=TITLES,
    )
    remove_outdated(study, settings.files)
