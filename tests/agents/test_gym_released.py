"""The released EO-Gym, run through a stand-in for its tool server."""

import json
import sys
from pathlib import Path

import pandas as pd
import pytest

from earthadapt.agents.gym.environment import action_of
from earthadapt.agents.gym.rollouts import opening_messages
from earthadapt.agents.gym.served import ServedGym, local_file
from earthadapt.agents.gym.trajectories import read_trajectories
from earthadapt.agents.study.gym_settings import Rules
from earthadapt.agents.study.plan import AgentPlan
from earthadapt.runtime.errors import UserError
from tests.support.tiny import build
from tests.support.tool_server import (
    COUNT,
    CROP,
    IMAGE,
    OTHER,
    PROMPT,
    serving_tools,
    write_release,
)

GOLD_SCRIPT = f"""
import json

def play(question, tools):
    output = yield {CROP!r}, {{"image_url": {IMAGE!r}, "aoi": [0, 0, 0.5, 0.5]}}
    crop = json.loads(output.splitlines()[0])["cropped_path"]
    output = yield {COUNT!r}, {{"optical_image_urls": [crop], "text_prompt": "ship"}}
    return f"Final Answer: {{json.loads(output)['boxes']}}"
"""


@pytest.fixture
def server(tmp_path, monkeypatch, loopback_only):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    write_release(tmp_path / "release")
    Path("gold_player.py").write_text(GOLD_SCRIPT)
    with serving_tools(tmp_path / "release") as server:
        yield server
    sys.modules.pop("gold_player", None)


def plan_for(url, prompt_file=None, **changes):
    files = {"url": url, "folder": "release", "tools_file": "release/tools.json"}
    files |= {"prompt_file": prompt_file} if prompt_file else {}
    gym = {"trajectories": "release/test_set.jsonl", "server": files, "rollouts": 1} | changes
    Path("s.yaml").write_text(
        json.dumps({"eogym": gym, "agents": {"a": {"script": "gold_player:play"}}})
    )
    return AgentPlan({"study": "s.yaml"})


def gym_at(url, prompt_file=None, **rules):
    settings = plan_for(url, prompt_file).grid.study.eogym
    questions = read_trajectories(settings.trajectories).values()
    return ServedGym(questions, Rules(**rules), settings.server)


@pytest.mark.slow
def test_the_gold_calls_score_1_though_the_server_names_its_files_anew(server):
    plan = plan_for(f"{server.url}/execute")
    server.status = 503
    with pytest.raises(UserError, match=r"1 of 1 episodes did not finish: .*does not answer"):
        build(plan.scores)
    server.status = 200
    build(plan.scores)
    scores = pd.read_csv("results/s/eogym.csv").set_index("metric")["value"]
    assert scores[["pass@1", "exact", "parameters", "illegal_rate"]].tolist() == [1, 1, 1, 0]
    assert plan_for("http://127.0.0.1:1").scores.path == plan.scores.path


def test_an_episode_has_the_records_prompt_and_the_tools_of_its_data_source(server):
    gym = gym_at(server.url)
    observation, info = gym.reset()
    assert (info["prompt"], [tool["name"] for tool in info["tools"]]) == (PROMPT, [CROP, COUNT])
    assert [picture.shape for picture in observation["images"]] == [(10, 12, 3)]
    assert "there is no tool" in gym.step(action_of(OTHER, {}))[0]["text"]
    assert not server.calls
    assert [picture.shape for picture in gym.step(action_of(CROP, {}))[0]["images"]] == [(5, 6, 3)]
    server.status = 500
    assert gym.step(action_of(COUNT, {}))[0]["text"].startswith(
        "Error: the tool server answered 500"
    )
    assert len(gym_at(server.url, tools="all").reset()[1]["tools"]) == 3


def test_a_prompt_file_replaces_the_records_prompt_and_is_keyed_by_its_content(server):
    def key():
        return plan_for(server.url, "prompt.txt").scores.key

    Path("prompt.txt").write_text("Count {all} ships.\n")
    assert gym_at(server.url, "prompt.txt").reset()[1]["prompt"] == "Count {all} ships."
    first = key()
    Path("prompt.txt").write_text("Count the boats.")
    assert len({first, key(), plan_for(server.url).scores.key}) == 3
    Path("prompt.txt").write_text("\n")
    with pytest.raises(UserError, match=r"prompt\.txt: it is empty"):
        key()


def test_a_prompt_file_is_found_beside_the_study(server, tmp_path, monkeypatch):
    Path("prompt.txt").write_text("Count the ships.")
    key = plan_for(server.url, "prompt.txt").scores.key
    monkeypatch.chdir("release")
    assert AgentPlan({"study": str(tmp_path / "s.yaml")}).scores.key == key


@pytest.mark.parametrize(
    "captions",
    [
        [],
        ["Image 1:"],
        ["Image 1, before the disaster:", "Image 2, after the disaster:"],
        ["Image 1:", "Image 2:", "Image 3:"],
    ],
)
def test_the_question_is_followed_by_the_images_paths_and_each_image_under_a_caption(
    server, captions
):
    file = Path("release/test_set.jsonl")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"images": [IMAGE] * len(captions)}))
    (_, asked), _ = opening_messages(*gym_at(server.url).reset())
    text, *rest = (getattr(part, "text", "picture") for part in asked.content)
    question, *paths = text.splitlines()
    assert question.endswith("How many ships?")
    assert paths == [f"Path of image {number}: {IMAGE}" for number in range(1, len(captions) + 1)]
    assert rest == [part for caption in captions for part in (caption, "picture")]


def test_only_files_of_the_benchmarks_folders_are_shown():
    assert local_file(Path("here"), f"https://host.invalid/x/{IMAGE}") == Path("here", IMAGE)
    assert local_file(Path("here"), "image_cache/../../secret.png") is None
    assert local_file(Path("here"), "/home/secret.png") is None


def test_mistakes_are_named(server):
    with pytest.raises(UserError, match=r"eogym\.prompt: the released benchmark has its own"):
        plan_for(server.url, prompt="detailed")
    with pytest.raises(UserError, match="The released benchmark needs `server`"):
        plan_for(server.url, server=None)
    Path("release", IMAGE).unlink()
    with pytest.raises(UserError, match=r"line 1: images: there is no file .*acount/EO-Gym"):
        build(plan_for(server.url).scores)


def test_a_wrong_list_of_tools_is_refused_with_the_place_of_the_right_one(server):
    files = {"url": server.url, "folder": "release", "tools_file": "other.json"}
    with pytest.raises(UserError, match=r"tools_file: there is no file .*eve-esa/agents-evals"):
        plan_for(server.url, server=files)
    Path("other.json").write_text("{}")
    with pytest.raises(UserError, match=r"other\.json: all_tools: .*eve-esa/agents-evals"):
        plan_for(server.url, server=files)
