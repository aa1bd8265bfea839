"""Tables on adaptation: ranks, relative gains, chosen steps, and the quality of reconstruction."""

import pandas as pd

from earthadapt.report import items
from earthadapt.report.content import Content, rank_methods, select, summarise
from earthadapt.report.items import Subjects, Table, format_number, report_item
from earthadapt.report.settings import ReportSettings

MAX_METHODS_PER_GROUP = 3  # with more, tasks become rows and not groups of columns


@report_item(
    "adaptation_ranks", when=lambda settings: settings.adapted_pairs, title="Ranks of adaptation"
)
def adaptation_ranks(content: Content) -> Table:
    """Tabulate MMEarth-Bench's Table 5."""
    scores = content.scores_of(content.adaptation_runs)
    ranks = content.names.apply_to(rank_methods(select(scores, budget=scores["budget"].max())))
    return items.arrange_means(
        ranks.assign(group=ranks["split"], column=ranks["method"]),
        ["encoder"],
        "Mean rank of joint training and of the methods that adapt it (1 is best), with the "
        "standard error over tasks and seeds. If the methods differ in seeds, their means are "
        "ranked. Ties share the better rank.",
        digits=1,
    )


@report_item("relative_gains", when=lambda settings: settings.has_tests)
def relative_gains(content: Content) -> Table:
    gains = content.gains
    return items.arrange_means(
        content.names.apply_to(gains).assign(
            value=100 * gains["relative"],
            group=gains["split"].map(content.names.split),
            column=list(map(content.names.comparison, gains["method"], gains["baseline"])),
        ),
        ["encoder"],
        "Relative gain in percent: the gain as a share of what the baseline left to a perfect "
        "score, averaged over the tasks. " + content.describe_seeds("± standard error of all runs"),
        digits=1,
    )


def _chooses_steps(settings: ReportSettings) -> bool:
    return any(run.method in settings.step_choosers for run, _ in settings.adapted_pairs)


@report_item("steps", when=_chooses_steps, title="Chosen steps")
def steps(content: Content) -> Table:
    choices = []
    for run in content.adaptation_runs:
        if run.method in content.settings.step_choosers:
            count = content.results.records[run].provenance["steps"]
            choices.append({**run._asdict(), "text": str(count)})
    texts = pd.DataFrame(choices).groupby(["encoder", "task", "method"], sort=False)["text"]
    cells = content.names.apply_to(texts.agg(", ".join).reset_index())
    tasks_are_rows = cells["method"].nunique() > MAX_METHODS_PER_GROUP
    return items.arrange_cells(
        cells.assign(group="" if tasks_are_rows else cells["task"], column=cells["method"]),
        ["task", "encoder"] if tasks_are_rows else ["encoder"],
        "The number of adaptation steps that each run chose, for each seed in turn. Folds and "
        "regions in turn each choose their own. The final model takes their median, shown here.",
    )


@report_item("reconstruction", when=lambda settings: settings.adapted_pairs)
def reconstruction(content: Content) -> Table:
    scores = _reconstruction_scores(content)
    return items.arrange_means(
        scores.assign(
            group=scores["split"].map(content.names.split), column=content.line_names(scores)
        ),
        ["modality"],
        "Reconstruction of the test tiles, after joint training and after adaptation to those same "
        "tiles: R² of a continuous modality's z-scores, or the mean accuracy of the classes that "
        "occur. Tasks and encoders are pooled. " + content.describe_seeds("± standard error"),
        digits=2,
    )


def _tasks_and_methods(settings: ReportSettings) -> list[Subjects]:
    runs = (run for adapted, start in settings.adapted_pairs for run in (start, adapted))
    return list(dict.fromkeys((run.task, run.method) for run in runs))


@report_item(
    "reconstruction",
    when=lambda settings: settings.options.authors_reconstruction,
    for_each=_tasks_and_methods,
)
def reconstruction_by_encoder(content: Content, task: str, method: str) -> Table:
    names = content.names
    scores = names.apply_to(select(_reconstruction_scores(content), task=task, method=method))
    cells = summarise(scores, ["split", "modality", "encoder"])
    texts = [format_number(mean, 4) for mean in cells["mean"]]
    return items.arrange_cells(
        cells.assign(group="", column=cells["encoder"], text=texts),
        ["split", "modality"],
        f"Reconstruction of the test tiles of {names.task(task)} with {names.phrase(method)}, "
        "scored as by the paper's authors. Mean over seeds.",
    )


def _reconstruction_scores(content: Content) -> pd.DataFrame:
    rows = [
        (run.task, run.encoder, run.method, split, content.names.readable(modality), value)
        for run in content.adaptation_runs
        for split, summary in content.results.records[run].summaries.items()
        if split not in content.settings.shifts
        for modality, value in summary.get("reconstruction", {}).items()
    ]
    return pd.DataFrame(rows, columns=["task", "encoder", "method", "split", "modality", "value"])
