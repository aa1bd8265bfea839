"""What an earlier release finished stays finished, and usable, whatever has moved its keys."""

import json
from pathlib import Path

import pandas as pd
import pytest

from earthadapt.storage.last_run import save_last_run
from earthadapt.storage.listing import listed_files
from earthadapt.storage.manifests import digest_of_file, is_artifact, manifest_file, verify_checksum
from tests.support.commands import earthadapt, refusal
from tests.support.released import ARCHIVES, BASELINES, PLOTS, RESCORED, OwnCode, finish, unpack
from tests.support.tiny import plan_of, read_raster, write_raster

pytestmark = pytest.mark.usefixtures("released", "blank_figures")
EARLIER = "from the study's last finished run"


def assert_predicts_as_then(method, run=lambda *arguments: "".join(earthadapt(*arguments))):
    said = run("predict", "new.csv", "--out=now.csv", f"--method={method}", PLOTS)
    now, then = pd.read_csv("now.csv"), pd.read_csv(f"predicted_{method}.csv")
    # A baseline that is validated again is the same model, with other intervals.
    same = ["prediction"] if method == "trees" else then.columns
    pd.testing.assert_frame_equal(now[same], then[same], rtol=1e-4)
    return said


def change_study(**changes):
    study = json.loads(Path("plots.yaml").read_text())
    Path("plots.yaml").write_text(json.dumps(study | changes))


def upgrade(study="plots.yaml"):
    assert set(finish(study)) <= RESCORED
    save_last_run(plan_of(study=study))


def test_predict_works_at_once_after_an_upgrade():
    assert EARLIER in assert_predicts_as_then("trees")
    now, then = pd.read_csv("now.csv"), pd.read_csv("predicted_trees.csv")
    pd.testing.assert_frame_equal(now[then.columns], then, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("release", ARCHIVES)
def test_nothing_is_trained_and_predictions_are_the_same(release, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("released"))
    unpack(Path(), release)
    methods = {file.stem.removeprefix("predicted_") for file in Path().glob("predicted_*.csv")}
    assert {"trees", "jt", "ttt"} <= methods
    for method in methods - {"forest"}:
        assert_predicts_as_then(method)
    if "forest" in methods:  # it is fitted again, with its features in another order
        earthadapt("predict", "new.csv", "--out=now.csv", "--method=forest", PLOTS)
        now, then = (pd.read_csv(f"{name}.csv") for name in ("now", "predicted_forest"))
        assert now["prediction"].tolist() == pytest.approx(then["prediction"].tolist(), rel=0.1)
    assert finish("tiny.yaml") == BASELINES
    assert set(finish("plots.yaml")) <= RESCORED
    for method in methods - {"forest"}:
        assert EARLIER not in assert_predicts_as_then(method)
    runs = "encoder != 'none'"
    for study in ("tiny", "plots"):
        then = pd.read_csv(f"results/{study}/scores.csv").query(runs)
        earthadapt("report", f"--config=study={study}.yaml")
        pd.testing.assert_frame_equal(pd.read_csv(f"results/{study}/scores.csv").query(runs), then)


@pytest.mark.slow
def test_a_new_revision_of_the_tile_stages_that_gives_the_same_tiles_trains_nothing(released):
    code = OwnCode.beside(released)
    code.tool("earthadapt", "revise", "cut_tiles", "point_tiles:make_store")
    status = code.tool("earthadapt", "status", PLOTS)
    assert "4  the stage earthadapt.sources.rasters.point_tiles:make_store is at revision" in status

    def run(*arguments):
        return code.tool("earthadapt", *arguments)

    assert EARLIER in assert_predicts_as_then("trees", run)
    assert "Nothing is superseded" in run("prune", "--yes", PLOTS)
    assert set(code.value_of("finish('tiny.yaml') + finish('plots.yaml')")) <= RESCORED
    assert len(code.files("data/tiles")) == 4
    assert "Deleted" in run("prune", "--yes", PLOTS)
    assert len(code.files("data/tiles")) == 3
    assert EARLIER not in assert_predicts_as_then("ttt", run)


@pytest.mark.slow
@pytest.mark.parametrize("has_run_since", [False, True])
def test_predict_and_report_use_the_last_finished_run_after_an_edit(has_run_since):
    if has_run_since:
        upgrade()
        earthadapt("report", PLOTS)
    scores = pd.read_csv("results/plots/scores.csv")
    change_study(training={"epochs": 9}, methods={"ttt": {"step_size": 5}})
    pd.read_csv("plots.csv")[:-5].to_csv("plots.csv", index=False)
    assert EARLIER in assert_predicts_as_then("ttt")
    assert EARLIER in earthadapt("report", PLOTS)[1]
    pd.testing.assert_frame_equal(pd.read_csv("results/plots/scores.csv"), scores)
    assert "last finished run" in Path("results/plots/report.html").read_text()
    assert "no run has finished" in refusal("report", "--current", PLOTS)


@pytest.mark.slow
def test_tiles_are_cut_and_splits_are_named_as_they_were_in_that_run():
    upgrade()
    source = {"grid": {"tile_size": 6}, "modalities": {"rain": None}}
    change_study(sources={"local": source}, splits={"folds": 3, "hold_out": "Europe"})
    assert "Europe" not in assert_predicts_as_then("trees")


@pytest.mark.parametrize(
    "changes",
    [{"sources": {"local": {"grid": {"tile_size": 6}}}}, {"splits": {"folds": 2, "seed": 1}}],
)
def test_a_first_release_run_is_not_read_by_settings_that_do_not_fit_it(changes):
    original = Path("plots.yaml").read_text()
    change_study(**changes)
    assert "have not finished" in refusal("predict", "new.csv", "--out=now.csv", PLOTS)
    Path("plots.yaml").write_text(original)
    assert EARLIER in assert_predicts_as_then("trees")


@pytest.mark.slow
def test_the_last_run_is_the_one_that_finished_last_and_not_the_newest_files():
    upgrade()
    few_trees = {"trees": {"iterations": 2}}
    assert finish("plots.yaml", methods=few_trees) == ["records/trees"]
    save_last_run(plan_of(study="plots.yaml", methods=few_trees))
    save_last_run(plan_of(study="plots.yaml"))
    # Neither a slice of it nor an unfinished run takes its place.
    save_last_run(plan_of(study="plots.yaml", methods=["mean"]))
    change_study(methods={"trees": {"iterations": 3}})
    save_last_run(plan_of(study="plots.yaml"))
    assert EARLIER in assert_predicts_as_then("trees")
    assert EARLIER not in assert_predicts_as_then("jt")


@pytest.mark.slow
def test_a_stored_run_cannot_name_code_to_run():
    upgrade()
    Path("strange.py").write_text("open('ran', 'w')")
    file = Path("results/plots/last_run.json")
    noted = json.loads(file.read_text())
    noted["settings"]["methods"]["ttt"] = {"kind": "strange:predict"}
    file.write_text(json.dumps(noted))
    change_study(training={"epochs": 9})
    assert "not finished" in refusal("predict", "new.csv", "--out=a.csv", "--method=ttt", PLOTS)
    assert not Path("ran").exists()


def reasons(*changes):
    options = (f"--config={change}" for change in changes)
    printed, _ = earthadapt("status", "--config=study=tiny.yaml", *options)
    return [line.strip() for line in printed.partition("waiting:\n")[2].splitlines()[:-4]]


@pytest.mark.slow
def test_status_names_the_setting_or_input_that_has_changed():
    assert any("cut_tiles is at revision" in reason for reason in reasons())
    upgrade("tiny.yaml")
    assert reasons("training={epochs: 4}", "seeds=[1, 2]") == [
        "5  it has not been made before",
        "3  the setting training.epochs of the checkpoints is 4, and was 3",
    ]
    assert reasons("splits={seed: 1}")[0] == "5  the setting seed of the splits is 1, and was 42"
    write_raster(Path("rasters/rain.tif"), read_raster("rasters/rain.tif"), compress="lzw")
    assert finish("tiny.yaml") == []
    save_last_run(plan_of())
    write_raster(Path("rasters/rain.tif"), read_raster("rasters/rain.tif") + 1)
    assert reasons() == ["5  the input rasters/rain.tif has changed"]
    listed, _ = earthadapt("status", "--all", "--config=study=tiny.yaml")
    assert "height/cnn/ft/budget100-seed1  (the input rasters/rain.tif has changed)" in listed


def test_inspect_finds_the_tiles_of_the_last_finished_run():
    printed, said = earthadapt("inspect", PLOTS)
    assert "plots_map.png" in printed
    assert EARLIER in said


@pytest.mark.parametrize(
    "content", ["[]", '{"format_version": 1, "settings": 1, "selected": 2, "keys": []}']
)
def test_a_note_of_the_last_run_that_holds_something_else_counts_as_absent(content):
    Path("results/plots/last_run.json").write_text(content)
    assert EARLIER in assert_predicts_as_then("trees")


def test_the_migration_adds_manifests_and_a_last_run_once_and_changes_no_artifact():
    def contents():
        files = (*Path("data").rglob("*"), *Path("results").rglob("*"), Path("data.dvc"))
        return {path: path.read_bytes() for path in files if path.is_file()}

    artifacts = {path: content for path, content in contents().items() if is_artifact(path)}
    assert not any(manifest_file(path).exists() for path in artifacts)
    earthadapt("status", PLOTS)
    migrated = contents()
    assert artifacts.items() <= migrated.items()
    assert all(verify_checksum(path).digest == digest_of_file(path) for path in artifacts)
    assert set(map(manifest_file, artifacts)) <= listed_files().keys()
    assert json.loads(migrated[Path("results/plots/last_run.json")])["selected"]["tasks"] == [
        "plots"
    ]
    earthadapt("status", PLOTS)
    assert contents() == migrated


def test_a_first_command_on_a_part_of_the_study_loses_none_of_its_other_runs():
    earthadapt("status", PLOTS, "--config=methods=[mean]")
    assert "Nothing is superseded" in earthadapt("prune", "--yes", PLOTS)[0]
    assert EARLIER in assert_predicts_as_then("ttt")


def test_a_last_run_with_removed_methods_still_gives_its_others():
    upgrade()
    file = Path("results/plots/last_run.json")
    run = json.loads(file.read_text())
    removed = {
        "ttt_fast": {"kind": "ttt_fast", "calibration_batches": 2},
        "round": {"kind": "ttt_input", "batching": "great_circle"},
    }
    run["settings"]["methods"] |= removed
    run["settings"]["comparisons"]["adaptation"]["methods"] += removed
    run["settings"]["comparisons"]["fast"] = {"methods": ["ttt"], "baseline": "ttt_fast"}
    run["selected"]["methods"] = ["jt", "ttt", *removed]
    file.write_text(json.dumps(run))
    change_study(training={"epochs": 9})
    assert EARLIER in assert_predicts_as_then("ttt")
