"""Predicting at points, into a table."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from earthadapt.labels.point_set import Points
from earthadapt.prediction.model import CLASS, UNFAMILIAR, Model
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import replacing
from earthadapt.runtime.locations import SCRATCH
from earthadapt.runtime.text import as_cell
from earthadapt.sources.cutting import Cutter
from earthadapt.tiles.coverage import covered, has_values
from earthadapt.tiles.geography import from_degrees, is_geographic, near
from earthadapt.tiles.settings import WGS84
from earthadapt.tiles.store import TileStore
from earthadapt.tiles.subset import Tiles


def predict_points(model: Model, cutter: Cutter, points: Points) -> pd.DataFrame:
    """Predict all points in one go, so that the batches are those that evaluation would make."""
    predictions = np.full((model.label.channels, len(points)), np.nan)
    unfamiliar = np.zeros(len(points), dtype=bool)
    SCRATCH.mkdir(exist_ok=True)
    with TemporaryDirectory(dir=SCRATCH) as folder:
        rows = cutter.cut(points.lon, points.lat, Path(folder, "tiles.nc"))
        if not len(rows):
            raise UserError(f"no point has a tile: {'; '.join(cutter.remarks())}.")
        store = TileStore(Path(folder, "tiles.nc"))
        usable = np.flatnonzero(has_values(Tiles(store, np.arange(len(rows)))))
        if not len(usable):
            raise UserError(
                "no layer has a value at any of the points. Check their positions, and give "
                "rasters that cover them with --layer."
            )
        tiles, done = Tiles(store, usable), 0
        own_pixels = _pixels_under(store, points.only(rows))[usable]
        for positions, values in model.predictor.predict(tiles):
            if model.label.per_pixel:
                y, x = own_pixels[positions].T
                values = values[np.arange(len(positions)), :, y, x]
            predictions[:, rows[usable][positions]] = values.T
            model.job.progress(done := done + len(positions), len(tiles), "point")
        unfamiliar[rows[usable]] = model.familiarity.unfamiliar(tiles)
        bare = [not covered(tiles, position)[y, x] for position, (y, x) in enumerate(own_pixels)]
        predictions[:, rows[usable][bare]] = np.nan
    predicted = ~np.isnan(predictions[0])
    columns = dict(zip(model.names, model.outputs(predictions, unfamiliar), strict=True))
    table = pd.DataFrame({"row": points.ids, "lon": points.lon, "lat": points.lat} | columns)
    if CLASS in columns:
        table[CLASS] = table[CLASS].map(dict(enumerate(model.label.bands)))
    model.job.say(
        f"{predicted.sum():,} of {len(points):,} points have a prediction, and "
        f"{unfamiliar[predicted].sum():,} of those are on unfamiliar ground"
    )
    return table.astype({UNFAMILIAR: "Int8"})


def write_table(table: pd.DataFrame, out: Path) -> None:
    with replacing(out) as partial:
        if out.suffix.lower() == ".csv":
            names = {CLASS: table[CLASS].map(as_cell, na_action="ignore")} if CLASS in table else {}
            table.assign(**names).to_csv(partial, index=False, float_format="%.10g")
            return
        import geopandas  # slow to import

        places = geopandas.points_from_xy(table["lon"], table["lat"], crs=WGS84)
        geopandas.GeoDataFrame(table, geometry=places).to_parquet(partial)


def _pixels_under(store: TileStore, points: Points) -> np.ndarray:
    """(tiles, 2): the row and column in which each tile's point lies."""
    crs_of_tile, transforms = store.grids()
    x, y = np.zeros((2, len(points)))
    for crs in set(crs_of_tile):
        here = crs_of_tile == crs
        x[here], y[here] = from_degrees(crs).transform(
            points.lon[here].tolist(), points.lat[here].tolist()
        )
        if is_geographic(crs):
            x[here] = near(x[here], transforms[here, 2])
    places = [(y - transforms[:, 5]) / transforms[:, 4], (x - transforms[:, 2]) / transforms[:, 0]]
    return np.floor(np.round(places, 6)).astype(int).clip(0, store.tile_size - 1).T
