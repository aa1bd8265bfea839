"""What is decided about a table: its marks, classes, covariates, dates and shapes."""

from io import StringIO
from pathlib import Path

import geopandas
import numpy as np
import pandas as pd
import pytest
import shapely
import yaml

from earthadapt.labels.columns import class_names
from earthadapt.labels.point_set import Points
from earthadapt.tiles.store import TileStore
from tests.support.commands import earthadapt, refusal
from tests.support.scenes import BOUNDS, CRS, HEIGHT, NORTH, WEST, WIDTH
from tests.support.tiny import build, plan_of, tiles_of, write_raster

COUNT = 60
INIT = "init", "plots.csv", "--value=v"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_plots(**columns):
    """Plots in Kenya, with these further columns."""
    generator = np.random.default_rng(0)
    lon, lat, v, ndvi = generator.uniform([35, -2, 1, 0], [39, 2, 9, 1], (COUNT, 4)).round(4).T
    table = pd.DataFrame({"lon": lon, "lat": lat, "v": v, "ndvi": ndvi}).assign(**columns)
    table.to_csv("plots.csv", index=False)
    return table


def labels(*options, file="plots.csv"):
    printed = earthadapt("labels", file, "--value=v", *options)[0]
    return pd.read_csv(StringIO(printed), keep_default_na=False)["value"].tolist()


def study(*arguments):
    stderr = earthadapt(*arguments, "--out=plots.yaml")[1]
    return yaml.safe_load(Path("plots.yaml").read_text()), stderr


def points_of(*arguments):
    written, _ = study(*arguments)
    return next(iter(written["tasks"].values()))["points"]


def stored_points():
    plan = plan_of(study="plots.yaml")
    return Points.read(build(plan.recipes.points(plan.grid.tasks[0])))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("lon;lat;v\n6,5;50,25;980\n7,5;51,25;1.040", [980, 1040]),
        ("lon;lat;v;ph\n6;50;980;6,5\n7;51;1.040;7", [980, 1040]),
        ("lon;lat;v;ph\n6;50;2;6,5\n7;51;1,040;7", [2, 1.04]),
        ('lon,lat,v\n6.5,50.25,980\n7.5,51.25,"1,040"', [980, 1040]),
        ("lon,lat,v\n6.5,50.25,0.98\n7.5,51.25,1.040", [0.98, 1.04]),
    ],
)
def test_all_columns_settle_the_decimal_mark(content, expected):
    Path("plots.csv").write_text(content)
    assert labels() == expected


def test_a_mark_that_nothing_settles_is_asked_for():
    Path("plots.csv").write_text("lon;lat;v\n6;50;980\n7;51;1.040")
    assert "--decimal" in refusal("labels", "plots.csv", "--value=v")
    assert labels("--decimal=,") == [980, 1040]


def test_init_writes_down_how_the_file_is_read_and_the_run_keeps_to_it():
    text = write_plots(site="Köln").to_csv(sep=";", decimal=",", index=False)
    Path("plots.csv").write_text(f"Survey\n{text}", encoding="cp1252")
    described = {"separator": ";", "decimal": ",", "header": 2, "lon": "lon", "lat": "lat"}
    assert points_of(*INIT).items() >= (described | {"encoding": "cp1252"}).items()
    Path("plots.csv").write_text("Survey\nlon;lat;v\n36;1;1.040\n37;1;2.310")
    assert stored_points().labels.tolist() == [1040, 2310]


@pytest.mark.parametrize("names", [("N", "SE"), ("SD", "SE"), ("Min", "Max"), ("Mean", "Total")])
def test_plots_that_are_named_like_statistics_are_plots(names):
    table = write_plots()
    table.insert(0, "site", [*range(COUNT - 2), *names])
    table.loc[COUNT - 2 :, ["lon", "lat"]] = [[38.1, 1.2], [35.9, -1.1]]
    table.to_csv("plots.csv", index=False)
    assert len(labels()) == COUNT


def test_a_fill_value_among_its_neighbours_is_real_and_the_user_can_say_so_too():
    write_plots(v=np.arange(COUNT) - 1020.0)
    assert -999 in labels()
    write_plots(v=[-9999, *np.arange(1, COUNT) / 3])
    assert len(labels()) == COUNT - 1
    assert labels("--valid=-9999")[0] == -9999


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["NA", "ZA", "BW"], ["NA", "ZA", "BW"]),
        (["ND", "SD", "MN"], ["ND", "SD", "MN"]),
        (["NAT", "URB", "AGR"], ["NAT", "URB", "AGR"]),
        (["NA", "forest", "grass"], ["", "forest", "grass"]),
        (["01", "01", "1", "1.0", "\N{FULLWIDTH DIGIT ONE}"], ["01"] * 5),
        ([True, "TRUE", 1, "False", 0], ["True"] * 3 + ["False"] * 2),
        (["forêt", "fore\N{COMBINING CIRCUMFLEX ACCENT}t", "FORÊT"], ["forêt"] * 3),
    ],
)
def test_classes_are_judged_by_their_column(cells, expected):
    assert class_names(pd.Series(cells, dtype=object)).tolist() == expected


def test_codes_are_classes_or_are_asked_about():
    write_plots(v=np.resize(["1", "2a", "2b"], COUNT))
    assert "--classes, or --numbers v" in refusal(*INIT)
    codes = np.resize([10, 30, 50, 80], COUNT)
    write_plots(v=codes, landcover=codes, **{"tree count": codes})
    assert "--classes, or --numbers v" in refusal(*INIT)
    for options, has_classes in [
        (["--value=landcover"], True),
        (["--value=landcover", "--numbers=landcover"], False),
        (["--value=tree count"], False),
        (["--value=v", "--classes"], True),
    ]:
        assert points_of("init", "plots.csv", *options).get("classes", False) is has_classes
        Path("plots.yaml").unlink()


def test_a_star_leaves_out_identifiers_positions_and_dates_and_lists_them():
    table = write_plots()
    left_out = {
        "plot_id": np.arange(COUNT) // 2,
        "Sample No": np.arange(COUNT) * 3,
        "OID_": np.arange(COUNT),
        "Nummer des Punkts": np.random.default_rng(0).permutation(COUNT) + 100,
        "POINT_X": table["lon"],
        "utm_a": (table["lat"] * 110_574).round(),
        "survey date": 44_000 + np.arange(COUNT) // 9,
        "visited": "2021-06-30",
        "x_25833": 410_000 + np.arange(COUNT) % 7,
        "y_25833": 5_800_000 + np.arange(COUNT) % 11,
        "fold": np.arange(COUNT) % 10,
    }
    write_plots(**left_out, elevation=np.random.default_rng(1).integers(900, 2500, COUNT))
    written, stderr = study(*INIT, "--columns=*")
    modalities = written["sources"]["table"]["modalities"]
    assert modalities == {"covariates": {"columns": ["ndvi", "elevation"]}}
    assert all(name in stderr.partition("left out:")[2] for name in left_out)
    Path("plots.yaml").unlink()
    assert "OID_" in str(study(*INIT, "--columns=*,OID_")[0]["sources"])


@pytest.mark.slow
def test_a_spectrum_of_thousands_of_columns_is_read_and_the_limit_is_named():
    spectra = pd.DataFrame(np.random.default_rng(0).random((COUNT, 2151)).round(3)).add_prefix("nm")
    pd.concat([write_plots(), spectra], axis=1).to_csv("plots.csv", index=False)
    study(*INIT, "--columns=spectrum=nm*")
    store = TileStore(build(tiles_of(plan_of(study="plots.yaml"))))
    np.testing.assert_allclose(store.read("spectrum", np.arange(COUNT)), spectra, rtol=1e-6)
    Path("plots.csv").write_text(f"lon,lat,v{',a' * 10_000}\n1,2,3{',4' * 10_000}")
    assert "10,000" in refusal("labels", "plots.csv", "--value=v")


def test_rows_of_other_dates_stay_apart():
    once = write_plots()
    visits = [once.assign(when=day) for day in ("2020-06-30", "2021-06-30", "2021-06-30")]
    pd.concat(visits).to_csv("plots.csv", index=False)
    assert points_of(*INIT)["date"] == "when"
    assert len(stored_points()) == 2 * COUNT
    assert len(labels("--date=when", "--merge=mean")) == 2 * COUNT


def test_merged_angles_are_averaged_around_the_circle():
    Path("plots.csv").write_text("lon,lat,aspect\n6,50,350\n6,50,20\n7,50,100")
    printed = earthadapt("labels", "plots.csv", "--value=aspect", "--merge=mean")[0]
    np.testing.assert_allclose(pd.read_csv(StringIO(printed))["value"], [5, 100])


def test_plots_at_sea_that_would_be_on_land_if_swapped_stop_init():
    write_plots(lon=np.linspace(53, 55, COUNT), lat=np.linspace(-2, -1, COUNT))  # in England
    assert "swapped" in refusal(*INIT)
    assert points_of(*INIT, "--lon=lat", "--lat=lon")["lon"] == "lat"


@pytest.mark.parametrize("ending", ["gpkg", "fgb"])
def test_each_part_of_a_feature_is_a_plot_and_its_file_may_follow_the_layers(ending):
    write_raster(Path("a.tif"), np.ones((HEIGHT, WIDTH), "f4"), BOUNDS, CRS)
    parts = [
        shapely.MultiPoint([(WEST + 50 + 70 * n, NORTH - 60 * row) for n in range(12)])
        for row in range(1, 6)
    ]
    plots = geopandas.GeoDataFrame({"v": np.arange(5) + 0.5}, geometry=parts, crs=CRS)
    plots.to_crs(4326).to_file(f"plots.{ending}")
    study("init", "--value=v", "--layer", "a=a.tif", f"plots.{ending}")
    assert sorted(stored_points().labels) == np.repeat(plots["v"], 12).tolist()


def test_ground_that_polygons_share_counts_once():
    write_raster(Path("a.tif"), np.ones((HEIGHT, WIDTH), "f4"), BOUNDS, CRS)

    def square(left, top, side=40):
        return shapely.box(WEST + left, NORTH - top - side, WEST + left + side, NORTH - top)

    apart = [square(left, top) for left in range(0, 900, 100) for top in range(200, 700, 100)]
    shapes = {
        "wheat": [square(0, 0), square(20, 0), square(200, 0), square(400, 0), *apart[::2]],
        "pond": [square(220, 0), square(410, 10, 20), *apart[1::2]],
    }
    dissolved = [shapely.MultiPolygon(own[4:]) for own in shapes.values()]
    features = [(name, shape) for name, own in shapes.items() for shape in own[:4]]
    names, parts = zip(*features, *zip(shapes, dissolved, strict=True), strict=True)
    geopandas.GeoDataFrame({"v": names}, geometry=list(parts), crs=CRS).to_file("plots.gpkg")
    _, stderr = study("init", "plots.gpkg", "--value=v", "--layer=a=a.tif")
    points = stored_points()
    assert len(set(zip(points.lon.round(7), points.lat.round(7), strict=True))) == len(points)
    # Twins share 8 pixels, rivals both lose their 8, and the pond keeps its 4 within the field.
    assert len(points) == 16 * len(apart) + 24 + 16 + 16
    assert "overlapping polygon of another label" in stderr
