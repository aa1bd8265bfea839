"""Which files under data/ each study has asked for. Pruning never touches another study's."""

from collections.abc import Iterable
from pathlib import Path

from earthadapt.runtime.files import write_text
from earthadapt.study.locations import RESULTS

FILE_NAME = "artifacts.txt"


def claims_of(study: str) -> set[Path]:
    file = RESULTS / study / FILE_NAME
    return set(map(Path, file.read_text("utf-8").split())) if file.exists() else set()


def claims_of_others(study: str) -> set[Path]:
    others = {file.parent.name for file in RESULTS.glob(f"*/{FILE_NAME}")} - {study}
    return {path for other in others for path in claims_of(other)}


def set_claims(study: str, paths: Iterable[Path]) -> None:
    lines = sorted(f"{path.as_posix()}\n" for path in paths)
    write_text(RESULTS / study / FILE_NAME, "".join(lines))
