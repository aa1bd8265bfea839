"""A made-up table of plots with covariates, and miniatures of the published field data."""

import json
from pathlib import Path

import numpy as np
import pandas as pd

from earthadapt.sources.table.settings import CROPLAND_FILES
from earthadapt.study.loading import load_grid
from earthadapt.study.plan import Plan

MODALITIES = {
    "optical": {"columns": ["red", "nir"], "steps": 2},
    "weather": {"columns": "rain"},
    "soil": {"columns": "soil", "categorical": True},
}
HALF_YEAR_COLUMNS = (
    "blue green red nir swir_1 swir_2 red_edge_1 red_edge_2 red_edge_3 bcdev edev sdev NDVI LAI "
    "MNDWI rain"
)


def write_rows(places=45):
    """rows.csv, with two rows at each place. The yield follows rain, which no band shows."""
    generator = np.random.default_rng(0)
    lon, lat = np.repeat(generator.uniform([0, 40], [30, 55], (places, 2)).round(4), 2, axis=0).T
    rain, green, *noise = generator.normal(size=(6, 2 * places)).round(3)
    rows = pd.DataFrame(
        {
            "plot name": [f"P{number}" for number in range(2 * places)],
            "lon": lon,
            "lat": lat,
            "zone": [f"zone {1 + int(east // 10)}" for east in lon],
            "red_1": noise[0],
            "nir_1": green,
            "red_2": noise[1],
            "nir_2": noise[2],
            "rain": np.where(np.arange(2 * places) % 20 == 7, np.nan, 500 + 100 * rain).round(1),
            "soil": np.where(noise[3] > 0, "sandy loam", "clay"),
            "yield": (5 + green + rain).round(3),
        }
    )
    rows.to_csv("rows.csv", index=False)
    return rows


def write_table_study(points=None, modalities=None, **changes):
    study = {
        "sources": {"rows": {"kind": "table", "modalities": MODALITIES | (modalities or {})}},
        "tasks": {
            "crop": {
                "source": "rows",
                "points": {"file": "rows.csv", "value": "yield"} | (points or {}),
            }
        },
        "encoders": {"mlp": {"kind": "mlp", "inputs": "optical", "widths": [16]}},
        "methods": ["jt"],
        "budgets": [100],
        "seeds": [1],
        "training": {"epochs": 3, "warmup_epochs": 1, "peak_rate": 0.03, "batch_size": 16},
        "bootstrap": {"resamples": 100},
    }
    Path("table.yaml").write_text(json.dumps(study | changes))
    return Plan(load_grid({"study": "table.yaml"}))


def write_field_files(count=18):
    generator = np.random.default_rng(0)
    arrays = {
        "s1_s2_era5_srtm": generator.uniform(1, 3000, (count, 3, 18)),
        "dynamic_world": generator.integers(9, size=(count, 3), dtype=np.uint8),
        "month": generator.integers(12, size=(count, 3)),
        "latlon": np.c_[np.linspace(32, 48, count), np.linspace(-122, -97, count)],
        "site": np.array([f"Creek {number}, WY" for number in range(count)]),
        "target": generator.uniform(40, 200, count),
    }
    for folder in ("fuel", "crops"):
        Path(folder).mkdir()
    for name, values in arrays.items():
        np.save(f"fuel/{name}.npy", values)
    names = [
        "Class",
        *(f"{n}_S{half}" for half in (1, 2) for n in HALF_YEAR_COLUMNS.split()),
        "slope",
    ]
    values = generator.uniform(0.1, 1, (len(CROPLAND_FILES), 4, len(names)))
    values[..., 0] = values[..., 0] > 0.5
    for region, own in zip(CROPLAND_FILES, values, strict=True):
        np.savetxt(f"crops/{region}.txt", own, fmt="%4f", header=" ".join(names))
    return arrays, pd.DataFrame(values.reshape(-1, len(names)), columns=names)


def field_plan(fuel, crops, rows_a_region=400):
    tasks = {
        "fuel_moisture": {"points": {"folder": str(fuel)}},
        "cropland": {"points": {"folder": str(crops), "rows_a_region": rows_a_region}},
    }
    return Plan(load_grid({"study": "field", "tasks": tasks}))
