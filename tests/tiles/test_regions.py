"""Regions in any CRS, across the date line and around the poles."""

import zipfile
from pathlib import Path

import geopandas
import numpy as np
import pyproj
import pytest
import shapely

from earthadapt.labels.settings import TablePoints
from earthadapt.prediction.area import read_boundary
from earthadapt.runtime.errors import UserError
from earthadapt.tiles.regions import intersects_region, read_region


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(shape, crs=4326, file="region.gpkg", **options):
    geopandas.GeoDataFrame({"name": ["a"]}, geometry=[shape], crs=crs).to_file(file, **options)
    return Path(file)


def holds(region, *locations):
    return intersects_region(shapely.points(locations), region).tolist()


@pytest.mark.parametrize(
    ("crs", "centre", "metres"),
    [
        (3460, (179.9, -17), 3e5),
        (3035, (15, 55), 2e6),
        (3413, (0, 89), 2e6),
        (3031, (180, -85), 2e6),
        (3832, (180, 0), 4e6),
        (32660, (179, 60), 4e5),
    ],
)
@pytest.mark.parametrize("seed", range(2))
def test_a_place_is_in_the_region_if_it_is_in_the_polygon_as_drawn(crs, centre, metres, seed):
    generator, projection = np.random.default_rng(seed), pyproj.Proj(f"EPSG:{crs}")
    middle, angles = np.array(projection(*centre)), np.linspace(0, 2 * np.pi, 6)[:-1] + seed
    spokes = metres * generator.uniform(0.6, 1, 5) * np.array([np.cos(angles), np.sin(angles)])
    polygon = shapely.Polygon(middle + spokes.T, [middle + 0.2 * spokes.T] if seed else None)
    x, y = (middle + generator.uniform(-metres, metres, (500, 2))).T
    clear = shapely.distance(polygon.boundary, shapely.points(x, y)) > metres / 1000
    locations = np.column_stack(projection(x[clear], y[clear], inverse=True))
    file, expected = saved(polygon, crs), shapely.contains_xy(polygon, x[clear], y[clear]).tolist()
    assert holds(read_region(file), *locations) == expected
    assert holds(read_boundary("", TablePoints(file=file, value="")), *locations) == expected


RIM = np.arange(-180, 181, 20)


@pytest.mark.parametrize(
    ("shape", "inside", "outside"),
    [
        (shapely.box(178, -19, -178, -16), (-179, -17), (0, -17)),
        (shapely.box(178, -19, 182, -16), (-179, -17), (0, -17)),
        (shapely.box(300, 0, 350, 9), (-30, 5), (30, 5)),
        (shapely.box(-180, -23, 180, 23), (179.9, 0), (0, 30)),
        (shapely.box(-170, -60, 170, 70), (0, 0), (179, 0)),
        (shapely.box(-100, 0, 100, 9), (0, 5), (179, 5)),
        (
            shapely.Polygon([(30, 50), (100, 50), (179, 50), (-170, 60), (179, 70), (30, 70)]),
            (-178, 60),
            (0, 60),
        ),
        (shapely.Polygon([(lon, -70) for lon in RIM[:-1]]), (55, -85), (55, -60)),
        (
            shapely.Polygon([*((lon, -70) for lon in RIM), (180, -90), (-180, -90)]),
            (55, -85),
            (55, -60),
        ),
        (shapely.Polygon([*((lon, 50) for lon in RIM), (180, 60), (-180, 60)]), (55, 55), (55, 70)),
    ],
)
def test_outlines_in_degrees(shape, inside, outside):
    assert holds(read_region(saved(shape)), inside, outside) == [True, False]


def test_every_layer_counts_also_in_an_archive():
    saved(shapely.box(0, 0, 1, 1), layer="west")
    saved(shapely.box(5e5, 0, 6e5, 1e5), 32633, layer="east")
    saved(shapely.Point(9, 9), layer="camp")
    with zipfile.ZipFile("region.zip", "w") as archive:
        archive.write("region.gpkg", "folder/region.gpkg")
    locations = (0.5, 0.5), (15.5, 0.5), (9, 9)
    for file in map(Path, ("region.gpkg", "region.zip")):
        assert holds(read_region(file), *locations) == [True, True, False]
    east = read_boundary("", TablePoints(file=Path("region.gpkg"), value="", sheet="east"))
    assert holds(east, *locations) == [False, True, False]


@pytest.mark.parametrize(
    ("crs", "message"),
    [('LOCAL_CS["?",UNIT["metre",1]]', "no CRS that lies on the Earth"), (4326, "Is that its CRS")],
)
def test_a_region_without_a_place_is_refused(crs, message):
    with pytest.raises(UserError, match=message):
        read_region(saved(shapely.box(5e5, 5e6, 6e5, 6e6), crs, "region.shp"))
