"""The source of a first study: its settings, its grid and the layer that the encoder sees."""

import os
import re
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from earthadapt.cli.own_data import FLAGS, described_layers, origin_in_utm
from earthadapt.cli.point_options import (
    LayerOptions,
    checked,
)
from earthadapt.sources.earth_engine.settings import PIXEL_METRES, EarthEngineSettings
from earthadapt.sources.rasters.settings import RasterSettings
from earthadapt.study.documents import find_study, names_a_path, read_documents
from earthadapt.tiles.settings import UTM, TileGrid

if TYPE_CHECKING:
    from earthadapt.sources.rasters.files import RasterFile

ATLAS, USUAL_SIZE = "atlas_layers", 32
Draft = tuple[dict[str, Any], TileGrid, str | None]


def over_the_atlas(size: int | None) -> Draft:
    (shipped,) = read_documents(find_study(ATLAS, Path(), "init"), names_a_path)
    own = {"tile_size": size} if size else {}
    grid = checked(TileGrid, shipped.content["sources"]["atlas"]["grid"] | own, **FLAGS)
    source = {"grid": own} if own else {}
    description = "over the atlas: global layers at about 7 km a pixel."
    return {"extends": ATLAS, "description": description, "sources": {"atlas": source}}, grid, "rgb"


def over_earth_engine(year: int, size: int | None) -> Draft:
    source = {"kind": "earth_engine", "year": year, "remove_overlaps": False} | (
        {"tile_size": size} if size else {}
    )
    settings = checked(EarthEngineSettings, source, year="--earth-engine", **FLAGS)
    grid = TileGrid(crs=UTM, resolution=PIXEL_METRES, tile_size=settings.tile_size)
    return (
        {
            "description": f"over Earth Engine's layers of {year}.",
            "sources": {"earth_engine": source},
        },
        grid,
        "Sentinel2",
    )


def over_rasters(
    entries: list[str],
    options: LayerOptions,
    values: list[str],
    size: int | None,
    metres: float | None,
    folder: Path,
) -> Draft:
    """Draft a source whose tiles take the first continuous layer's pixels, unless those vary."""
    from earthadapt.sources.rasters.stack import open_files

    grid: dict[str, Any] = {"crs": UTM, "resolution": metres or 1, "tile_size": size or USUAL_SIZE}
    layers = described_layers(entries, options, values, grid)
    image = next((name for name, each in layers.items() if not each.get("categorical")), None)
    name = image or next(iter(layers))
    source = RasterSettings.model_validate({"grid": grid, "modalities": layers})
    with ExitStack() as opened:
        files = open_files(source.modalities[name].local_files, name, name, opened)
    grid |= {} if metres else _own_pixels(files)
    grid |= origin_in_utm(layers, grid) if grid["crs"] == UTM else {}
    for each in layers.values():
        moved = [seen_from(folder, Path(path)) for path in each["raster"]]
        each["raster"] = moved if len(moved) > 1 else moved[0]
    study = {
        "description": f"over {', '.join(layers)}.",
        "sources": {"local": {"grid": grid, "modalities": layers}},
    }
    return study, checked(TileGrid, grid, **FLAGS), image


def _own_pixels(files: list["RasterFile"]) -> dict[str, Any]:
    from earthadapt.sources.rasters.stack import Stack
    from earthadapt.tiles.geography import METRES_PER_EQUATORIAL_DEGREE

    by_pixel = sorted(files, key=lambda file: abs(file.transform.determinant))
    # Among bands the finest counts, and among the chips of a mosaic the usual one.
    finest = by_pixel[0 if len(Stack.of(files, None).parts) > 1 else len(files) // 2]
    across, shear, _, tilt, down, _ = finest.transform[:6]
    square = not (shear or tilt) and abs(across + down) < 1e-6 * across
    if square and len({file.crs.to_wkt() for file in files}) == 1:
        # A code that only resembles the CRS may have another datum.
        code = finest.crs.to_epsg(confidence_threshold=100)
        crs = f"EPSG:{code}" if code else finest.crs.to_wkt()
        return {"crs": crs, "resolution": across, "bounds": finest.bounds.tolist()}
    unit = (
        METRES_PER_EQUATORIAL_DEGREE
        if finest.crs.is_geographic
        else finest.crs.linear_units_factor[1]
    )
    return {"resolution": float(f"{unit * abs(finest.transform.determinant) ** 0.5:.2g}")}


def usable_name(text: str, otherwise: str) -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[:40]
    return name if name[:1].isalpha() else f"{otherwise}_{name}".rstrip("_")


def seen_from(folder: Path, path: Path) -> str:
    relative = Path(os.path.relpath(path, folder))
    return (path.absolute() if relative.parts[:2] == ("..", "..") else relative).as_posix()
