"""The jobs that read the published sets of field labels, fuel moisture and cropland.

Each set's files become a `LabelTable`, which is then treated like a user's own file.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from earthadapt.labels.reader import read_points
from earthadapt.labels.table import LabelTable
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.job import Job
from earthadapt.sources.table.rows import write_training_rows
from earthadapt.sources.table.settings import FIELD_DATA, PublishedRows, TableSettings

FUEL_MOISTURE_BANDS = (
    "VV", "VH", "B2", "B3", "B4", "B5", "B6", "B7", "B8", "B8A", "B9", "B11", "B12",
    "temperature", "precipitation", "elevation", "slope", "NDVI",
)  # fmt: skip
FUEL_MOISTURE_REGIONS = {"west": -180, "middle": -114, "east": -104}  # by their western edge
CROPLAND_BANDS = {
    "blue": "B2", "green": "B3", "red": "B4", "red_edge_1": "B5", "red_edge_2": "B6",
    "red_edge_3": "B7", "nir": "B8", "swir_1": "B11", "swir_2": "B12",
}  # fmt: skip
FULL_REFLECTANCE = 10_000
SAMPLING_SEED = 0
Files = Mapping[str, Path]


def make_points(job: Job, rows: PublishedRows) -> None:
    """Write the labels and positions of a published set as points."""
    read_points(rows.reading, _read_published(rows, job.inputs)).finish(job, rows.kind)


def make_store(job: Job, source: TableSettings, rows: PublishedRows) -> None:
    """Write the columns of a published set as a tile store."""
    write_training_rows(job, source, rows.reading, _read_published(rows, job.inputs))


def _read_published(rows: PublishedRows, inputs: Files) -> LabelTable:
    files = {name: inputs[name] for name in rows.data.checksums}
    try:
        cells = _read_cropland(files) if rows.kind == "cropland" else _read_fuel_moisture(files)
    except (ValueError, KeyError, IndexError, EOFError) as error:
        folder = next(iter(files.values())).parent
        raise UserError(
            f"{folder}: the files of {rows.kind} are not as published ({error}). Fetch them again."
        ) from error
    cells.index = pd.RangeIndex(1, len(cells) + 1)
    if rows.rows_a_region:
        shuffled = cells.iloc[np.random.default_rng(SAMPLING_SEED).permutation(len(cells))]
        cells = shuffled.groupby("region").head(rows.rows_a_region).sort_index()
    return LabelTable(Path(rows.kind), cells)


def _read_fuel_moisture(files: Files) -> pd.DataFrame:
    arrays = {name: np.load(file, allow_pickle=False) for name, file in files.items()}
    lat, lon = arrays["latlon"].T
    region = np.digitize(lon, list(FUEL_MOISTURE_REGIONS.values())) - 1
    columns = {
        "lon": lon,
        "lat": lat,
        "site": arrays["site"],
        "region": np.array(list(FUEL_MOISTURE_REGIONS))[region],
        "fuel_moisture": arrays["target"],
    }
    for step, bands in enumerate(arrays["s1_s2_era5_srtm"].transpose(1, 2, 0)):
        step_columns = dict(zip(FUEL_MOISTURE_BANDS, bands, strict=True)) | {
            "month": arrays["month"][:, step] + 1,
            "dynamic_world": arrays["dynamic_world"][:, step],
        }
        columns |= {f"{name}_{step + 1}": values for name, values in step_columns.items()}
    return pd.DataFrame(columns)


def _read_cropland(files: Files) -> pd.DataFrame:
    """Join the regions' files. Their suffixes _S1 and _S2 are halves of a year, not satellites."""
    parts = []
    for region, file in files.items():
        names = pd.read_csv(file, sep=" ", nrows=0).columns.drop("#")
        parts.append(pd.read_csv(file, sep=" ", skiprows=1, names=names).assign(region=region))
    cells = pd.concat(parts, ignore_index=True)
    cells = cells.drop_duplicates(cells.columns.drop("region"))
    cells.columns = cells.columns.str.replace(r"_S(\d)$", r"_\1", regex=True)
    for name, band in CROPLAND_BANDS.items():
        for half in (1, 2):
            cells[f"{band}_{half}"] = FULL_REFLECTANCE * cells.pop(f"{name}_{half}")
    return cells.assign(cover=np.where(cells.pop("Class") == 1, *FIELD_DATA["cropland"].classes))
