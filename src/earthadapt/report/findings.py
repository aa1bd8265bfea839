"""What a study found, in sentences: the opening of its page, and summary.txt."""

from collections.abc import Iterable
from typing import NamedTuple

from earthadapt.report.answer import Answer
from earthadapt.report.content import Content
from earthadapt.report.means import counted
from earthadapt.report.overview import Overview
from earthadapt.tiles.splits import GEOGRAPHIC_TEST


class Finding(NamedTuple):
    title: str  # its tasks; empty if they are all of a benchmark's
    sentences: list[str]
    own_task: str = ""  # the task from the user's file that it answers


def findings_of(content: Content) -> list[Finding]:
    """Return the answer for each of the user's own tasks, and an overview of the others."""
    names, own_tasks = content.names, content.settings.own_tasks
    findings = [Finding(names.task(t), Answer(content, t).sentences(), t) for t in own_tasks]
    alike: dict[tuple[str, str], list[str]] = {}
    for task in content.tasks:
        if task not in own_tasks:
            home = content.home_split(task)
            is_held_out = GEOGRAPHIC_TEST in content.results.splits[task].rows
            alike.setdefault((home, GEOGRAPHIC_TEST if is_held_out else home), []).append(task)
    for splits, tasks in alike.items():
        title = "" if tasks == content.tasks else names.tasks(tasks)
        findings.append(Finding(title, Overview(content, tasks, *splits).sentences()))
    return findings


def as_text(findings: Iterable[Finding], missing_runs: int = 0) -> str:
    """Return plain text: a sentence a line, and an empty line between findings."""
    paragraphs = [
        "\n".join([f"{each.title}:", *each.sentences] if each.title else each.sentences)
        for each in findings
    ]
    if missing_runs:
        paragraphs.append(f"The study is incomplete: it lacks {counted(missing_runs, 'run')}.")
    return "\n\n".join(paragraphs) + "\n"
