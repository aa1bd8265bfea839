"""The list of all figures and tables, and the job that writes a study's report from them."""

import shutil
from functools import partial
from pathlib import Path

from earthadapt.evaluation.comparisons import power_warnings
from earthadapt.report import few_shot, writing
from earthadapt.report.content import Content
from earthadapt.report.figures import adaptation as adaptation_figures
from earthadapt.report.figures import data as data_figures
from earthadapt.report.figures import examples, regions, residuals, training, validation
from earthadapt.report.figures import scores as score_figures
from earthadapt.report.figures import shifts as shift_figures
from earthadapt.report.findings import compute_findings, format_findings
from earthadapt.report.items import ReportItem, Table, planned_items
from earthadapt.report.settings import ReportSettings
from earthadapt.report.style import CaptionedFigure
from earthadapt.report.tables import adaptation, data, paper, scores, shifts
from earthadapt.runtime.job import Job
from earthadapt.runtime.locations import ledger_file, macros_file, report_files, summary_file

# In the order of the page. Planning imports these modules, so they import seaborn and scipy.stats
# only inside their functions.
FIGURES: tuple[ReportItem[CaptionedFigure], ...] = (
    score_figures.draw_summary,
    regions.draw_regions,
    few_shot.draw_few_shot,
    validation.draw_map,
    validation.draw_observed,
    validation.draw_confusion,
    validation.draw_importance,
    validation.draw_residual_map,
    data_figures.draw_split_map,
    score_figures.draw_budgets,
    score_figures.draw_encoders,
    score_figures.draw_multimodal,
    score_figures.draw_random_vs_geographic,
    shift_figures.draw_robustness,
    shift_figures.draw_gaps,
    adaptation_figures.draw_gains,
    adaptation_figures.draw_relative_gains,
    adaptation_figures.draw_cost,
    residuals.draw_residuals,
    residuals.draw_residual_boxes,
    adaptation_figures.draw_leave_one_out,
    score_figures.draw_published,
    training.draw_sweep,
    training.draw_learning_curves,
    data_figures.draw_labels,
    examples.draw_examples,
)
TABLES: tuple[ReportItem[Table], ...] = (
    data.methods,
    data.accuracy,
    scores.scores,
    shifts.region_scores,
    shifts.region_gains,
    few_shot.few_shot,
    data.label_counts,
    scores.tests,
    shifts.effective_robustness,
    shifts.recovery,
    scores.mean_ranks,
    adaptation.adaptation_ranks,
    adaptation.relative_gains,
    adaptation.steps,
    adaptation.reconstruction,
    adaptation.reconstruction_by_encoder,
    paper.encoder_ranking,
    data.splits,
    data.modalities,
    scores.intervals,
    data.ledger,
    scores.groups,
    scores.classes,
    scores.budgets,
    scores.seeds,
)


def report_paths(settings: ReportSettings) -> tuple[Path, ...]:
    """Return the paths that `write_report` writes, which Snakemake must know in advance."""
    figures, tables = planned_items(FIGURES, settings), planned_items(TABLES, settings)
    ledgers = (ledger_file(settings.study, task) for task in settings.with_ledger)
    return (*report_files(settings.study, figures, tables), summary_file(settings.study), *ledgers)


def write_report(job: Job, settings: ReportSettings) -> None:
    """Write the figures, tables, summary.txt, results.tex, ledgers and report.html."""
    study = settings.study
    content = Content.read(settings, job.inputs)
    caveat = f" Incomplete: {len(settings.missing):,} runs are missing." if settings.missing else ""

    drawers, figure_titles = {}, {}
    for name, (figure, subjects) in planned_items(FIGURES, settings).items():
        drawers[name] = partial(figure, content, *subjects)
        figure_titles[name] = figure.heading(content, subjects)
    pictures, captions = writing.write_figures(job, study, drawers, caveat)

    tables, table_titles = {}, {}
    for name, (table, subjects) in planned_items(TABLES, settings).items():
        tables[name] = table(content, *subjects)
        table_titles[name] = table.heading(content, subjects)
    tables = writing.write_tables(job, study, tables, caveat)

    findings = compute_findings(content)
    summary = format_findings(findings, len(settings.missing))
    job.staged(summary_file(study)).write_text(summary, "utf-8")
    results = [*paper.manuscript_results(content), ("findings", format_findings(findings).strip())]
    definitions = writing.latex_definitions(results, captions, tables)
    job.staged(macros_file(study)).write_text(definitions, "utf-8")
    for task in settings.with_ledger:
        shutil.copyfile(job.inputs[f"ledger {task}"], job.staged(ledger_file(study, task)))
    writing.write_page(
        job,
        study,
        settings=settings,
        pictures=pictures,
        captions=captions,
        tables=tables,
        figure_titles=figure_titles,
        table_titles=table_titles,
        findings=findings,
        names=content.names,
        identifiers=content.names.identifiers(content.scores_with_shifts["split"].unique()),
        tested_on=content.describe_splits(),
        claims=paper.claims_table(content),
        warnings=power_warnings(content.tests) if settings.is_a_benchmark else [],
    )
    writing.remove_outdated(study, report_paths(settings))
