"""The ledger: a CSV file of the points that were dropped, merged or left incomplete, and why."""

import csv
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

# A dropped point cannot have a tile. A failed one might, on another try.
DROPPED, FAILED, INCOMPLETE, MERGED = "dropped", "failed", "incomplete", "merged"
ESTIMATED = "estimated"  # a value such as <0.5, kept by a rule


class LedgerEntry(NamedTuple):
    """What became of one point. For a label file, `id` is the number of its row."""

    id: int
    lon: float | None
    lat: float | None
    outcome: str
    cause: str  # one of a few phrases, by which entries are counted
    detail: str = ""  # never begins with the user's text, which a spreadsheet might run


def write_ledger(path: Path, entries: Iterable[LedgerEntry]) -> None:
    rows = [LedgerEntry._fields, *sorted(entries, key=lambda entry: entry.id)]
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


def read_ledger(path: Path) -> list[LedgerEntry]:
    with path.open(encoding="utf-8", newline="") as file:
        _, *rows = csv.reader(file)
    return [
        LedgerEntry(int(number), float(lon) if lon else None, float(lat) if lat else None, *words)
        for number, lon, lat, *words in rows
    ]


def summarise_ledger(entries: Iterable[LedgerEntry]) -> str:
    """Return the number of entries of each outcome and cause, as one line of text."""
    counts = Counter((entry.outcome, entry.cause) for entry in entries)
    return ", ".join(f"{n:,} {outcome} ({cause})" for (outcome, cause), n in sorted(counts.items()))
