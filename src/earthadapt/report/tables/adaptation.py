"""Tables about test-time training."""

import pandas as pd

from earthadapt.evaluation.runs import Run
from earthadapt.report.content import Content
from earthadapt.report.exhibits import exhibit
from earthadapt.report.settings import ReportSettings
from earthadapt.report.tables.base import Table, arrange, pivot

MOST_METHODS_UNDER_A_TASK = 3


@exhibit("adaptation_ranks", when=lambda settings: settings.adapted_pairs)
def adaptation_ranks(content: Content) -> Table:
    runs = content.rows_of(content.adaptation_runs)
    ranks = content.ranked(runs[runs["budget"] == runs["budget"].max()])
    return pivot(
        ranks.assign(group=ranks["split"].map(content.split_title), column=ranks["method"]),
        ["encoder"],
        "Mean rank of joint training and of the methods that adapt it (1 is best), with the "
        "standard error over tasks and seeds. Ties share the better rank.",
        digits=1,
    )


@exhibit("relative_gains", when=lambda settings: settings.has_tests)
def relative_gains(content: Content) -> Table:
    gains = content.gains
    return pivot(
        gains.assign(
            value=100 * gains["relative"],
            group=gains["split"].map(content.split_title),
            column=gains["method"] + " over " + gains["baseline"],
        ),
        ["encoder"],
        "Relative gain in percent: the gain as a share of what the baseline left to a perfect "
        "score. Mean and standard error over tasks and seeds.",
        digits=1,
    )


def _chooses_steps(settings: ReportSettings) -> bool:
    return any(run.method in settings.step_choosers for run, _ in settings.adapted_pairs)


@exhibit("steps", when=_chooses_steps)
def steps(content: Content) -> Table:
    chosen = pd.DataFrame(
        {**run._asdict(), "text": _steps_of(content, run)}
        for run in content.adaptation_runs
        if run.method in content.settings.step_choosers
    )
    cells = chosen.groupby(["encoder", "task", "method"], sort=False)["text"].agg(", ".join)
    table = cells.reset_index().rename(columns={"method": "column"})
    wide = chosen["method"].nunique() > MOST_METHODS_UNDER_A_TASK
    return arrange(
        table.assign(group="" if wide else table["task"]),
        ["task", "encoder"] if wide else ["encoder"],
        "The number of adaptation steps that each run chose, for each seed in turn, "
        "and their size if that was chosen too.",
    )


def _steps_of(content: Content, run: Run) -> str:
    notes = content.results.records[run].provenance
    size = notes.get("chosen_step_size")
    return f"{notes['steps']}" + (f" of {size:g}" if size and notes["steps"] else "")


@exhibit("reconstruction", when=lambda settings: settings.adapted_pairs)
def reconstruction(content: Content) -> Table:
    scores = pd.DataFrame(
        [
            (modality, content.split_title(split), run.method, value)
            for run in content.adaptation_runs
            for split, summary in content.results.records[run].summaries.items()
            if split not in content.settings.shifts
            for modality, value in summary.get("reconstruction", {}).items()
        ],
        columns=["modality", "group", "column", "value"],
    )
    return pivot(
        scores,
        ["modality"],
        "Reconstruction of the test tiles, after joint training and after adaptation to those same "
        "tiles: R² of a continuous modality's z-scores, or the mean accuracy of the classes that "
        "occur. Mean and standard error over tasks, encoders and seeds.",
        digits=2,
    )
