"""From rasters to a tile store."""

import pickle

import netCDF4
import numpy as np
import pytest
import rasterio
import xarray
from pyproj import Transformer

from earthadapt.runtime.errors import UserError
from earthadapt.tiles.store import TileStore
from tests.support.tiny import (
    OTHER_TASKS,
    SHAPE,
    build,
    plan_of,
    read_raster,
    tiles_of,
    write_raster,
)


def as_tiles(raster):
    """(bands, 72, 80) to (90, bands, 8, 8), row by row."""
    return raster.reshape(-1, 9, 8, 10, 8).transpose(1, 3, 0, 2, 4).reshape(90, -1, 8, 8)


def store(task=None, source=None, **changes):
    plan = plan_of(sources={"local": source or {}}, **changes)
    return xarray.load_dataset(build(tiles_of(plan, task)))


def with_layer(**settings):
    return store(source={"modalities": {"extra": {"raster": "extra.tif", **settings}}})["extra"]


def label_of(kind, **label):
    task = {"source": "local", "kind": kind, "label": {"raster": "extra.tif", **label}}
    return store("extra", tasks={"extra": task})["label"].values


def test_plain_xarray_reads_the_rasters_values(tiny):
    tiles = store()
    assert tiles["image"].dims == ("tile", "image_band", "y", "x")
    assert tiles["image_band"].values.tolist() == ["red", "green", "blue"]
    np.testing.assert_allclose(tiles["image"], as_tiles(read_raster("rasters/image.tif")))
    np.testing.assert_array_equal(tiles["cover"], as_tiles(read_raster("rasters/cover.tif"))[:, 0])
    np.testing.assert_allclose(tiles["label"], as_tiles(read_raster("rasters/height.tif"))[:, 0])
    rain = as_tiles(read_raster("rasters/rain.tif")).mean(axis=(2, 3))
    np.testing.assert_allclose(tiles["rain"], rain, rtol=1e-6)
    assert tiles["cover"].flag_values.tolist() == [10, 20, 300]
    assert tiles["cover"].flag_meanings == "low middle high"
    eleventh = tiles.isel(tile=11)
    assert (eleventh.lon, eleventh.lat, eleventh["crs"]) == (-2, 50, "EPSG:4326")
    assert eleventh["transform"].values.tolist() == [0.5, 0, -4, 0, -0.5, 52]
    lon, lat = np.radians([-2, 50])
    np.testing.assert_allclose(
        eleventh["location"], [np.cos(lon), np.sin(lon), np.cos(lat), np.sin(lat)], 1e-6
    )
    assert tiles.format_version == 1


def test_tile_and_multilabel_tasks(tiny):
    heights = np.nanmean(as_tiles(read_raster("rasters/height.tif")), axis=(1, 2, 3))
    np.testing.assert_allclose(store("mean_height", tasks=OTHER_TASKS)["label"], heights, 1e-6)
    cover = as_tiles(read_raster("rasters/cover.tif"))
    present = np.stack([(cover == code).any(axis=(1, 2, 3)) for code in (10, 300)], axis=1)
    np.testing.assert_array_equal(store("covers", tasks=OTHER_TASKS)["label"], present)


def test_a_projected_raster_is_warped_and_missing_beyond_its_edge(tiny):
    bounds = (4_000_000, 2_500_000, 5_000_000, 3_500_000)
    easting = np.tile(np.linspace(4_005_000, 4_995_000, 100), (100, 1))
    write_raster(tiny / "extra.tif", easting, bounds, "EPSG:3035")
    values = with_layer().values[:, 0]
    lon, lat = np.meshgrid(np.arange(-7.75, 32, 0.5), np.arange(55.75, 20, -0.5))
    x, y = Transformer.from_crs(4326, 3035, always_xy=True).transform(lon, lat)
    x, y = as_tiles(x)[:, 0], as_tiles(y)[:, 0]
    beyond_edge = np.maximum(np.abs(x - 4_500_000), np.abs(y - 3_000_000)) - 500_000
    assert np.isnan(values[beyond_edge > 1000]).all()
    np.testing.assert_allclose(values[beyond_edge < -100_000], x[beyond_edge < -100_000], atol=1000)


def test_nodata_scale_and_offset_are_honoured_and_zero_is_a_value(tiny):
    stored = np.zeros(SHAPE, np.int16)
    stored[0, :2] = -999, 40
    with rasterio.open(write_raster(tiny / "extra.tif", stored, nodata=-999), "r+") as raster:
        raster.scales, raster.offsets = [0.5], [100]
    np.testing.assert_array_equal(with_layer()[0, 0, 0, :3], [np.nan, 120, 100])


def test_an_alpha_band_is_a_mask(tiny):
    rgba = np.full((4, *SHAPE), 255, np.uint8)
    rgba[:3], rgba[3, 0, 0] = 7, 0
    write_raster(tiny / "extra.tif", rgba, photometric="RGB", alpha="YES")
    np.testing.assert_array_equal(with_layer(bands=["r", "g", "b"])[0, :, 0, :2], [[np.nan, 7]] * 3)


def test_the_commonest_class_ignores_missing_codes(tiny):
    codes = np.full(SHAPE, 9, np.uint8)
    codes[0, :3] = 2, 1, 2
    write_raster(tiny / "extra.tif", codes)
    commonest = with_layer(classes={"1": "a", "2": "b"}, missing=[9], per_pixel=False)
    np.testing.assert_array_equal(commonest[:2], [2, np.nan])


def test_density_divides_all_counts_by_the_area_on_the_sphere(tiny):
    write_raster(tiny / "extra.tif", np.full((144, 160), 1000.0))  # four counts in each pixel
    km2 = 6371.0088**2 * np.radians(4) * (np.sin(np.radians(56)) - np.sin(np.radians(52)))
    labels = label_of("tile_regression", summary="density", log=True)
    assert labels[0] == pytest.approx(np.log10(1 + 256_000 / km2), rel=1e-6)


def test_labels_outside_the_chosen_classes_are_missing(tiny):
    write_raster(tiny / "extra.tif", np.ones(SHAPE))
    labels = label_of("pixel_regression", within={"modality": "cover", "classes": [20]})
    np.testing.assert_array_equal(
        labels == 1, as_tiles(read_raster("rasters/cover.tif"))[:, 0] == 20
    )


def test_tiles_are_kept_by_cover_and_latitude(tiny):
    share = (as_tiles(read_raster("rasters/cover.tif")) == 20).mean(axis=(1, 2, 3))
    everywhere = store()
    expected = (share >= 0.25) & (share < 0.9) & (everywhere.lat.values <= 45)
    rule = {"modality": "cover", "classes": [20], "at_least": 0.25, "below": 0.9}
    kept = store(source={"keep": [rule], "grid": {"centre_latitudes": [0, 45]}})
    assert 0 < expected.sum() < 90
    xarray.testing.assert_identical(kept, everywhere.isel(tile=expected))


@pytest.mark.parametrize(
    ("raster", "settings", "message"),
    [
        ({"values": np.ones((2, *SHAPE))}, {}, "has 2 bands, and the study describes 1"),
        ({"values": np.ones(SHAPE)}, {"classes": {"2": "a"}}, "holds the code 1"),
        ({"values": np.ones(SHAPE), "crs": None}, {}, "not georeferenced"),
        ({"values": np.ones(SHAPE), "bounds": (100, 0, 110, 10)}, {}, "no value on any tile"),
    ],
)
def test_an_unsuitable_raster_is_named_and_leaves_nothing(tiny, raster, settings, message):
    write_raster(tiny / "extra.tif", **raster)
    with pytest.raises(UserError, match=f"extra.tif: .*{message}"):
        with_layer(**settings)
    assert not list(tiny.rglob("*.nc"))


@pytest.mark.parametrize("kept_bytes", [3, 20_000])
def test_a_truncated_raster_is_named(tiny, kept_bytes):
    path = write_raster(tiny / "extra.tif", np.ones(SHAPE))
    path.write_bytes(path.read_bytes()[:kept_bytes])
    with pytest.raises(UserError, match=r"extra.tif: extra: (not a raster|.*damaged)"):
        with_layer()


def test_rows_come_in_the_order_asked_also_in_another_process(tiny):
    opened = TileStore(build(tiles_of(plan_of())))
    rows = np.array([7, 3, 4, 7, 89])
    cover = as_tiles(read_raster("rasters/cover.tif"))[rows, 0]
    for reader in (opened, pickle.loads(pickle.dumps(opened))):
        np.testing.assert_array_equal(np.array([10, 20, 300])[reader.read("cover", rows)], cover)


def test_a_newer_store_is_refused_by_name(tiny):
    path = build(tiles_of(plan_of()))
    with netCDF4.Dataset(path, "r+") as file:
        file.format_version = 2
    with pytest.raises(UserError, match="has format_version 2"):
        TileStore(path)
