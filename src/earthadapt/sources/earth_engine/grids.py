"""A tile's pixel grid, which every layer shares."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from earthadapt.sources.earth_engine.settings import PIXEL_METRES
from earthadapt.tiles.geography import from_degrees


class PixelGrid(NamedTuple):
    crs: str
    left: float
    top: float
    size: int

    @classmethod
    def snapped(
        cls, lon: float, lat: float, size: int, crs: str, scene_transform: Sequence[float]
    ) -> Self:
        """Centre a grid on the scene's nearest pixel corner, so that 10 m bands stay exact."""
        x, y = from_degrees(crs).transform(lon, lat)
        _, _, left, _, _, top = scene_transform
        left += PIXEL_METRES * (round((x - left) / PIXEL_METRES) - size // 2)
        top += PIXEL_METRES * (round((y - top) / PIXEL_METRES) + size // 2)
        return cls(crs, left, top, size)

    @property
    def transform(self) -> tuple[float, ...]:
        return PIXEL_METRES, 0, self.left, 0, -PIXEL_METRES, self.top

    @property
    def centre(self) -> tuple[float, float]:
        half = self.size * PIXEL_METRES / 2
        x, y = self.left + half, self.top - half
        return from_degrees(self.crs).transform(x, y, direction="INVERSE")

    def as_request(self) -> dict[str, Any]:
        names = ("scaleX", "shearX", "translateX", "shearY", "scaleY", "translateY")
        return {
            "crsCode": self.crs,
            "dimensions": {"width": self.size, "height": self.size},
            "affineTransform": dict(zip(names, self.transform, strict=True)),
        }

    def paint(self, lon: np.ndarray, lat: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Each value in the pixel under it, and NaN elsewhere. Those in one pixel are averaged."""
        x, y = from_degrees(self.crs).transform(lon.tolist(), lat.tolist())
        edges = PIXEL_METRES * np.arange(self.size + 1)
        offsets = self.top - np.array(y), np.array(x) - self.left
        sums, counts = (np.histogram2d(*offsets, edges, weights=w)[0] for w in (values, None))
        return sums / np.where(counts > 0, counts, np.nan)
