"""The few tiles that a trial works on: the study's training tiles, or made-up ones like them."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from earthadapt.sources.interface import USUAL_CLASSES, Source
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.settings import WGS84
from earthadapt.tiles.split_jobs import measured_splits
from earthadapt.tiles.splits import RANDOM_TEST, TRAIN, TUNING, VAL, Splits
from earthadapt.tiles.store import LABEL, TileStore
from earthadapt.tiles.writer import Placement, write_store

MADE_UP_TILES = 32
DAY = 18_400  # in 2020, since 1970


def write_made_up_tiles(source: Source[Any, Any], store: Path, splits: Path) -> None:
    generator, kind, count = np.random.default_rng(0), source.task_kind, MADE_UP_TILES
    classes = 1 if kind.is_regression else len(source.class_names()) or USUAL_CLASSES
    label = StoredModality(
        LABEL,
        classes,
        kind.per_pixel,
        categorical=kind.has_one_class,
        bands=tuple(f"class {code}" for code in range(classes)),
        codes=tuple(range(classes)) if kind.has_one_class else (),
    )

    def values_of(layer: StoredModality) -> np.ndarray:
        pixels = (source.tile_size, source.tile_size) if layer.per_pixel else ()
        if layer.categorical:
            return generator.integers(layer.channels, size=(count, *pixels)).astype(np.float32)
        shares = generator.random((count, layer.channels, *pixels), np.float32)
        if layer is label:
            return shares.round() if kind.has_several_classes else shares
        return shares if layer.encodes else (200 * shares).round()

    lon, lat = generator.uniform(-50, 50, (2, count))
    transforms = np.tile([1e-4, 0, 0, 0, -1e-4, 0], (count, 1))
    dates = np.full(count, float(DAY))
    placement = Placement(source.tile_size, lon, lat, [WGS84] * count, transforms, dates)
    modalities = source.expected_modalities()
    block = {layer.name: values_of(layer) for layer in (*modalities, label)}
    write_store(store, source.task.kind, placement, modalities, label, [block])
    rows = {TRAIN: np.arange(count)}
    measured_splits(TileStore(store), rows, np.ones(count, np.uint8)).write(splits)


def write_small_splits(whole: Path, train: int, other: int, path: Path) -> None:
    """Fill every split with training tiles, repeated if they are too few."""
    splits = Splits.read(whole)
    counts = {TRAIN: train, VAL: other, TUNING: other, RANDOM_TEST: other}
    rows = {name: np.sort(np.resize(splits.rows[TRAIN], count)) for name, count in counts.items()}
    every_budget = np.ones(train, np.uint8)
    replace(splits, rows=rows, joins_at_budget=every_budget, blocks=None, folds=None).write(path)
