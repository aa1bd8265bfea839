"""Made-up files in the layout of MMEarth-Bench's release, written from its description."""

import json

import h5py
import numpy as np

TASKS = ("biomass", "soil_nitrogen", "soil_organic_carbon", "soil_pH", "species")
RASTERS = {  # bands, no-data, and the range of values
    "Sentinel2": (12, 65535, 300, 3000),
    "Sentinel1": (8, -9999, -22, -6),
    "ASTER_GDEM": (2, -9999, 0, 900),
    "ETH_GCH": (2, 255, 0, 30),
    "DynamicWorld": (1, 9, 0, 8),
    "ESA_WorldCover": (1, 11, 0, 10),
    "MSK_CLDPRB": (1, 65535, 0, 5),
    "S2CLOUDLESS": (1, 65535, 0, 5),
    "SCL": (1, 0, 4, 6),
}
NO_DATA = {name: row[1] for name, row in RASTERS.items()}
NO_DATA |= {"precipitation": -9999, "temperature": -9999, "biome": 14, "ecoregion": 846}
MEASURED = ("Sentinel2", "Sentinel1", "ASTER_GDEM", "ETH_GCH", "precipitation", "temperature")
SPECIES = [f"Genus species{number}" for number in range(100)]


def write_release(folder, tasks=TASKS, count=16, size=128, **storage):
    """The last quarter of the tiles lies in Africa."""
    for task in tasks:
        (folder / task).mkdir(parents=True, exist_ok=True)
        arrays = made_up_arrays(task, count, size)
        write_arrays(folder / task / f"{task}.h5", arrays, **storage)
        (folder / task / f"{task}_split_data.json").write_text(json.dumps(split_data(arrays)))
    if "species" in tasks:
        numbers = {name: SPECIES.index(name) for name in sorted(SPECIES)}
        (folder / "species/species_labels.json").write_text(json.dumps(numbers))
    (folder / "no_data_values.json").write_text(json.dumps(NO_DATA))
    return folder


def write_arrays(path, arrays, level=1, chunks=None):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            text = {"dtype": h5py.string_dtype()} if values.dtype == object else {}
            shape = chunks(values) if chunks and values.ndim > 2 else True
            file.create_dataset(
                name, data=values, compression="gzip", compression_opts=level, chunks=shape, **text
            )


def made_up_arrays(task, count, size):
    generator = np.random.default_rng(TASKS.index(task))
    raster_type = np.float64 if task == "biomass" else np.float32
    level = generator.uniform(0.1, 0.9, count)
    phase = generator.uniform(0, 6, (count, 1, 1))
    row, column = np.indices((size, size)) * 8 / size
    relief = level[:, None, None] + 0.1 * np.sin(row + phase) * np.cos(column - phase)
    arrays = {}
    for name, (bands, no_data, low, high) in RASTERS.items():
        values = low + (high - low) * relief[:, None] * np.linspace(1, 0.6, bands)[:, None, None]
        values = values if name in ("Sentinel1", "ASTER_GDEM") else values.round()
        values[1, :, :5, :7] = no_data
        arrays[name] = values.astype(raster_type)
    arrays["Sentinel1"][:, [2, 3, 6, 7]] = -9999  # no HH or HV anywhere, so null statistics
    arrays["Sentinel1"][::2, :2] = arrays["Sentinel1"][3] = -9999
    arrays["ETH_GCH"][2] = 255

    in_africa = np.arange(count) >= count - count // 4
    lon = np.where(in_africa, generator.uniform(12, 35, count), generator.uniform(-110, 120, count))
    lat = np.where(in_africa, generator.uniform(-25, 12, count), generator.uniform(42, 60, count))
    month = generator.integers(1, 13, count)
    east, north = np.radians([lon, lat])
    arrays |= {
        "precipitation": level[:, None] * [0.1, 0.12, 1.3],
        "temperature": 270 + 30 * level[:, None] + np.tile([6.1, 0.1, -6.1], 3),
        "geolocation_encoding": np.stack(
            [np.cos(east), np.sin(east), np.cos(north), np.sin(north)], 1
        ),
        "month_encoding": np.stack([np.cos(np.pi * month / 6), np.sin(np.pi * month / 6)], 1),
        "biome": (13 * level).astype(np.int64),
        "ecoregion": (845 * level).astype(np.int64),
        "geolocation": np.stack([lon, lat], 1),
        "id": 3 * np.arange(count) + 1,
        "sentinel2_date": _text(f"2020-{number:02}-15" for number in month),
        "sentinel2_system_index": _text(f"scene{tile}" for tile in range(count)),
        "missing_modalities": _text("[]" for _ in range(count)),
        **_grids(lon, lat, size),
    }
    arrays["precipitation"][0], arrays["biome"][0], arrays["ecoregion"][0] = -9999, 14, 846
    if task == "biomass":
        shots = generator.random(relief.shape) < 40 / size**2
        arrays[task] = np.where(shots, 700 * relief**2, -9999)
    elif task == "species":
        lists = (SPECIES[: int(5 + 90 * share) : 1 + tile % 3] for tile, share in enumerate(level))
        arrays[task] = _text(map(json.dumps, lists))
    else:
        low, high = {"soil_pH": (3, 9), "soil_nitrogen": (0, 40)}.get(task, (0, 700))
        arrays[task] = (low + (high - low) * level)[:, None]
    return arrays


def _text(values):
    return np.array(list(values), dtype=object)


def _grids(lon, lat, size):
    from pyproj import Transformer

    codes = np.where(lat >= 0, 32600, 32700) + (lon + 180) // 6 + 1
    crs, transforms = [f"EPSG:{code:.0f}" for code in codes], []
    for tile_crs, *position in zip(crs, lon, lat, strict=True):
        x, y = Transformer.from_crs(4326, tile_crs, always_xy=True).transform(*position)
        transforms.append(
            [10, 0, round(x, -1) - 5 * size, 0, -10, round(y, -1) + 5 * size, 0, 0, 1]
        )
    return {"crs": _text(crs), "transform": np.array(transforms, dtype=np.float64)}


def split_lists(count):
    outside = count - count // 4
    shuffled = np.random.default_rng(42).permutation(outside).tolist()
    held = max(2, outside // 6)
    train = shuffled[2 * held :]
    budgets = {
        100: sorted(train),
        50: train[: len(train) // 2],
        5: train[: max(2, len(train) // 20)],
    }
    data = {f"train_{budget}%_indices": rows for budget, rows in budgets.items()}
    data["val_indices"] = sorted(shuffled[:held])
    data["random_test_indices"] = sorted(shuffled[held : 2 * held])
    data["geographic_test_indices"] = list(range(outside, count))
    return data


def split_data(arrays):
    data = split_lists(len(arrays["id"]))
    for name in MEASURED:
        for budget in (100, 50, 5):
            rows = data[f"train_{budget}%_indices"]
            bands = [band[band != NO_DATA[name]] for band in arrays[name][rows].swapaxes(0, 1)]
            for ending, measure in (("means", np.mean), ("stds", np.std)):
                values = [float(measure(band)) if band.size else None for band in bands]
                nested = [[[value]] for value in values] if name in RASTERS else values
                data[f"{name}_train_{budget}%_{ending}"] = nested
    return data
