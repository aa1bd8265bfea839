"""What a prediction will cost, before it begins."""

from time import perf_counter
from typing import NamedTuple

import numpy as np

from earthadapt.prediction.model import Model
from earthadapt.prediction.sliding import ANCHOR_SPACING, Slider
from earthadapt.sources.cutting import Cutter
from earthadapt.sources.earth_engine.workers import duration

TRIAL_TILES = 48
ASSUMED_SECONDS_A_REQUEST = 3


class Cost(NamedTuple):
    tiles: int
    finished: int
    seconds: float  # without Earth Engine's
    requests: int

    def in_words(self, requests_at_once: int) -> str:
        earlier = f", besides {self.finished:,} that are finished" if self.finished else ""
        words = f"{self.tiles:,} tiles to predict{earlier}: about {duration(self.seconds / 60)}"
        minutes = self.requests * ASSUMED_SECONDS_A_REQUEST / requests_at_once / 60
        return words + bool(self.requests) * (
            f", and up to {self.requests:,} Earth Engine requests, which take {duration(minutes)} "
            f"more at an assumed {ASSUMED_SECONDS_A_REQUEST} s each"
        )


def seconds_a_tile(
    model: Model, cutter: Cutter, lon: np.ndarray, lat: np.ndarray, slider: Slider | None = None
) -> float:
    """Time a few tiles: cutting them at these places, and predicting on training tiles."""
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
    return seconds + cutter.seconds_a_tile(lon[:TRIAL_TILES], lat[:TRIAL_TILES])
