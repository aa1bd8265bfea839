"""Unverified detection: a segmentation checkpoint of an ordinary study."""

from collections.abc import Iterable
from threading import Lock

import numpy as np

from earthadapt.agents.gym.workspace import Cover, SceneWindow, Site
from earthadapt.agents.study.gym_settings import DetectorSettings
from earthadapt.methods.networks import BATCH_SIZE, TrainedModel
from earthadapt.models.encoders.base import ImageEncoder
from earthadapt.models.inputs import as_tensors
from earthadapt.runtime.errors import UserError, unknown_name
from earthadapt.runtime.job import Job


class TrainedDetector:
    def __init__(self, job: Job, settings: DetectorSettings, sites: Iterable[Site]) -> None:
        self._trained, self._settings, self._busy = TrainedModel(job), settings, Lock()
        encoder, self._spec = self._trained.model.encoder, self._trained.checkpoint.spec
        self._input = modality = self._spec.modalities[encoder.inputs[0]]
        if len(encoder.inputs) > 1 or modality.categorical or not modality.per_pixel:
            raise UserError(
                f"eogym.detector.encoder: it reads {', '.join(encoder.inputs)}, and a scene is "
                "one image. Choose an encoder that reads one."
            )
        if unknown := sorted(settings.bands.keys() - set(modality.bands)):
            band = unknown[0]
            raise UserError(f"eogym.detector.bands: {unknown_name('band', band, modality.bands)}")
        read = encoder.bands.positions if isinstance(encoder, ImageEncoder) else None
        self._bands = {
            place: settings.bands.get(band, band).lower()
            for place, band in enumerate(modality.bands)
            if read is None or place in read
        }
        held = (set(scene.bands) for site in sites for scene in site.scenes.values())
        if not any(bands >= set(self._bands.values()) for bands in held):
            raise UserError(
                f"eogym.detector.bands: no scene has all of {', '.join(self._bands.values())}, "
                "which the detector reads. Give the archive's name for each, as in {B4: red}."
            )

    def __call__(self, site: Site, view: SceneWindow) -> Cover:
        """Classify a window. Tiles lie on the scene's lattice, so a crop agrees with the whole."""
        size, (x0, y0, x1, y1) = self._spec.tile_size, view.box
        top, left = y0 - y0 % size, x0 - x0 % size
        rows, columns = -((top - y1) // size), -((left - x1) // size)
        image = np.full((self._input.channels, rows * size, columns * size), np.nan, np.float32)
        for place, band in self._bands.items():
            whole = site.band(site.whole(view.scene), band)
            part = whole[top : top + rows * size, left : left + columns * size]
            scaled = part * self._settings.scale + self._settings.offset
            image[place, : part.shape[0], : part.shape[1]] = scaled
        tiles = image.reshape(-1, rows, size, columns, size).transpose(1, 3, 0, 2, 4)
        chances = self._predicted(tiles.reshape(rows * columns, -1, size, size))
        chances = chances.reshape(rows, columns, -1, size, size).transpose(2, 0, 3, 1, 4)
        window = np.s_[:, y0 - top : y1 - top, x0 - left : x1 - left]
        chances = chances.reshape(-1, rows * size, columns * size)[window]
        places = np.where(np.isfinite(image[window]).any(axis=0), chances.argmax(axis=0), -1)
        return Cover(self._spec.label.bands, places, chances.max(axis=0))

    def _predicted(self, tiles: np.ndarray) -> np.ndarray:
        batches = np.split(np.ascontiguousarray(tiles), range(BATCH_SIZE, len(tiles), BATCH_SIZE))
        tensors = (as_tensors({self._input.name: each}, self._trained.device) for each in batches)
        with self._busy:
            return np.concatenate([self._trained.predict(each) for each in tensors])
