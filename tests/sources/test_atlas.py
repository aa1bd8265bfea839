"""The real atlas: 280 MB of wheels, unless the checkout has them already."""

import shutil
from contextlib import chdir

import numpy as np
import pytest
import xarray

from earthadapt.study.loading import load_grid
from earthadapt.study.plan import Plan
from earthadapt.tiles.splits import Splits
from tests.support.project import REPOSITORY
from tests.support.tiny import build, splits_of, tiles_of

pytestmark = [pytest.mark.slow, pytest.mark.downloads, pytest.mark.xdist_group("atlas")]


@pytest.fixture(scope="module")
def atlas(tmp_path_factory):
    plan, folder = Plan(load_grid({"study": "atlas_data"})), tmp_path_factory.mktemp("atlas")
    if (REPOSITORY / "downloads").is_dir():
        shutil.copytree(REPOSITORY / "downloads", folder / "downloads")
    with chdir(folder):
        splits = {task: Splits.read(build(splits_of(plan, task))) for task in plan.grid.tasks}
        return {
            task: (xarray.load_dataset(tiles_of(plan, task).path), splits[task]) for task in splits
        }


def test_split_sizes(atlas):
    assert len(atlas) == 4
    for _, splits in atlas.values():
        assert [len(rows) for rows in splits.rows.values()] == [1792, 384, 384, 554]


@pytest.mark.parametrize(
    ("lat", "lon", "elevation", "land_cover", "climate", "rain", "july_minus_january"),
    [
        pytest.param(48.86, 2.35, 62, 13, 10, 625, 15.2, id="Paris"),
        pytest.param(-3.1, -60.0, 46, 13, 1, 2354, 0.3, id="Manaus"),
        pytest.param(22.79, 5.52, 1360, 16, 7, 67, 17.8, id="Tamanrasset"),
        pytest.param(29.65, 91.1, 3816, 10, 6, 407, 17.8, id="Lhasa"),
    ],
)
def test_layers_line_up_at_known_places(
    atlas, lat, lon, elevation, land_cover, climate, rain, july_minus_january
):
    tiles = atlas["population"][0]
    tile = tiles.isel(tile=np.argmin(np.hypot(tiles.lon.values - lon, tiles.lat.values - lat)))
    size, _, west, _, _, north = tile["transform"].values
    pixel = tile.isel(y=int((north - lat) / size + 1e-6), x=int((lon - west) / size + 1e-6))
    assert pixel["elevation"].item() == pytest.approx(elevation, abs=2)
    assert (pixel["land_cover"], pixel["climate_zone"]) == (land_cover, climate)
    # Climate is a mean over the tile, and the references are at the point.
    assert tile["precipitation"].sum() == pytest.approx(rain, rel=0.3)
    assert tile["temperature"][6] - tile["temperature"][0] == pytest.approx(
        july_minus_january, abs=1.5
    )


def test_labels(atlas):
    def in_africa(task):
        tiles, splits = atlas[task]
        return tiles["label"].values[splits.rows["geographic_test"]]

    assert np.mean(in_africa("population") == 0) == pytest.approx(0.17, abs=0.01)
    assert np.mean(in_africa("dense_vegetation") == 0) == pytest.approx(0.73, abs=0.01)
    assert in_africa("cci").shape == (554, 16)
    assert in_africa("cci").sum(axis=0).min() >= 10
    ndvi = atlas["ndvi_min"][0]
    assert ndvi["label"].notnull().mean() == pytest.approx(0.945, abs=0.002)
    assert ndvi["label"].where(ndvi["land_cover"] == 0).isnull().all()
