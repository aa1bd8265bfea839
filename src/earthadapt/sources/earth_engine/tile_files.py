"""One file for each tile that was asked for, named by its request.

Tasks and studies therefore share tiles, and an edit to a table fetches only its new points.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from io import BytesIO
from pathlib import Path
from typing import Any, Self
from zipfile import BadZipFile

import numpy as np
import zstandard

from earthadapt.keys.revisions import revision_of
from earthadapt.labels.point_set import Points
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import atomic_write
from earthadapt.runtime.formats import require_known_format
from earthadapt.sources.earth_engine import settings
from earthadapt.sources.earth_engine.grids import PixelGrid
from earthadapt.sources.earth_engine.settings import (
    FETCH_TILES,
    FOLDER,
    CatalogueLayer,
    EarthEngineSettings,
)

FORMAT, FORMAT_VERSION = "Earth Engine tile", 1
TILES = FOLDER / "tiles"
REQUESTS_PER_TILE = 2
VALUES = "values"  # of a further layer, whose name is no part of its file
DECIMALS = 7  # a centimetre, so that rounding in a reprojection asks for no new tile


@dataclass(frozen=True)
class TileRequest:
    lon: float
    lat: float
    windows: tuple[settings.Window, ...]
    source: EarthEngineSettings

    @classmethod
    def at(
        cls, lon: float, lat: float, source: EarthEngineSettings, shots: np.ndarray | None = None
    ) -> Self:
        windows = settings.in_months(source.year, source.months)
        if not windows and shots is not None:
            windows = settings.in_leaf(source.year, set(shots[["leaf_on", "leaf_off"]].tolist()))
        windows = windows or settings.growing_season(source.year, lat)
        return cls(round(float(lon), DECIMALS), round(float(lat), DECIMALS), windows, source)

    @cached_property
    def path(self) -> Path:
        assets = self.source.assets.model_dump(exclude={"gedi", "gedi_index"})
        recipe = revision_of(FETCH_TILES)
        return _file_of([recipe, self.lon, self.lat, self.windows, self.source.tile_size, assets])

    def path_of(self, layer: CatalogueLayer) -> Path:
        window = layer.window(self.source.year)
        return _file_of([self.path.name, layer.asset, layer.bands, layer.reducer, window])

    @cached_property
    def paths(self) -> list[Path]:
        """The file of the paper's modalities, and one for each further layer."""
        return [self.path, *map(self.path_of, self.source.layers.values())]

    @property
    def is_fetched(self) -> bool:
        return all(path.exists() for path in self.paths)

    @property
    def requests_left(self) -> int:
        tile, *further = (not path.exists() for path in self.paths)
        return REQUESTS_PER_TILE * tile + sum(further)

    def read(self, with_values: bool = True) -> tuple["TileNote", dict[str, np.ndarray]]:
        """Return the tile with its further layers, as the store holds them."""
        note, values = read_tile(self.path, with_values)
        for name, layer in self.source.layers.items():
            own, fetched = read_tile(self.path_of(layer), with_values)
            if own.missing:
                note.missing[name] = own.missing[VALUES]
            if VALUES in fetched:
                values[name] = (
                    in_classes(fetched[VALUES][0], layer.classes)
                    if layer.classes
                    else fetched[VALUES]
                )
        return note, values


def _file_of(request: list[Any]) -> Path:
    digest = hashlib.sha256(json.dumps(request, default=str).encode()).hexdigest()
    return TILES / digest[:2] / f"{digest[2:24]}.zst"


def in_classes(values: np.ndarray, listed: Iterable[int]) -> np.ndarray:
    """Return each pixel's place among the sorted codes, and NaN for any other code."""
    codes = np.array(sorted(listed))
    places = np.searchsorted(codes[:-1], values)
    return np.where(codes[places] == values, places, np.nan).astype(np.float32)


def requests_for(points: Points, source: EarthEngineSettings) -> list[TileRequest]:
    return [
        TileRequest.at(points.lon[row], points.lat[row], source, points.shots_of(row))
        for row in range(len(points))
    ]


@dataclass(frozen=True)
class TileNote:
    """All that a tile's file says, besides its values."""

    dropped: tuple[str, str] | None = None  # the cause and its detail; there is nothing else then
    grid: PixelGrid | None = None
    date: str = ""
    scene: str = ""
    biome: str = ""
    ecoregion: str = ""
    missing: dict[str, str] = field(default_factory=dict)  # modalities, each with the reason


def write_tile(path: Path, note: TileNote, values: Mapping[str, np.ndarray]) -> None:
    """Write a NumPy archive under zstd. With zlib, packing would be most of a tile's work."""
    header = json.dumps({"format": FORMAT, "format_version": FORMAT_VERSION, **asdict(note)})
    planes: dict[str, Any] = {name: _as_planes(each) for name, each in values.items()}
    archive = BytesIO()
    np.savez(archive, allow_pickle=False, header=np.bytes_(header), **planes)
    with atomic_write(path) as partial:
        partial.write_bytes(zstandard.compress(archive.getbuffer(), level=1))


def read_tile(path: Path, with_values: bool = True) -> tuple[TileNote, dict[str, np.ndarray]]:
    try:
        unpacked = BytesIO(zstandard.decompress(path.read_bytes()))
        with np.load(unpacked, allow_pickle=False) as archive:
            header = json.loads(archive["header"].item())
            names = [name for name in archive if with_values and name != "header"]
            values = {name: _from_planes(archive[name]) for name in names}
    except FileNotFoundError as error:
        raise UserError(f"{path} has gone. Run again, which fetches it.") from error
    except (OSError, ValueError, KeyError, EOFError, BadZipFile, zstandard.ZstdError) as error:
        raise UserError(f"{path}: damaged ({error}). Delete it and run again.") from error
    del header["format"]
    require_known_format(path, FORMAT, header.pop("format_version"), FORMAT_VERSION)
    return TileNote(**header | {"grid": header["grid"] and PixelGrid(*header["grid"])}), values


def _as_planes(values: np.ndarray) -> np.ndarray:
    """The first byte of every float, then the second, and so on, which packs better."""
    words = np.asarray(values, "<f4").view("<u4")
    return np.stack([(words >> shift).astype(np.uint8) for shift in (0, 8, 16, 24)])


def _from_planes(planes: np.ndarray) -> np.ndarray:
    return np.moveaxis(planes, 0, -1).copy().view("<f4")[..., 0]
