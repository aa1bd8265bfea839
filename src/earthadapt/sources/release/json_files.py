"""The JSON files of MMEarth-Bench's release."""

import json
from collections.abc import Mapping
from itertools import combinations, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from earthadapt.runtime.errors import UserError
from earthadapt.sources.interface import FixedModality
from earthadapt.sources.release.settings import BUDGETS
from earthadapt.tiles.prescription import Prescription
from earthadapt.tiles.splits import GEOGRAPHIC_TEST, RANDOM_TEST, TRAIN, VAL

LARGEST_FILE_BYTES = 50_000_000


def damaged(path: Path, cause: str) -> UserError:
    return UserError(f"{path}: {cause}. Delete this file and download it again.")


def read_object(path: Path) -> dict[str, Any]:
    if path.stat().st_size > LARGEST_FILE_BYTES:
        raise damaged(path, f"over {LARGEST_FILE_BYTES:,} bytes, so not the released JSON file")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"not JSON, or cut short ({error})") from error
    if not isinstance(content, dict):
        raise damaged(path, "expected a JSON object")
    return content


def read_classes(path: Path) -> tuple[str, ...]:
    numbers = read_object(path)
    if not numbers or sorted(map(repr, numbers.values())) != sorted(map(repr, range(len(numbers)))):
        raise damaged(path, "the classes must be numbered from 0, each with its own number")
    return tuple(sorted(numbers, key=numbers.__getitem__))


def read_no_data(path: Path) -> dict[str, float]:
    values = read_object(path)
    for name, value in values.items():
        if not isinstance(value, int | float):
            raise damaged(path, f"{name}: {value!r:.40} is no number")
    return values


def read_prescription(path: Path, tiles: int, layers: Mapping[str, FixedModality]) -> Prescription:
    content = read_object(path)

    def entry(key: str) -> Any:
        if key not in content:
            raise damaged(path, f"the key {key} is missing")
        return content[key]

    def rows_of(name: str) -> np.ndarray:
        key = f"{name}_indices"
        listed = entry(key)
        if not isinstance(listed, list) or not listed:
            raise damaged(path, f"{key}: expected a list of rows")
        for row in listed:
            if type(row) is not int or not 0 <= row < tiles:
                raise damaged(path, f"{key}: index {row!r:.40} is out of range for {tiles:,} tiles")
        if len(set(listed)) < len(listed):
            raise damaged(path, f"{key}: a row is listed twice")
        return np.sort(listed)

    def statistic(key: str, bands: int) -> np.ndarray:
        try:
            return np.array(entry(key), dtype=np.float64).reshape(bands)  # null becomes NaN
        except (ValueError, TypeError) as error:
            raise damaged(path, f"{key}: expected {bands} numbers, one for each band") from error

    training = {budget: rows_of(f"train_{budget}%") for budget in BUDGETS}
    for smaller, larger in pairwise(BUDGETS):
        if not np.isin(training[smaller], training[larger]).all():
            raise damaged(path, f"train_{smaller}%_indices has rows outside train_{larger}%")
    rows = {TRAIN: training[BUDGETS[-1]]}
    rows |= {name: rows_of(name) for name in (VAL, RANDOM_TEST, GEOGRAPHIC_TEST)}
    for one, other in combinations(rows, 2):
        if len(shared := np.intersect1d(rows[one], rows[other])):
            raise damaged(path, f"row {shared[0]} is in both {one} and {other}")
    joins = np.select([np.isin(rows[TRAIN], training[budget]) for budget in BUDGETS], BUDGETS)
    moments = {
        name: np.array(
            [
                [statistic(f"{name}_train_{b}%_{of}", len(layer.bands)) for of in ("means", "stds")]
                for b in BUDGETS
            ]
        )
        for name, layer in layers.items()
        if layer.bands and not layer.encodes
    }
    return Prescription(rows, joins, np.array(BUDGETS), moments)
