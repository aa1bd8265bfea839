"""Countries as regions, and several regions that are each held out in turn."""

import geopandas
import numpy as np
import pytest
import shapely

from earthadapt.evaluation.records import Record
from earthadapt.runtime.errors import UserError
from earthadapt.tiles.regions import locate, read_outline
from earthadapt.tiles.settings import COUNTRY_OUTLINES, SplitSettings
from earthadapt.tiles.splits import Splits
from earthadapt.tiles.summary import Summary
from tests.support.tiny import build, checkpoint_of, plan_of, record_of, splits_of

PLACES = {
    "Madrid": (-3.70, 40.42),
    "Lisbon": (-9.14, 38.72),
    "Palma": (2.65, 39.57),
    "the sea off Valencia": (-0.1, 39.45),
    "the open Atlantic": (-15, 42),
    "Toulouse": (1.44, 43.60),
    "Andorra la Vella": (1.52, 42.51),
    "Chukotka, east of the date line": (183, 67),
}
IN_TURN = {"hold_out": {"west": "west.gpkg", "east": "east.gpkg", "Maghreb": ["DZ", "Morocco"]}}


def places_in(region):
    lon, lat = np.transpose(list(PLACES.values()))
    boxes = shapely.box(lon - 0.003, lat - 0.003, lon + 0.003, lat + 0.003)
    inside, outside = locate(boxes, COUNTRY_OUTLINES, SplitSettings(hold_out=region).hold_out, "")
    assert (inside != outside).all()
    return np.array(list(PLACES))[inside].tolist()


@pytest.fixture
def two_boxes(tiny):
    """Two regions that share the tiles between 12 and 16 degrees east."""
    for name, (west, east) in {"west": (1, 13), "east": (13, 23)}.items():
        box = shapely.box(west, 45, east, 55)
        geopandas.GeoDataFrame(geometry=[box], crs=4326).to_file(f"{name}.gpkg")


def test_a_country_holds_its_islands_and_coastal_waters():
    assert places_in("Spain") == ["Madrid", "Palma", "the sea off Valencia"]
    assert places_in(["Portugal", "France"]) == ["Lisbon", "Toulouse"]
    assert places_in("Russia") == ["Chukotka, east of the date line"]


def test_a_tile_on_a_border_is_neither_tested_nor_trained_on():
    box = np.array([shapely.box(-7.5, 39, -6.5, 40)])
    assert not np.any(locate(box, COUNTRY_OUTLINES, "Spain", ""))
    assert locate(box, COUNTRY_OUTLINES, "Portugal, Spain", "")[0].all()


@pytest.mark.parametrize("region", [["spain", "PRT"], "Portugal,ES", ["Spain", "Portugal", "ESP"]])
def test_countries_go_by_any_of_their_names_in_any_order(region):
    settings = SplitSettings(hold_out=region)
    assert settings.hold_out_name == "Portugal and Spain"
    outline = read_outline(COUNTRY_OUTLINES, settings.hold_out, "")
    assert shapely.contains_xy(outline, *PLACES["Madrid"])
    assert not shapely.contains_xy(outline, *PLACES["Toulouse"])


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        ({"hold_out": "Spian"}, "splits.hold_out: .*Did you mean 'Spain'"),
        ({"hold_out": ["Spain", "Asia"]}, "Asia is a continent"),
        ({"hold_out": {"a": "Spain", "b": "Itali"}}, "b: .*Did you mean 'Italy'"),
        ({"hold_out": {"a": "Spain"}}, "name 2 to 20 regions"),
        ({"hold_out": {"a": "Spain", "b": ["Italy", "ES"]}}, "must each name another region"),
        ({"hold_out": {"a": "Spain", "b": "Italy"}, "folds": 3}, "splits.folds: .*their place"),
        ({"hold_out": {"a": "Algeria", "b": "Peru"}}, "splits.hold_out.b: 0 labelled tiles"),
    ],
)
def test_a_faulty_region_is_refused(tiny, splits, message):
    with pytest.raises(UserError, match=message):
        build(splits_of(plan_of(splits=splits)))


def test_no_fold_learns_from_its_region_or_from_the_random_test(two_boxes):
    plan = plan_of(splits=IN_TURN)
    whole = Splits.read(build(splits_of(plan)))
    assert set(whole.lon[whole.regions == "west"]) == {2, 6, 10}
    assert set(whole.lon[whole.regions == "east"]) == {18, 22}
    assert sum(len(whole.rows[name]) for name in ("train", "val", "random_test")) == 90
    folds = [Splits.read(build(plan.recipes.fold_splits("height", fold))) for fold in range(3)]
    for name, fold in zip(["Maghreb", "east", "west"], folds, strict=True):
        assert fold.test_splits == ["geographic_test"]
        assert (fold.rows["geographic_test"] == np.flatnonzero(whole.regions == name)).all()
        for split in ("train", "val"):
            assert set(fold.rows[split]) <= set(whole.rows[split])
            assert name not in whole.regions[fold.rows[split]]
    on_both = (whole.lon == 14) & (whole.lat > 45)
    assert on_both[whole.rows["train"]].any()
    assert not any(on_both[fold.rows["train"]].any() for fold in folds[1:])
    overlap = Summary.read(build(plan.recipes.summary("height"))).overlap
    assert overlap == {"random_test": 0, "geographic_test": 0}


def test_the_geographic_test_is_the_folds_and_the_random_test_the_last_models(two_boxes):
    plan = plan_of(splits=IN_TURN)
    artifact = record_of(plan, "mean")
    record, whole = Record.read(build(artifact)), Splits.read(splits_of(plan).path)
    assert (record.splits["random_test"]["row"] == whole.rows["random_test"]).all()
    pooled = record.splits["geographic_test"]
    assert (pooled["row"] == np.flatnonzero(whole.regions)).all()
    west = Record.read(artifact.inputs["fold 2"].path).splits["geographic_test"]
    in_west = whole.regions[pooled["row"]] == "west"
    assert (pooled["squared_error"][in_west] == west["squared_error"]).all()
    assert "fold 0" not in checkpoint_of(plan, "jt").inputs  # it has validation tiles of its own
