"""No stage's results change under one revision, and its hash covers all the code that it runs."""

import json
import shutil
import sys
import threading
from pathlib import Path

import geopandas
import pytest
import shapely

from earthadapt.agents.study.plan import AgentPlan
from earthadapt.keys import input_files, revisions
from earthadapt.keys.code_hash import PACKAGE, definitions_used_by, file_of
from earthadapt.keys.revisions import stages_of
from earthadapt.study.recipes import Recipes
from earthadapt.workflow import jobs
from tests.agents.test_gym_released import plan_for as served_plan
from tests.agents.test_record_episodes import needs_sandbox
from tests.sources.test_datasets import grid_of
from tests.sources.test_release import plan_for as release_plan
from tests.support import mini_datasets, tool_server
from tests.support.earth_engine import plan_for
from tests.support.gym import SOLVER, question, recipes_of, write_questions
from tests.support.label_surveys import write_ranges, write_wosis
from tests.support.plots import write_plots, write_study
from tests.support.project import REPOSITORY
from tests.support.recording import FOLDER
from tests.support.release import write_release
from tests.support.stand_in.world import ASSETS
from tests.support.tables import field_plan, write_field_files, write_rows, write_table_study
from tests.support.tiny import OTHER_TASKS, plan_of, record_of, splits_of, tiles_of

# These only word or show a message, or import a public name. The hash leaves them out.
NOT_HASHED = {"_describe_sizes", "summarise_ledger", "_StderrHandler", "__getattr__"}


@pytest.fixture(autouse=True)
def every_function_that_runs_is_hashed(monkeypatch):
    """Python reports each call that a stage makes, and the stage's hash must cover it."""
    work, load, missed = jobs._compute, jobs.load, set()

    def traced_work(artifact, job):
        called = set()

        def note_call(frame, *_):
            called.add(frame.f_code)

        def traced(*arguments, **settings):
            function = load(artifact.function)
            sys.setprofile(note_call), threading.setprofile(note_call)
            try:
                function(*arguments, **settings)
            finally:
                sys.setprofile(None), threading.setprofile(None)

        monkeypatch.setattr(jobs, "load", lambda p: traced if p == artifact.function else load(p))
        manifest = work(artifact, job)
        hashed = {
            (str(file_of(definition.module)), definition.name)
            for stage in stages_of(*artifact.code)
            for definition in definitions_used_by(stage)
        }
        for code in called:
            name, file = code.co_qualname.partition(".")[0], Path(code.co_filename)
            in_package = file.is_relative_to(PACKAGE) and file.parent.name != "keys"
            is_function = code.co_flags & 1 and name.isidentifier() and name not in NOT_HASHED
            if in_package and is_function and (str(file), name) not in hashed:
                missed.add((artifact.function, file.name, name))
        return manifest

    monkeypatch.setattr(jobs, "_compute", traced_work)
    yield
    assert not missed


def test_every_stage_has_recorded_results():
    recorded = {
        stage for f in FOLDER.glob("*.json") for stage in json.loads(f.read_text())["stages"]
    }
    stages = {revisions.path_in_keys(stage) for stage in revisions.stages()}
    assert all(stage.endswith(revisions.ALWAYS_RAISED) for stage in stages - recorded)


@pytest.mark.slow
def test_rasters_and_every_method(tiny, recording):
    geopandas.GeoSeries([shapely.box(-8, 53, 32, 56)], crs=4326).to_file("north.gpkg")
    methods = ["lp", "ft", "ttt", "ttt_geo", "ttt_input", "fused"]
    shifts = {"coarse": {"kind": "scale", "coarsen": {"image": 2}}}
    # Validation would choose no step at all, which tests nothing and leaves gains of pure rounding.
    steps = {name: {"min_steps": 2} for name in methods if name.startswith("ttt")}
    Path("every.yaml").write_text(json.dumps({"extends": "tiny.yaml", "methods": methods}))
    plan = plan_of(
        study="every.yaml", methods=steps, splits={"tune_on": "north.gpkg"}, shifts=shifts
    )
    recording.check_artifacts("rasters", *plan.report_inputs)
    recording.check_artifacts("method_scores", plan.scores)


@pytest.mark.slow
def test_other_kinds_of_task(tiny, recording):
    classes = {"raster": "rasters/cover.tif", "classes": {"10": "low", "20": "mid", "300": "high"}}
    tasks = OTHER_TASKS | {"height": {"kind": "segmentation", "label": classes}}
    plan = plan_of(tasks=tasks, methods=["ft"])
    recording.check_artifacts("task_kinds", plan.scores, *plan.report_inputs)


@pytest.mark.slow
def test_plots_with_folds(tiny, recording):
    write_plots(tiny, count=60)
    write_study(tiny, {"value": "SOC", "log": True, "where": "SOC > 3"}, methods=["ttt"])
    plan = plan_of(study="plots.yaml", methods={"ttt": {"min_steps": 2}})
    recording.check_artifacts("plots", plan.scores, *plan.report_inputs)


@pytest.mark.slow
def test_ridge_in_regions_in_turn(tiny, recording):
    splits = {"hold_out": {"south": ["Algeria", "Libya"], "north": ["France", "Germany", "Poland"]}}
    plan = plan_of(methods=["ridge"], splits=splits, budgets=[50])
    recording.check_artifacts("in_turn", record_of(plan, "ridge"))


PLUG_INS = """
import torch
import earthadapt

def network(channels):
    return torch.nn.Conv2d(channels, 4, 2, 2)

def predict(encoder, head, decoder, inputs, targets, steps: int = 1):
    return head(encoder(inputs))
"""


@pytest.mark.slow
def test_timm_and_plug_ins(tiny, recording, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("recorded_plug_ins.py").write_text(PLUG_INS)
    encoders = {
        "cnn": {"kind": "recorded_plug_ins:network", "widths": None, "strides": None},
        "t": {
            "kind": "timm",
            "input": "image",
            "model": "resnet10t",
            "pretrained": False,
            "stage": 0,
        },
    }
    plan = plan_of(encoders=encoders, methods={"own": {"kind": "recorded_plug_ins:predict"}})
    own = (record for run, record in plan.records.items() if run.method == "own")
    recording.check_artifacts("plug_ins", *own)


def test_the_release(tiny, recording):
    tasks = ["biomass", "soil_pH", "species"]
    plan = release_plan(write_release(tiny / "release", tasks, count=16, size=8), tasks=tasks)
    recording.check_artifacts("release", *(splits_of(plan, task) for task in tasks))


@pytest.mark.slow
def test_published_data_sets(tiny, recording, monkeypatch):
    monkeypatch.setenv(input_files.CHECKSUMS_VARIABLE, "{}")
    mini_datasets.write_all(tiny / "files")
    grid = grid_of(tiny / "files", "eurosat")
    tasks = mini_datasets.settings(tiny)["sources"]
    by_source = {task.source: name for name, task in grid.study.tasks.items()}
    recording.check_artifacts("data_sets", *(Recipes(grid).tiles(by_source[n]) for n in tasks))


@pytest.mark.slow
def test_earth_engine(world, server, recording):
    site = world.site(10, 40).whole()
    site.optical("2020-02-10")
    world.ecoregions([("Point", "Forests", shapely.Point(10, 40).buffer(5e-5))])
    world.gedi_table([(10, 40, 120, {"leaf_on_doy": 41, "leaf_off_doy": 60})])
    write_wosis(Path("wosis.zip"), [(1, 10, 50, 0, 5, 6.0), (1, 10, 50, 3, 10, 9.0)])
    both_sides = shapely.box(10, 20, 12, 22) | shapely.box(10, 45, 12, 47)
    write_ranges(Path("ranges/mammals.shp"), [("Mus a", both_sides), ("Mus b", both_sides)])
    for name, points in {
        "table": [(10, 40), (50, 10)],
        "gedi": {"kind": "gedi", "tiles": 1},
        "wosis": {"kind": "wosis", "property": "pH", "file": "wosis.zip"},
        "iucn": {"kind": "iucn", "file": "ranges/mammals.shp", "species": 2},
    }.items():
        shutil.rmtree("data", ignore_errors=True)
        tiles = tiles_of(plan_for(server, points))
        last = tiles if name in ("table", "gedi") else tiles.inputs["points"]
        recording.check_artifacts(f"earth_engine_{name}", last)


@pytest.mark.slow
def test_further_layers_of_earth_engine(world, server, recording):
    world.site(10, 40).whole()
    layers = {"spread": {"asset": ASSETS.canopy_height_std, "bands": "b1"}}
    plan = plan_for(server, [(10, 40)], {"layers": layers})
    recording.check_artifacts("earth_engine_layers", tiles_of(plan))


def test_the_released_gym(tiny, recording, loopback_only, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    tool_server.write_release(tiny / "release")
    calling = f"def play(question, tools):\n    yield {tool_server.COUNT!r}, {{}}\n    return '1'\n"
    Path("gold_player.py").write_text(calling)
    with tool_server.serving_tools(tiny / "release") as server:
        recording.check_artifacts("released_gym", served_plan(server.url).scores)
    del sys.modules["gold_player"]


@pytest.mark.slow
@needs_sandbox
def test_the_example_of_agents(tiny, recording, loopback_only):
    earthrecord = {"passes": 1, "only": ["west"], "sandbox": "bubblewrap"}
    plan = AgentPlan(
        {"study": "agents_example", "earthrecord": earthrecord, "eogym": {"rollouts": 1}}
    )
    recording.check_artifacts("agents", plan.scores)


JUDGE = """
import earthadapt.agents.gym.environment

def judge(question, tools):
    yield from ()
    return "Yes."
"""


@pytest.mark.slow
def test_a_judge_and_a_trained_detector(tiny, recording, loopback_only, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("recorded_judge.py").write_text(JUDGE)
    label = {"raster": "rasters/cover.tif", "classes": {"10": "water", "300": "forest"}}
    cover = {"extends": "tiny.yaml", "tasks": {"height": {"kind": "segmentation", "label": label}}}
    Path("cover.yaml").write_text(json.dumps(cover))
    shutil.copy("rasters/image.tif", "2020-01-01.tif")
    series = {"sensor": "camera", "bands": ["red", "green", "blue"], "files": "2020-*.tif"}
    recipes = recipes_of(
        {"solver": SOLVER, "judge": {"script": "recorded_judge:judge"}},
        archives={"valley": {"series": [series]}},
        trajectories=write_questions(question()),
        detector={"study": "cover.yaml"},
        judge="judge",
    )
    recording.check_artifacts("judged", recipes.episodes("solver")["judged"])


@pytest.mark.downloads
@pytest.mark.xdist_group("atlas")
def test_atlas_layers(tiny, recording):
    if (REPOSITORY / "downloads").is_dir():
        shutil.copytree(REPOSITORY / "downloads", "downloads")
    tiles = record_of(plan_of(study="atlas_data"), "mean", "cci").inputs["tiles"]
    recording.check_artifacts("atlas", tiles.inputs["label"], tiles.inputs["climate_zone"])


ASSIMILATING = """
import earthadapt

class Own:
    def __init__(self, encoder, head, decoder, data):
        self.encoder, self.head = encoder, head
        batches = ((encoder(i), t, head(encoder(i)), *rest) for i, t, *rest in data.train)
        self.correct = earthadapt.Assimilation(decoder, batches)

    def predict(self, inputs, targets):
        features = self.encoder(inputs)
        return self.correct(features, targets, self.head(features))
"""


@pytest.mark.slow
def test_tables_and_assimilate(tiny, recording, monkeypatch):
    write_rows()
    presto = {"kind": "presto", "inputs": "optical", "pretrained": False, "methods": "lp"}
    encoders = {"mlp": {"kind": "mlp", "inputs": "optical", "widths": [16]}, "presto": presto}
    bands = {"optical": {"columns": ["red", "nir"], "names": ["B8", "B8A"], "steps": 2}}
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("recorded_assimilation.py").write_text(ASSIMILATING)
    methods = {"assimilate": {}, "own": {"kind": "recorded_assimilation:Own"}}
    plan = write_table_study(
        modalities=bands, encoders=encoders, methods=methods, splits={"folds": 0}
    )
    records = [record for run, record in plan.records.items() if run.method in ("lp", *methods)]
    write_field_files()
    field = field_plan("fuel", "crops")
    published = (tiles_of(field, task) for task in field.grid.tasks)
    recording.check_artifacts("tables", *records, *published)


@pytest.mark.slow
def test_forest_on_groups_of_plots(tiny, recording):
    write_plots(tiny, count=60)
    points = {"value": "SOC", "log": True, "group": "land use"}
    write_study(tiny, points, methods={"forest": {"trees": 10}})
    recording.check_artifacts("forest", record_of(plan_of(study="plots.yaml"), "forest"))
