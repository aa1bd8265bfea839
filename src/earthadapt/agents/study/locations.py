"""Where an agent study's results lie."""

from pathlib import Path
from typing import NamedTuple

from earthadapt.runtime.locations import PACKAGE, RESULTS

PAGE_TEMPLATE = PACKAGE / "agents" / "report" / "page.html.jinja"


class RecordFiles(NamedTuple):
    scores: Path
    controls: Path
    runs: Path


def record_files(study: str) -> RecordFiles:
    endings = (".csv", "_controls.csv", "_runs.jsonl")
    return RecordFiles(*(RESULTS / study / f"earthrecord{ending}" for ending in endings))


def gym_scores_file(study: str) -> Path:
    return RESULTS / study / "eogym.csv"
