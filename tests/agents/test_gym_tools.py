"""The Gymnasium environment and its tools, on the made-up valley."""

import json
from datetime import date
from functools import cache

import numpy as np
import pytest
from affine import Affine
from gymnasium.error import ResetNeeded
from gymnasium.utils.env_checker import check_env
from hypothesis import given, settings
from hypothesis import strategies as st

from earthadapt.agents.archives.archive import ArchiveEntry, Raster
from earthadapt.agents.archives.building import GRID
from earthadapt.agents.gym.environment import TOOLS, EOGym, action_of, schema_of
from earthadapt.agents.gym.trajectories import FAMILIES, TOOL_NAMES, read_gold
from earthadapt.agents.study.gym_settings import Rules
from tests.support.gym import GOLD, SCENE, TRAINING, question, site_of

RADAR = "radar_2020-07-01"
CROP, MASK = f"{SCENE}_6_6_18_18", f"mask_road_{SCENE}"
DAY = date(2020, 6, 15)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return site_of(tmp_path_factory.mktemp("valley"))


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """One pixel of one band, without labels or radar."""
    pixel = Raster(np.full((1, 1), 0.5), *GRID)
    return site_of(tmp_path_factory.mktemp("bare"), [(ArchiveEntry("alpha", DAY, "NDVI"), pixel)])


@cache
def parameters_of(name):
    return list(schema_of(name)["parameters"]["properties"])


def started(site, **rules):
    gym = EOGym([(question(), site)], Rules(**{"calls": 1000, **rules}))
    gym.reset()
    return gym


def caller(site):
    """Takes arguments in the schema's order. A crop and a mask exist already."""
    gym = started(site)

    def call(name, *values):
        arguments = dict(zip(parameters_of(name), values, strict=True))
        return json.loads(gym.step(action_of(name, arguments))[0]["text"])

    call("crop_optical_or_sar_image", SCENE, [0.25, 0.25, 0.75, 0.75])
    call("get_road_mask_by_optical_image", SCENE)
    return call


def valid_arguments(name):
    by_word = {
        "sar_image": RADAR,
        "date": "2020-07-01",
        "sensor": "alpha",
        "aoi": [0, 0, 0.5, 0.5],
        "pixel": 2,
        "mask": MASK,
        "loc": [1, 2],
        "theme": "water",
        "expression": "1",
        "records": [{"bbox": [0, 0, 1, 1], "image_width": 2, "image_height": 2}],
        "prompt": "road",
        "optical_image_url": CROP,
    }
    return [
        next((value for word, value in by_word.items() if word in argument), SCENE)
        for argument in parameters_of(name)
    ]


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_the_environment_passes_gymnasiums_checker(site):
    with EOGym.open(site.archive.folder.with_suffix(".zip"), GOLD) as gym:
        check_env(gym, skip_render_check=True)
        assert len({gym.reset(seed=seed)[1]["id"] for seed in range(5)}) > 1


@pytest.mark.parametrize("file", [GOLD, TRAINING])
def test_the_shipped_trajectories_are_what_the_tools_give(site, file):
    for gold in read_gold(file).values():
        gym = EOGym([(gold, site)])
        gym.reset()
        for name, arguments, output in gold.steps:
            assert gym.step(action_of(name, arguments))[0]["text"] == output
        assert gym.step(gold.reply)[1:4] == (1, True, False)


def test_the_example_calls_each_family():
    called = {step.name for gold in read_gold(GOLD).values() for step in gold.steps}
    assert all(called & set(names) for names in FAMILIES.values())


def test_all_35_tools_work_and_say_what_an_archive_lacks(site, bare):
    full, poor = caller(site), caller(bare)
    assert len(set(TOOL_NAMES)) == 35
    assert tuple(TOOLS) == TOOL_NAMES
    for name in TOOL_NAMES:
        assert "error" not in full(name, *valid_arguments(name)), name
        assert poor(name, *valid_arguments(name)) is not None
    assert poor("compute_ndvi_by_multispectral", SCENE)["mean"] == 0.5
    assert "no green band" in poor("compute_ndwi_by_multispectral", SCENE)["error"]
    assert "no SAR" in poor("get_sar_from_optical", SCENE)["error"]
    assert "no labels" in poor("get_road_mask_by_optical_image", SCENE)["error"]
    assert "edge" in poor("move_up_optical_image", SCENE, 1)["error"]


def test_the_tools_find_what_was_planted(site):
    call = caller(site)
    output = call("get_object_bbox_by_optical_image", [SCENE], "Buildings")["detections"]
    assert [box["bbox"] for box in output] == [[9, 2, 11, 4], [13, 2, 15, 4], [11, 6, 13, 8]]
    assert call("get_object_bbox_by_optical_image", CROP, "building")["count"] == 1
    water = call("compute_water_mask_by_multispectral", SCENE, "alpha")["mask_path"]
    pond = call("get_object_mask_by_optical_image", CROP, "water")["masks"][0]["mask_url"]
    overlap = call("get_mask_geospatial_relationship", water, pond)
    assert [*overlap.values()] == [12, 16, 0.75, 0.75, 1]
    forest = call("crop_multispectral_image", SCENE, [0.667, 0, 1, 0.4])[0]["cropped_path"]
    cleared = call("get_next_multispectral", forest, "alpha", "2020-08-15")["ms_folder"]
    means = [call("compute_ndvi_by_multispectral", crop)["mean"] for crop in (forest, cleared)]
    assert means == pytest.approx([0.8, 0.3], abs=0.02)
    assert len(call("get_optical_image_list", SCENE, "2020-06-15", "2020-09-15")) == 4
    assert call("move_left_optical_image", CROP, 99)["new_image_url"] == f"{SCENE}_0_6_12_18"
    assert call("zoom_out_optical_image", CROP, 99)["new_image_url"] == SCENE
    relation = call("get_bbox_geospatial_relationship", [0, 4], [3, 0, 5, 0])
    assert relation == {"direction": "northeast", "dx": 4, "dy": -4}


def test_bands_and_sensors_on_other_grids_show_the_same_ground(tmp_path):
    fine = Raster(np.ones((4, 4)), *GRID)
    coarse = Raster(np.array([[1, 3], [1, np.nan]]), GRID[0], GRID[1] @ Affine.scale(2))
    rasters = {("landsat", "NIR"): fine, ("landsat", "swir1"): coarse, ("s1", "VV"): coarse}
    entries = [
        (ArchiveEntry(sensor, DAY, band), raster) for (sensor, band), raster in rasters.items()
    ]
    call = caller(site_of(tmp_path, entries))
    east = call("crop_optical_or_sar_image", f"landsat_{DAY}", [0.5, 0, 1, 1])["image_url"]
    output = call("compute_ndbi_by_multispectral", east)
    assert (output["mean"], output["pixels"]) == (0.5, 4)
    assert call("get_sar_from_optical", east)["image_url"] == f"s1_{DAY}_1_0_2_2"
    assert call("theme_index_lookup", "water", "ls")["threshold"] == 0.3


def test_a_path_is_no_handle(site, tmp_path):
    call, inside = caller(site), site.archive.folder / "alpha/2020-06-15_red.tif"
    (outside := tmp_path / "outside.tif").write_bytes(inside.read_bytes())
    for path in (
        inside,
        outside,
        f"file://{outside}",
        "labels/labels.tif",
        f"{SCENE}/../index.csv",
    ):
        for name in TOOL_NAMES:
            values = valid_arguments(name)
            if values[0] in (SCENE, RADAR, CROP, MASK):
                assert "there is no" in call(name, str(path), *values[1:])["error"]


def test_the_calculator_does_arithmetic_alone(site):
    call = caller(site)
    sums = {"2^3 + -1": 7, "round(sqrt(2), 2)": 1.41, "max([1, 2]) * sum(1, 2) // 4": 1}
    assert {text: call("basic_calculator", text)["result"] for text in sums} == sums
    refused = "9**9**9", "1/0", "(-1)^0.5", "1e999", "(1).real", "len([1])", "'a' * 9", "-" * 600
    assert all("error" in call("basic_calculator", text) for text in refused)


JUNK = st.recursive(
    st.none()
    | st.integers()
    | st.floats()
    | st.floats(0, 1)
    | st.text(st.characters(), max_size=6)
    | st.sampled_from([SCENE, RADAR, CROP, MASK, "0001-01-01", 10**400]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=5,
)


@pytest.mark.slow
@settings(max_examples=25)
@given(JUNK, st.integers(0, 3))
def test_no_malformed_call_crashes(site, bare, junk, index):
    for call in map(caller, (site, bare)):
        for name in TOOL_NAMES:
            values = valid_arguments(name)
            values[index % len(values)] = junk
            json.dumps(call(name, *values), allow_nan=False)
    gym = started(site)
    for action in (f"{{{junk}", action_of(junk, {}), action_of("basic_calculator", junk), [junk]):
        observation, *outcome, _ = gym.step(action)
        assert json.loads(observation["text"])["error"]
        assert outcome == [0, False, False]


def test_faulty_calls_spend_the_budget_and_one_more_ends_the_episode(site):
    gym = started(site, calls=2)
    assert [gym.step("{")[4]["calls_left"] for _ in range(2)] == [1, 0]
    assert gym.step("Final Answer: The Secret.")[1:4] == (1, True, False)
    gym.reset()
    assert [gym.step("{")[3] for _ in range(3)] == [False, False, True]
    with pytest.raises(ResetNeeded):
        gym.step("Final Answer: the secret")


def test_a_question_has_its_own_tools_and_hides_its_answer(site):
    asked = question(tools=["basic_calculator"], images=[SCENE])
    for tools, count in (("own", 1), ("all", 35)):
        gym = EOGym([(asked, site)], Rules(tools=tools, prompt="detailed"))
        observation, info = gym.reset()
        assert len(info["tools"]) == count
        assert "Made up." in info["prompt"]
        assert len(observation["images"]) == 1
        assert "secret" not in f"{observation['text']} {info}"
        text = gym.step(action_of("get_sar_from_optical", {"optical_image_path": SCENE}))[0]["text"]
        assert ("no tool" in text) == (tools == "own")
