"""Reading study files and command-line changes."""

import re

import pytest

from earthadapt.runtime.errors import UserError
from earthadapt.storage.references import require_own_name, write_references
from earthadapt.study.loading import load_grid
from earthadapt.study.plan import Plan
from earthadapt.workflow.checks import check_unfinished_runs
from tests.support.tiny import OTHER_TASKS, STUDY, plan_of


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sedes": [1]}, "--config: sedes: unknown key 'sedes'. Did you mean 'seeds'?"),
        ({"stduy": "x"}, "Did you mean 'study'?"),
        ({"study": "atlsa"}, "Did you mean 'atlas'?"),
        ({"study": "absent.yaml"}, "there is no file absent.yaml"),
        ({"training": {"epoch": 3}}, "training.epoch: unknown key 'epoch'. Did you mean 'epochs'?"),
        ({"training": {"epochs": "0"}}, "training.epochs: Input should be greater than 0"),
        ({"training": {"peak_rate": "nan"}}, "training.peak_rate: Input should be a finite"),
        ({"training": {"warmup_epochs": 9}}, "3 is less than warmup_epochs (9)"),
        ({"budgets": [150]}, "budgets.0: Input should be less than or equal to 100"),
        ({"budgets": []}, "budgets"),
        ({"seeds": list(range(5000))}, "the limit is 20,000"),
        ({"encoders": ["cn"]}, "encoders: unknown encoder 'cn'. Did you mean 'cnn'?"),
        ({"methods": ["ttt-geo"]}, "Did you mean 'ttt_geo'?"),
        ({"budgets": [5], "methods": ["ttt"]}, "the budgets [5] give no run of jt, ttt"),
        ({"methods": {"trees": None}}, "methods.trees: baselines stand in every table"),
        ({"comparisons": {"c": {"methods": ["jt"], "baseline": "jt"}}}, "and not the baseline"),
        ({"sources": {"local": {"grid": {"bounds": [0, 0, 50, 156]}}}}, "latitudes end at 90"),
        ({"sources": {"local": {"grid": {"centre_latitudes": [50, 20]}}}}, "southern one first"),
        ({"splits": {"hold_out": "~nobody/a.gpkg"}}, "there is no file ~nobody/a.gpkg"),
        ({"tasks": {"height": {"kind": "multilabel", "label": {"classes": {"1": "a"}}}}}, "two"),
        ({"tasks": []}, "tasks: the list is empty"),
        ({"encoders": {"new": {"kind": "tim"}}}, "encoders.new.kind: unknown encoder kind 'tim'"),
        ({"encoders": {"cnn": {"width": [1]}}}, "encoders.cnn.width: unknown key"),
        ({"encoders": {"cnn": {"input": "cover"}}}, "encoders.cnn.input: unknown continuous"),
        ({"encoders": {"cnn": {"bands": ["gren"]}}}, "Did you mean 'green'?"),
        ({"encoders": {"cnn": {"training": {"epoch": 1}}}}, "encoders.cnn.training.epoch: unk"),
        ({"encoders": {"a/b": {"kind": "cnn", "input": "image"}}}, "'a/b' is not a usable name"),
        ({"encoders": {"none": {"kind": "cnn", "input": "image"}}}, "baselines use this name"),
        ({"methods": {"ttt": {"starts_from": "ft"}}}, "unknown jointly trained method 'ft'"),
        ({"splits": {"hold_out": "Afrika"}}, "Did you mean 'Africa'?"),
        ({"splits": {"train_percent": 90}}, "add up to less than 100"),
        ({"tasks": {"height": {"source": "locl"}}}, "Did you mean 'local'?"),
        ({"tasks": {"height": {"kind": "multilabel"}}}, "segmentation tasks need classes"),
        ({"tasks": {"height": {"label": {"raster": "x.tif"}}}}, "there is no file x.tif"),
        ({"tasks": {"height": {"label": {"raster": "atlas:ndvi"}}}}, "Did you mean 'ndvi_min'?"),
        ({"sources": {"local": {"grid": {"resolution": 1e-5}}}}, "over 1,000,000 tiles"),
        ({"sources": {"local": {"grid": {"crs": "WGS"}}}}, "is no CRS"),
        ({"sources": {"local": {"modalities": {"lon": {"raster": "atlas:koppen"}}}}}, "Rename"),
        ({"comparisons": {"c": {"methods": ["ft"], "baseline": "tree"}}}, "Did you mean 'trees'?"),
    ],
)
def test_a_mistake_is_refused_with_its_field_and_a_remedy(tiny, changes, message):
    with pytest.raises(UserError, match=re.escape(message)):
        plan_of(**changes)


def test_the_file_that_holds_the_mistake_is_named(tiny):
    (tiny / "child.yaml").write_text("extends: tiny.yaml\ntraining: {epochs: 4}\n")
    (tiny / "tiny.yaml").write_text(STUDY.replace("batch_size", "batchsize"))
    with pytest.raises(UserError, match=r"^tiny.yaml: training.batchsize: .*'batch_size'"):
        plan_of(study="child.yaml")


MERGED_WITHOUT_END = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n}: &a{n} {{<<: [{', '.join([f'*a{n - 1}'] * 9)}]}}\n" for n in range(1, 8)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds `key: value` settings"),
        ("seeds: [1]\nseeds: [2]\n", "line 2: found duplicate key"),
        ("training:\n\tepochs: 3\n", "line 2: .*indented with spaces"),
        ("extends: bad.yaml", "extends itself"),
        ("seeds: !!python/object/apply:os.getcwd []", "line 1: could not determine a constructor"),
        ("seeds: &loop [*loop]", "too large"),
        ("seeds: " + "[" * 5000, "too large"),
        (MERGED_WITHOUT_END, "too large"),
        ("shifts: {a: {dates: [2021-02-30, 2021-06-30]}}", "line 1: cannot read '2021-02-30'"),
        ("seeds: !!bool maybe", "line 1: cannot read 'maybe'"),
        ("\ntraining: {{epochs: {a: 3}}}", "line 2: a key must be a name"),
    ],
    ids=lambda value: value[:20],
)
def test_an_unreadable_file_is_named(tiny, text, message):
    (tiny / "bad.yaml").write_text(text)
    with pytest.raises(UserError, match=f"bad.yaml: .*{message}"):
        plan_of(study="bad.yaml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_gives_the_same_plan(tiny, encoding):
    expected = plan_of().report.key
    (tiny / "tiny.yaml").write_text(STUDY, encoding=encoding, newline="\r\n")
    assert plan_of().report.key == expected


def test_strings_from_the_command_line_give_the_same_keys_as_typed_values(tiny):
    typed = plan_of(seeds=[2], training={"peak_rate": 0.001, "standardise_labels": False})
    strings = plan_of(seeds=["2"], training={"peak_rate": "1e-3", "standardise_labels": "false"})
    assert typed.data_files == strings.data_files != plan_of().data_files


def test_a_slice_keeps_the_baselines_and_what_it_starts_from(tiny):
    plan = plan_of(methods=["ttt"])
    assert [run.method for run in plan.grid.runs] == ["mean", "trees", "jt", "ttt"]
    checkpoints = [path for path in plan.data_files if "checkpoints" in path.parts]
    assert [path.parts[4] for path in checkpoints] == ["jt"]


def test_a_single_value_is_a_list_of_one(tiny):
    assert plan_of(seeds=1, budgets=100, encoders="cnn").report.key == plan_of().report.key


def test_joint_training_and_adaptation_keep_to_the_full_budget_unless_told(tiny):
    def budgets(plan, method):
        return [run.budget for run in plan.grid.runs if run.method == method]

    plan = plan_of(budgets=[5, 100])
    assert [budgets(plan, m) for m in ("ft", "jt", "ttt_geo")] == [[5, 100], [100], [100]]
    assert budgets(plan_of(budgets=[5, 100], methods={"jt": {"budgets": [5]}}), "jt") == [5]


def test_a_method_keeps_to_its_own_tasks_and_seeds(tiny):
    changes = {"tasks": OTHER_TASKS, "methods": {"ttt_geo": {"tasks": "covers", "seeds": [2, 9]}}}
    plan, full = plan_of(seeds=[1, 2], **changes), plan_of(seeds=[1, 2], tasks=OTHER_TASKS)
    (run,) = (run for run in plan.records if run.method == "ttt_geo")
    assert (run.task, run.seed) == ("covers", 2)
    assert plan.records[run].key == full.records[run].key
    assert "there is no run of ttt_geo" in plan_of(**changes).grid.notes()[0]
    with pytest.raises(UserError, match=r"methods\.ft\.tasks: unknown task 'hieght'"):
        plan_of(methods={"ft": {"tasks": "hieght"}})


def test_an_extending_study_has_its_own_name_and_shares_artifacts(tiny):
    (tiny / "other").mkdir()
    (tiny / "other" / "mon étude.yaml").write_text(
        "extends: ../tiny.yaml\ntraining:\nmethods: {ft: null, bold: {kind: ttt, step_size: 1}}"
    )
    plan = plan_of(study="other/mon étude.yaml")
    assert plan.grid.study.name == "mon_étude"
    assert plan.grid.methods == ["mean", "trees", "jt", "ttt_geo", "bold"]
    assert [path.parts[4] for path in plan.data_files - plan_of().data_files] == ["bold"]


def test_one_study_is_never_merged_over_the_default(tiny):
    assert plan_of(tasks=OTHER_TASKS).grid.tasks == ["height", "mean_height", "covers"]


def test_the_default_study():
    grid = load_grid({})
    assert (grid.tasks, grid.encoders) == (["ndvi_min", "population"], ["small_cnn", "resnet18"])
    assert {run.method for run in grid.runs} >= {"lp", "ft", "jt", "ttt", "ttt_geo"}
    assert {run.encoder for run in grid.runs} >= {"small_cnn", "resnet18"}
    assert {run.budget for run in grid.runs} == {5, 50, 100}
    assert grid.study.training.epochs == 20
    assert load_grid({"tasks": ["cci", "dense_vegetation"]}).tasks == ["dense_vegetation", "cci"]


def test_the_default_study_is_a_part_of_atlas_and_shares_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    part, full = load_grid({}), load_grid({"study": "atlas"})
    assert (len(part.runs), len(full.runs)) == (32, 54)
    assert Plan(part).data_files < Plan(full).data_files
    assert load_grid({"seeds": [41]}).runs == full.runs
    for first, second in ((part, full), (full, part)):
        write_references(first, [])
        require_own_name(second)
        with pytest.raises(UserError, match="belongs to the study atlas"):
            require_own_name(load_grid({"study": "atlas_full", "name": "atlas"}))


def test_removing_a_method_removes_it_from_the_papers_comparison(tiny):
    assert plan_of(methods={"ttt": None}).grid.study.comparisons["adaptation"].methods == (
        "ttt_geo",
    )
    assert plan_of(methods={"ttt": None, "ttt_geo": None}).grid.study.comparisons == {}


def timm_encoder(**settings):
    return {"encoders": {"t": {"kind": "timm", "input": "image", **settings}}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (timm_encoder(model="resnt18.a1_in1k"), "t.model: .*Did you mean 'resnet18.a1_in1k'"),
        (timm_encoder(model="resnet18.a1_in1k", stage=9), "t.stage: .*no feature map at stage 9"),
        (timm_encoder(model="convnextv2_atto", pretrained=False), "t.stage: .*for 8 px tiles"),
        ({"sources": {"local": {"modalities": {"image": {"bands": ["a", "b"]}}}}}, "has 3 bands"),
        ({"splits": {"hold_out": "tiny.yaml"}}, "not a readable vector file"),
    ],
)
def test_models_and_files_are_checked_before_any_job(tiny, changes, message):
    with pytest.raises(UserError, match=message):
        check_unfinished_runs(plan_of(**changes))


def test_most_seeds_takes_the_first_of_whatever_seeds_the_study_has():
    grid = load_grid({"seeds": [7, 3, 5], "methods": {"ft": {"most_seeds": 2}}})
    assert (grid.seeds_of("ft"), grid.seeds_of("jt")) == ([3, 5], [3, 5, 7])


def test_a_study_without_jt_need_not_remove_the_default_assimilate():
    grid = load_grid({"methods": dict.fromkeys(["jt", "ttt", "ttt_geo"])})
    assert grid.methods == ["mean", "trees", "lp", "ft", "ridge"]
