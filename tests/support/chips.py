"""Made-up chips in every format, and a miniature of EuroSAT in the layout of its repositories."""

import hashlib
import json
import warnings
import zipfile
from io import BytesIO
from pathlib import Path

import numpy as np
import pandas as pd
import PIL.Image
import rasterio
from affine import Affine

from earthadapt.sources.chips import source
from earthadapt.study.loading import load_grid
from earthadapt.study.plan import Plan

SIZE = 8
CLASSES = ("crop", "forest")
VARIABLES = [
    "elevation_m", "humidity_pct", "ndvi", "night_lights", "pop_density", "slope_deg",
    "soil_moisture", "temperature_c",
]  # fmt: skip


def write_chip(path, values, place=None, names=None, **profile):
    """Save (bands, y, x) in the format of the path's ending. `place` is a corner in UTM zone 33."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, values)
        return path
    if place:
        profile |= {"crs": "EPSG:32633", "transform": Affine(10, 0, place[0], 0, -10, place[1])}
    driver = "PNG" if path.suffix == ".png" else "GTiff"
    with (
        warnings.catch_warnings(action="ignore"),
        rasterio.open(
            path, "w", driver, *values.shape[::-1], dtype=values.dtype, **profile
        ) as file,
    ):
        file.write(values)
        if names:
            file.descriptions = names
    return path


def write_chips(pattern="chips/{label}/{number}.tif", count=20):
    """Write chips whose brightness tells their class. Return their index, and their pixels."""
    generator = np.random.default_rng(0)
    number = np.arange(count)
    pixels = (
        generator.integers(100, size=(count, 3, SIZE, SIZE))
        + 150 * (number % 2)[:, None, None, None]
    )
    pixels = pixels.astype(np.uint8)
    index = pd.DataFrame({"number": number, "label": np.resize(CLASSES, count)})
    index["split"] = np.where(number < 0.7 * count, "train", "test")
    index["path"] = [pattern.format(**row) for row in index.to_dict("records")]
    for path, values, step in zip(index["path"], pixels, number, strict=True):
        place = 400_000 + 9000 * step, 5_500_000 + 7000 * (step % 5)
        write_chip(path, values, place if path.endswith(".tif") else None)
    index["rain"] = 500.5 + 10 * number
    return index.drop(columns="number"), pixels


def write_chip_study(points, chips=None, **changes):
    source = {"kind": "chips", "tile_size": SIZE, "bands": ["red", "green", "blue"]}
    study = {
        "sources": {"chips": source | (chips or {})},
        "tasks": {"cover": {"source": "chips", "points": points}},
        "methods": ["mean"],
        "budgets": [100],
        "seeds": [1],
        "bootstrap": {"resamples": 100},
    }
    Path("study.yaml").write_text(json.dumps(study | changes))
    return Plan(load_grid({"study": "study.yaml"}))


def write_eurosat(monkeypatch, folder=Path("published"), top="EuroSAT-LULC-Dataset-b098/"):
    """Write 18 chips and their index files, and pin those. Return the rows, by chip."""
    generator = np.random.default_rng(0)
    names = [
        f"{name}/{name}_{number}.jpg" for name in ("Forest", "River") for number in range(1, 10)
    ]
    rows = pd.DataFrame(generator.uniform(1, 9, (len(names), 8)).round(3), names, VARIABLES)
    for column, name in zip(VARIABLES, names[2::3] * 2, strict=False):
        rows.loc[name, column] = rows[column].drop(name).mean()
    rows.insert(0, "image_path", "EuroSAT_MS/" + rows.index)
    rows.insert(1, "label", rows.index.str.partition("/").get_level_values(0))
    rows.insert(2, "latitude", np.linspace(45, 55, len(names)))
    rows.insert(3, "longitude", np.linspace(-3, 20, len(names)))
    folder.mkdir()
    checksums, lines = {}, []
    for start, name in enumerate(source.EUROSAT_CHECKSUMS):
        rows.iloc[start::3].to_csv(folder / name, index=False)
        checksums[name] = hashlib.sha256((folder / name).read_bytes()).hexdigest()
    with zipfile.ZipFile(folder / "any name.zip", "w") as archive:
        for number, name in reversed(list(enumerate(names, start=1))):
            content = BytesIO()
            PIL.Image.new("RGB", (SIZE, SIZE), (10 * number,) * 3).save(content, "JPEG")
            archive.writestr(f"{top}EuroSAT_RGB/{name}", content.getvalue())
            if number % 3 == 0:
                lines.insert(0, f"{hashlib.sha256(content.getvalue()).hexdigest()}  {name}\n")
    monkeypatch.setattr(source, "EUROSAT_CHECKSUMS", checksums)
    monkeypatch.setattr(
        source, "EUROSAT_DIGEST", hashlib.sha256("".join(lines).encode()).hexdigest()
    )
    return rows


def eurosat_plan(size=SIZE, **points):
    modalities = {
        "terrain": {"columns": ["elevation", "slope"]},
        "settlement": {"columns": ["log_night_lights", "log_population"]},
    }
    chips = {"tile_size": size, "resolution": 10, "modalities": modalities}
    return write_chip_study({"kind": "eurosat", **points}, chips)
