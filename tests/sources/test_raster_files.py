"""The same ground gives the same values, however it is packaged, placed and marked."""

import gzip
import zipfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyproj
import pytest
import rasterio
import xarray
from rasterio import Affine
from rasterio.warp import Resampling, reproject

from earthadapt.runtime.errors import UserError
from earthadapt.sources.rasters.lattice import Lattice, tiles_around
from earthadapt.sources.rasters.layers import Layer
from earthadapt.sources.rasters.settings import ModalityLayer
from earthadapt.tiles.settings import TileGrid
from tests.support.packaging import MARKS, Packager
from tests.support.tiny import build, plan_of, tiles_of, write_raster

UTM = "EPSG:32633"
EAST, NORTH = {"units": "degrees_east"}, {"units": "degrees_north"}
LON, LAT = np.arange(10.25, 20, 0.5), np.arange(40.25, 46, 0.5)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(settings, tiles, lattice=None, name="layer"):
    settings = ModalityLayer.model_validate(settings)
    with ExitStack() as opened:
        layer = Layer(name, settings, settings.local_files, lattice, opened)
        return layer.read(tiles), layer.description.notes()


def at(raster, *places, name="layer", **settings):
    """The values of the first band at these places."""
    grid = TileGrid(crs="utm", resolution=1, tile_size=1)
    tiles = tiles_around(grid, *np.array(places, dtype=float).T)
    return read({"raster": raster, **settings}, tiles, name=name)[0][:, 0, 0, 0]


def on_a_grid_and_around_points(settings, grid):
    lattice = Lattice.of(grid)
    cells = lattice.placement(lattice.cells())
    return read(settings, cells, lattice)[0], read(
        settings, tiles_around(grid, cells.lon, cells.lat)
    )[0]


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.slow
def test_a_random_raster_gives_the_same_tiles_in_every_packaging(tmp_path, seed):
    generator, mark = np.random.default_rng(seed), MARKS[seed % len(MARKS)]
    types = ["float32", "float64"] + (
        [] if mark == "nan" else ["uint8", "int16", "uint16", "int64"]
    )
    values = generator.integers(0, 200, (generator.integers(1, 5), 41, 47)).astype(float)
    gaps = np.kron(generator.random((len(values), 9, 10)) < 0.2, np.ones((5, 5)))[:, :41, :47] > 0
    values[np.broadcast_to(gaps[0], gaps.shape) if mark in ("mask", "alpha") else gaps] = np.nan
    crs, transform = [
        (UTM, Affine(10, 0, 500_000, 0, -10, 5_000_400)),
        (UTM, Affine(10, 0, 499_983, 0, -10, 5_000_411)),
        ("EPSG:4326", Affine(1e-4, 0, 15.0001, 0, -1e-4, 45.157)),
    ][seed % 3]
    ways = Packager(values, transform, crs, generator.choice(types), mark).every_way(tmp_path)
    bounds, resolution = (499_960, 4_999_940, 500_520, 5_000_460), generator.choice([7, 10, 20, 27])
    grid = TileGrid(crs=UTM, bounds=bounds, resolution=resolution, tile_size=8)
    shared = {
        "bands": [f"b{band}" for band in range(len(values))],
        "resampling": generator.choice([None, None, "average", "nearest"]),
    }
    for per_pixel in (True, False):
        tiles_by_way = {
            way: on_a_grid_and_around_points(settings | shared | {"per_pixel": per_pixel}, grid)
            for way, settings in ways.items()
        }
        expected = tiles_by_way["whole"][0]
        assert 0 <= np.nanmin(expected) < np.nanmax(expected) < 200
        for way, (on_the_grid, around_points) in tiles_by_way.items():
            np.testing.assert_allclose(on_the_grid, expected, atol=1e-4, err_msg=way)
            np.testing.assert_allclose(around_points, expected, atol=0.05, err_msg=way)


@pytest.mark.parametrize("resampling", ["bilinear", "average", "nearest"])
@pytest.mark.parametrize("resolution", [7, 30])
def test_the_rule_is_gdals(resampling, resolution):
    values = np.random.default_rng(0).uniform(0, 100, (200, 200))
    path = write_raster(Path("a.tif"), values, (499_000, 4_999_000, 501_000, 5_001_000), UTM)
    bounds = (499_503, 4_999_000, 501_000, 5_000_501)
    grid = TileGrid(crs=UTM, bounds=bounds, resolution=resolution, tile_size=16)
    expected = np.empty((16, 16))
    with rasterio.open(path) as file:
        where = {"dst_transform": Lattice.of(grid).transform, "dst_crs": UTM}
        reproject(rasterio.band(file, 1), expected, resampling=Resampling[resampling], **where)
    for tiles in on_a_grid_and_around_points({"raster": path, "resampling": resampling}, grid):
        np.testing.assert_allclose(tiles[0, 0], expected, atol=1e-6)


@pytest.mark.parametrize("extent", [(0, 360), (-180, 180), (170, 190), (-190, -170)])
@pytest.mark.parametrize("grid_bounds", [(174, -4, 186, 4), (-186, -4, -174, 4)])
def test_a_grid_over_the_date_line_reads_any_range_of_longitude(extent, grid_bounds):
    lon = np.arange(extent[0] + 0.25, extent[1], 0.5)
    write_raster(Path("a.tif"), np.tile(lon % 360, (40, 1)), (extent[0], -10, extent[1], 10))
    grid = TileGrid(bounds=grid_bounds, resolution=1, tile_size=4)
    for tiles in on_a_grid_and_around_points({"raster": "a.tif"}, grid):
        np.testing.assert_allclose(tiles[:3, 0, 0].ravel(), np.arange(174.5, 186))


def test_a_tile_on_the_pole_is_read_from_all_longitudes():
    lon, lat = np.meshgrid(np.arange(0.5, 360), np.arange(89.95, 80, -0.1))
    write_raster(Path("a.tif"), (90 - lat) * np.cos(np.radians(lon + 45)), (0, 80, 360, 90))
    grid = TileGrid(crs="EPSG:3413", bounds=(-4e5, -4e5, 4e5, 4e5), resolution=1e5, tile_size=8)
    lattice = Lattice.of(grid)
    settings = {"raster": "a.tif", "resampling": "nearest"}
    (tile,), _ = read(settings, lattice.placement(lattice.cells()), lattice)
    np.testing.assert_allclose(tile[0].T, np.tile(np.arange(-3.5, 4) / 1.083, (8, 1)), atol=0.1)


def test_gaps_that_gdals_own_mask_misses():
    values, bounds = np.ones((4, 2, 2), "u1"), (10, 40, 12, 42)
    values[0, 0, 0], values[3, 1, 1] = 9, 0
    write_raster(Path("rgba.tif"), values, bounds, nodata=9, photometric="RGB", alpha="YES")
    places = (10.5, 41.5), (11.5, 40.5), (10.5, 40.5)
    np.testing.assert_allclose(at("rgba.tif", *places, bands=[*"rgb"]), [np.nan, np.nan, 1])
    for tag, gap in (
        (-3.4e38, np.finfo("f4").min),
        (-(2**63), np.int64(-(2**63))),
        (-99.9, np.float32(-99.9)),
    ):
        write_raster(Path("a.tif"), np.array([[gap, 1], [1, gap]], gap.dtype), bounds, nodata=tag)
        np.testing.assert_allclose(at("a.tif", *places), [np.nan, np.nan, 1])


def test_a_virtual_raster_of_mixed_types_has_a_tag_for_each_band():
    sources = {"Int16": (np.int16, -1), "Float32": (np.float32, 2.5)}
    bands = ""
    for kind, (dtype, tag) in sources.items():
        write_raster(Path(f"{kind}.tif"), np.array([[-1, 2.5]], dtype), (10, 40, 12, 41))
        bands += (
            f'<VRTRasterBand dataType="{kind}"><NoDataValue>{tag}</NoDataValue><SimpleSource>'
            f"<SourceFilename>{kind}.tif</SourceFilename></SimpleSource></VRTRasterBand>"
        )
    Path("a.vrt").write_text(
        '<VRTDataset rasterXSize="2" rasterYSize="1"><SRS>EPSG:4326</SRS>'
        f"<GeoTransform>10,1,0,41,0,-1</GeoTransform>{bands}</VRTDataset>"
    )
    grid = TileGrid(bounds=(10, 40, 12, 41), resolution=1, tile_size=1)
    for tiles in on_a_grid_and_around_points({"raster": "a.vrt", "bands": ["a", "b"]}, grid):
        np.testing.assert_array_equal(tiles[..., 0, 0], [[np.nan, -1], [2, np.nan]])


@pytest.mark.parametrize(
    ("values", "crs", "message"),
    [(1j, "EPSG:4326", "complex numbers"), (1.0, 'LOCAL_CS["?",UNIT["metre",1]]', "not georef")],
)
def test_what_cannot_be_read_rightly_is_refused(values, crs, message):
    write_raster(Path("a.tif"), np.full((2, 2), values), crs=crs)
    with pytest.raises(UserError, match=message):
        at("a.tif", (0, 30))


def test_missing_scale_and_offset_are_settings_of_layers_and_labels(tiny):
    stored = np.full((72, 80), 3000, "u2")
    stored[0, :2] = 0, 1000
    write_raster(Path("s2.tif"), stored)
    layer = {"raster": "s2.tif", "missing": 0, "scale": 1e-4, "offset": -0.1}
    plan = plan_of(
        sources={"local": {"modalities": {"s2": layer}}}, tasks={"height": {"label": layer}}
    )
    store = xarray.load_dataset(build(tiles_of(plan)))
    for values in (store["s2"][0, 0], store["label"][0]):
        np.testing.assert_allclose(values[0, :3], [np.nan, 0, 0.2], atol=1e-7)


def gridded(values=None, lon=LON, lat=LAT, names=("rain",), **attributes):
    values = 100 * lon + lat[:, None] if values is None else values
    variables = {name: (("lat", "lon"), values + n, attributes) for n, name in enumerate(names)}
    return xarray.Dataset(variables, {"lon": ("lon", lon, EAST), "lat": ("lat", lat, NORTH)})


@pytest.mark.parametrize("order", [("time", "lon", "lat"), ("lat", "lon", "time")])
def test_netcdf_dimensions_may_stand_in_any_order(order):
    gridded().expand_dims(time=2).transpose(*order).to_netcdf("a.nc")
    assert at("a.nc", (12.25, 44.25), bands=["may", "june"]) == pytest.approx(1269.25, abs=0.01)


@pytest.mark.parametrize(
    "attributes",
    [
        {"_FillValue": np.int16(-999), "missing_value": np.int16(-99)},
        {"valid_min": np.int16(0)},
        {"valid_range": np.array([0, 50], "i2")},
        {"valid_range": np.array([-1.0, 5.0])},
    ],
)
def test_netcdfs_ways_of_marking_gaps(attributes):
    stored = np.where(LON < 15, -99, 30).astype("i2") + np.zeros((len(LAT), 1), "i2")
    gridded(stored, scale_factor=0.1, **attributes).to_netcdf("a.nc")
    np.testing.assert_allclose(at("a.nc", (12, 44), (18, 44)), [np.nan, 3])


def test_a_netcdf_variable_by_any_name_in_a_group_or_an_archive():
    gridded(names=("2t", "PM2.5", "rain")).to_netcdf("a.nc", group="surface")
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write("a.nc", "order/data.nc")
    Path("a.nc.gz").write_bytes(gzip.compress(Path("a.nc").read_bytes()))
    for file in ("a.nc", "a.zip", "a.nc.gz"):
        tiles_by_way = [at(file, (12.25, 44.25), name=name)[0] for name in ("t_2t", "pm25", "rain")]
        assert tiles_by_way == pytest.approx([1269.25, 1270.25, 1271.25], abs=0.01)
    assert at("a.nc", (12.25, 44.25), variable="surface/2t") == pytest.approx(1269.25, abs=0.01)


def test_netcdf_cells_may_lie_on_the_poles_and_must_be_even():
    lon = np.arange(0.0, 360, 10)
    gridded(lon=lon, lat=np.arange(90.0, -91, -10)).to_netcdf("a.nc")
    assert at("a.nc", (-20, 80)) == pytest.approx(34_080, abs=0.1)
    gridded(lat=np.degrees(np.arcsin(np.linspace(0.5, 0.9, 20)))).to_netcdf("b.nc")
    with pytest.raises(UserError, match="lat is not evenly spaced"):
        at("b.nc", (12, 44))


ROTATED = {
    "grid_mapping_name": "rotated_latitude_longitude",
    "grid_north_pole_latitude": 40,
    "grid_north_pole_longitude": -170,
}


@pytest.mark.parametrize(
    ("mapping", "units", "factor", "middle"),
    [(ROTATED, "degrees", 1, (0, 0)), (pyproj.CRS(3035).to_cf(), "km", 1000, (4321, 3000))],
)
def test_netcdf_axes_need_not_be_longitude_and_latitude(mapping, units, factor, middle):
    x, y = (centre + np.linspace(-5, 5, 60) * (1 if factor == 1 else 80) for centre in middle)
    to_degrees = pyproj.Transformer.from_crs(pyproj.CRS.from_cf(mapping), 4326, always_xy=True)
    lat = to_degrees.transform(*np.meshgrid(factor * x, factor * y))[1]
    axes = {name: (name, axis, {"units": units}) for name, axis in (("x", x), ("y", y))}
    grid = xarray.Dataset({"lat_of_cell": (("y", "x"), lat, {"grid_mapping": "m"})}, axes)
    grid.assign(m=((), 0, mapping)).to_netcdf("a.nc")
    np.testing.assert_allclose(at("a.nc", (11, 49), (2, 3)), [49, np.nan], atol=0.01)
    grid.to_netcdf("unplaced.nc")
    with pytest.raises(UserError, match="not georeferenced"):
        at("unplaced.nc", (2, 3))


def test_a_zarr_store_is_keyed_by_its_content(tiny):
    def key():
        return tiles_of(
            plan_of(sources={"local": {"modalities": {"rain": {"raster": "a.zarr"}}}})
        ).key

    gridded().to_zarr("a.zarr", consolidated=False)
    first = key()
    (gridded() + 1).to_zarr("a.zarr", mode="r+", consolidated=False)
    assert key() != first
