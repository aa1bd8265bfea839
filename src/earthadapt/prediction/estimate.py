"""What a prediction will cost, before it begins."""

from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import numpy as np

from earthadapt.labels.point_set import Points
from earthadapt.prediction.model import Model
from earthadapt.prediction.sliding import ANCHOR_SPACING, Chunk, Slider
from earthadapt.runtime.job import duration
from earthadapt.sources.cutting import Cutter

TRIAL_TILES = 48
ASSUMED_SECONDS_A_REQUEST = 3


class Cost(NamedTuple):
    tiles: int
    finished: int
    seconds: float  # without Earth Engine's
    requests: int

    def in_words(self, requests_at_once: int) -> str:
        earlier = f", besides {self.finished:,} that are finished" if self.finished else ""
        words = f"{self.tiles:,} tiles to predict{earlier}: about {duration(self.seconds)}"
        if not self.requests:
            return words
        seconds = self.requests * ASSUMED_SECONDS_A_REQUEST / requests_at_once
        return words + (
            f", and up to {self.requests:,} Earth Engine requests, which take {duration(seconds)} "
            f"more at an assumed {ASSUMED_SECONDS_A_REQUEST} s each"
        )


def cost_of_points(model: Model, cutter: Cutter, points: Points) -> Cost:
    each = _seconds_a_training_tile(model, None)
    each += cutter.seconds_a_tile(points.lon[:TRIAL_TILES], points.lat[:TRIAL_TILES])
    return Cost(len(points), 0, len(points) * each, cutter.requests(points.lon, points.lat))


def seconds_a_tile_of_a_map(slider: Slider, chunk: Chunk) -> float:
    """Time a baseline in the middle of this chunk, and any other method on training tiles."""
    if not slider.is_quick:
        return _seconds_a_training_tile(slider.model, slider)
    slider.model.prepare()
    side = max(1, slider.size // 4)
    wanted = np.argwhere(slider.wanted(slider.area.inside(*chunk, slider.size)))
    top, left = (np.median(wanted, axis=0).astype(int) - side // 2).clip(min=0) + chunk
    started = perf_counter()
    slider.predict((top, left), Path(), side)
    slider.cutter.forget_remarks()
    return (perf_counter() - started) / min(side**2, len(wanted))


def _seconds_a_training_tile(model: Model, slider: Slider | None) -> float:
    trial = np.arange(min(TRIAL_TILES, len(model.data.train)))
    tiles, adapts = model.data.train.part(trial), model.predictor.adapts_to
    for _ in range(2):  # the first pass is far slower
        started = perf_counter()
        if slider and adapts:
            slider.adapted(tiles, trial, trial)
            seconds = (perf_counter() - started) / ANCHOR_SPACING**2
        else:
            model.predict(tiles)
            seconds = (perf_counter() - started) / len(trial)
    return seconds
