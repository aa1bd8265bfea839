"""Which changes give which artifacts a new key."""

import ast
import shutil

import pytest

from earthadapt.runtime.locations import PACKAGE
from tests.support.tiny import OTHER_TASKS, plan_of, read_raster, write_raster


def changed(plan, before):
    """The stage, and for runs the method, of each artifact with a new key."""
    return {
        path.parts[1] + (f"/{path.parts[4]}" if len(path.parts) > 5 else "")
        for path in plan.data_files - before
    }


BASELINES = {"records/mean", "records/trees"}
JOINT = {"checkpoints/jt", "records/jt", "records/ttt_geo", "examples/jt"}
TRAINED = JOINT | {"checkpoints/ft", "records/ft"}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"methods": {"ttt_geo": {"step_size": 0.1}}}, {"records/ttt_geo"}),
        ({"methods": {"trees": {"iterations": 5}}}, {"records/trees"}),
        ({"methods": {"jt": {"training": {"epochs": 4}}}}, JOINT),
        ({"training": {"peak_rate": 0.1}}, TRAINED),
        ({"encoders": {"cnn": {"widths": [8, 16]}}}, TRAINED),
        ({"splits": {"hold_out": "Europe"}}, {"splits", "summaries"} | BASELINES | TRAINED),
        ({"examples": {"tiles_per_split": 2}}, {"examples/jt"}),
        ({"bootstrap": {"seed": 5}}, set()),
        ({"tasks": {"height": {"description": "new", "label": {"credit": "new"}}}}, set()),
        ({"name": "renamed"}, set()),
    ],
)
def test_a_setting_changes_only_what_depends_on_it(tiny, changes, expected):
    assert changed(plan_of(**changes), plan_of().data_files) == expected
    assert plan_of(**changes).report.key != plan_of().report.key


@pytest.mark.parametrize(
    "addition",
    [
        {"seeds": [1, 2]},
        {"budgets": [10, 100]},
        {"tasks": OTHER_TASKS},
        {"encoders": {"wide": {"kind": "cnn", "input": "image"}}},
        {"methods": {"lp": {}, "bold": {"kind": "ttt", "step_size": 1}}},
    ],
    ids=lambda addition: next(iter(addition)),
)
def test_an_addition_keeps_every_existing_key(tiny, addition):
    assert plan_of().data_files < plan_of(**addition).data_files


def test_an_input_counts_by_its_content_and_not_by_its_place_or_time(tiny):
    before = plan_of(tasks=OTHER_TASKS).data_files
    moved = {"height": {"label": {"raster": str(shutil.copy("rasters/height.tif", "moved.tif"))}}}
    assert plan_of(tasks=OTHER_TASKS | moved).data_files == before
    write_raster(tiny / "moved.tif", read_raster("moved.tif") + 1)
    new = plan_of(tasks=OTHER_TASKS | moved).data_files - before
    assert {path.parts[2] for path in new} == {"height"}
    assert new == plan_of(tasks=moved).data_files


def test_package_files_hold_no_logic_that_keys_would_miss():
    files = list(PACKAGE.glob("*/**/__init__.py"))
    assert files
    assert all(len(ast.parse(file.read_bytes()).body) == 1 for file in files)
