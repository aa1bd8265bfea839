"""The job that writes a study's figures, tables and report.html."""

import shutil
from collections.abc import Callable
from functools import partial

from earthadapt.evaluation.comparisons import power_warnings
from earthadapt.report import macros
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
from earthadapt.report.style import Plate
from earthadapt.report.tables import adaptation, aggregates, data, ranking, scores, shifts
from earthadapt.report.tables.base import Table
from earthadapt.report.writing import remove_outdated, write_figures, write_page, write_tables
from earthadapt.runtime.job import Job
from earthadapt.study.locations import ledger_file, macros_file
from earthadapt.study.report_settings import ReportSettings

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
    drawers = {i.name: partial(FIGURES[i.kind], content, *i.subjects) for i in settings.figures}
    pictures, captions = write_figures(job, study, drawers, caveat)
    tables = {item.name: TABLES[item.kind](content, *item.subjects) for item in settings.tables}
    tables = write_tables(job, study, tables, caveat)
    job.staged(macros_file(study)).write_text(macros.render(content, captions, tables), "utf-8")
    for task in settings.with_ledger:
        shutil.copyfile(job.inputs[f"ledger {task}"], job.staged(ledger_file(study, task)))
    write_page(
        job,
        study,
        settings=settings,
        pictures=pictures,
        captions=captions,
        tables=tables,
        warnings=power_warnings(content.tests),
    )
    remove_outdated(study, settings.files)
