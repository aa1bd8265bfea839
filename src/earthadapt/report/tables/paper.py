"""What a study says about MMEarth-Bench: the verdicts on its claims, the ranking of encoders
beside the published one, and the numbers that paper/manuscript.tex quotes.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import product

import pandas as pd

from earthadapt.evaluation.comparisons import ALPHA, CLAIMS, SCRATCH_MARGIN, power_warnings
from earthadapt.methods.registry import FULL_BUDGET, METHOD_KINDS
from earthadapt.report import items
from earthadapt.report.content import Content, select
from earthadapt.report.items import Table, format_number, report_item
from earthadapt.report.names import join_words
from earthadapt.report.settings import ALL_TASKS, RANKED_METHOD, ReportSettings
from earthadapt.runtime.locations import claims_file
from earthadapt.tiles.splits import SPATIAL_CV


def claims_table(content: Content) -> Table | None:
    """Return claims.csv as a table for the page, or None if no claim could be tested."""
    claims = pd.read_csv(claims_file(content.settings.study))
    if claims.empty:
        return None
    rows = []
    for claim, split, estimate, low, high, verdict, seeds in claims.itertuples(index=False):
        verdict += ", from one seed" if seeds == 1 else ""
        numbers = format_number(estimate), items.format_interval(low, high), str(seeds)
        rows.append([CLAIMS[claim], content.names.split(split), verdict, *numbers])
    scope = (
        "This study has other data than the paper. It tests the claims there, and not the paper."
    )
    published, splits = content.settings.published_tiles, content.results.splits
    if all(published.get(task) == len(splits[task].lon) for task in content.tasks):
        scope = (
            "These claims are tested on the paper's tiles, with this study's tasks and encoders."
        )
    metrics = content.describe_metrics()
    caption = (
        f"{scope} An estimate is the difference in {metrics} in the claim's favour, as a mean over "
        "tasks and over all runs that the claim is about. A claim is supported if its whole "
        "interval lies above 0, and contradicted if it lies below. Training from scratch counts "
        f"as competing if it is less than {SCRATCH_MARGIN} behind. {content.describe_intervals()}"
    )
    columns = items.ungrouped("Claim", "Tested on", "Verdict", "Estimate", "95% interval", "Seeds")
    return Table(columns, rows, text_columns=3, caption=caption)


def _has_several_encoders(settings: ReportSettings) -> bool:
    ranked = (run for run in settings.runs if run.method == RANKED_METHOD)
    return len({run.encoder for run in ranked if run.budget == FULL_BUDGET}) > 1


@report_item("encoder_ranking", when=_has_several_encoders)
def encoder_ranking(content: Content) -> Table:
    """Tabulate each encoder's rank after fine-tuning, and its agreement with the published one."""
    names, ties_by_name = content.names, content.settings.options.ties_by_name
    scores = select(content.scores, method=RANKED_METHOD, budget=FULL_BUDGET)
    ranks, comparisons = [], []
    for split, task in product(content.splits, (ALL_TASKS, *content.tasks)):
        column = names.split(split), task if task == ALL_TASKS else names.task(task)
        for rank, encoder in enumerate(encoder_order(scores, split, task, ties_by_name), start=1):
            ranks.append((names.encoder(encoder), *column, str(rank)))
        if agreement := _agreement(content, scores, split, task):
            tau, count = agreement
            comparisons.append(("Kendall's tau", *column, format_number(tau, 2)))
            comparisons.append(("Encoders compared", *column, str(count)))
    caption = (
        "Each encoder's place after fine-tuning with all labels, by its mean rank over seeds, and "
        f"under {ALL_TASKS} over tasks too. Only encoders with every run are placed."
    )
    if comparisons:
        caption += " Tau compares this order with the published one, on the encoders in both."
    cells = pd.DataFrame(ranks + comparisons, columns=["encoder", "group", "column", "text"])
    return items.arrange_cells(cells, ["encoder"], caption)


def encoder_order(
    scores: pd.DataFrame, split: str, task: str, ties_by_name: bool = False
) -> list[str]:
    """Order encoders by mean rank, then by mean score or name. One that lacks a run is left out."""
    scores = scores[(scores["split"] == split) & ((scores["task"] == task) | (task == ALL_TASKS))]
    table = scores.pivot(index="encoder", columns=["task", "seed"], values="value")
    table = table.dropna(axis=1, how="all").dropna()
    ranks = table.rank(ascending=False, method="min")
    means = pd.DataFrame({"rank": ranks.mean(axis=1), "loss": -table.mean(axis=1)})
    order = ["rank", "encoder" if ties_by_name else "loss"]
    return list(means.sort_values(order, kind="stable").index) if table.size else []


def _agreement(
    content: Content, scores: pd.DataFrame, split: str, task: str
) -> tuple[float, int] | None:
    """Return Kendall's tau against the published order, and how many encoders both orders have."""
    from scipy.stats import kendalltau

    options = content.settings.options
    by_task = options.published_ranking.get(split, {})
    if task == ALL_TASKS and set(scores["task"]) != set(by_task) - {ALL_TASKS}:
        return None
    published = by_task.get(task, ())
    shared = scores[scores["encoder"].isin(published)]
    order = encoder_order(shared, split, task, options.ties_by_name)
    if len(order) < 2:
        return None
    tau = kendalltau(range(len(order)), [published.index(name) for name in order]).statistic
    return float(tau), len(order)


def manuscript_results(content: Content) -> Iterator[tuple[str, object]]:
    r"""Yield the key and the value of each `\result{key}` that the manuscript can use."""
    settings, names = content.settings, content.names
    yield "study", settings.study
    yield "description", settings.description
    yield "hold-out", names.region if settings.hold_out else f"the folds of {names.validation}"
    yield "splits", content.describe_splits()
    yield "runs", f"{len(settings.runs):,}"
    yield "tasks", names.tasks(content.tasks)
    yield "encoders", ", ".join(map(names.encoder, content.encoders)) or "none"
    yield "seeds", ", ".join(map(str, sorted(content.scores["seed"].unique())))
    yield "budgets", ", ".join(f"{budget}%" for budget in content.budgets)
    yield "top-budget", f"{content.budgets[-1]}%"
    yield "metrics", content.describe_metrics()
    yield "intervals", content.describe_intervals()
    yield from _method_results(content)
    if settings.missing:
        yield "missing", f"{len(settings.missing):,}"
    for (method, split), scores in content.at_top_budget.groupby(["method", "split"])["value"]:
        yield f"score/{method}/{_split_key(split)}", format_number(scores.mean(), 2)
    fine_tuned = select(content.scores, method=RANKED_METHOD, budget=FULL_BUDGET)
    if (count := fine_tuned["encoder"].nunique()) > 1:
        yield "ranked-encoders", str(count)
    for split in content.splits:
        if order := encoder_order(fine_tuned, split, ALL_TASKS, settings.options.ties_by_name):
            yield f"best/{_split_key(split)}", names.encoder(order[0])
        if agreement := _agreement(content, fine_tuned, split, ALL_TASKS):
            yield f"tau/{_split_key(split)}", format_number(agreement[0], 2)
    tests = content.tests
    for (method, baseline, split), rows in tests.groupby(["method", "baseline", "split"]):
        gain = rows["mean_gain"].mean()
        yield f"gain/{method}/{baseline}/{_split_key(split)}", format_number(gain)
    if len(tests):
        yield "tests", len(tests)
        yield "significant", (tests["p_holm"] < ALPHA).sum()
        yield "alpha", ALPHA
        yield "power", " ".join(power_warnings(tests))


def _method_results(content: Content) -> Iterator[tuple[str, str]]:
    """Yield the names of each kind's methods as `kind/<kind>`, and how they differ from it."""
    settings, names = content.settings, content.names
    by_kind, variants = defaultdict(list), []
    for method in dict.fromkeys(run.method for run in settings.runs):
        kind, name = settings.kinds[method], names.method(method)
        by_kind[kind if kind in METHOD_KINDS else "plug-in"].append(name)
        start = settings.starting_points.get(method, "jt")
        details = [
            "" if kind in METHOD_KINDS else f"runs the code {kind}",
            "" if start == "jt" else f"starts from {names.phrase(start)}",
            settings.changes[method] and f"has {settings.changes[method]}",
        ]
        if any(details):
            variants.append(f"{name} {join_words(list(filter(None, details)))}.")
    yield from ((f"kind/{kind}", "; ".join(titles)) for kind, titles in by_kind.items())
    if variants:
        yield "variants", " ".join(variants)


def _split_key(split: object) -> str:
    return "spatial CV" if split == SPATIAL_CV else str(split).removesuffix("_test")
