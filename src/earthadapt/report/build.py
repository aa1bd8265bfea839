"""The job that writes a study's figures, tables and report.html."""

import shutil
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from earthadapt.evaluation.comparisons import power_warnings
from earthadapt.report import writing
from earthadapt.report.content import Content
from earthadapt.report.figures import adaptation as adaptation_figures
from earthadapt.report.figures import data as data_figures
from earthadapt.report.figures import examples, residuals, validation
from earthadapt.report.figures import scores as score_figures
from earthadapt.report.figures import shifts as shift_figures
from earthadapt.report.findings import as_text, findings_of
from earthadapt.report.items import Made, ReportItem, Table, planned
from earthadapt.report.settings import ReportSettings
from earthadapt.report.style import CaptionedFigure
from earthadapt.report.tables import adaptation, data, paper, scores, shifts
from earthadapt.report.tables.paper import claims_table
from earthadapt.report.writing import remove_outdated, write_figures, write_page, write_tables
from earthadapt.runtime.job import Job
from earthadapt.runtime.locations import ledger_file, macros_file, report_files, summary_file

# In the order of the page. Planning imports these modules, so they import seaborn and scipy.stats
# only inside their functions.
FIGURES: tuple[ReportItem[CaptionedFigure], ...] = (
    score_figures.draw_summary,
    validation.draw_observed,
    validation.draw_confusion,
    validation.draw_importance,
    validation.draw_residual_map,
    data_figures.draw_split_map,
    score_figures.draw_budgets,
    score_figures.draw_encoders,
    score_figures.draw_twins,
    score_figures.draw_random_vs_geographic,
    shift_figures.draw_lines,
    shift_figures.draw_gaps,
    shift_figures.draw_table,
    shift_figures.draw_recovery,
    adaptation_figures.draw_gains,
    adaptation_figures.draw_relative,
    score_figures.draw_ranks,
    adaptation_figures.draw_cost,
    residuals.draw_residuals,
    residuals.draw_residual_boxes,
    adaptation_figures.draw_leave_one_out,
    score_figures.draw_published,
    data_figures.draw_labels,
    data_figures.draw_missing_values,
    examples.draw_examples,
)
TABLES: tuple[ReportItem[Table], ...] = (
    data.methods,
    data.accuracy,
    scores.scores,
    scores.tests,
    shifts.gaps,
    shifts.effective_robustness,
    shifts.recovery,
    scores.interquartile_means,
    scores.mean_ranks,
    adaptation.adaptation_ranks,
    adaptation.relative_gains,
    adaptation.steps,
    adaptation.reconstruction,
    adaptation.reconstruction_of_a_task,
    paper.encoder_ranking,
    data.splits,
    data.modalities,
    data.overlap,
    scores.intervals,
    data.ledger,
    scores.groups,
    scores.classes,
    scores.budgets,
    scores.seeds,
)


def files_of_report(settings: ReportSettings) -> tuple[Path, ...]:
    figures, tables = planned(FIGURES, settings), planned(TABLES, settings)
    ledgers = (ledger_file(settings.study, task) for task in settings.with_ledger)
    return (*report_files(settings.study, figures, tables), summary_file(settings.study), *ledgers)


def write_report(job: Job, settings: ReportSettings) -> None:
    content, study = Content.read(settings, job.inputs), settings.study
    caveat = f" Incomplete: {len(settings.missing):,} runs are missing." if settings.missing else ""
    drawers = {
        name: partial(draw, content, *subjects)
        for name, (draw, subjects) in planned(FIGURES, settings).items()
    }
    pictures, captions = write_figures(job, study, drawers, caveat)
    tables = {
        name: make(content, *subjects)
        for name, (make, subjects) in planned(TABLES, settings).items()
    }
    tables = write_tables(job, study, tables, caveat)
    findings = findings_of(content)
    text = as_text(findings, len(settings.missing))
    job.staged(summary_file(study)).write_text(text, "utf-8")
    results = writing.render(content, as_text(findings), captions, tables)
    job.staged(macros_file(study)).write_text(results, "utf-8")
    for task in settings.with_ledger:
        shutil.copyfile(job.inputs[f"ledger {task}"], job.staged(ledger_file(study, task)))
    write_page(
        job,
        study,
        settings=settings,
        pictures=pictures,
        captions=captions,
        tables=tables,
        figure_titles=_headings(FIGURES, content),
        table_titles=_headings(TABLES, content),
        findings=findings,
        names=content.names,
        key=content.names.key(content.with_shifts["split"].unique()),
        claims=claims_table(content),
        warnings=power_warnings(content.tests) if settings.is_a_benchmark else [],
    )
    remove_outdated(study, files_of_report(settings))


def _headings(exhibits: Iterable[ReportItem[Made]], content: Content) -> dict[str, str]:
    return {
        name: each.heading(content, subjects)
        for name, (each, subjects) in planned(exhibits, content.settings).items()
    }
