"""Miniature made-up files in the layouts of the published data sets.

Each class has a colour of its own, the same in paired data sets, so all can be learnt from pixels.
"""

import json
import zlib
from io import BytesIO

import h5py
import numpy as np
import pyarrow as pa
import rasterio
from affine import Affine
from PIL import Image
from pyarrow import parquet

from earthadapt.sources.datasets.catalogue import DATA_SETS

SIZE = 16
TRAINED = (
    "resisc45", "ucmerced", "ftw_season", "ftw_south_africa_season", "ftw_germany_year",
    "ftw_germany_denmark", "ftw_germany_cambodia", "eurosat", "bigearthnet", "sen1floods11",
    "deepglobe",
)  # fmt: skip
SCENES = {  # the last of each is not shared
    "resisc45": ("airplane", "beach", "golf_course", "storage_tank", "wetland"),
    "ucmerced": ("airplane", "beach", "golfcourse", "storagetanks", "agricultural"),
}
# Longitude and latitude of the first chip.
COUNTRIES = {
    "cambodia": (104, 12),
    "denmark": (9, 56),
    "germany": (10, 52),
    "south_africa": (19, -33),
}
FIELD_SPLITS = ("train",) * 13 + ("val",) * 4 + ("test",) * 4 + ("none",)
WITHOUT_WINDOW_B = 3  # a training chip
SPLITS = ("train",) * 12 + ("val",) * 4 + ("test",) * 4
EUROSAT_BANDS = (
    "01 - Coastal aerosol", "02 - Blue", "03 - Green", "04 - Red", "05 - Vegetation Red Edge",
    "06 - Vegetation Red Edge", "07 - Vegetation Red Edge", "08 - NIR",
    "08A - Vegetation Red Edge", "09 - Water vapour", "10 - SWIR - Cirrus", "11 - SWIR",
    "12 - SWIR",
)  # fmt: skip
# Urban, forest, water, barren, and agriculture, which is not shared.
COVER_COLOURS = np.array([(0, 255, 255), (0, 255, 0), (0, 0, 255), (255, 255, 255), (255, 255, 0)])
COVER_CODES = np.array([1, 10, 14, 12, 5], dtype=np.uint8)
PALETTE = np.array([(2, 0, 0), (0, 2, 0), (0, 0, 2), (2, 2, 0), (1, 1, 1)]) / 2


def write_all(folder):
    """Write every data set, and return the settings that point `earthshift_data` at them."""
    for write in (
        write_resisc45,
        write_ucmerced,
        write_ftw,
        write_eurosat,
        write_bigearthnet,
        write_sen1floods11,
        write_deepglobe,
        write_dfc2022,
    ):
        write(folder / write.__name__.removeprefix("write_"))  # fmt: skip
    return settings(folder)


def settings(folder, tile_size=SIZE):
    return {
        "sources": {n: {"folder": str(folder / n), "tile_size": tile_size} for n in DATA_SETS},
        "tasks": {name: {"countries": list(COUNTRIES)} for name in ("ftw_season", "ftw_season_b")},
    }


def painted(codes, bands, low, high, name):
    """(bands, y, x), with noise that depends on `name` alone."""
    colours = PALETTE[:, np.arange(bands) % 3] * np.linspace(1, 0.8, bands)
    noise = np.random.default_rng(zlib.crc32(name.encode())).uniform(0, 0.1, (bands, *codes.shape))
    return low + (high - low) * (0.9 * np.moveaxis(colours[codes], 2, 0) + noise)


def stripes(number, classes, size=SIZE):
    """Four stripes, across for an odd `number`."""
    codes = (np.arange(size) * 4 // size + number // 2) % classes
    return np.broadcast_to(codes[:, None] if number % 2 else codes, (size, size)).copy()


def plain(code, shape=(SIZE, SIZE)):
    return np.full(shape, code)


def write_picture(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.moveaxis(values, 0, 2).astype(np.uint8)).save(path)


def geotiff(values, crs, transform, **profile):
    count, height, width = values.shape
    file = BytesIO()
    with rasterio.open(
        file, "w", "GTiff", width, height, count, crs, transform, values.dtype, **profile
    ) as raster:
        raster.write(values)
    return file.getvalue()


def write_bytes(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def in_degrees(lon, lat, number):
    return "EPSG:4326", Affine(1e-3, 0, lon + number / 10, 0, -1e-3, lat)


def _write_scenes(folder, images, lists, classes, file_name):
    splits = ("train",) * 4 + ("val", "test", "test")
    listed = {split: [] for split in splits}
    for code, name in enumerate(classes):
        for number, split in enumerate(splits):
            file = file_name.format(name, number)
            shape = (SIZE - 3, SIZE) if file == "beach00.tif" else (SIZE, SIZE)
            write_picture(
                folder / images / name / file, painted(plain(code, shape), 3, 0, 255, file)
            )
            listed[split].append(file)
    for split, files in listed.items():
        (folder / lists.format(split)).write_text("\n".join(files) + "\n")


def write_resisc45(folder):
    _write_scenes(folder, "NWPU-RESISC45", "resisc45-{}.txt", SCENES["resisc45"], "{}_{:03}.jpg")


def write_ucmerced(folder):
    images = "UCMerced_LandUse/Images"
    _write_scenes(folder, images, "uc_merced-{}.txt", SCENES["ucmerced"], "{}{:02}.tif")


def write_ftw(folder):
    for country, corner in COUNTRIES.items():
        root, names = folder / country, [f"g0_{n:05}" for n in range(len(FIELD_SPLITS))]
        for number, name in enumerate(names):
            where, codes = in_degrees(*corner, number), stripes(number, 3)
            for window, low in (("a", 200), ("b", 900))[: 1 if number == WITHOUT_WINDOW_B else 2]:
                image = painted(codes, 4, low, 3000, f"{country}{name}{window}").astype(np.uint16)
                write_bytes(root / f"s2_images/window_{window}/{name}.tif", geotiff(image, *where))
            codes[0, 0] = 3  # unlabelled
            mask = geotiff(codes[None].astype(np.uint8), *where, nodata=0)
            write_bytes(root / f"label_masks/semantic_3class/{name}.tif", mask)
        table = pa.table({"aoi_id": names[::-1], "split": FIELD_SPLITS[::-1]})
        parquet.write_table(table, root / f"chips_{country}.parquet")


def write_eurosat(folder):
    folder /= "m-eurosat"
    folder.mkdir(parents=True)
    labels, partition = {}, {}
    for number, split in enumerate((*SPLITS, "unused")):
        name, code = f"id_{number:04}", number % 4
        labels.setdefault(str(3 * code), []).append(name)
        partition.setdefault({"val": "valid"}.get(split, split), []).append(name)
        with h5py.File(folder / f"{name}.hdf5", "w") as file:
            file.attrs["pickle"] = "b'not to be unpickled'"
            values = painted(plain(code), 13, 200, 3000, name).astype(np.int16)
            for band, pixels in zip(EUROSAT_BANDS, values, strict=True):
                file[band] = pixels
    del partition["unused"]
    (folder / "label_map.json").write_text(json.dumps(labels))
    (folder / "0.20x_train_partition.json").write_text(json.dumps(partition))
    (folder / "task_specs.pkl").write_bytes(b"not to be unpickled")


def tortilla(members):
    """From pairs of a member's bytes and its row in the table."""
    body, rows = b"", []
    for content, row in members:
        rows.append(row | {"tortilla:offset": 200 + len(body), "tortilla:length": len(content)})
        body += content
    footer = BytesIO()
    parquet.write_table(pa.Table.from_pylist(rows), footer, compression="zstd")
    numbers = (200 + len(body), len(footer.getvalue()), 1)
    header = b"#y" + b"".join(number.to_bytes(8, "little") for number in numbers)
    return header.ljust(200, b"\0") + body + footer.getvalue()


def bigearthnet_chip(number):
    """Its codes, its 12 optical bands, and VH and VV."""
    codes = plain(number % 4)
    codes[SIZE // 2 :] = (number + number // 4) % 4
    radar = painted(codes, 2, -14, -6, f"s1 {number}") - np.array([8, 0])[:, None, None]
    optical = painted(codes, 12, 200, 3000, f"s2 {number}")
    return codes, optical.astype(np.uint16), radar.astype(np.float32)


def write_bigearthnet(folder):
    members = []
    for number, split in enumerate(SPLITS):
        codes, optical, radar = bigearthnet_chip(number)
        transform = Affine(10, 0, 499_920 + 5000 * number, 0, -10, 5_300_000)
        files = {
            "s1": geotiff(radar, "EPSG:32633", transform, compress="zstd"),
            "s2": geotiff(optical, "EPSG:32633", transform @ Affine.scale(6), compress="zstd"),
        }
        row = {
            "tortilla:data_split": {"val": "validation"}.get(split, split),
            "stac:crs": "EPSG:32633",
            "stac:geotransform": transform.to_gdal(),
            "stac:raster_shape": (SIZE, SIZE),
            "labels": [DATA_SETS["bigearthnet"].classes[6 * code] for code in np.unique(codes)],
            "patch_id": f"S2A_MSIL2A_20170613T101031_N9999_R022_T33UUP_26_{number:02}",
        }
        inner = [
            (content, row | {"tortilla:id": name, "tortilla:file_format": "GTiff"})
            for name, content in files.items()
        ]
        own = {"tortilla:id": f"sample_{number}", "tortilla:file_format": "TORTILLA"}
        members.append((tortilla(inner), row | own))
    write_bytes(folder / "geobench_benv2.tortilla", tortilla(members))


def write_sen1floods11(folder):
    lists = {}
    for number, split in enumerate((*SPLITS, "train")):
        name, codes = f"{'Mekong' if number % 2 else 'Sri-Lanka'}_{number}", stripes(number, 2)
        optical = painted(codes, 13, 200, 3000, name).astype(np.int16)
        radar = painted(codes, 2, -25, -5, name).astype(np.float32)
        optical[:, -4:, -4:], radar[:, :4, :4] = 0, np.nan
        codes[: 1 if number < len(SPLITS) else SIZE] = -1  # the last chip is all cloud
        where = in_degrees(80, 7, number)
        for layer, content in {
            "S2Hand": geotiff(optical, *where, nodata=0),
            "S1Hand": geotiff(radar, *where),
            "LabelHand": geotiff(codes[None].astype(np.int16), *where),
        }.items():
            write_bytes(
                folder / f"data/flood_events/HandLabeled/{layer}/{name}_{layer}.tif", content
            )
        line = f"{name}_S1Hand.tif,{name}_LabelHand.tif\r\n"
        lists.setdefault({"val": "valid"}.get(split, split), []).append(line)
    for split, lines in lists.items():
        listing = folder / f"splits/flood_handlabeled/flood_{split}_data.csv"
        write_bytes(listing, "".join(lines).encode())
    days = {"Sri-Lanka": "2017/05/28", "Cambodia": "2018/08/04"}
    events = {"features": [{"properties": {"location": n, "s2_date": d}} for n, d in days.items()]}
    (folder / "Sen1Floods11_Metadata.geojson").write_text(json.dumps(events))


def write_deepglobe(folder):
    """Twice the tile size, as the real images are larger than theirs."""
    for number in range(45):
        root = folder / "data" / ("training_data" if number < 40 else "test_data")
        codes = stripes(number, 5, 2 * SIZE) if number < 44 else plain(4, (2 * SIZE, 2 * SIZE))
        colours = np.moveaxis(COVER_COLOURS[codes], 2, 0)
        colours[:, :2, :2] = 7  # no class's
        write_picture(root / f"images/{number}_sat.jpg", painted(codes, 3, 0, 255, f"dg {number}"))
        write_picture(root / f"masks/{number}_mask.png", colours)


def write_dfc2022(folder):
    for number in range(10):
        root = folder / "labeled_train" / ("Nice" if number % 2 else "Nantes_Saint-Nazaire")
        name, codes = f"06-2014-{number:04}-6300-LA93-0M50-E080", stripes(number, 5, 2 * SIZE)
        where = "EPSG:2154", Affine(0.5, 0, 699_992 + 1000 * number, 0, -0.5, 6_600_008)
        image = painted(codes, 3, 30, 220, name).astype(np.uint8)
        write_bytes(root / f"BDORTHO/{name}.tif", geotiff(image, *where))
        mask = geotiff(COVER_CODES[codes][None], *where)
        write_bytes(root / f"UrbanAtlas/{name}_UA2012.tif", mask)
