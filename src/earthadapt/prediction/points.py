"""Predicting at points: cut a tile around each, assess it, and write a CSV or GeoParquet table."""

from pathlib import Path
from tempfile import TemporaryDirectory
from warnings import catch_warnings

import numpy as np
import pandas as pd
import rasterio
from affine import Affine

from earthadapt.labels.point_set import Points
from earthadapt.labels.table import LabelTable, cell_texts
from earthadapt.prediction.model import CLASS, TRIAL_TILES, UNFAMILIAR, Cost, Model, log
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import atomic_write
from earthadapt.runtime.locations import SCRATCH
from earthadapt.runtime.text import escape_cell
from earthadapt.sources.extraction import TileExtractor
from earthadapt.sources.table.rows import RowExtractor
from earthadapt.tiles.memory import point_pixels
from earthadapt.tiles.settings import WGS84
from earthadapt.tiles.store import TileStore
from earthadapt.tiles.subset import Tiles
from earthadapt.tiles.summary import has_values

STORE_NAME = "tiles.nc"


def estimate_cost(model: Model, extractor: TileExtractor, points: Points) -> Cost:
    """Return the cost of these points, from a timed trial of predicting and of cutting tiles."""
    seconds = model.seconds_per_tile()
    seconds += extractor.seconds_per_tile(points.lon[:TRIAL_TILES], points.lat[:TRIAL_TILES])
    return Cost(len(points), 0, len(points) * seconds, extractor.requests(points.lon, points.lat))


def cut_tiles(
    model: Model, extractor: TileExtractor, points: Points, folder: Path
) -> tuple[Tiles, np.ndarray]:
    """Write a store in `folder`. Return its tiles, and the indices of the points that got one."""
    rows = extractor.cut(points.lon, points.lat, folder / STORE_NAME, points.days)
    if not len(rows):
        raise UserError(f"no point has a tile: {'; '.join(extractor.remarks())}.")
    tiles = Tiles(TileStore(folder / STORE_NAME), np.arange(len(rows)))
    if isinstance(extractor, RowExtractor):
        model.check_new_rows(tiles)
    return tiles, rows


def predict_points(
    model: Model, extractor: TileExtractor, points: Points, masks: Path | None = None
) -> pd.DataFrame:
    """Return a row for each point, with the model's outputs, or NaN where layers are missing.

    All points are predicted in one go, so that the batches are those that evaluation would make.
    With a folder for `masks`, each tile's pixels go there, and its row has their mean.
    """
    assessed = np.full((model.label.channels + 2, len(points)), np.nan)
    SCRATCH.mkdir(exist_ok=True)
    with TemporaryDirectory(dir=SCRATCH) as folder:
        all_tiles, rows = cut_tiles(model, extractor, points, Path(folder))
        store = TileStore(Path(folder, STORE_NAME))
        covered = model.coverage.at_points(all_tiles)
        if not covered.any():
            raise UserError(
                "no layer has a value at any of the points, or too few of them have. Check their "
                "positions, and give rasters that cover them with --layer."
            )
        usable = np.flatnonzero(covered if model.source.points_file else has_values(all_tiles))
        tiles = all_tiles.part(usable)
        predictions = None
        if masks:
            with TemporaryDirectory(dir=masks.parent, prefix=".") as staging:
                predictions = _write_masks(model, store, tiles, Path(staging, masks.name))
                Path(staging, masks.name).rename(masks)
            log.info(f"each chip's pixels are in {masks}/, under the number of its row")
        elif not (model.predictor.explain or model.correction):
            pixels = np.zeros((len(rows), 2), dtype=int)
            if model.label.per_pixel:
                lon, lat = points.lon[rows], points.lat[rows]
                pixels = point_pixels(lon, lat, *store.grids(), store.tile_size)
            predictions = _predict_at_pixels(model, tiles, pixels[usable])
        assessed[:, rows[usable]] = model.assess(tiles, predictions)
        assessed[:, rows[~covered]] = np.nan
    outputs = np.char.mod("%.10g", model.to_outputs(assessed)).astype(float)
    columns = dict(zip(model.output_names, outputs, strict=True))
    table = pd.DataFrame({"row": points.ids, "lon": points.lon, "lat": points.lat} | columns)
    if CLASS in columns:
        table[CLASS] = table[CLASS].map(dict(enumerate(model.label.bands)))
    log.info(
        f"{covered.sum():,} of {len(points):,} points have a prediction, and "
        f"{table[UNFAMILIAR].sum():,.0f} of those are on unfamiliar ground"
    )
    model.watch.require_unchanged()
    return table.astype({UNFAMILIAR: "Int8"})


def _predict_at_pixels(model: Model, tiles: Tiles, pixels: np.ndarray) -> np.ndarray:
    """Return (tiles, channels). A per-pixel model is read at each tile's (y, x) in `pixels`."""
    predictions = np.empty((len(tiles), model.label.channels))
    done = 0
    for indices, values in model.predictor.predict(tiles):
        if model.label.per_pixel:
            y, x = pixels[indices].T
            values = values[np.arange(len(indices)), :, y, x]
        predictions[indices] = values
        done += len(indices)
        model.job.progress(done, len(tiles), "point")
    return predictions


def _write_masks(model: Model, store: TileStore, tiles: Tiles, folder: Path) -> np.ndarray:
    """Write each chip's prediction as `<row>.tif`, and return the means, of (tiles, channels)."""
    means = np.empty((len(tiles), model.label.channels))
    systems, transforms = store.grids()
    ids, size = store.ids(), store.tile_size
    folder.mkdir()
    for indices, values in model.predictor.predict(tiles):
        means[indices] = values.mean(axis=(2, 3))
        if model.label.categorical:  # the classes are named by their codes in the training masks
            masks = np.array(model.label.bands, dtype=np.int32)[values.argmax(axis=1)]
        else:
            masks = values[:, 0].astype(np.float32)
        for row, mask in zip(tiles.rows[indices], masks, strict=True):
            profile = {"width": size, "height": size, "count": 1, "dtype": mask.dtype}
            if systems[row]:
                profile |= {"crs": systems[row], "transform": Affine(*transforms[row])}
            with (
                catch_warnings(action="ignore"),  # of a chip without a position
                rasterio.open(folder / f"{ids[row]}.tif", "w", "GTiff", **profile) as file,
            ):
                file.write(mask, 1)
    return means


def write_table(table: pd.DataFrame, out: Path) -> None:
    """Write a table of predictions as CSV or GeoParquet."""
    with atomic_write(out) as partial:
        if out.suffix.lower() == ".csv":
            columns = {
                escape_cell(str(name)): _escape_formulas(cells) for name, cells in table.items()
            }
            pd.DataFrame(columns).to_csv(partial, index=False, float_format="%.15g")
        else:
            import geopandas  # slow to import

            geometry = geopandas.points_from_xy(table["lon"], table["lat"], crs=WGS84)
            geopandas.GeoDataFrame(table, geometry=geometry).to_parquet(partial)


def append_input_columns(predictions: pd.DataFrame, table: LabelTable) -> pd.DataFrame:
    """Append the cells of the user's file. A name that is taken gets `_input` after it."""
    columns = dict(predictions.items())
    for name, cells in table.cells.loc[predictions["row"]].reset_index(drop=True).items():
        if not str(name) and (cell_texts(cells) == "").all():
            continue
        title = str(name) or "unnamed"
        while title.casefold() in ("geometry", *(str(taken).casefold() for taken in columns)):
            title += "_input"
        # A workbook's column may mix text with numbers, which Parquet refuses.
        is_mixed = cells.dtype == object and cells.dropna().map(type).nunique() > 1
        columns[title] = cells.map(str, na_action="ignore") if is_mixed else cells.infer_objects()
    return pd.DataFrame(columns)


def _escape_formulas(cells: pd.Series) -> pd.Series:
    if pd.api.types.is_numeric_dtype(cells):
        return cells
    return cells.map(lambda cell: escape_cell(cell) if isinstance(cell, str) else cell)
