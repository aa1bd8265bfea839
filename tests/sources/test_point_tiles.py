"""Tiles around points, from local rasters."""

from pathlib import Path

import numpy as np
import pytest
import rasterio
import xarray as xr
from pyproj import Geod, Transformer

from earthadapt.sources.rasters import description, warping
from earthadapt.sources.rasters.files import GdalFile
from tests.support.commands import earthadapt, refusal
from tests.support.tiny import write_raster

UTM = "EPSG:32633"
BOUNDS = (499_000, 4_999_000, 501_000, 5_001_000)
CENTRE = Transformer.from_crs(UTM, 4326, always_xy=True).transform(500_002, 5_000_003)
NOISE = np.random.default_rng(0).uniform(1, 100, (3, 200, 200)).astype("f4")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(*layers, places=(CENTRE,), size=8, metres=10):
    rows = (f"{lon},{lat},{number}" for number, (lon, lat) in enumerate(places))
    Path("plots.csv").write_text("\n".join(["lon,lat,v", *rows]))
    grid = "--size", size, "--resolution", metres, "--out", "tiles.nc"
    return "tiles", "plots.csv", "--value", "v", *grid, "--layer", *layers


def cut(*layers, **options):
    _, stderr = earthadapt(*command(*layers, **options))
    return xr.load_dataset("tiles.nc"), stderr


def pixel_centres(tile):
    step, _, left, _, _, top = tile["transform"].values
    rows, columns = np.indices((tile.sizes["y"], tile.sizes["x"])) + 0.5
    to_degrees = Transformer.from_crs(tile.crs.item(), 4326, always_xy=True)
    return to_degrees.transform(left + step * columns, top - step * rows)


def field(lon, lat):
    return 1000 * np.sin(np.radians(lon)) + 10 * lat


@pytest.mark.parametrize("west", [-180, 0])
def test_zone_edges_the_date_line_and_either_range_of_longitude(west):
    lat, lon = np.meshgrid(
        np.arange(89.75, -90, -0.5), west + np.arange(0.25, 360, 0.5), indexing="ij"
    )
    write_raster(Path("world.tif"), field(lon, lat), (west, -90, west + 360, 90))
    places = [(180, 0), (-179.99, -16.8), (0.001, 51), (12.0, 45), (11.9999, -45), (-77, 70)]
    store, _ = cut("field=world.tif", places=places, metres=20_000)
    np.testing.assert_array_equal(store.label, range(6))
    np.testing.assert_allclose(np.transpose([store.lon, store.lat]), places)
    for row, place in enumerate(places):
        tile = store.isel(tile=row)
        lon, lat = pixel_centres(tile)
        np.testing.assert_allclose(tile.field[0], field(lon, lat), atol=0.02)
        assert Geod(ellps="WGS84").inv(*place, lon[4, 4], lat[4, 4])[2] < 1.5 * 20_000


def test_scale_offset_no_data_and_points_outside():
    stored = np.round(NOISE[0]).astype("i2")
    stored[98, 97] = -1
    with rasterio.open(write_raster(Path("a.tif"), stored, BOUNDS, UTM, nodata=-1), "r+") as file:
        file.scales, file.offsets = [0.5], [100]
    store, stderr = cut("a=a.tif", places=[(100, 0), CENTRE])
    expected = np.where(stored < 0, np.nan, 100 + 0.5 * stored)[96:104, 96:104]
    np.testing.assert_array_equal(store.a[1, 0], expected)
    assert store.a[0].isnull().all()
    assert "a: 1 of 2 points lie outside" in stderr
    assert "no layer has a value" in refusal(*command("a=a.tif", places=[CENTRE[::-1]]))


def test_a_rounded_no_data_tag_and_notes_on_how_files_are_read():
    values = np.where(NOISE[0] > 50, np.finfo("f4").min, NOISE[0])
    for name in "ab":
        write_raster(Path(f"{name}.tif"), values, bounds=BOUNDS, crs=UTM, nodata=-3.4e38)
    tiles, stderr = cut("two=a.tif,b.tif")
    assert tiles["two"].min() >= 1
    assert tiles["two"].isnull().any()
    assert "2 files are read as 2 bands of the same ground" in stderr


def test_classes_may_be_any_integers_and_are_never_blended():
    codes = np.array([-(2**31), 0, 7, 4_000_000_000])[(NOISE[0] % 4).astype(int)]
    write_raster(Path("cover.tif"), codes, BOUNDS, UTM)
    store, _ = cut("cover=cover.tif", "--categorical", "cover", metres=30)
    assert store.cover.flag_values.tolist() == [-(2**31), 0, 7, 4_000_000_000]
    _, _, left, _, _, top = store["transform"][0].values
    row, column = int(BOUNDS[3] - top) // 10 + 1, int(left - BOUNDS[0]) // 10 + 1
    np.testing.assert_array_equal(store.cover[0], codes[row::3, column::3][:8, :8])
    write_raster(Path("cover.tif"), NOISE[0], BOUNDS, UTM)
    assert "no class map" in refusal(*command("cover=cover.tif", "--categorical", "cover"))


def test_files_by_band_and_by_part_give_the_whole_rasters_tiles():
    write_raster(Path("whole.tif"), NOISE, BOUNDS, UTM)
    for side, (start, end) in {"w": (0, 101), "e": (101, 200)}.items():
        bounds = BOUNDS[0] + 10 * start, BOUNDS[1], BOUNDS[0] + 10 * end, BOUNDS[3]
        write_raster(Path(f"part/{side}.tif"), NOISE[:, :, start:end], bounds, UTM)
        for band, values in zip((1, 2, 10), NOISE, strict=True):
            write_raster(Path(f"bands/{side}_B{band}.tif"), values[:, start:end], bounds, UTM)
    for metres in (7, 40):
        layers = "whole=whole.tif", "parts=part/w.tif", "part/e.tif", "bands=bands/*.tif"
        store, _ = cut(*layers, metres=metres)
        np.testing.assert_array_equal(store.parts, store.whole)
        np.testing.assert_array_equal(store.bands, store.whole)
    Path("bands/w_B2.tif").unlink()
    assert "Give each place the same bands" in refusal(*command("bands=bands/*.tif"))


def test_finer_pixels_are_averaged_and_read_in_bounded_windows(monkeypatch):
    write_raster(Path("a.tif"), NOISE[0], BOUNDS, UTM)
    at_once, _ = cut("a=a.tif", metres=50)
    windows, read = [], GdalFile.stored
    monkeypatch.setattr(GdalFile, "stored", lambda file, w: windows.append(w) or read(file, w))
    monkeypatch.setattr(warping, "VALUES_PER_READ", 1200)
    monkeypatch.setattr(description, "SAMPLED_VALUES", 1200)
    np.testing.assert_allclose(cut("a=a.tif", metres=50)[0].a, at_once.a, 1e-6)
    assert at_once.a.std() < NOISE.std() / 5
    assert len(windows) > 1
    assert max(window.width * window.height for window in windows) <= 1200


@pytest.mark.parametrize("north", [5_003_015, -1_000_005])
def test_tiles_keep_landsats_own_pixels_and_a_gap_can_be_named(north):
    stored = np.round(NOISE[0])
    write_raster(Path("a.tif"), stored, (497_985, north - 6000, 503_985, north), UTM)
    place = Transformer.from_crs(UTM, 4326, always_xy=True).transform(500_990, north - 3005)
    store, _ = cut("a=a.tif", "--no-data", "a=7", places=[place], metres=30)
    expected = np.where(stored == 7, np.nan, stored)[96:104, 96:104]
    np.testing.assert_allclose(store.a[0, 0], expected, atol=1e-4)


def test_a_netcdf_variable_by_its_name():
    lon, lat = np.arange(14.05, 16, 0.1), np.arange(44.05, 46, 0.1)
    layers = {
        "rain": (("lat", "lon"), field(*np.meshgrid(lon, lat))),
        "wind": (("lat", "lon"), np.eye(20)),
    }
    axes = {
        "lon": ("lon", lon, {"units": "degrees_east"}),
        "lat": ("lat", lat, {"units": "degrees_north"}),
    }
    xr.Dataset(layers, axes).to_netcdf("weather.nc")
    tile = cut("rain=weather.nc", metres=1000)[0].isel(tile=0)
    np.testing.assert_allclose(tile.rain[0], field(*pixel_centres(tile)), atol=0.01)
    assert "rain, wind" in refusal(*command("snow=weather.nc"))


@pytest.mark.parametrize(
    ("layer", "options", "message"),
    [
        *((f"{name}=absent.tif", {}, "uses this name") for name in ("label", "id", "s2_band")),
        *((f"{name}=absent.tif", {}, "not a usable name") for name in ("a/b", "50%", "")),
        ("a=absent.tif", {}, "there is no file absent.tif"),
        ("a=*.jp2", {}, "no file matches"),
        ("a=plots.csv", {}, "plots.csv: a: "),
        ("a.tif", {}, "expected NAME=RASTER"),
        ("a=absent.tif", {"size": 1025}, "--size: "),
        ("a=absent.tif", {"metres": 0}, "--resolution: "),
        ("a=absent.tif", {"metres": 1e6}, "limit in a UTM zone"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(layer, options, message):
    assert message in refusal(*command(layer, **options))
    assert not Path("tiles.nc").exists()


@pytest.mark.slow
def test_inspect_prints_the_contents_and_draws_two_pictures():
    write_raster(Path("a.tif"), NOISE, BOUNDS, UTM)
    cut("image=a.tif", places=[CENTRE, (100, 0), CENTRE, CENTRE])
    printed, _ = earthadapt("inspect", "tiles.nc")
    (line,) = (line for line in printed.splitlines() if line.startswith("image"))
    assert "4 tiles of 8 px" in printed
    assert "3 bands" in line
    assert line.split()[-2:] == ["25.0%"] * 2
    assert all(Path(f"tiles_{name}.png").stat().st_size > 5000 for name in ("map", "tiles"))
    assert "not a readable tile store" in refusal("inspect", "a.tif")
