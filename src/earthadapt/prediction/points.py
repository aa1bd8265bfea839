"""Predicting at points, into a table."""

from collections.abc import Collection
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from earthadapt.labels.point_set import Points
from earthadapt.labels.table import LabelTable, texts
from earthadapt.prediction.model import CLASS, UNFAMILIAR, Model
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import atomic_write
from earthadapt.runtime.locations import SCRATCH
from earthadapt.runtime.text import as_cell
from earthadapt.sources.extraction import TileExtractor
from earthadapt.tiles.memory import pixels_under
from earthadapt.tiles.settings import WGS84
from earthadapt.tiles.store import TileStore
from earthadapt.tiles.subset import Tiles
from earthadapt.tiles.summary import has_values


def predict_points(
    model: Model, cutter: TileExtractor, points: Points, as_given: Collection[str] = ()
) -> pd.DataFrame:
    """Predict all points in one go, so that the batches are those that evaluation would make."""
    assessed = np.full((model.label.channels + 2, len(points)), np.nan)
    SCRATCH.mkdir(exist_ok=True)
    with TemporaryDirectory(dir=SCRATCH) as folder:
        rows = cutter.cut(points.lon, points.lat, Path(folder, "tiles.nc"), points.days)
        if not len(rows):
            raise UserError(f"no point has a tile: {'; '.join(cutter.remarks())}.")
        store = TileStore(Path(folder, "tiles.nc"))
        every = Tiles(store, np.arange(len(rows)))
        if not cutter.bands:  # a table brings new values for every modality
            model.schema.require_in_range(every, set(model.source.modalities) - set(as_given))
        covered = model.coverage.at_points(every)
        if not covered.any():
            raise UserError(
                "no layer has a value at any of the points, or too few of them have. Check their "
                "positions, and give rasters that cover them with --layer."
            )
        usable = np.flatnonzero(covered if model.source.own_file else has_values(every))
        tiles, predictions = every.part(usable), None
        if not model.predictor.explain:
            own_pixels = np.zeros((len(rows), 2), dtype=int)
            if model.label.per_pixel:
                places = points.lon[rows], points.lat[rows]
                own_pixels = pixels_under(*places, *store.grids(), store.tile_size)
            predictions = _predictions_at(own_pixels[usable], model, tiles)
        assessed[:, rows[usable]] = model.assess(tiles, predictions)
        assessed[:, rows[~covered]] = np.nan
    outputs = np.char.mod("%.10g", model.outputs(assessed)).astype(float)
    columns = dict(zip(model.names, outputs, strict=True))
    table = pd.DataFrame({"row": points.ids, "lon": points.lon, "lat": points.lat} | columns)
    if CLASS in columns:
        table[CLASS] = table[CLASS].map(dict(enumerate(model.label.bands)))
    model.job.log.info(
        f"{covered.sum():,} of {len(points):,} points have a prediction, and "
        f"{table[UNFAMILIAR].sum():,.0f} of those are on unfamiliar ground"
    )
    return table.astype({UNFAMILIAR: "Int8"})


def with_own_columns(predicted: pd.DataFrame, table: LabelTable) -> pd.DataFrame:
    """Append the cells of the user's file. A name that is taken gets `_input` after it."""
    columns = dict(predicted.items())
    for name, cells in table.cells.loc[predicted["row"]].reset_index(drop=True).items():
        if not str(name) and (texts(cells) == "").all():
            continue
        title = str(name) or "unnamed"
        while title.casefold() in ("geometry", *map(str.casefold, map(str, columns))):
            title += "_input"
        # A workbook's column may mix text with numbers, which Parquet refuses.
        is_mixed = cells.dtype == object and cells.dropna().map(type).nunique() > 1
        columns[title] = cells.map(str, na_action="ignore") if is_mixed else cells.infer_objects()
    return pd.DataFrame(columns)


def write_table(table: pd.DataFrame, out: Path) -> None:
    with atomic_write(out) as partial:
        if out.suffix.lower() == ".csv":
            cells = {as_cell(str(name)): _for_a_spreadsheet(each) for name, each in table.items()}
            pd.DataFrame(cells).to_csv(partial, index=False, float_format="%.15g")
            return
        import geopandas  # slow to import

        places = geopandas.points_from_xy(table["lon"], table["lat"], crs=WGS84)
        geopandas.GeoDataFrame(table, geometry=places).to_parquet(partial)


def _for_a_spreadsheet(cells: pd.Series) -> pd.Series:
    if pd.api.types.is_numeric_dtype(cells):
        return cells
    return cells.map(lambda cell: as_cell(cell) if isinstance(cell, str) else cell)


def _predictions_at(own_pixels: np.ndarray, model: Model, tiles: Tiles) -> np.ndarray:
    """Return (tiles, outputs). Of a predicted map, the pixel under the point counts."""
    predictions, done = np.empty((len(tiles), model.label.channels)), 0
    for positions, values in model.predictor.predict(tiles):
        if model.label.per_pixel:
            y, x = own_pixels[positions].T
            values = values[np.arange(len(positions)), :, y, x]
        predictions[positions] = values
        model.job.progress(done := done + len(positions), len(tiles), "point")
    return predictions
