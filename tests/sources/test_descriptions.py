"""What is decided about a raster that does not say it all: gaps, classes, angles and bands."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import rasterio
import xarray
import yaml

from tests.support.commands import earthadapt, refusal
from tests.support.scenes import BOUNDS, CRS, HEIGHT, WIDTH, in_degrees, write_bands
from tests.support.tiny import build, plan_of, tiles_of, write_raster

RAMP = np.arange(HEIGHT * WIDTH).reshape(HEIGHT, WIDTH) % 100
TILES = "tiles", "plots.csv", "--value=v", "--size=2", "--out=tiles.nc"


@pytest.fixture(autouse=True)
def plots(tmp_path, monkeypatch):
    """The first plot lies in the top left corner."""
    monkeypatch.chdir(tmp_path)
    rows, columns = np.random.default_rng(0).uniform(4, [HEIGHT - 4, WIDTH - 4], (60, 2)).T
    lon, lat = in_degrees([4, *rows], [4, *columns])
    pd.DataFrame({"lon": lon, "lat": lat, "v": np.arange(61) / 7}).to_csv("plots.csv", index=False)


def cut(*layers, metres=10):
    _, stderr = earthadapt(*TILES, f"--resolution={metres}", "--layer", *layers)
    return xarray.load_dataset("tiles.nc"), stderr


def with_a_corner(fill, dtype, least=120):
    values = (least + RAMP).astype(dtype)
    values[:10, :10] = fill
    write_raster(Path("a.tif"), values, BOUNDS, CRS)


def written_by_init(*options):
    earthadapt("init", "plots.csv", "--value=v", "--layer", *options)
    return yaml.safe_load(Path("plots.yaml").read_text())["sources"]["local"]["modalities"]


@pytest.mark.parametrize(
    ("fill", "dtype"),
    [
        (-9999, "f4"),
        (-999.9, "f4"),
        (-99999, "f8"),
        (-32768, "i2"),
        (32767, "i2"),
        (65535, "u2"),
        (255, "u1"),
        (-(2**31), "i4"),
        (np.finfo("f4").min, "f4"),
    ],
)
def test_an_untagged_fill_value_is_no_data(fill, dtype):
    with_a_corner(fill, dtype)
    values = cut("a=a.tif")[0]["a"].values
    assert np.isnan(values[0]).all()
    assert 120 <= np.nanmin(values) < np.nanmax(values) < 220


def test_init_writes_the_fill_value_down_and_the_user_can_overrule_it():
    with_a_corner(-9999, "f4")
    assert written_by_init("a=a.tif")["a"]["missing"] == [-9999]
    assert (cut("a=a.tif", "--valid-data=a=-9999")[0]["a"][0] == -9999).all()


@pytest.mark.parametrize(("value", "least", "dtype"), [(-999, -1050, "i2"), (255, 156, "u1")])
def test_such_a_number_among_others_like_it_is_real(value, least, dtype):
    write_raster(Path("a.tif"), (least + RAMP).astype(dtype), BOUNDS, CRS)
    assert value in least + RAMP
    assert "missing" not in written_by_init("a=a.tif")["a"]
    assert np.isfinite(cut("a=a.tif", metres=30)[0]["a"]).all()


def test_zero_far_from_the_other_values_is_asked_about():
    with_a_corner(0, "u2", least=7000)
    message = refusal(*TILES, "--resolution=10", "--layer", "a=a.tif")
    assert "--no-data a=0 or --valid-data a=0" in message
    assert np.isnan(cut("a=a.tif", "--no-data=a=0")[0]["a"][0]).all()
    assert (cut("a=a.tif", "--valid-data=a=0")[0]["a"][0] == 0).all()


@pytest.mark.parametrize(("distinct", "is_a_class_map"), [(4, True), (100, False)])
def test_a_colour_table_means_classes_unless_it_is_a_ramp(distinct, is_a_class_map):
    path = write_raster(Path("a.tif"), (1 + RAMP % distinct).astype("u1"), BOUNDS, CRS)
    with rasterio.open(path, "r+") as file:
        file.write_colormap(1, {code: (code, 100, 0) for code in range(256)})
    assert written_by_init("a=a.tif")["a"]["categorical"] is is_a_class_map
    assert ("flag_values" in cut("a=a.tif")[0]["a"].attrs) is is_a_class_map
    assert "flag_values" not in cut("a=a.tif", "--numbers=a")[0]["a"].attrs


@pytest.mark.parametrize("turn", [360, 2 * np.pi])
def test_angles_on_both_sides_of_north_average_to_north(turn):
    degrees = np.where(RAMP % 2, 355, 5)
    write_raster(Path("a.tif"), (degrees * turn / 360).astype("f4"), BOUNDS, CRS)
    store, _ = cut("aspect=a.tif", metres=20)
    assert store["aspect_band"].values.tolist() == ["aspect_sin", "aspect_cos"]
    north = np.broadcast_to([[0], [np.cos(np.radians(5))]], (2, 61 * 4))
    np.testing.assert_allclose(
        store["aspect"].values.swapaxes(0, 1).reshape(2, -1), north, atol=0.01
    )
    assert cut("aspect=a.tif", "--numbers=aspect")[0].sizes["aspect_band"] == 1


def test_the_parts_of_a_mosaic_may_have_their_bands_in_any_order():
    bands = {"red": np.ones((HEIGHT, WIDTH // 2)), "nir": np.full((HEIGHT, WIDTH // 2), 5)}
    west, south, east, north = BOUNDS
    write_bands("west.tif", bands, (west, south, (west + east) / 2, north))
    write_bands("east.tif", dict(reversed(bands.items())), ((west + east) / 2, south, east, north))
    image = cut("image=west.tif", "image=east.tif")[0]["image"]
    assert np.allclose(image.sel(image_band="red"), 1)
    assert np.allclose(image.sel(image_band="nir"), 5)


def write_product(offset):
    """A level 2A product with made-up values, under ESA's names of files and tags."""
    folder = Path("S2B_MSIL2A_20230601T100559_N0509_R022_T33TWK_20230601T131415.SAFE")
    for name, metres, number in [
        ("B04", 10, 1500),
        ("B04", 20, 7),
        ("B8A", 20, 4000),
        ("TCI", 10, 9),
    ]:
        values = np.full((HEIGHT * 10 // metres, WIDTH * 10 // metres), number, "u2")
        values[: 100 // metres, : 100 // metres] = 0
        file = f"GRANULE/L2A_T33TWK/IMG_DATA/R{metres}m/T33TWK_20230601T100559_{name}_{metres}m.jp2"
        write_raster(folder / file, values, BOUNDS, CRS)
    offsets = (f'<BOA_ADD_OFFSET band_id="{band}">{offset}</BOA_ADD_OFFSET>' for band in range(13))
    listed = f"<BOA_ADD_OFFSET_VALUES_LIST>{''.join(offsets)}</BOA_ADD_OFFSET_VALUES_LIST>"
    (folder / "MTD_MSIL2A.xml").write_text(f"<Product>{listed if offset else ''}</Product>")
    return folder


@pytest.mark.parametrize(("offset", "member"), [(-1000, ""), (0, ""), (-1000, "MTD_MSIL2A.xml")])
def test_a_sentinel_2_product_gives_its_reflectances(offset, member):
    image = cut(f"s2={write_product(offset) / member}")[0]["s2"]
    assert image["s2_band"].values.tolist() == ["B04", "B8A"]
    assert np.isnan(image[0]).all()
    np.testing.assert_allclose(np.nanmedian(image, (0, 2, 3)), [1500 + offset, 4000 + offset])


def test_an_hdf4_file_is_named_with_its_conversion():
    Path("modis.hdf").write_bytes(b"\x0e\x03\x13\x01" + bytes(400))
    message = refusal(*TILES, "--resolution=10", "--layer", "a=modis.hdf")
    assert "HDF4" in message
    assert "gdal_translate" in message


def test_a_density_is_per_area_on_the_ground(tiny):
    """At 60° north, Web Mercator shows ground at four times its area."""
    bounds = [0, 8_392_000, 16_000, 8_408_000]
    write_raster(Path("ones.tif"), np.ones((16, 16), "f4"), bounds, "EPSG:3857")
    grid = {"crs": "EPSG:3857", "bounds": bounds, "resolution": 1000, "tile_size": 8}
    source = {"grid": grid, "modalities": {"image": {"raster": "ones.tif"}}}
    label = {"raster": "ones.tif", "summary": "density"}
    tasks = {"height": {"source": "own", "kind": "tile_regression", "label": label}}
    plan = plan_of(sources={"own": source}, tasks=tasks)
    np.testing.assert_allclose(xarray.load_dataset(build(tiles_of(plan)))["label"], 4, rtol=0.01)


@pytest.mark.parametrize("is_a_mask", [False, True])
def test_an_alpha_band_is_data_if_it_is_graded(is_a_mask):
    fourth = np.where(RAMP > 0, 255, 0) if is_a_mask else RAMP
    values = np.stack([RAMP + 1, RAMP + 2, RAMP + 3, fourth]).astype("u1")
    write_raster(Path("a.tif"), values, BOUNDS, CRS, photometric="RGB", alpha="YES")
    image = cut("a=a.tif")[0]["a"]
    assert (image.sizes["a_band"], image.isnull().any()) == (3 if is_a_mask else 4, is_a_mask)
