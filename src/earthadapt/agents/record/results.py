"""The job that scores a study's EarthRecord episodes."""

import json
from collections.abc import Mapping, Sequence

from earthadapt.agents.episodes import read_episodes
from earthadapt.agents.record.analysis import Analysis
from earthadapt.agents.record.questions import Question
from earthadapt.agents.record.references import read_references
from earthadapt.agents.study.locations import record_files
from earthadapt.runtime.job import Job
from earthadapt.runtime.text import as_cell


def write_results(
    job: Job, study: str, questions: Sequence[Question], played: Mapping[str, tuple[str, str, str]]
) -> None:
    """Score the episodes. `played` has the agent, setting and view of each input."""
    versions = {(each.view, each.id): each for each in questions}
    runs = []
    for role, (agent, setting, view) in played.items():
        for episode in read_episodes(job.inputs[role]):
            question = versions[view, episode["question"]]
            place = {"model": agent, "setting": setting, "version": question.version, "view": view}
            kept = {name: episode[name] for name in ("pass", "status", "tool_calls", "answer")}
            runs.append(place | {"question": question.reference} | kept)
    analysis = Analysis(runs, questions, read_references(job.inputs["references"]))
    files = record_files(study)
    job.staged(files.runs).write_text("".join(json.dumps(run) + "\n" for run in runs))
    for path, table in ((files.scores, analysis.scores()), (files.controls, analysis.controls())):
        texts = {
            name: table[name].map(as_cell)
            for name in ("class", "question", "view")
            if name in table
        }
        table.assign(**texts).to_csv(
            job.staged(path), index=False, float_format="%.9g", lineterminator="\n"
        )
