"""The paper's claims, as this study finds them.

The order of the fine-tuned encoders, beside the published one.
"""

from itertools import product
from typing import NamedTuple

import pandas as pd

from earthadapt.evaluation.comparisons import CLAIMS, MARGIN
from earthadapt.methods.registry import FULL_BUDGET
from earthadapt.report.content import Content
from earthadapt.report.items import ABSENT, Table, arrange, number, report_item
from earthadapt.report.settings import ALL_TASKS, RANKED_METHOD, ReportSettings
from earthadapt.runtime.locations import claims_file

TITLES = ("Claim", "Tested on", "Verdict", "Estimate", "95% interval")


def claims_table(content: Content) -> Table | None:
    """Return the table that opens the page, if the study has the runs for any claim."""
    rows = [
        [
            CLAIMS[claim],
            content.split_title(split),
            verdict,
            number(estimate),
            ABSENT if pd.isna(low) else f"{number(low)} to {number(high)}",
        ]
        for claim, split, estimate, low, high, verdict in pd.read_csv(
            claims_file(content.settings.study)
        ).itertuples(index=False)
    ]
    if not rows:
        return None
    drawn = "blocks of test tiles and of seeds"
    if content.scores["seed"].nunique() == 1:
        drawn = "blocks of test tiles; with one seed, it leaves out the chance in training"
    caption = (
        f"{_scope(content)} An estimate is the difference in score in the claim's favour, as a "
        f"mean over tasks. Its interval comes from resampling {drawn}. A claim is supported if "
        "its whole interval lies above 0, and contradicted if it lies below. Training from "
        f"scratch counts as competing if it is less than {MARGIN} behind."
    )
    return Table([("", title) for title in TITLES], rows, text_columns=3, caption=caption)


def _scope(content: Content) -> str:
    published, splits = content.settings.published_tiles, content.results.splits
    if all(published.get(task) == len(splits[task].lon) for task in content.tasks):
        return "These claims are tested on the paper's tiles, with this study's tasks and encoders."
    return "This study has other data than the paper. It tests the claims there, and not the paper."


def _has_several_encoders(settings: ReportSettings) -> bool:
    ranked = (run for run in settings.runs if run.method == RANKED_METHOD)
    return len({run.encoder for run in ranked if run.budget == FULL_BUDGET}) > 1


@report_item("encoder_ranking", when=_has_several_encoders)
def encoder_ranking(content: Content) -> Table:
    names, places, comparisons = content.names, [], []
    for split, task in product(content.splits, (ALL_TASKS, *content.tasks)):
        column = names.split(split), task if task == ALL_TASKS else names.task(task)
        order = encoder_order(
            fine_tuning_scores(content), split, task, content.settings.options.ties_by_name
        )
        places += [
            (names.encoder(name), *column, str(place)) for place, name in enumerate(order, start=1)
        ]
        if found := agreement(content, split, task):
            comparisons.append(("Kendall's tau", *column, number(found.tau, 2)))
            comparisons.append(("Encoders compared", *column, str(found.encoders)))
    caption = (
        "Each encoder's place after fine-tuning with all labels, by its mean rank over seeds, and "
        f"under {ALL_TASKS} over tasks too. Only encoders with every run are placed."
    )
    if comparisons:
        caption += " Tau compares this order with the published one, on the encoders in both."
    cells = pd.DataFrame(places + comparisons, columns=["encoder", "group", "column", "text"])
    return arrange(cells, ["encoder"], caption)


class Agreement(NamedTuple):
    encoders: int
    tau: float


def fine_tuning_scores(content: Content) -> pd.DataFrame:
    scores = content.scores
    return scores[(scores["method"] == RANKED_METHOD) & (scores["budget"] == FULL_BUDGET)]


def encoder_order(
    scores: pd.DataFrame, split: str, task: str, ties_by_name: bool = False
) -> list[str]:
    """Order by mean rank, then by mean score or name. An encoder that lacks a run is left out."""
    here = scores[(scores["split"] == split) & ((scores["task"] == task) | (task == ALL_TASKS))]
    table = here.pivot(index="encoder", columns=["task", "seed"], values="value")
    table = table.dropna(axis=1, how="all").dropna()
    means = pd.DataFrame(
        {
            "rank": table.rank(ascending=False, method="min").mean(axis=1),
            "loss": -table.mean(axis=1),
        }
    )
    order = ["rank", "encoder" if ties_by_name else "loss"]
    return list(means.sort_values(order, kind="stable").index) if table.size else []


def agreement(content: Content, split: str, task: str) -> Agreement | None:
    from scipy.stats import kendalltau

    by_task = content.settings.options.published_ranking.get(split, {})
    scores, published = fine_tuning_scores(content), by_task.get(task, ())
    if task == ALL_TASKS and set(scores["task"]) != set(by_task) - {ALL_TASKS}:
        return None
    ours = encoder_order(
        scores[scores["encoder"].isin(published)],
        split,
        task,
        content.settings.options.ties_by_name,
    )
    if len(ours) < 2:
        return None
    tau = kendalltau(range(len(ours)), [published.index(name) for name in ours]).statistic
    return Agreement(len(ours), float(tau))
