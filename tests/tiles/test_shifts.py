"""Test sets by a selection, a view or another source."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from affine import Affine
from hypothesis import given
from hypothesis import strategies as st
from rasterio.enums import Resampling
from rasterio.io import MemoryFile

from earthadapt.evaluation.evaluate import test_sets as sets_of
from earthadapt.evaluation.records import Record
from earthadapt.runtime.errors import UserError
from earthadapt.tiles.modality import stand_in_key
from earthadapt.tiles.regions import overlaps_any, tile_outlines
from earthadapt.tiles.shift_settings import map_classes
from earthadapt.tiles.splits import Splits
from earthadapt.tiles.store import TileStore
from earthadapt.tiles.subset import Tiles, coarsen
from earthadapt.workflow.checks import check_unfinished_runs
from tests.support.plots import write_plots, write_study
from tests.support.tiny import (
    BOUNDS,
    SHAPE,
    build,
    checkpoint_of,
    plan_of,
    read_raster,
    record_of,
    splits_of,
    tiles_of,
    write_raster,
)

GRID = {"bounds": list(BOUNDS), "resolution": 0.5, "tile_size": 8}
COARSE = {"kind": "scale", "coarsen": {"image": 2}}
COVER = {"raster": "rasters/cover.tif", "classes": {"10": "low", "20": "middle", "300": "high"}}


def shifted(plan, name):
    """The training store, and the shift's test set."""
    record = record_of(plan, "mean")
    for artifact in record.upstream:
        build(artifact)
    store, splits = TileStore(tiles_of(plan).path), Splits.read(splits_of(plan).path)
    return store, sets_of(record.input_paths, store, splits, splits.statistics(100))[name]


def with_other_source(bands=("b", "g", "r"), grid=GRID, **shift):
    """The same ground, from a source with other names and units for the bands and classes."""
    write_raster(Path("rasters/photo.tif"), read_raster("rasters/image.tif")[::-1] / 10)
    photo = {"raster": "rasters/photo.tif", "bands": list(bands)}
    label = COVER | {"classes": {"10": "valley", "20": "slope", "300": "High"}}
    return {
        "sources": {"other": {"grid": grid, "modalities": {"image": photo}}},
        "tasks": {
            "height": {"kind": "segmentation", "label": COVER},
            "relief": {"source": "other", "kind": "segmentation", "label": label},
        },
        "shifts": {
            "theirs": {
                "kind": "source",
                "test_on": "relief",
                "bands": {"image": {"red": "r", "green": "g", "blue": "b"}},
                "classes": {"valley": "low"},
            }
            | shift
        },
    }


@given(st.integers(0, 2**32), st.sampled_from([2, 4, 8]))
def test_coarsening_is_what_gdal_reads_from_a_coarser_raster(seed, factor):
    values = np.random.default_rng(seed).random((1, 2, 8, 8)).astype("f4")
    side = 8 // factor
    profile = {"driver": "GTiff", "count": 2, "dtype": "float32", "width": side, "height": side}
    with MemoryFile() as file, file.open(transform=Affine.scale(2, -2), **profile) as raster:
        raster.write(values[0].reshape(2, side, factor, side, factor).mean(axis=(2, 4)))
        expected = raster.read(out_shape=(2, 8, 8), resampling=Resampling.bilinear)
    assert np.allclose(coarsen(values, factor)[0], expected, atol=1e-6)


def test_no_data_neither_spreads_nor_darkens_its_neighbours():
    values = np.full((1, 1, 8, 8), 5, "f4")
    values[..., :5, :4] = np.nan
    assert np.array_equal(coarsen(values, 4), values, equal_nan=True)


def test_a_view_changes_the_named_bands_of_the_random_test_and_nothing_else(tiny):
    bands = {"image": {"red": "blue", "green": "none"}}
    plan = plan_of(shifts={"other": {"kind": "sensor", "bands": bands}})
    store, (view, rows, _) = shifted(plan, "other")
    assert np.array_equal(rows, Splits.read(splits_of(plan).path).rows["random_test"])
    image, viewed = store.read("image", rows), view.read("image", rows)
    assert np.array_equal(viewed[:, [0, 2]], image[:, [2, 2]], equal_nan=True)
    assert np.isnan(viewed[:, 1]).all()
    for name in ("cover", "rain", "location", "lon"):
        assert np.array_equal(view.read(name, rows), store.read(name, rows))
    (wavelengths,) = Tiles(view, rows).read([stand_in_key("image")], np.arange(2)).values()
    assert np.allclose(wavelengths, [0.49, np.nan, np.nan], equal_nan=True)


def test_a_stand_in_is_rescaled_by_the_training_tiles_alone(tiny):
    shift = {"kind": "sensor", "bands": {"image": {"red": "blue"}}, "rescale": True}
    plan = plan_of(shifts={"other": shift})
    store, (view, _, _) = shifted(plan, "other")
    train = Splits.read(splits_of(plan).path).rows["train"]
    viewed, red = (reader.read("image", train)[:, 0] for reader in (view, store))
    for moment in (np.nanmean, np.nanstd):
        assert moment(viewed) == pytest.approx(moment(red), rel=1e-4)


def test_a_new_view_keeps_the_models_and_their_other_scores(tiny):
    before, after = plan_of(), plan_of(shifts={"coarse": COARSE})
    checkpoint = checkpoint_of(after, "jt")
    assert checkpoint.path == checkpoint_of(before, "jt").path
    assert record_of(after, "jt").inputs["shifts"] in checkpoint.upstream
    old, new = (Record.read(build(record_of(p, "ttt_geo"))).splits for p in (before, after))
    for split in old:
        assert np.array_equal(old[split]["squared_error"], new[split]["squared_error"])
    assert np.array_equal(new["coarse"]["count"], new["random_test"]["count"])
    assert not np.allclose(new["coarse"]["squared_error"], new["random_test"]["squared_error"])


def test_under_folds_each_viewed_plot_is_predicted_by_the_fold_that_left_it_out(tiny):
    write_plots(tiny)
    same = {"kind": "sensor", "bands": {"image": {"red": "red"}}}
    write_study(tiny, {"value": "SOC"}, shifts={"same": same}, encoders=[])
    plan = plan_of(
        study="plots.yaml", comparisons={"t": {"methods": ["trees"], "baseline": "mean"}}
    )
    results = Record.read(build(record_of(plan, "trees"))).splits
    assert np.array_equal(results["same"]["prediction"], results["spatial_cv"]["prediction"])
    build(plan.scores)
    first, second = pd.read_csv("results/plots/tests.csv")[["ci_low", "ci_high"]].to_numpy()
    assert first[0] < first[1]
    assert np.array_equal(first, second)


def test_a_region_is_held_out_as_the_first_hold_out_is(tiny):
    write_plots(tiny)
    by_splits = plan_of(splits={"hold_out": "region.gpkg"})
    region = {"kind": "geographic", "region": "region.gpkg"}
    by_shift = plan_of(splits={"hold_out": "none"}, shifts={"north": region})
    first, second = (Splits.read(build(splits_of(p))).rows for p in (by_splits, by_shift))
    assert [list(rows) for rows in first.values()] == [list(rows) for rows in second.values()]

    africa = {"kind": "geographic", "region": "Africa"} | COARSE
    plan = plan_of(shifts={"north": region, "both": africa})
    store, (_, rows, _) = shifted(plan, "both")
    splits = Splits.read(splits_of(plan).path).rows
    assert np.array_equal(rows, splits["geographic_test"])
    tested = tile_outlines(store)[[*rows, *splits["north"]]]
    assert not overlaps_any(tile_outlines(store)[splits["train"]], tested).any()
    titles = [gap.title for gap in plan.grid.study.gaps_of("height")]
    assert titles == ["height:geographic_test", "height:north", "height"]


def write_dated_plots(folder, dates=("2019-03-01", "2020/3/1", "2021-03-01T10:30")):
    """Each plot in three years, and a raster whose half-yearly bands hold their own number."""
    write_plots(folder, 30)
    table = pd.read_csv("plots.csv")
    pd.concat(table.assign(visit=date) for date in dates).to_csv("plots.csv", index=False)
    write_raster(folder / "rasters/series.tif", np.arange(5.0)[:, None, None] + np.zeros(SHAPE))
    Path("timeline.txt").write_text("2019-04-01\n2019-10-01\n2020-04-01\n2020-10-01\n2021-04-01\n")
    series = {"raster": "rasters/series.tif", "timeline": "timeline.txt", "steps": 2}
    source = {"grid": {"tile_size": 2}, "modalities": {"series": series}}
    points = {"value": "SOC", "date": "visit", "merge": "mean"}
    write_study(folder, points, sources={"local": source}, encoders=[])


def test_dated_points_take_their_own_part_of_a_series_and_a_period_is_held_out(tiny):
    write_dated_plots(tiny, ("2018-07-01", "2019-03-01", "2020/3/1", "2021-03-01T10:30", ""))
    plan = plan_of(study="plots.yaml", shifts={"late": {"kind": "temporal", "dates": "2021"}})
    store, (_, rows, _) = shifted(plan, "late")
    assert rows.tolist() == list(range(90, 120))
    assert len(store) == 120
    assert Splits.read(splits_of(plan).path).rows["train"].tolist() == list(range(90))
    steps = store.read("series", np.array([0, 30, 60, 90]))[..., 0, 0]
    assert np.allclose(steps, [[np.nan, 0], [0, 1], [2, 3], [4, np.nan]], equal_nan=True)
    days = {"late": {"kind": "temporal", "dates": ["2020-03-01", "2021-03-01"]}}
    assert len(shifted(plan_of(study="plots.yaml", shifts=days), "late")[1].rows) == 60


def test_an_empty_period_and_an_ambiguous_date_are_refused(tiny):
    write_dated_plots(tiny)
    plan = plan_of(study="plots.yaml", shifts={"late": {"kind": "temporal", "dates": 2030}})
    with pytest.raises(UserError, match=r"shifts\.late: 0 .* from 2019-03-01 to 2021-03-01"):
        build(splits_of(plan))
    write_dated_plots(tiny, ["03/04/2021"])
    with pytest.raises(UserError, match="row 2: date: '03/04/2021' is not a year"):
        check_unfinished_runs(plan_of(study="plots.yaml"))


def test_another_source_comes_with_the_trained_bands_and_classes(tiny):
    plan = plan_of(**with_other_source(region="Africa"))
    assert plan.grid.tasks == ["height"]
    store, (view, rows, _) = shifted(plan, "theirs")
    cover = store.read("cover", np.arange(len(store)))
    african = Splits.read(splits_of(plan).path).rows["geographic_test"]
    assert rows.tolist() == [row for row in african if (cover[row] != 1).any()]
    assert np.allclose(10 * view.read("image", rows), store.read("image", rows), equal_nan=True)
    expected = np.where(cover[rows, None] == 1, np.nan, store.read_labels(rows))
    assert np.array_equal(view.read_labels(rows), expected, equal_nan=True)
    assert np.isnan(view.read("rain", rows)).all()
    assert (view.read("cover", rows) == -1).all()


@pytest.mark.slow
def test_a_model_is_tested_and_adapted_on_another_source(tiny):
    plan = plan_of(**with_other_source(rescale=True), methods=["ttt_geo"], training={"epochs": 12})
    build(plan.scores)
    table = pd.read_csv("results/tiny/robustness.csv").set_index(["shift", "method"])
    hits = Record.read(record_of(plan, "ttt_geo").path).splits["theirs"]
    assert hits["labelled"][:, 1].sum() == 0
    assert hits["hits"].sum() > 0.6 * hits["labelled"].sum()
    assert table.loc["source", "ttt_geo"]["ood"] > table.loc["source", "mean"]["ood"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"classes": {"vally": "low"}}, r"classes: unknown class of the .* mean 'valley'"),
        ({"classes": {"valley": "lo"}}, r"classes: unknown trained class 'lo'.* mean 'low'"),
        ({"classes": None}, r"classes: the test set's class 'valley' was not trained"),
        ({"classes": {"High": "none"}}, "no class of the test set maps to low, middle, high"),
        ({"bands": {}}, r"bands: red, green, blue of image in height cannot be matched in relief"),
        ({"bands": {"image": {"red": "r"}}}, r"bands: green, blue of image .* image: b, g, r"),
        ({"bands": {"image": {"red": "nir"}}}, r"bands\.image: unknown band 'nir'"),
        ({"bands": {"image": {"rot": "r"}}}, r"bands\.image: unknown band 'rot'"),
        ({"bands": {"image": dict.fromkeys(["red", "green", "blue"], "none")}}, "no band of image"),
        ({"split": "train"}, "split: relief prescribes none"),
        ({"dates": [2020, 2021]}, "dates: the tiles of relief have none"),
        ({"dates": [2021, 2020]}, "dates: give the earlier day first"),
        ({"test_on": "relif"}, "test_on: unknown task 'relif'"),
        ({"coarsen": {"image": 3}}, r"coarsen\.image: give a divisor"),
        ({"coarsen": 2}, "coarsen: name the modality too"),
        ({"metric": "r2"}, "metric: unknown metric of height 'r2'"),
        ({"kind": "spectral"}, "kind: Input should be 'geographic', "),
    ],
)
def test_a_faulty_shift_is_refused_before_any_job(tiny, changes, message):
    study = with_other_source()
    study["shifts"]["theirs"] |= changes
    with pytest.raises(
        UserError, match=r"shifts\.theirs\..*" + message.partition(": ")[2]
    ) as error:
        check_unfinished_runs(plan_of(**study))
    assert error.match(message)
    assert not Path("data").exists()


def test_other_units_sizes_and_kinds_are_refused(tiny):
    study = with_other_source()
    study["sources"]["other"]["modalities"]["image"]["units"] = "dB"
    study["sources"]["local"] = {"modalities": {"image": {"units": "1e-4"}}}
    with pytest.raises(UserError, match=r"image\.r \(dB\) cannot be matched .* rescale: true"):
        plan_of(**study)
    with pytest.raises(UserError, match="Give both sources one tile_size"):
        plan_of(**with_other_source(grid=GRID | {"tile_size": 4}))
    with pytest.raises(UserError, match="height is pixel_regression, and relief is segmentation"):
        plan_of(**study | {"tasks": {"relief": study["tasks"]["relief"]}})
    with pytest.raises(UserError, match="say what shifts"):
        plan_of(shifts={"idle": {"kind": "scale"}})
    with pytest.raises(UserError, match="a split has this name"):
        plan_of(shifts={"val": COARSE})


def test_several_labels_need_a_counterpart_for_every_trained_class():
    trained, tested = ["tree", "open water"], ["oak", "pine", "Open_Water", "road"]
    mapping = {"oak": "tree", "pine": "tree"}
    assert map_classes(trained, tested, mapping, "multilabel", "s") == [0, 0, 1, -1]
    with pytest.raises(UserError, match="no class of the test set maps to tree"):
        map_classes(trained, tested, {}, "multilabel", "s")
