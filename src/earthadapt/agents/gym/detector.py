"""EO-Gym's "unverified" detection, by a trained segmentation model in place of the labels.

`rollouts.py` loads this module by name, and only if the study sets `eogym.detector`.
"""

from collections.abc import Iterable
from math import ceil
from threading import Lock

import numpy as np

from earthadapt.agents.gym.workspace import Cover, SceneWindow, Site
from earthadapt.agents.study.gym_settings import DetectorSettings
from earthadapt.methods.networks import BATCH_SIZE, TrainedModel
from earthadapt.models.encoders.base import ImageEncoder
from earthadapt.models.inputs import as_tensors
from earthadapt.runtime.errors import UserError, unknown_name_message
from earthadapt.runtime.job import Job


class TrainedDetector:
    """A `Detector` that runs the job's checkpoint. Some scene of `sites` needs its bands."""

    def __init__(self, job: Job, settings: DetectorSettings, sites: Iterable[Site]) -> None:
        self._trained = TrainedModel(job)
        self._settings = settings
        self._lock = Lock()  # episodes run in threads
        self._spec = self._trained.checkpoint.spec
        encoder = self._trained.model.encoder
        self._input = modality = self._spec.modalities[encoder.inputs[0]]
        if len(encoder.inputs) > 1 or modality.categorical or not modality.per_pixel:
            raise UserError(
                f"eogym.detector.encoder: it reads {', '.join(encoder.inputs)}, and a scene is "
                "one image. Choose an encoder that reads one."
            )
        if unknown := sorted(settings.bands.keys() - set(modality.bands)):
            message = unknown_name_message("band", unknown[0], modality.bands)
            raise UserError(f"eogym.detector.bands: {message}")
        used = encoder.bands.indices if isinstance(encoder, ImageEncoder) else None
        self._bands = {  # the archive's name for each channel that the encoder reads
            channel: settings.bands.get(band, band).lower()
            for channel, band in enumerate(modality.bands)
            if used is None or channel in used
        }
        scenes = (scene for site in sites for scene in site.scenes.values())
        if not any(set(scene.bands) >= set(self._bands.values()) for scene in scenes):
            raise UserError(
                f"eogym.detector.bands: no scene has all of {', '.join(self._bands.values())}, "
                "which the detector reads. Give the archive's name for each, as in {B4: red}."
            )

    def __call__(self, site: Site, window: SceneWindow) -> Cover:
        """Classify a window. Tiles are aligned to the scene, so a crop agrees with the scene."""
        size = self._spec.tile_size
        x0, y0, x1, y1 = window.box
        top, left = y0 - y0 % size, x0 - x0 % size
        rows, columns = ceil((y1 - top) / size), ceil((x1 - left) / size)
        image = np.full((self._input.channels, rows * size, columns * size), np.nan, np.float32)
        for channel, band in self._bands.items():
            scene = site.band(site.full_window(window.scene), band)
            part = scene[top : top + rows * size, left : left + columns * size]
            scaled = part * self._settings.scale + self._settings.offset
            image[channel, : part.shape[0], : part.shape[1]] = scaled
        tiles = image.reshape(-1, rows, size, columns, size).transpose(1, 3, 0, 2, 4)
        probs = self._predict(tiles.reshape(rows * columns, -1, size, size))
        probs = probs.reshape(rows, columns, -1, size, size).transpose(2, 0, 3, 1, 4)
        crop = np.s_[:, y0 - top : y1 - top, x0 - left : x1 - left]
        probs = probs.reshape(-1, rows * size, columns * size)[crop]
        class_indices = np.where(np.isfinite(image[crop]).any(axis=0), probs.argmax(axis=0), -1)
        return Cover(self._spec.label.bands, class_indices, probs.max(axis=0))

    def _predict(self, tiles: np.ndarray) -> np.ndarray:
        """Return the class probabilities of tiles, of shape (tiles, classes, y, x)."""
        batches = np.split(np.ascontiguousarray(tiles), range(BATCH_SIZE, len(tiles), BATCH_SIZE))
        inputs = (as_tensors({self._input.name: batch}, self._trained.device) for batch in batches)
        with self._lock:
            return np.concatenate([self._trained.predict(batch) for batch in inputs])
