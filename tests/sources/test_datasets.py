"""Published data sets, imported from miniature files and fetched from a loopback server."""

import hashlib
import json
import shutil
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray as xr
from PIL import Image

from earthadapt.keys import input_files
from earthadapt.runtime import importing
from earthadapt.runtime.errors import FieldError, UserError
from earthadapt.sources import downloads
from earthadapt.sources.datasets.catalogue import DATA_SETS
from earthadapt.sources.datasets.chips import sample_indices
from earthadapt.sources.datasets.ftw import CUT_SHARE
from earthadapt.study.loading import load_grid
from earthadapt.study.plan import Plan
from earthadapt.study.recipes import Recipes
from earthadapt.tiles.splits import Splits
from earthadapt.tiles.store import TileStore
from earthadapt.workflow import checks
from earthadapt.workflow.checks import require_data
from tests.support import mini_datasets as mini
from tests.support.project import Project, first_block
from tests.support.server import serving
from tests.support.tiny import build, read_raster, splits_of, tiles_of

STUDY = "extends: earthshift_data\nmethods: [mean]\nbudgets: [100]\nseeds: [1]\n"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Tests change copies of them only."""
    folder = tmp_path_factory.mktemp("datasets")
    mini.write_all(folder)
    return folder


@pytest.fixture(autouse=True)
def _workplace(tmp_path, monkeypatch, loopback_only):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(input_files.CHECKSUMS_VARIABLE, "{}")


def grid_of(files, task, source=None, **changes):
    """With `files` None, the data sets lie where they do by default."""
    settings = mini.settings(files or Path())
    for entry in settings["sources"].values():
        entry |= ({} if files else {"folder": None}) | (source or {})
    settings["tasks"][task] = settings["tasks"].get(task, {}) | changes
    Path("base.yaml").write_text(
        STUDY + "".join(f"{k}: {json.dumps(v)}\n" for k, v in settings.items())
    )
    trained = task if task in mini.TRAINED else "eurosat"
    return load_grid({"study": "base.yaml", "tasks": [trained]})


def tiles(files, task, source=None, **changes):
    return Recipes(grid_of(files, task, source, **changes)).tiles(task)


class Imported:
    def __init__(self, files, task, source=None, **changes):
        self.store = TileStore(build(tiles(files, task, source, **changes)))
        self.names = list(self.store._file["chip"][:])
        rows = self.store.predefined_splits().rows
        self.splits = {split: [self.names[row] for row in rows[split]] for split in rows}
        self.sizes = [len(names) for names in self.splits.values()]

    def values(self, chip, modality="image"):
        return self.store.read(modality, np.array([self.names.index(chip)]))[0]

    def label(self, chip):
        return self.store.read_labels(np.array([self.names.index(chip)]))[0]

    def classes(self, chip):
        return [self.store.label.bands[code] for code in np.flatnonzero(self.label(chip))]

    def mask(self, chip):
        label = self.label(chip)
        return np.where(np.isnan(label[0]), -1, label.argmax(axis=0))

    def position(self, chip):
        row = self.names.index(chip)
        return self.store.lon[row], self.store.lat[row]


def copy_of(files, name):
    return shutil.copytree(files / name, Path.cwd() / "copy" / name).parent


def photograph(path):
    with Image.open(path) as image:
        return np.moveaxis(np.asarray(image), 2, 0)


def day(date):
    return np.datetime64(date).astype(int)


@pytest.mark.parametrize("task", mini.TRAINED)
def test_a_trained_task_is_stored_as_it_was_planned(files, task):
    plan = Plan(grid_of(files, task))
    splits, store = Splits.read(build(splits_of(plan))), TileStore(tiles_of(plan).path)
    settings, source = plan.grid.study.tasks[task], plan.grid.study.source_of(task)
    assert (store.task_kind, store.label.bands) == (settings.kind, settings.class_names)
    assert store.label.per_pixel == (settings.training == {"epochs": 100})
    assert {
        name: (modality.bands, modality.units) for name, modality in store.modalities.items()
    } == {name: (modality.bands, modality.units) for name, modality in source.modalities.items()}
    assert tuple(splits.rows) == settings.stored_splits == ("train", "val", "random_test")
    assert all(np.array([len(rows) for rows in splits.rows.values()]) >= [12, 4, 4])
    assert sorted(np.concatenate(list(splits.rows.values()))) == list(range(len(store)))
    train = splits.rows["train"]
    assert [len(splits.training_rows(b)) for b in (1, 50, 100)] == [
        1,
        round(len(train) / 2),
        len(train),
    ]
    assert list(splits.training_rows(50)) != list(train[: round(len(train) / 2)])
    expected = np.nanmean(store.read("image", train), axis=(0, 2, 3), dtype=float)
    assert splits.statistics(100)["image"].mean == pytest.approx(expected)


def test_scenes_share_their_classes(files):
    resisc, merced = Imported(files, "resisc45"), Imported(files, "ucmerced")
    assert resisc.store.label == merced.store.label
    assert resisc.store.label.channels == 19
    assert resisc.sizes == merced.sizes == [16, 4, 8]  # one class in five is removed
    assert (
        resisc.classes("storage_tank_004") == merced.classes("storagetanks04") == ["storage_tank"]
    )
    assert "storagetanks04" in merced.splits["val"]
    file = files / "resisc45/NWPU-RESISC45/beach/beach_001.jpg"
    assert (resisc.values("beach_001") == photograph(file)).all()
    short = photograph(files / "ucmerced/UCMerced_LandUse/Images/beach/beach00.tif")
    assert short.shape == (3, 13, 16)
    assert merced.values("beach00").mean(axis=(1, 2)) == pytest.approx(
        short.mean(axis=(1, 2)), abs=1
    )
    systems, transforms = merced.store.grids()
    assert set(systems) == {""}
    assert np.isnan([*transforms.T, merced.store.lon]).all()


def test_classes_are_kept_merged_or_all_left(files):
    merged = Imported(files, "eurosat", classes={"SeaLake": "b", "Highway": "a", "AnnualCrop": "b"})
    assert merged.store.label.bands == ("b", "a")
    assert merged.sizes == [9, 3, 3]
    assert [merged.classes(f"id_000{n}") for n in (0, 1, 3)] == [["b"], ["a"], ["b"]]
    some = Imported(files, "bigearthnet", classes=["Marine waters", "Urban fabric"])
    codes = [set(mini.bigearthnet_chip(number)[0].flat) for number in range(20)]
    assert [list(some.label(chip)) for chip in some.names] == [
        [3 in present, 0 in present] for present in codes if present & {0, 3}
    ]
    with pytest.raises(UserError, match="no chip of the split train has one of the task's classes"):
        Imported(files, "eurosat", classes=["Forest", "River"])


def test_eurosat(files):
    eurosat = Imported(files, "eurosat")
    assert eurosat.sizes == [12, 4, 4]
    assert eurosat.classes("id_0002") == ["PermanentCrop"]
    with h5py.File(files / "eurosat/m-eurosat/id_0002.hdf5") as file:
        bands = np.stack([file[name] for name in mini.EUROSAT_BANDS])
    assert (eurosat.values("id_0002") == bands[[3, 2, 1]]).all()
    assert (eurosat.values("id_0002", "red_edge") == bands[[4]]).all()


def test_bigearthnet(files):
    imported = Imported(files, "bigearthnet")
    chip, (_, optical, radar) = imported.names[7], mini.bigearthnet_chip(7)
    assert imported.sizes == [12, 4, 4]
    assert imported.classes(chip) == ["Urban fabric", "Marine waters"]
    assert (imported.values(chip) == np.delete(optical, [0, 9], axis=0)).all()
    assert (imported.values(chip, "radar") == radar[::-1]).all()
    # The first chip is centred on its zone's meridian.
    assert imported.position(imported.names[0]) == pytest.approx((15, 47.85), abs=0.01)
    assert imported.store.lon[0] == pytest.approx(15, abs=1e-8)
    assert set(imported.store.date) == {day("2017-06-13")}


def test_floods(files):
    floods, chip = Imported(files, "sen1floods11"), "Sri-Lanka_2"
    assert floods.sizes == [12, 4, 4]  # without the chip that is all cloud
    layers = files / "sen1floods11/data/flood_events/HandLabeled"
    optical, radar, mask = (
        read_raster(layers / layer / f"{chip}_{layer}.tif")
        for layer in ("S2Hand", "S1Hand", "LabelHand")
    )
    np.testing.assert_array_equal(floods.values(chip), np.where(optical, optical, np.nan))
    np.testing.assert_array_equal(floods.values(chip, "radar"), radar)
    assert (floods.mask(chip) == mask[0]).all()
    assert set(mask.flat) == {-1, 0, 1}
    np.testing.assert_array_equal(floods.store.date[:2], [day("2017-05-28"), day("2018-08-04")])

    small = Imported(files, "sen1floods11", {"tile_size": 4})
    assert small.position(chip) == floods.position(chip) == pytest.approx((80.208, 6.992))
    assert small.store.grids()[1][2] == pytest.approx([4e-3, 0, 80.2, 0, -4e-3, 7])
    assert (small.mask(chip) == mask[0, 2::4, 2::4]).all()
    values = small.values(chip, "radar")
    assert np.argwhere(np.isnan(values[0])).tolist() == [[0, 0]]  # no data does not spread
    assert np.nanmin(radar) <= np.nanmin(values)
    assert np.nanmax(values) <= np.nanmax(radar)


def test_deepglobe(files):
    globe = Imported(files, "deepglobe")
    assert globe.store.label.bands == ("urban", "forest", "water", "barren")
    assert globe.sizes == [36, 4, 4]
    assert globe.splits["random_test"] == ["40", "41", "42", "43"]
    expected = mini.stripes(4, 5)
    expected[expected == 4], expected[0, 0] = -1, -1  # agriculture, and a stray colour
    assert (globe.mask("4") == expected).all()
    image = photograph(files / "deepglobe/data/training_data/images/4_sat.jpg")
    assert np.abs(globe.values("4") - image.reshape(3, 16, 2, 16, 2).mean(axis=(2, 4))).mean() < 10


def test_dfc2022(files):
    france, chip = (
        Imported(files, "dfc2022"),
        "Nantes_Saint-Nazaire/06-2014-0000-6300-LA93-0M50-E080",
    )
    assert list(france.splits) == ["random_test"]
    assert france.sizes == [10]
    assert (france.mask(chip) == mini.COVER_CODES[mini.stripes(0, 5)]).all()
    assert france.position(chip) == pytest.approx((3, 46.5))  # the origin of Lambert-93
    assert Imported(files, "dfc2022", splits="official").sizes == [7, 1, 2]
    plain = xr.open_dataset(shutil.copy(france.store.path, "plain.nc"))
    with plain:
        assert plain.label.shape == (10, 16, 16)
        assert set(plain.crs.values) == {"EPSG:2154"}


def test_the_catalogue_agrees_with_torchgeo():
    from torchgeo import datasets

    assert DATA_SETS["dfc2022"].classes == datasets.DFC2022.classes
    assert DATA_SETS["deepglobe"].classes == datasets.DeepGlobeLandCover.classes
    assert list(DATA_SETS["bigearthnet"].classes) == datasets.BigEarthNetV2.class_set
    assert DATA_SETS["ftw"].countries == datasets.FieldsOfTheWorld.valid_countries
    for name, listed in (("resisc45", datasets.RESISC45), ("ucmerced", datasets.UCMerced)):
        lines = listed.__doc__.partition("Dataset classes:")[2].partition("This dataset")[0]
        assert DATA_SETS[name].classes == tuple(lines.split()[1::2])


def test_addresses_and_checksums_agree_with_torchgeo():
    from torchgeo.datasets import RESISC45, FieldsOfTheWorld, UCMerced

    def catalogued(name):
        data_set = DATA_SETS[name]
        return {f"{data_set.url}/{file}": md5 for file, md5 in data_set.checksums.items()}

    if not hasattr(RESISC45, "md5"):
        pytest.skip("this torchgeo lists no MD5 checksums")
    lists = {url: RESISC45.split_md5s[split] for split, url in RESISC45.split_urls.items()}
    assert catalogued("resisc45") == lists | {RESISC45.url: RESISC45.md5}
    lists = {UCMerced.url + f: UCMerced.split_md5s[s] for s, f in UCMerced.split_filenames.items()}
    assert catalogued("ucmerced") == lists | {UCMerced.url + UCMerced.filename: UCMerced.md5}
    assert catalogued("ftw") == {
        f"{FieldsOfTheWorld.base_url}{country}.zip": md5
        for country, md5 in FieldsOfTheWorld.country_to_md5.items()
    }


def test_addresses_on_hugging_face_name_a_commit():
    revisions = [data_set.url.partition("/resolve/")[2] for data_set in DATA_SETS.values()]
    assert [len(path.partition("/")[0]) for path in revisions if path] == [40] * 4


def test_fields_in_two_seasons(files):
    first, second = Imported(files, "ftw_season"), Imported(files, "ftw_season_b")
    # The recipe of EarthShift, on all 22 names. The chip that lacks an image goes afterwards.
    seed = int(hashlib.md5(b"42_denmark").hexdigest(), 16) % 2**32
    names = np.random.default_rng(seed).permutation([f"g0_{n:05}" for n in range(22)])
    for split, part in zip(first.splits.values(), np.split(names, [15, 17]), strict=True):
        expected = {f"denmark/{name}/a" for name in part if name != "g0_00003"}
        assert {chip for chip in split if chip.startswith("denmark")} == expected
    assert second.splits == {"random_test": [c[:-1] + "b" for c in first.splits["random_test"]]}
    for imported, chip in ((first, first.splits["random_test"][0]), (second, second.names[0])):
        country, name, window = chip.split("/")
        image = read_raster(files / f"ftw/{country}/s2_images/window_{window}/{name}.tif")
        assert (imported.values(chip) == image).all()
    expected = mini.stripes(1, 3)
    expected[0, 0] = -1
    assert (first.mask("germany/g0_00001/a") == expected).all()
    assert first.position("south_africa/g0_00001/a") == pytest.approx((19.108, -33.008))


def test_no_cut_parts_a_chips_windows(files):
    official, cut = Imported(files, "ftw_germany_denmark"), Imported(files, "ftw_germany_year")
    assert official.sizes == [24, 8, 8]
    assert cut.sizes == [16, 8, 8]
    assert sorted(cut.splits["train"] + cut.splits["random_test"]) == official.splits["train"]
    for chips in cut.splits.values():
        assert chips == [chip[:-1] + window for chip in chips[::2] for window in "ab"]
    assert Imported(files, "ftw_germany_test").names == official.splits["random_test"]
    assert 2 * len(sample_indices(306, CUT_SHARE)) == 200  # of the real 612 samples


@pytest.mark.parametrize(
    ("task", "source", "changes", "message"),
    [
        ("eurosat", {"name": "eurosatt"}, {}, r"sources.\w+.name: .* Did you mean 'eurosat'"),
        ("eurosat", {"tile_size": 0}, {}, r"sources.\w+.tile_size: "),
        ("eurosat", {}, {"classes": ["Forrest", "River"]}, "eurosat.classes: .* mean 'Forest'"),
        ("eurosat", {}, {"classes": ["River"]}, "eurosat.classes: too few"),
        ("eurosat", {}, {"windows": "a"}, "eurosat.windows: unknown key"),
        ("eurosat", {}, {"splits": "cut_train"}, "eurosat.splits: unknown scheme"),
        ("eurosat", {}, {"only": ["test"]}, "eurosat.only: .* mean 'random_test'"),
        ("dfc2022", {}, {"only": ["train"]}, "dfc2022.only: leaves no split"),
        ("ftw_season", {}, {"countries": "germani"}, "ftw_season.countries: .* mean 'germany'"),
    ],
)
def test_mistakes_are_refused_at_planning(task, source, changes, message):
    with pytest.raises(UserError, match=message):
        grid_of(None, task, source, **changes)


@pytest.mark.parametrize("harm", ["cut short", "missing"])
@pytest.mark.parametrize(
    ("task", "file"),
    [
        ("resisc45", "resisc45/NWPU-RESISC45/beach/beach_004.jpg"),
        ("ftw_denmark", "ftw/denmark/chips_denmark.parquet"),
        ("eurosat", "eurosat/m-eurosat/id_0001.hdf5"),
        ("eurosat", "eurosat/m-eurosat/label_map.json"),
        ("bigearthnet", "bigearthnet/geobench_benv2.tortilla"),
        ("sen1floods11", "sen1floods11/data/flood_events/HandLabeled/S1Hand/Mekong_1_S1Hand.tif"),
        ("deepglobe", "deepglobe/data/training_data/images/0_sat.jpg"),
        ("dfc2022", "dfc2022/labeled_train/Nice/BDORTHO/06-2014-0001-6300-LA93-0M50-E080.tif"),
    ],
)
def test_a_bad_file_is_named(files, task, file, harm):
    folder = copy_of(files, file.partition("/")[0])
    path = folder / file
    if harm == "missing":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    store = tiles(folder, task)
    with pytest.raises(UserError, match=f"{path.name}.* Restore it"):
        build(store)
    assert not store.path.exists()


def test_a_chip_without_a_mask_is_left_out_but_a_damaged_mask_is_named(files):
    folder = copy_of(files, "ftw")
    mask = folder / "ftw/denmark/label_masks/semantic_3class/g0_00018.tif"
    all_tiles = len(TileStore(build(tiles(folder, "ftw_denmark"))))
    mask.write_bytes(mask.read_bytes()[:100])
    with pytest.raises(UserError, match=f"{mask.name}.* Restore it"):
        build(tiles(folder, "ftw_denmark"))
    mask.unlink()
    assert len(TileStore(build(tiles(folder, "ftw_denmark")))) == all_tiles - 2  # its two windows


def test_a_key_follows_the_content_and_not_the_place(files):
    folder = copy_of(files, "ftw")
    (folder / "ftw/denmark/s2_images/.DS_Store").write_text("")
    (folder / "ftw/germany/chips_germany.parquet").unlink()
    before = tiles(folder, "ftw_denmark")
    assert before.key == tiles(files, "ftw_denmark", description="Other words.").key
    windows = folder / "ftw/denmark/s2_images"
    shutil.copyfile(windows / "window_a/g0_00018.tif", windows / "window_b/g0_00018.tif")
    assert tiles(folder, "ftw_denmark").key != before.key  # though no name or size has changed
    with pytest.raises(UserError, match="its files changed after the run began"):
        build(before)


def test_jobs_are_told_the_checksums(files, monkeypatch):
    plan = Plan(grid_of(files, "eurosat"))
    require_data(plan, {tiles_of(plan).path})
    monkeypatch.setattr(input_files, "_files_of", None)
    assert tiles(files, "eurosat").key == tiles_of(plan).key


def test_missing_data_and_libraries_are_refused_before_any_job(files, monkeypatch):
    def start(plan):
        require_data(plan, {artifact.path for artifact in plan.artifacts})

    plan = Plan(load_grid({"study": "earthshift", "tasks": ["eurosat", "deepglobe"], "seeds": 1}))
    with pytest.raises(UserError) as refusal:
        start(plan)
    for part in (
        "kaggle.com",
        "ieee-dataport.org",
        "downloads/datasets/deepglobe/",
        "labeled_train/",
    ):
        assert part in str(refusal.value)
    assert str(refusal.value).endswith('--config "tasks=[eurosat]".')
    require_data(plan, {artifact.path for artifact in plan.downloads})  # as `prefetch` asks
    with pytest.raises(UserError, match=r"no .*austria/chips_austria.parquet.* Correct `folder`"):
        start(Plan(grid_of(files, "ftw_season", countries=["austria", "denmark"])))

    shutil.copytree(files / "deepglobe", "downloads/datasets/deepglobe")
    assert tiles(None, "deepglobe").key == tiles(files, "deepglobe").key
    start(Plan(grid_of(None, "deepglobe")))
    monkeypatch.setattr(importing, "find_spec", lambda _: None)
    start(Plan(grid_of(files, "ftw_germany_year")))
    start(Plan(grid_of(None, "ftw_germany_year")))
    with pytest.raises(FieldError, match="needs torchgeo"):
        start(Plan(grid_of(None, "deepglobe")))


@pytest.fixture
def mirror(files, tmp_path, monkeypatch):
    """Serves the miniature data sets as they are published, in place of their hosts."""
    served = tmp_path / "served"
    served.mkdir()
    (served / "floods").symlink_to(files / "sen1floods11")
    for file in (*files.glob("*/*.txt"), *files.glob("*/*.tortilla")):
        shutil.copy(file, served)
    for name, root, inner in (
        ("NWPU-RESISC45", "resisc45", "NWPU-RESISC45"),
        ("UCMerced_LandUse", "ucmerced", "UCMerced_LandUse"),
        ("m-eurosat", "eurosat", "m-eurosat"),
        ("denmark", "ftw/denmark", ""),
        ("germany", "ftw/germany", ""),
    ):
        with zipfile.ZipFile(served / f"{name}.zip", "w") as archive:
            for file in (files / root / inner).rglob("*"):
                archive.write(file, file.relative_to(files / root))

    def checksum(name, published):
        algorithm = "md5" if len(published) == 32 else "sha256"
        return hashlib.new(algorithm, (served / name).read_bytes()).hexdigest()

    monkeypatch.setattr(downloads, "FIRST_PAUSE_SECONDS", 0)
    with serving(served) as server:
        for name, data_set in DATA_SETS.items():
            sums = {
                file: published and checksum(file, published)
                for file, published in data_set.checksums.items()
                if (served / file).exists()
            }
            url = f"{server.url}/floods" if name == "sen1floods11" else server.url
            monkeypatch.setitem(DATA_SETS, name, replace(data_set, url=url, checksums=sums))
        yield server


@pytest.mark.parametrize(
    "task", ["resisc45", "ucmerced", "ftw_germany_year", "eurosat", "bigearthnet", "sen1floods11"]
)
def test_a_download_gives_the_published_files(files, mirror, task, capsys):
    plan = Plan(grid_of(None, task))
    (receipt,) = plan.downloads
    checks.announce_downloads(plan, {receipt.path})
    assert plan.grid.study.tasks[task].credit in capsys.readouterr().err
    mirror.faults.append({"cut": 50})
    build(tiles_of(plan))
    assert mirror.starts[:2] == [0, 50]
    assert not plan.downloads
    (fetched,), (own,) = tiles_of(plan).options["copies"], tiles(files, task).options["copies"]
    assert fetched.checksum() == own.checksum()


@pytest.mark.parametrize("task", ["resisc45", "ucmerced", "ftw_denmark"])
def test_a_download_needs_no_torchgeo(mirror, task, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchgeo.datasets", None)
    store = tiles(None, task)
    build(*store.upstream)
    assert not store.options["copies"][0].missing


@pytest.mark.parametrize(
    ("task", "file", "message"),
    [
        ("ftw_denmark", "denmark.zip", "md5 is .* not the pinned"),
        ("bigearthnet", "geobench_benv2.tortilla", "sha256 is .* not the pinned"),
        ("eurosat", "m-eurosat.zip", "not a whole zip archive"),
    ],
)
def test_a_corrupt_download_is_discarded(mirror, task, file, message):
    (receipt,), path = tiles(None, task).upstream, mirror.folder / file
    content = path.read_bytes()
    path.write_bytes(content[:2000] + b"corrupt" + content[2007:])
    with pytest.raises(UserError, match=f"{file}: {message}"):
        build(receipt)
    assert not list(receipt.folder.glob("[!.]*"))
    path.write_bytes(content)
    assert (
        json.loads(build(receipt).read_text())[file]["sha256"]
        == hashlib.sha256(content).hexdigest()
    )


@pytest.mark.parametrize("edit", ["replace", "delete"])
def test_an_edited_download_is_refused_until_it_is_named_as_a_copy(mirror, edit):
    store = tiles(None, "ftw_germany_denmark", countries=["denmark", "germany"])
    for receipt in store.upstream:
        build(receipt)
    masks = Path("downloads/datasets/ftw/germany/label_masks/semantic_3class")
    (masks / "g0_00001.tif").unlink()
    if edit == "replace":
        shutil.copy(masks / "g0_00002.tif", masks / "g0_00001.tif")
    with pytest.raises(UserError, match=r"ftw/germany: its files have changed since .* `folder`"):
        build(store)
    assert not store.path.exists()
    own = tiles(Path("downloads/datasets"), "ftw_germany_denmark", countries=["denmark", "germany"])
    assert build(own) != store.path


def test_a_receipt_of_the_first_release_still_serves(files):
    """It lists the archives, and has no checksum of what they held."""
    store = tiles(None, "eurosat")
    (receipt,) = store.upstream
    shutil.copytree(files / "eurosat", receipt.folder)
    listed = {"m-eurosat.zip": {"url": "http://127.0.0.1/m-eurosat.zip", "sha256": "0" * 64}}
    (receipt.folder / "fc855ea5215d.json").write_text(json.dumps(listed))
    assert receipt.path.exists()
    assert len(TileStore(build(store))) == 20


def test_a_failed_download_keeps_the_files_so_far(mirror):
    (receipt,) = tiles(None, "sen1floods11").upstream
    mirror.faults += [{}] * 20 + [404]
    with pytest.raises(UserError, match="404"):
        build(receipt)
    build(receipt)
    assert len(mirror.requests) == len(set(mirror.requests)) + 1


def test_the_example_in_the_manual():
    Path("fields.yaml").write_text(first_block("docs/datasets.md", "yaml"))
    plan = Plan(load_grid({"study": "fields.yaml"}))
    assert plan.grid.study.tasks["danish_fields"].class_names == ("other", "field")
    assert [artifact.folder for artifact in plan.downloads] == [
        Path("downloads/datasets/ftw/denmark")
    ]


@pytest.mark.slow
def test_a_dry_run_needs_no_data(tmp_path):
    project = Project.create(tmp_path / "project")
    (project.root / "tiny.yaml").write_text(STUDY)
    jobs = project.pending("tasks=[ftw_season,eurosat,deepglobe]")
    assert (jobs["obtain"], jobs["harmonise"]) == (25 + 1, 3)
    assert not (project.root / "downloads").exists()
