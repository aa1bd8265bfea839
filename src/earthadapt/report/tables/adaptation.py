"""Tables about test-time training."""

import pandas as pd

from earthadapt.evaluation.settings import Run
from earthadapt.report.content import Content, summarise
from earthadapt.report.items import Table, arrange, number, pivot, report_item
from earthadapt.report.settings import ReportSettings

MOST_METHODS_UNDER_A_TASK = 3


@report_item(
    "adaptation_ranks", when=lambda settings: settings.adapted_pairs, title="Ranks of adaptation"
)
def adaptation_ranks(content: Content) -> Table:
    runs = content.rows_of(content.adaptation_runs)
    ranks = content.names.within(content.ranked(runs[runs["budget"] == runs["budget"].max()]))
    return pivot(
        ranks.assign(group=ranks["split"], column=ranks["method"]),
        ["encoder"],
        "Mean rank of joint training and of the methods that adapt it (1 is best), with the "
        "standard error over tasks and seeds. Ties share the better rank.",
        digits=1,
    )


@report_item("relative_gains", when=lambda settings: settings.has_tests)
def relative_gains(content: Content) -> Table:
    gains = content.gains
    return pivot(
        content.names.within(gains).assign(
            value=100 * gains["relative"],
            group=gains["split"].map(content.split_title),
            column=list(map(content.names.comparison, gains["method"], gains["baseline"])),
        ),
        ["encoder"],
        "Relative gain in percent: the gain as a share of what the baseline left to a perfect "
        "score. Mean and standard error over tasks and seeds.",
        digits=1,
    )


def _chooses_steps(settings: ReportSettings) -> bool:
    return any(run.method in settings.step_choosers for run, _ in settings.adapted_pairs)


@report_item("steps", when=_chooses_steps, title="Chosen steps")
def steps(content: Content) -> Table:
    chosen = pd.DataFrame(
        {**run._asdict(), "text": _steps_of(content, run)}
        for run in content.adaptation_runs
        if run.method in content.settings.step_choosers
    )
    cells = chosen.groupby(["encoder", "task", "method"], sort=False)["text"].agg(", ".join)
    table = content.names.within(cells.reset_index()).rename(columns={"method": "column"})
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


@report_item("reconstruction", when=lambda settings: settings.adapted_pairs)
def reconstruction(content: Content) -> Table:
    names = content.names
    scores = pd.DataFrame(
        [
            (names.of(modality), names.split(split), names.method(run.method), value)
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


def _tasks_and_methods(settings: ReportSettings) -> list[tuple[str, str]]:
    runs = (run for adapted, start in settings.adapted_pairs for run in (start, adapted))
    return list(dict.fromkeys((run.task, run.method) for run in runs))


@report_item(
    "reconstruction",
    when=lambda settings: settings.options.authors_reconstruction,
    for_each=_tasks_and_methods,
)
def reconstruction_of_a_task(content: Content, task: str, method: str) -> Table:
    names = content.names
    scores = pd.DataFrame(
        [
            (names.split(split), names.of(modality), "", names.encoder(run.encoder), value)
            for run in content.adaptation_runs
            if (run.task, run.method) == (task, method)
            for split, summary in content.results.records[run].summaries.items()
            if split not in content.settings.shifts
            for modality, value in summary.get("reconstruction", {}).items()
        ],
        columns=["split", "modality", "group", "column", "value"],
    )
    cells = summarise(scores, ["split", "modality", "group", "column"])
    return arrange(
        cells.assign(text=[number(mean, 4) for mean in cells["mean"]]),
        ["split", "modality"],
        f"Reconstruction of the test tiles of {names.task(task)} with {names.phrase(method)}, "
        "scored as by the paper's authors. Mean over seeds.",
    )
