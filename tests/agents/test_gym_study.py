"""EO-Gym's jobs, run by scripts through Inspect."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from earthadapt.agents.archives.archive import Archive
from earthadapt.agents.gym.detector import TrainedDetector
from earthadapt.agents.gym.trajectories import read_gold, read_trajectories
from earthadapt.agents.gym.workspace import Box, SceneWindow, Site
from earthadapt.agents.study.gym_settings import DetectorSettings
from earthadapt.runtime.errors import FieldError, UserError
from earthadapt.runtime.job import Job
from tests.support.gym import GOLD, SCENE, SOLVER, question, recipes_of, rows_of, write_questions
from tests.support.tiny import STUDY, build, read_raster

pytestmark = pytest.mark.usefixtures("tiny")
SCRIPTS = f"""
import json
from pathlib import Path
GOLD = [json.loads(line) for line in Path({str(GOLD)!r}).read_text().splitlines()]

def replay(question, tools):
    (gold,) = [g for g in GOLD if g["messages"][1]["content"].split("Question")[1] in question]
    for message in gold["messages"]:
        for call in message.get("tool_calls", ()):
            yield call["function"]["name"], json.loads(call["function"]["arguments"])
    return gold["messages"][-1]["content"]

def endless(question, tools):
    while True:
        yield "no_such_tool", {{}}

def asking(question, tools):
    arguments = {{"optical_image_path": {SCENE!r}, "object_name": "pond"}}
    return json.loads((yield "describe_optical_object", arguments))["description"]

def seeing(question, tools):
    yield from ()
    return "a dark square" if "pond" in question else "nothing"

def judging(question, tools):
    yield from ()
    return "Yes." if "Reference: black" in question else "No, not yes."

def masking(question, tools):
    arguments = {{"optical_image_urls": ["camera_2020-01-01"], "text_prompt": "high"}}
    found = json.loads((yield "get_object_mask_by_optical_image", arguments))
    return str(found["masks"][0]["pixels"])
"""


@pytest.fixture
def scripts(tiny):
    """A module of its own for each test, since a plug-in is imported once."""
    module = f"scripts_{tiny.name}"
    Path(f"{module}.py").write_text(SCRIPTS)
    return lambda name, **more: {"script": f"{module}:{name}", **more}


def scores_of(agent):
    return {row["metric"]: row["value"] for row in rows_of("eogym.csv") if row["agent"] == agent}


@pytest.mark.slow
def test_gold_replayed_scores_1_and_an_endless_agent_meets_the_budget(scripts):
    agents = {"replay": scripts("replay"), "solver": SOLVER, "endless": scripts("endless")}
    build(recipes_of(agents, calls=4).scores("study", agents))
    ones = ("pass@1", "first@1", "any_order", "in_order", "exact", "parameters", "efficiency")
    zeros = dict.fromkeys(("illegal_rate", "no_call_rate"), "0.0")
    assert scores_of("replay") == dict.fromkeys(ones, "1.0") | zeros
    assert scores_of("solver")["pass@1"] == "0.875"
    assert scores_of("endless")["illegal_rate"] == "1.0"
    endless = [row for row in rows_of("eogym_runs.csv") if row["agent"] == "endless"]
    assert {(row["calls"], row["right"], row["answer"]) for row in endless} == {("4", "0", "")}
    rollouts = [*read_trajectories(Path("results/study/eogym_trajectories.jsonl")).values()]
    assert len(rollouts) == 24
    assert rollouts[0].agent == "replay"
    assert [rollout.steps for rollout in rollouts[:8]] == [
        gold.steps for gold in read_gold(GOLD).values()
    ]


@pytest.mark.slow
def test_a_model_describes_and_another_judges_without_a_replay(scripts):
    agents = {name: scripts(name) for name in ("asking", "seeing", "judging")}
    answers = {"same": "A dark square", "alike": "black", "other": "round"}
    file = write_questions(*(question(answer=text, id=name) for name, text in answers.items()))
    gym = {"trajectories": file, "describer": "seeing", "rollouts": 2}
    plain, judged = recipes_of(agents, **gym), recipes_of(agents, judge="judging", **gym)
    assert plain.episodes("asking")["played"].path == judged.episodes("asking")["played"].path
    for recipes, expected in ((plain, "110000"), (judged, "111100")):
        build(recipes.scores("study", ["asking"]))
        assert "".join(row["right"] for row in rows_of("eogym_runs.csv")) == expected


@pytest.mark.slow
def test_unverified_detection_calls_a_model_that_the_workflow_trains(scripts, tiny):
    label = "label: {raster: rasters/cover.tif, classes: {10: low, 20: middle, 300: high}}"
    task = "kind: pixel_regression, label: {raster: rasters/height.tif}"
    study = STUDY.replace(task, f"kind: segmentation, {label}, training: {{keep: last}}")
    Path("cover.yaml").write_text(study.replace("epochs: 3", "epochs: 15"))
    Path("2020-01-01.tif").write_bytes(Path("rasters/image.tif").read_bytes())
    series = {"sensor": "camera", "bands": ["red", "green", "blue"], "files": "2020-*.tif"}
    recipes = recipes_of(
        {"masking": scripts("masking")},
        archives={"valley": {"series": [series]}},  # without labels
        trajectories=write_questions(question()),
        detector={"study": "cover.yaml"},
    )
    rollouts = recipes.episodes("masking")["played"]
    assert rollouts.inputs["checkpoint"].path in recipes.detector_plan.data_files
    build(recipes.scores("study", ["masking"]))
    truth = np.searchsorted([10, 20, 300], read_raster("rasters/cover.tif")[0])
    assert int(rows_of("eogym_runs.csv")[0]["answer"]) == pytest.approx((truth == 2).sum(), rel=0.5)

    job = Job("", "", rollouts.input_paths, tiny, tiny, tiny)
    site = Site(Archive.unpack(rollouts.input_paths["archive valley"], tiny / "unpacked", False))
    detect = TrainedDetector(job, DetectorSettings(study="cover.yaml"), [site])
    (scene,), box = site.scenes.values(), Box(3, 13, 30, 22)
    predicted = detect(site, site.full_window(scene)).class_indices
    assert (predicted == truth).mean() > 0.7
    assert (predicted[:3, :5] == -1).all()
    assert np.array_equal(
        detect(site, SceneWindow(scene, box)).class_indices, predicted[box.slices]
    )
    with pytest.raises(UserError, match="no scene has all of nir, green, blue"):
        TrainedDetector(job, DetectorSettings(study="cover.yaml", bands={"red": "nir"}), [site])


def tuning(**changes):
    return {"fine_tuning": {"lora": {"model": "vlm/a", "trajectories": GOLD, **changes}}}


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"archive": "hill"}, "eogym.archive"),
        ({"archive": None}, "eogym.archive"),
        ({"judge": "nobody"}, "eogym.judge"),
        ({"detector": {"study": "tiny.yaml"}}, "eogym.detector.study"),
        (tuning(), "fine_tuning.lora.trajectories"),
    ],
)
def test_planning_names_the_faulty_field(changes, field):
    with pytest.raises(FieldError) as caught:
        recipes_of({"solver": SOLVER}, **changes)
    assert ".".join(caught.value.location) == field


def test_an_adapter_goes_only_with_the_model_it_was_trained_on():
    agents = {"tuned": {"model": "vlm/b", "adapter": "lora"}}
    with pytest.raises(FieldError, match="trained on vlm/a"):
        recipes_of(agents, **tuning(trajectories=write_questions(question())))


def test_an_unknown_scene_stops_the_job_before_any_episode():
    file = write_questions(question(images=["alpha_2020-06-16"]))
    with pytest.raises(UserError, match=r"questions\.jsonl: line 1: images: unknown scene"):
        build(recipes_of({"solver": SOLVER}, trajectories=file).episodes("solver")["played"])


def test_planning_needs_no_extra():
    code = (
        "import sys, json, earthadapt.agents.study.gym_recipes; print(json.dumps([*sys.modules]))"
    )
    loaded = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert not {"torch", "inspect_ai", "gymnasium"} & set(loaded)
