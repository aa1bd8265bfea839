"""Nothing is stored or predicted from inputs, chunks or libraries that are not those it names."""

import json
import os
import shutil
from importlib import metadata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from earthadapt.evaluation.records import Record
from earthadapt.methods import trees
from earthadapt.prediction import sliding
from earthadapt.prediction.maps import MapJob
from earthadapt.prediction.model import Model
from earthadapt.report.build import write_report
from earthadapt.runtime.errors import UserError
from earthadapt.sources.rasters import grid_tiles
from tests.support.commands import earthadapt, refusal
from tests.support.released import PLOTS, OwnCode, finish, unpack
from tests.support.tiny import build, plan_of, read_raster, tiles_of, write_raster

RAIN = Path("rasters/rain.tif")
POINTS = "predict", "new.csv", "--out=now.csv", "--method=trees", PLOTS
MAP = "predict", PLOTS, "--method=trees", "--resolution=2deg", "--out=soc.tif"
CHUNKS = Path("scratch/predictions")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    unpack(tmp_path, "0.2.0")
    monkeypatch.chdir(tmp_path)


def save_rain_in_feet():
    write_raster(RAIN, read_raster(RAIN) * np.float32(3.28))


def change_points(task="plots", **changes):
    study = json.loads(Path("plots.yaml").read_text())
    entry = study["tasks"].pop("plots")
    study["tasks"][task] = entry | {"points": entry["points"] | changes}
    Path("plots.yaml").write_text(json.dumps(study))


@pytest.mark.parametrize("is_undone", [False, True])
def test_a_raster_that_is_saved_while_it_is_cut_fails_the_job(monkeypatch, is_undone):
    tiles, original, cut = tiles_of(plan_of()), RAIN.read_bytes(), grid_tiles.cut_tiles

    def cut_while_saving(*arguments, **settings):
        save_rain_in_feet()
        cut(*arguments, **settings)
        if is_undone:
            RAIN.write_bytes(original)

    monkeypatch.setattr(grid_tiles, "cut_tiles", cut_while_saving)
    with pytest.raises(UserError, match=r"rain\.tif changed while it was being read"):
        build(tiles)
    assert not tiles.path.exists()


@pytest.fixture
def chunks(monkeypatch):
    """The chunks that are predicted. `chunks.after_third` is a hook for the test."""

    class Predicted(list):
        def after_third(self):
            pass

    predicted, predict = Predicted(), sliding.SlidingWindow.predict

    def recording(window, chunk, file, size=None):
        values = predict(window, chunk, file, size)
        if size is None:  # and not a trial for the estimate
            predicted.append(chunk)
            if len(predicted) == 3:
                predicted.after_third()
        return values

    monkeypatch.setattr(sliding.SlidingWindow, "is_threaded", False)  # one chunk after the other
    monkeypatch.setattr(sliding, "MAX_CHUNK_SIZE", 8)
    monkeypatch.setattr(sliding.SlidingWindow, "predict", recording)
    return predicted


def interrupt(chunks, *options):
    def stop():
        raise UserError("stopped")

    chunks.clear()
    chunks.after_third = stop
    refusal(*MAP, *options)
    chunks.after_third = lambda: None
    chunks.clear()


def test_an_edit_during_a_map_fails_it_and_spoils_no_chunk(chunks):
    original, chunks.after_third = RAIN.read_bytes(), save_rain_in_feet
    assert "rain.tif changed while it was being read" in refusal(*MAP)
    assert not Path("soc.tif").exists()
    RAIN.write_bytes(original)
    earthadapt(*MAP)
    np.testing.assert_allclose(read_raster("soc.tif")[:5], read_raster("map.tif"), rtol=1e-5)


@pytest.mark.parametrize("damage", ["zeroed", "truncated"])
def test_a_damaged_chunk_is_predicted_again(chunks, damage):
    interrupt(chunks)
    (file,) = CHUNKS.glob("*/0_0.np?")
    content = file.read_bytes()
    middle = len(content) // 2
    rest = bytes(100) + content[middle + 100 :] if damage == "zeroed" else b""
    file.write_bytes(content[:middle] + rest)
    earthadapt(*MAP)
    assert (0, 0) in chunks
    assert (0, 8) not in chunks
    np.testing.assert_allclose(read_raster("soc.tif")[:5], read_raster("map.tif"), rtol=1e-5)


def test_abandoned_chunks_and_partial_files_are_cleared(chunks):
    interrupt(chunks, "--without=cover")
    (abandoned,) = CHUNKS.glob("*/")
    recent, old = CHUNKS / "recent", CHUNKS / "old"
    for other_map in (recent, old):
        other_map.mkdir()
    os.utime(old, (0, 0))
    dead, alive = (Path(f".soc.tif.{process}.partial") for process in (2**22 + 1, os.getppid()))
    dead.touch()
    alive.touch()
    earthadapt(*MAP)
    assert [path for path in (abandoned, old, dead, recent, alive) if path.exists()] == [
        recent,
        alive,
    ]


@pytest.mark.slow
def test_chunks_survive_an_edit_to_the_report_and_not_one_to_the_map():
    code = OwnCode.beside(Path.cwd())
    code.edit_function(MapJob._write_geotiff, "raise UserError('stopped')")

    def folders_after_an_attempt():
        code.tool("earthadapt", *MAP, status=2)
        return len(list(CHUNKS.glob("*/")))

    assert folders_after_an_attempt() == 1
    code.edit_function(write_report)
    code.edit("prediction/sliding.py", "import numpy as np", "import numpy as np  # a comment")
    assert folders_after_an_attempt() == 1
    code.edit_function(Model.assess)
    assert folders_after_an_attempt() == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task": "pH", "value": "pH"}, "have not finished"),
        ({"value": "pH"}, "its label is no longer"),
        ({"where": ["pH > 6"]}, "its label is no longer"),
    ],
)
def test_the_last_run_does_not_answer_for_another_label(changes, message):
    pd.read_csv("plots.csv").assign(pH=np.linspace(4, 8, 60)).to_csv("plots.csv")
    change_points(**changes)
    assert message in refusal(*POINTS)


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_nor_for_the_same_column_in_other_units(release, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("released"))
    unpack(Path(), release)
    table = pd.read_csv("plots.csv")
    table.loc[0, "SOC"] += 1
    table.to_csv("plots.csv", index=False)
    assert "last finished run" in earthadapt(*POINTS)[1]
    table.assign(SOC=table["SOC"] / 10).to_csv("plots.csv", index=False)
    assert "its label is no longer" in refusal(*POINTS)


def test_nor_for_another_raster_of_labels():
    command = "predict", "new.csv", "--out=now.csv", "--method=trees", "--config=study=tiny.yaml"
    assert "last finished run" in earthadapt(*command, "--config=splits={seed: 1}")[1]
    write_raster(Path("rasters/height.tif"), read_raster("rasters/height.tif") * 2)
    assert "its label is no longer" in refusal(*command)


@pytest.mark.slow
@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_it_reads_a_changed_layer_only_if_that_is_named(release, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("released"))
    unpack(Path(), release)
    shutil.copy(RAIN, "metres.tif")
    save_rain_in_feet()
    # Release 0.1.0 did not record each layer's checksum, so any of them may be the changed one.
    others = ["image=rasters/image.tif", "cover=rasters/cover.tif"] if release == "0.1.0" else []
    others = [f"--layer={layer}" for layer in others]
    assert "--layer rain=FILE" in refusal(*POINTS, *others)
    earthadapt(*POINTS, *others, "--layer=rain=metres.tif")
    actual, expected = pd.read_csv("now.csv"), pd.read_csv("predicted_trees.csv")
    np.testing.assert_allclose(actual["prediction"], expected["prediction"], rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("fits_other_trees", [False, True])
def test_another_scikit_learn_predicts_only_if_it_fits_the_same_trees(
    monkeypatch, fits_other_trees
):
    finish("plots.yaml")
    read, fit = Record.read, trees._fit_one

    def read_as_older(path):
        record = read(path)
        record.provenance["versions"]["scikit-learn"] = "1.0"
        return record

    monkeypatch.setattr(Record, "read", read_as_older)
    if not fits_other_trees:
        assert "scikit-learn has changed" in earthadapt(*POINTS)[1]
        assert "scikit-learn" not in earthadapt(*POINTS)[1]
        return
    monkeypatch.setattr(trees, "_fit_one", lambda table, *rest: fit(table[::-1], *rest))
    message = refusal(*POINTS)
    assert f"scikit-learn 1.0, and {metadata.version('scikit-learn')} fits other trees" in message
    assert "--forcerun baseline" in message


def test_a_label_file_that_the_last_run_misses_is_named():
    pd.read_csv("plots.csv")[1:].to_csv("renamed.csv")
    Path("plots.csv").unlink()
    change_points(file="renamed.csv")
    assert "there is no file plots.csv" in refusal(*POINTS)
