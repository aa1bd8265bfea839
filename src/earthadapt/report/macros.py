"""results.tex: the captions and the numbers that paper/manuscript.tex draws on."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from earthadapt.evaluation.comparisons import ALPHA, power_warnings
from earthadapt.report.content import Content
from earthadapt.report.settings import ALL_TASKS
from earthadapt.report.tables.base import number, short
from earthadapt.report.tables.ranking import agreement, encoder_order, fine_tuning_scores
from earthadapt.report.tex_text import escape


def render(
    content: Content, findings: str, captions: Mapping[str, str], tables: Iterable[str]
) -> str:
    return definitions([*_results(content), ("findings", findings.strip())], captions, tables)


def definitions(
    results: Iterable[tuple[str, object]], captions: Mapping[str, str], tables: Iterable[str]
) -> str:
    lines = [
        *(rf"\defineresult{{{key}}}{{{escape(str(value))}}}" for key, value in results),
        *(rf"\definefigure{{{name}}}{{{escape(text)}}}" for name, text in captions.items()),
        *(rf"\definetable{{{name}}}" for name in tables),
    ]
    return "\n".join(["% Written by earthadapt's report; edits are lost.", *lines, ""])


def listed(path: Path, what: str) -> list[str]:
    """The figures or the tables of an earlier report."""
    text = path.read_text("utf-8") if path.exists() else ""
    return re.findall(rf"^\\define{what}{{([\w-]+)}}", text, re.MULTILINE)


def _results(content: Content) -> Iterator[tuple[str, object]]:
    settings, tests, names = content.settings, content.tests, content.names
    yield from {
        "study": settings.study,
        "description": settings.description,
        "hold-out": names.region if settings.hold_out else f"the folds of {names.validation}",
        "splits": content.splits_in_words(),
        "runs": f"{len(settings.runs):,}",
        "tasks": names.tasks(content.tasks),
        "encoders": ", ".join(map(names.encoder, content.encoders)) or "none",
        "seeds": ", ".join(map(str, sorted(content.scores["seed"].unique()))),
        "budgets": ", ".join(f"{budget}%" for budget in content.budgets),
        "top-budget": f"{content.budgets[-1]}%",
    }.items()
    if settings.missing:
        yield "missing", f"{len(settings.missing):,}"
    for (method, split), score in content.at_top_budget.groupby(["method", "split"])["value"]:
        yield f"score/{method}/{short(str(split))}", number(score.mean(), 2)
    for split in content.splits:
        if order := encoder_order(
            fine_tuning_scores(content), split, ALL_TASKS, settings.options.ties_by_name
        ):
            yield f"best/{short(split)}", names.encoder(order[0])
        if found := agreement(content, split, ALL_TASKS):
            yield f"tau/{short(split)}", number(found.tau, 2)
    for (method, baseline, split), rows in tests.groupby(["method", "baseline", "split"]):
        yield f"gain/{method}/{baseline}/{short(str(split))}", number(rows["mean_gain"].mean())
    if len(tests):
        yield from {
            "tests": len(tests),
            "significant": (tests["p_holm"] < ALPHA).sum(),
            "alpha": ALPHA,
            "power": " ".join(power_warnings(tests)),
        }.items()
