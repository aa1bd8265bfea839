"""The cache of fetched tiles under downloads/earth_engine/tiles/: file names and file format.

Each file is named by a hash of its `TileRequest`. Tasks and studies therefore share tiles, and an
edit to a table fetches only its new points. `fetching` writes the files, and `assembly` reads them.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple, Self
from zipfile import BadZipFile

import numpy as np
import zstandard

from earthadapt.keys.revisions import revision_of
from earthadapt.labels.point_set import Points
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import atomic_write
from earthadapt.runtime.formats import require_known_format
from earthadapt.sources.earth_engine import settings
from earthadapt.sources.earth_engine.settings import PIXEL_METRES, EarthEngineSettings
from earthadapt.tiles.geography import transformer_from_wgs84

FORMAT, FORMAT_VERSION = "Earth Engine tile", 1
TILES = settings.FOLDER / "tiles"
REQUESTS_PER_TILE = 2
VALUES = "values"  # the array in an extra layer's file, which does not hold the layer's name
DECIMALS = 7  # a centimetre, so that rounding in a reprojection asks for no new tile


class PixelGrid(NamedTuple):
    """The square grid of 10 m pixels that all of a tile's layers share."""

    crs: str
    left: float
    top: float
    size: int

    @classmethod
    def snapped_to_scene(
        cls, lon: float, lat: float, size: int, crs: str, scene_transform: Sequence[float]
    ) -> Self:
        """Centre a grid on the scene's nearest pixel corner, so that 10 m bands stay exact."""
        x, y = transformer_from_wgs84(crs).transform(lon, lat)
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
        return transformer_from_wgs84(self.crs).transform(x, y, direction="INVERSE")

    def as_request(self) -> dict[str, Any]:
        """Return the `grid` argument of `ee.data.computePixels`."""
        names = ("scaleX", "shearX", "translateX", "shearY", "scaleY", "translateY")
        return {
            "crsCode": self.crs,
            "dimensions": {"width": self.size, "height": self.size},
            "affineTransform": dict(zip(names, self.transform, strict=True)),
        }

    def rasterise(self, lon: np.ndarray, lat: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return the mean of the points' values in each pixel, or NaN, with shape (y, x)."""
        x, y = transformer_from_wgs84(self.crs).transform(lon.tolist(), lat.tolist())
        edges = PIXEL_METRES * np.arange(self.size + 1)
        offsets = self.top - np.array(y), np.array(x) - self.left
        sums = np.histogram2d(*offsets, edges, weights=values)[0]
        counts = np.histogram2d(*offsets, edges)[0]
        return sums / np.where(counts > 0, counts, np.nan)


@dataclass(frozen=True)
class TileHeader:
    """A tile file's metadata. If the tile was dropped, only `dropped` is set."""

    dropped: tuple[str, str] | None = None  # the cause, and its detail
    grid: PixelGrid | None = None
    date: str = ""
    scene: str = ""
    biome: str = ""
    ecoregion: str = ""
    missing: dict[str, str] = field(default_factory=dict)  # the reason, by missing modality


@dataclass(frozen=True)
class TileRequest:
    """A tile to fetch: its centre, and the date windows in which its scenes are sought."""

    lon: float
    lat: float
    windows: tuple[settings.Window, ...]
    source: EarthEngineSettings

    @classmethod
    def at(
        cls, lon: float, lat: float, source: EarthEngineSettings, shots: np.ndarray | None = None
    ) -> Self:
        """Request a tile in the source's months, the `shots`' leaf season or the growing season."""
        windows = settings.month_windows(source.year, source.months)
        if not windows and shots is not None:
            seasons = set(shots[["leaf_on", "leaf_off"]].tolist())
            windows = settings.leaf_windows(source.year, seasons)
        growing_season = settings.NORTHERN_SEASON if lat >= 0 else settings.SOUTHERN_SEASON
        windows = windows or settings.month_windows(source.year, growing_season)
        return cls(round(float(lon), DECIMALS), round(float(lat), DECIMALS), windows, source)

    @cached_property
    def path(self) -> Path:
        """The file of the paper's modalities."""
        assets = self.source.assets.model_dump(exclude={"gedi", "gedi_index"})
        revision = revision_of(settings.FETCH_TILES)
        return _path_of([revision, self.lon, self.lat, self.windows, self.source.tile_size, assets])

    def layer_path(self, layer: settings.CatalogueLayer) -> Path:
        """Return the file of one of the study's extra layers at this tile."""
        window = layer.window(self.source.year)
        return _path_of([self.path.name, layer.asset, layer.bands, layer.reducer, window])

    @cached_property
    def paths(self) -> list[Path]:
        """`path`, and one file for each extra layer."""
        return [self.path, *map(self.layer_path, self.source.layers.values())]

    @property
    def is_fetched(self) -> bool:
        return all(path.exists() for path in self.paths)

    @property
    def requests_left(self) -> int:
        """About how many requests its missing files will take."""
        missing_layers = sum(not path.exists() for path in self.paths[1:])
        return missing_layers + (0 if self.path.exists() else REQUESTS_PER_TILE)

    def read(self, with_values: bool = True) -> tuple[TileHeader, dict[str, np.ndarray]]:
        """Return the tile's header, and its values by modality, extra layers included."""
        header, values = read_tile(self.path, with_values)
        for name, layer in self.source.layers.items():
            layer_header, arrays = read_tile(self.layer_path(layer), with_values)
            if layer_header.missing:
                header.missing[name] = layer_header.missing[VALUES]
            if (bands := arrays.get(VALUES)) is not None:
                values[name] = class_indices(bands[0], layer.classes) if layer.classes else bands
        return header, values


def class_indices(pixels: np.ndarray, codes: Iterable[int]) -> np.ndarray:
    """Return the index of each pixel's value among the sorted `codes`, or NaN if it is not one."""
    sorted_codes = np.array(sorted(codes))
    indices = np.searchsorted(sorted_codes[:-1], pixels)
    return np.where(sorted_codes[indices] == pixels, indices, np.nan).astype(np.float32)


def tile_requests(points: Points, source: EarthEngineSettings) -> list[TileRequest]:
    """Return the request of each point's tile, in the points' order."""
    return [
        TileRequest.at(points.lon[row], points.lat[row], source, points.shots_of(row))
        for row in range(len(points))
    ]


def write_tile(path: Path, header: TileHeader, values: Mapping[str, np.ndarray]) -> None:
    """Write an .npz archive compressed with zstd. zlib would take most of a tile's time."""
    text = json.dumps({"format": FORMAT, "format_version": FORMAT_VERSION, **asdict(header)})
    planes: dict[str, Any] = {name: _shuffle_bytes(array) for name, array in values.items()}
    archive = BytesIO()
    np.savez(archive, allow_pickle=False, header=np.bytes_(text), **planes)
    with atomic_write(path) as partial:
        partial.write_bytes(zstandard.compress(archive.getbuffer(), level=1))


def read_tile(path: Path, with_values: bool = True) -> tuple[TileHeader, dict[str, np.ndarray]]:
    """Return one file's header, and its float32 arrays by name."""
    try:
        with np.load(BytesIO(zstandard.decompress(path.read_bytes())), allow_pickle=False) as npz:
            fields = json.loads(npz["header"].item())
            names = [name for name in npz if with_values and name != "header"]
            values = {name: _unshuffle_bytes(npz[name]) for name in names}
    except FileNotFoundError as error:
        raise UserError(f"{path} has gone. Run again, which fetches it.") from error
    except (OSError, ValueError, KeyError, EOFError, BadZipFile, zstandard.ZstdError) as error:
        raise UserError(f"{path}: damaged ({error}). Delete it and run again.") from error
    del fields["format"]
    require_known_format(path, FORMAT, fields.pop("format_version"), FORMAT_VERSION)
    grid = fields.pop("grid")
    return TileHeader(grid=PixelGrid(*grid) if grid else None, **fields), values


def _path_of(request: list[Any]) -> Path:
    digest = hashlib.sha256(json.dumps(request, default=str).encode()).hexdigest()
    return TILES / digest[:2] / f"{digest[2:24]}.zst"


def _shuffle_bytes(values: np.ndarray) -> np.ndarray:
    """Return the first byte of every float32, then the second, and so on: it compresses better."""
    words = np.asarray(values, "<f4").view("<u4")
    return np.stack([(words >> shift).astype(np.uint8) for shift in (0, 8, 16, 24)])


def _unshuffle_bytes(planes: np.ndarray) -> np.ndarray:
    return np.moveaxis(planes, 0, -1).copy().view("<f4")[..., 0]
