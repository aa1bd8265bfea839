"""The source `chips`: image files as tiles, their folders and indexes, and the set EuroSAT."""

import shutil
import zipfile
from pathlib import Path

import netCDF4
import numpy as np
import pandas as pd
import PIL.Image
import pytest
import rasterio
import shapely
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from earthadapt.keys.input_files import CHECKSUMS_VARIABLE
from earthadapt.runtime.errors import UserError
from earthadapt.sources.chips import source
from earthadapt.sources.chips.files import pixels_of, read_image
from earthadapt.storage.sharing import has_private_plots
from earthadapt.study.loading import load_grid
from earthadapt.study.plan import Plan
from earthadapt.tiles.regions import tile_outlines
from earthadapt.tiles.splits import Splits
from earthadapt.tiles.store import TileStore
from tests.support.chips import (
    SIZE,
    eurosat_plan,
    write_chip,
    write_chip_study,
    write_chips,
    write_eurosat,
)
from tests.support.commands import earthadapt, refusal
from tests.support.project import first_block
from tests.support.real_data import REAL_DATA, needs_real_data
from tests.support.server import serving
from tests.support.tiny import build, splits_of, tiles_of

INDEX = "index.csv", "--value", "label", "--chips", "path"
ONES = np.ones((3, SIZE, SIZE), np.uint8)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(CHECKSUMS_VARIABLE, "{}")


def initialised(*arguments):
    earthadapt("init", *arguments, "--out", "study.yaml")
    return Plan(load_grid({"study": "study.yaml"}))


def contents(plan):
    """The task's store, the names of its chips, and their images and classes."""
    path = build(tiles_of(plan))
    with netCDF4.Dataset(shutil.copy(path, "copy.nc")) as file:
        names = file["chip"][:].tolist()
    store = TileStore(path)
    rows = np.arange(len(store))
    labels = np.array(store.label.bands)[store.read_labels(rows).argmax(axis=1)]
    return store, names, store.read("image", rows), labels


def write_ground(values):
    """Write a layer with pixels of one degree, from 0 degrees east and 60 degrees north."""
    write_chip("ground.tif", values, crs="EPSG:4326", transform=rasterio.Affine(1, 0, 0, 0, -1, 60))


def read_pixels(path):
    return pixels_of(read_image(Path(path)), Path(path))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data(), st.sampled_from([".tif", ".png", ".npy"]), st.integers(1, 4))
def test_pixels_are_read_bit_for_bit(data, suffix, bands):
    types = ["uint8", "uint16"] + (["int16", "float32"] if suffix != ".png" else [])
    finite = {"allow_nan": False, "allow_infinity": False}
    values = data.draw(arrays(st.sampled_from(types), (bands, 5, 5), elements=finite))
    read = read_pixels(write_chip(f"chip{suffix}", values))
    assert read.tobytes() == values.astype(np.float32).tobytes()


def test_pictures_as_pillow_and_numpy_save_them():
    colours = np.random.default_rng(0).integers(256, size=(SIZE, SIZE, 3), dtype=np.uint8)
    picture = PIL.Image.fromarray(colours)
    picture.save("chip.jpg"), picture.quantize(7).save("palette.png"), np.save("last.npy", colours)
    picture.convert("L").save("grey.jpg"), picture.save("misnamed.jpg", "PNG")
    for name in ("chip.jpg", "palette.png", "misnamed.jpg"):
        expected = np.asarray(PIL.Image.open(name).convert("RGB"))
        assert np.array_equal(read_pixels(name), np.moveaxis(expected, 2, 0))
    assert np.array_equal(read_pixels("last.npy"), np.moveaxis(colours, 2, 0))
    assert np.array_equal(read_pixels("grey.jpg")[0], np.asarray(PIL.Image.open("grey.jpg")))


def test_no_data_is_missing_and_no_value_is_changed_unsaid():
    values = np.array([[[-(2**31), 2**24], [0, 1]]], np.int32)
    read = read_pixels(write_chip("a.tif", values, nodata=-(2**31)))
    assert np.array_equal(read, [[[np.nan, 2**24], [0, 1]]], equal_nan=True)
    for lost in (values + 1, values * 1e40):
        with pytest.raises(UserError, match=r"b\.tif: it holds .*32-bit"):
            read_pixels(write_chip("b.tif", lost))


@pytest.mark.parametrize(
    ("pattern", "packing"),
    [
        ("chips/{label}/{number}.tif", None),
        ("chips/set v1/images/{label}/{number}.png", "zip"),
        ("chips/{split}/{label}/{number}.npy", "gztar"),
        ("chips/{label}/{split}/{number}.png", None),
        ("chips/seg_{split}/seg_{split}/{label}/images/{number}.png", "tar"),
    ],
)
def test_folders_name_the_classes_and_splits(pattern, packing):
    index, pixels = write_chips(pattern)
    first = Path(index["path"][0])
    for stray in ("chips/LICENSE.txt", "chips/.DS_Store", f"{first}.aux.xml", "chips/preview.png"):
        Path(stray).write_text("no image")
    Path("chips/__MACOSX/crop").mkdir(parents=True)
    Path("chips/__MACOSX/crop/._0.png").write_text("no image")
    plan = initialised(shutil.make_archive("packed", packing, "chips") if packing else "chips")
    store, names, images, labels = contents(plan)
    order = [int(Path(name).stem) for name in names]
    assert sorted(order) == list(range(len(index)))
    assert np.array_equal(images, pixels[order])
    assert labels.tolist() == index["label"][order].tolist()
    assert np.isfinite(store.lon).all() == pattern.endswith(".tif")
    assert plan.grid.methods == ["mean", "trees", "ft"]
    rows = Splits.read(build(splits_of(plan))).rows
    if "split" in pattern:
        assert set(np.take(order, rows["random_test"])) == set(index.query("split == 'test'").index)
        assert (len(rows["train"]), len(rows["val"])) == (12, 2)
    else:
        assert len(rows["spatial_cv"]) == len(index)


def test_a_geotiff_keeps_its_own_grid_and_takes_layers_on_it():
    index, _ = write_chips()
    index.assign(lon=1.5, lat=2.5).drop(columns="split").to_csv("index.csv", index=False)
    eastings = np.tile(np.arange(395, 600, dtype=np.float32) + 0.5, (1, 60, 1))
    transform = rasterio.Affine(1000, 0, 395_000, 0, -1000, 5_550_000)
    write_chip("east.tif", eastings, crs="EPSG:32633", transform=transform)
    plan = initialised(*INDEX, "--layer", "east=east.tif", "--columns", "weather=*")
    store, *_ = contents(plan)
    rows, (systems, transforms) = np.arange(len(store)), store.grids()
    assert set(systems) == {"EPSG:32633"}
    assert transforms[3].tolist() == [10, 0, 427_000, 0, -10, 5_521_000]
    assert shapely.contains_xy(tile_outlines(store), store.lon, store.lat).all()
    expected = (transforms[:, [2]] + 10 * np.arange(SIZE) + 5) / 1000
    assert np.allclose(store.read("east", rows)[:, 0, 0], expected, atol=1e-3)
    assert store.modalities["weather"].bands == ("rain",)
    assert np.array_equal(store.read("weather", rows)[:, 0], index["rain"])
    assert plan.grid.methods == ["mean", "trees", "jt", "ttt_geo", "ridge", "assimilate"]


def test_an_index_gives_numbers_positions_dates_and_a_country():
    index, pixels = write_chips("pictures/{label}/{number}.png")
    index["path"] = [f"{number}" if number % 2 else f"crop\\{number}.png" for number in index.index]
    index["lon"], index["lat"] = np.where(index.index < 6, -4, 10) + index.index / 50, 40.5
    index.loc[6:, "lat"], index["day"] = 50 + index.index[6:] / 10, "2021-06-30"
    index.drop(columns="split").to_csv("index.csv", index=False, sep=";", decimal=",")
    shutil.make_archive("pictures", "zip", ".", "pictures")
    reading = "--value=rain", "--chips=path", "--folder=pictures.zip", "--date=day"
    plan = initialised("index.csv", *reading, "--resolution=20", "--hold-out=Spain")
    store = TileStore(build(tiles_of(plan)))
    rows = np.arange(len(store))
    assert np.array_equal(store.read("image", rows), pixels)
    assert np.array_equal(store.read_labels(rows)[:, 0], index["rain"])
    assert set(store.date) == {18808}
    assert set(store.grids()[1][:, 0]) == {20}
    assert Splits.read(build(splits_of(plan))).rows["geographic_test"].tolist() == list(range(6))


def test_a_chip_needs_neither_its_centre_nor_its_columns():
    index, pixels = write_chips()
    pixels[0, :, 2:6, 2:6] = 255
    write_chip(index["path"][0], pixels[0], (400_000, 5_500_000), nodata=255)
    index.assign(rain=index["rain"].shift(), snow=index["rain"].shift()).to_csv("index.csv")
    points = {"file": "index.csv", "value": "label", "classes": True, "chips": "path"}
    plan = write_chip_study(points, {"modalities": {n: {"columns": n} for n in ("rain", "snow")}})
    assert len(Splits.read(build(splits_of(plan))).rows["spatial_cv"]) == len(index)


def test_validation_takes_whole_groups_and_val_stands_in_for_a_test():
    index, _ = write_chips()
    index["split"], index["field"] = index["split"].replace("test", "Validation"), index.index // 2
    index.to_csv("index.csv", index=False)
    rows = Splits.read(build(splits_of(initialised(*INDEX, "--group", "field")))).rows
    assert rows["random_test"].tolist() == list(range(14, 20))
    assert len(rows["val"]) == 2 and set(rows["val"] // 2).isdisjoint(rows["train"] // 2)
    with pytest.raises(UserError, match=r"hold_out: label has its own points\.split"):
        load_grid({"study": "study.yaml", "splits": {"hold_out": "Spain"}})


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (ONES[:, :4, :4], "it has 4 x 4 pixels and 3 bands of 8 bits, and most chips have 8 x 8"),
        (ONES[:2], "2 bands of 8 bits, and most chips have 8 x 8 pixels and 3 bands"),
        (ONES.astype(np.uint16), "3 bands, and most chips have 8 x 8 pixels and 3 bands of 8 bits"),
        (ONES[:, :7], "it has 8 x 7 pixels and 3 bands. A chip must be square"),
    ],
)
@pytest.mark.parametrize("suffix", [".tif", ".npy"])
def test_a_chip_unlike_the_others_is_named(suffix, values, message):
    write_chips("chips/{label}/{number}" + suffix, count=6)
    write_chip(f"chips/crop/0{suffix}", values)
    said = refusal("init", shutil.make_archive("packed", "zip", "chips"))
    assert f"packed.zip/crop/0{suffix}: " in said and message in said


def test_chips_that_name_their_bands_are_matched_by_name():
    index, pixels = write_chips(count=6)
    for row, order in enumerate((1, 1, 1, -1, -1, 1)):
        write_chip(index["path"][row], pixels[row, ::order], None, ("B4", "B3", "B2")[::order])
    store, _, images, _ = contents(initialised("chips"))
    assert store.modalities["image"].bands == ("B4", "B3", "B2")
    assert np.array_equal(images[:3], pixels[::2])
    points = {"file": "chips", "value": "class", "classes": True, "positions": False}
    _, _, turned, _ = contents(write_chip_study(points, {"bands": ["B2", "B3", "B4"]}))
    assert np.array_equal(turned, images[:, ::-1])
    write_chip(index["path"][0], pixels[0], None, ("B8", "B3", "B2"))
    assert "0.tif: it has the bands B2, B3, B8" in refusal("init", "chips")


@pytest.mark.parametrize("suffix", [".tif", ".png", ".npy", ".jpg"])
@pytest.mark.parametrize("share", [0, 0.8])
def test_a_damaged_chip_is_named(suffix, share):
    noise = np.random.default_rng(0).integers(256, size=(3, 64, 64), dtype=np.uint8)
    path = write_chip(f"chip{suffix}", noise)
    if suffix == ".jpg":
        PIL.Image.fromarray(np.moveaxis(noise, 0, 2)).save(path)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(UserError, match=f"chip{suffix}: not a readable"):
        read_image(path)


def test_an_array_of_objects_is_not_unpickled():
    np.save("chip.npy", np.full((2, 2), None))
    with pytest.raises(UserError, match="not a readable"):
        read_image(Path("chip.npy"))


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("chips/crop/77.tif", "row 4: there is no chips/crop/77.tif"),
        ("chips/crop/0.tif", "row 4: chips/crop/0.tif is listed twice"),
    ],
)
def test_a_faulty_row_is_named(cell, message):
    index, _ = write_chips(count=6)
    index.loc[2, "path"] = cell
    index.to_csv("index.csv", index=False)
    assert message in refusal("init", *INDEX)


@pytest.mark.parametrize(
    "pattern",
    ["chips/{number}.png", "chips/{label}/zone{number}/a.png", "chips/{label}_masks/{number}.png"],
)
def test_folders_that_name_no_class_are_refused(pattern):
    write_chips(pattern, count=6)
    assert "do not name one class for each" in refusal("init", "chips")


def test_a_class_above_the_others_is_refused_but_unlabelled_test_chips_are_not():
    write_chips("chips/land/{label}/{number}.png", count=6)
    for number in range(3):
        write_chip(f"chips/water/{number}.png", ONES)
    assert "do not name one class for each" in refusal("init", "chips")
    Path("chips/land").rename("chips/train"), Path("chips/water").rename("chips/test")
    assert initialised("chips").grid.study.source_of("class").class_names() == ("crop", "forest")


def test_init_writes_a_study_elsewhere_with_columns_beside_a_layer():
    index, _ = write_chips()
    index["path"], index["soil"] = index["path"].str.removeprefix("chips/"), index.index % 3
    index.rename(columns={"split": "part"}).to_csv("index.csv", index=False)
    write_ground(np.ones((1, 60, 60), np.float32))
    arguments = *INDEX, "--folder=chips", "--split=part", "--columns=*", "--categorical=soil"
    assert "soil names columns too" in refusal("init", *arguments, "--layer=soil=atlas:elevation")
    earthadapt("init", *arguments, "--layer=z=ground.tif", "--no-data=z=7", "--out=deep/study.yaml")
    source = load_grid({"study": "deep/study.yaml"}).study.source_of("label")
    assert source.points_file.folder.samefile("chips")
    assert set(source.modalities) == {"image", "covariates", "soil", "z"}
    assert source.modalities["soil"].categorical and 7 in source.modalities["z"].missing


@pytest.mark.parametrize(
    ("option", "classes"),
    [("--classes", "0 1 2"), ("--missing=0", "1 2"), ("--valid=255", "0 1 2 255")],
)
def test_255_is_no_label_in_masks_unless_it_is_called_valid(option, classes):
    index, _ = write_chips(count=6)
    index["label"] = write_chip("mask.png", np.resize(np.uint8([0, 1, 2, 255]), (1, SIZE, SIZE)))
    index.to_csv("index.csv", index=False)
    source = initialised(*INDEX, option).grid.study.source_of("label")
    assert " ".join(source.class_names()) == classes


@pytest.mark.slow
def test_the_studys_own_layer_may_leave_its_range_at_new_chips():
    index, _ = write_chips()
    index.assign(day=["", *19 * ["2021-06-30"]]).to_csv("index.csv", index=False)
    ground = np.random.default_rng(0).random((1, 60, 60), np.float32)
    ground[:, 20:] += 1000  # south of 40 degrees north
    write_ground(ground)
    build(initialised(*INDEX, "--layer=z=ground.tif", "--date=day", "--no-network").scores)
    south = write_chip("south.tif", 50 * ONES, (4e5, 3e6))
    asking = "--config", "study=study.yaml", "--method=trees", "--out=out.csv"
    earthadapt("predict", south, *asking)
    assert pd.read_csv("out.csv")["unfamiliar"].tolist() == [1]
    assert "z: it runs from 1000" in refusal("predict", south, *asking, "--layer=z=ground.tif")
    assert "some rows have no date" in refusal("predict", "index.csv", *asking, "--date=day")


def test_a_link_to_nothing_is_named():
    write_chips(count=4)
    Path("chips/crop/9.tif").symlink_to("gone.tif")
    assert "chips/crop/9.tif: it is a link to nothing" in refusal("init", "chips")


def test_init_adds_no_assimilate_for_one_raster():
    index, _ = write_chips()
    write_ground(np.random.default_rng(0).random((1, 60, 60), np.float32))
    index.assign(lon=10.5 + 2 * index.index, lat=10.5 + 9 * (index.index % 5)).to_csv("plots.csv")
    plan = initialised(
        "plots.csv", "--value=rain", "--layer=ground=ground.tif", "--size=2", "--network"
    )
    assert set(plan.grid.methods) == {"mean", "trees", "forest", "jt", "ttt_geo"}


def test_a_study_that_does_not_fit_its_chips_is_refused_before_any_job():
    write_chips("chips/{label}/{number}.png", count=6)
    points = {"file": "chips", "value": "class", "classes": True}
    with pytest.raises(UserError, match=r"0\.png: it has no position"):
        write_chip_study(points).grid.study.source_of("cover").check_files()
    plan = write_chip_study(points | {"positions": False}, {"tile_size": 16})
    with pytest.raises(UserError, match="are for 16 x 16 pixels"):
        plan.grid.study.source_of("cover").check_files()


def test_the_key_follows_the_chips_and_not_their_place():
    write_chips(count=6)

    def key(folder):
        return tiles_of(write_chip_study({"file": folder, "value": "class", "classes": True})).key

    first = key("chips")
    Path("chips/notes.txt").write_text("no chip")
    assert key(shutil.copytree("chips", "elsewhere/renamed")) == first
    write_chip("chips/crop/0.tif", ONES)
    assert key("chips") != first


@pytest.mark.slow
@pytest.mark.usefixtures("blank_figures")
def test_chips_without_positions_go_from_init_to_a_report_and_predictions():
    index, pixels = write_chips("chips/{label}/{number}.png", count=60)
    initialised("chips", "--no-network")
    Path("few.yaml").write_text("{extends: study.yaml, splits: {folds: 2}}")
    build(Plan(load_grid({"study": "few.yaml"})).report)
    asking = "--config", "study=few.yaml", "--method", "trees", "--out", "out.csv"

    def predicted(*arguments):
        earthadapt("predict", *arguments, *asking)
        return pd.read_csv("out.csv")

    everything = predicted(shutil.make_archive("packed", "zip", "chips"))
    assert len(everything) == len(index)
    assert everything["class"].tolist() == everything["chip"].str.partition("/")[0].tolist()
    index[:3].to_csv("index.csv", index=False)
    assert predicted("index.csv", "--chips", "path")["class"].tolist() == [*index["label"][:3]]
    # Only the names tell that the bands of the second file are in another order.
    mixed = np.stack([pixels[1, 0], pixels[0, 1], pixels[0, 2]])
    write_chip("new/a.tif", mixed, (4e5, 5e6), ("red", "green", "blue"))
    write_chip("turned.tif", mixed[::-1], (4e5, 5e6), ("blue", "green", "red"))
    compared = ["lon", "probability", "dissimilarity"]
    assert predicted("turned.tif")[compared].equals(predicted("new")[compared])
    for name, values, names, message in (
        ("small", ONES[:, :4, :4], None, "are for 8 x 8 pixels and 3 bands"),
        ("other", ONES, ("nir", "red", "green"), "those of training red, green, blue"),
        ("scaled", 40 * pixels[1].astype(np.uint16), None, "seems to be in other units"),
    ):
        assert message in refusal(
            "predict", write_chip(f"{name}.tif", values, None, names), *asking
        )
    assert "no layers to map" in refusal("predict", *asking[:-1], "map.tif")


@pytest.mark.slow
def test_masks_become_labels_and_predictions_become_masks():
    index, pixels = write_chips()
    masks = np.where(pixels[:, :1] > 120, 7, 3).astype(np.uint8)
    masks[:, :, 0] = 255
    index["label"] = [write_chip(f"masks/{row}.png", mask) for row, mask in enumerate(masks)]
    index.to_csv("index.csv", index=False)
    plan = initialised(*INDEX, "--columns", "rain", "--no-network")
    store = TileStore(build(tiles_of(plan)))
    labels = store.read_labels(np.arange(len(store)))
    assert (store.task_kind, store.label.bands) == ("segmentation", ("3", "7"))
    assert np.isnan(labels[:, :, 0]).all()
    assert np.array_equal(labels[:, 1, 1:], masks[:, 0, 1:] == 7)
    assert has_private_plots(plan)
    build(plan.scores)
    asking = "--config", "study=study.yaml", "--method", "trees", "--out", "out.csv"
    assert "--without covariates" in refusal("predict", "chips", *asking)
    earthadapt("predict", "index.csv", *asking)
    for number, row in enumerate(pd.read_csv("out.csv").itertuples()):
        with rasterio.open(f"out_masks/{row.row}.tif") as mask, rasterio.open(row.path) as chip:
            assert (mask.crs, mask.transform) == (chip.crs, chip.transform)
            assert np.array_equal(mask.read(1)[1:], masks[number, 0, 1:])
    assert "out_masks exists" in refusal("predict", "index.csv", *asking)


def test_a_folder_is_a_class_whatever_its_name_and_no_image_is_overlooked():
    for number, name in enumerate(3 * ["NA", "null", "-9999", "water"]):
        write_chip(f"chips/{name}/{number}.png", ONES)
    assert len(contents(initialised("chips"))[0].label.bands) == 4
    study = Path("study.yaml")
    assert "valid:" in study.read_text()
    plan = Plan(load_grid({"study": str(study), "tasks": {"class": {"points": {"valid": None}}}}))
    assert len(TileStore(build(tiles_of(plan)))) == 12
    PIL.Image.new("RGB", (SIZE, SIZE)).save("chips/water/odd.bmp")
    assert "odd.bmp: not a readable" in refusal("init", "chips")


def test_init_takes_the_atlass_layers_by_name():
    write_chips()[0].to_csv("index.csv", index=False)
    plan = initialised(*INDEX, "--layer", "atlas:land_cover", "--layer", "z=atlas:elevation")
    layers = plan.grid.study.sources["chips"].modalities
    assert (layers["land_cover"].classes[0], layers["z"].units) == ("water", "m")
    assert "Did you mean 'atlas:elevation'" in refusal("init", *INDEX, "--layer", "atlas:elevaton")


def test_masks_of_a_quantity():
    index, pixels = write_chips()
    heights = pixels[:, :1] / np.float32(4)
    index["label"] = [write_chip(f"h/{row}.tif", h, nodata=5) for row, h in enumerate(heights)]
    index.to_csv("index.csv", index=False)
    labels = TileStore(build(tiles_of(initialised(*INDEX)))).read_labels(np.arange(len(index)))
    assert np.array_equal(labels, np.where(heights == 5, np.nan, heights), equal_nan=True)


def test_the_example_of_the_docs():
    index, _ = write_chips(count=4)
    index.to_csv("index.csv", index=False)
    Path("example.yaml").write_text(first_block("docs/chips.md", "yaml"))
    stages = {
        artifact.stage.folder.name
        for artifact in Plan(load_grid({"study": "example.yaml"})).artifacts
    }
    assert {"layers", "points", "tiles"} <= stages


def test_eurosat_takes_every_third_chip_and_unfills_the_gaps(monkeypatch):
    rows = write_eurosat(monkeypatch).iloc[2::3]
    plan = eurosat_plan(folder="published")
    store, names, images, labels = contents(plan)
    assert (names, labels.tolist()) == (rows.index.tolist(), rows["label"].tolist())
    assert images[:, 0, 0, 0].tolist() == [30, 60, 90, 120, 150, 180]
    assert np.array_equal(store.lon, rows["longitude"])
    expected = np.log10(1 + rows[["night_lights", "pop_density"]]).to_numpy(copy=True)
    expected[3, 0] = expected[4, 1] = np.nan
    assert np.allclose(store.read("settlement", np.arange(6)), expected, equal_nan=True)
    assert np.argwhere(np.isnan(store.read("terrain", np.arange(6)))).tolist() == [[0, 0], [5, 1]]
    study = plan.grid.study
    assert study.source_of("cover").is_a_benchmark and study.splits_of("cover") == study.splits


def test_eurosat_is_the_same_from_a_download_an_archive_and_folders(monkeypatch, tmp_path):
    write_eurosat(monkeypatch)
    found = set()

    def note(**points):
        tiles = tiles_of(eurosat_plan(**points))
        found.add((tiles.key, TileStore(build(tiles)).digest()))
        shutil.rmtree("data")

    with serving(tmp_path / "published") as server:
        shutil.copy("published/any name.zip", "published/whole.zip")
        monkeypatch.setattr(source, "EUROSAT_CHIPS", f"{server.url}/whole.zip")
        monkeypatch.setattr(source, "EUROSAT_INDEX", server.url)
        note()
    assert len(server.requests) == 4
    note(folder="published")
    zipfile.ZipFile("published/whole.zip").extractall("published")
    Path("published/whole.zip").unlink(), Path("published/any name.zip").unlink()
    note(folder="published")
    assert len(found) == 1
    next(Path("published").rglob("River_6.jpg")).write_bytes(b"another")
    with pytest.raises(UserError, match=r"published: its 6 chips .* are not the published ones"):
        note(folder="published")
    Path("published/val_index.csv").write_text("edited")
    with pytest.raises(UserError, match=r"it is not the published val_index\.csv"):
        note(folder="published")


@needs_real_data
@pytest.mark.slow
def test_real_geotiffs_and_their_png_copies_equal_the_store():
    real = REAL_DATA / "chips/eurosat_ms"
    store, names, images, labels = contents(initialised(real))
    index = pd.read_csv(real / "index.csv", index_col="path").loc[names]
    assert len(index) == 160 and labels.tolist() == index["label"].tolist()
    assert np.allclose([store.lon, store.lat], index[["lon", "lat"]].T, atol=1e-6, rtol=0)
    for name, image in zip(names, images, strict=True):
        with rasterio.open(real / name) as file:
            assert np.array_equal(file.read(), image)
            write_chip(Path("png", name).with_suffix(".png"), file.read([4, 3, 2]))
    Path("study.yaml").unlink()
    assert np.array_equal(contents(initialised("png"))[2], images[:, [3, 2, 1]])
