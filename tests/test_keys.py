"""Which changes give which artifacts a new key."""

import ast
import shutil
from pathlib import Path

import pytest

from earthadapt.study import checksums
from earthadapt.study.code import keyed_modules, source_digest
from earthadapt.study.locations import PACKAGE
from tests.tiny import OTHER_TASKS, plan_of, read_raster, write_raster

# Syntax whose tree differs between Python 3.11, 3.12 and 3.13.
SAMPLE = rb"""
class Box:
    def area(self, side: float = 1.5, *, unit=None):
        return f'{side:>{8}.{2}f} {unit!r}' '' f'{side=}', b'\x00', [], u'm\xb2', ...
"""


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


def test_sidecars_and_the_members_of_a_virtual_raster_count(tiny):
    Path("inner.vrt").write_text(
        '<V><SourceDataset relativeToVRT="1">rasters/rain.tif</SourceDataset></V>'
    )
    listed = (f"<SourceFilename>{name}</SourceFilename>" for name in ("inner.vrt", "all.vrt"))
    virtual = Path("all.vrt")
    virtual.write_text(f"<V>{''.join(listed)}</V>")
    seen = [checksums.input_checksums(virtual)]
    for touched in ("rasters/rain.tif", "rasters/rain.tfw", "all.vrt.aux.xml"):
        Path(touched).write_text("changed")
        seen.append(checksums.input_checksums(virtual))
    assert len({tuple(each) for each in seen}) == 4


def test_a_remembered_checksum_lapses_when_the_file_changes(tiny, monkeypatch):
    monkeypatch.setattr(checksums, "REMEMBER_ABOVE_BYTES", 0)
    file = Path("rasters/rain.tif")
    first = checksums.input_checksums(file)
    assert checksums.input_checksums(file) == first and list(Path("scratch/checksums").iterdir())
    file.write_bytes(file.read_bytes()[::-1])
    assert checksums.input_checksums(file) != first


def test_comments_docstrings_and_layout_do_not_count_and_logic_does():
    plain = source_digest(b"def f(x):\n    return x + 1\n")
    dressed = (
        b'"""Doc."""\r\n# note\r\ndef f(\r\n  x,\r\n):\r\n  """Doc."""\r\n  return (x + 1)  # why'
    )
    assert source_digest(dressed) == plain
    for other in (b"x + 1.0", b"x + True", b"x - 1", b"x + '1'"):
        assert source_digest(b"def f(x):\n    return " + other) != plain


def test_the_fingerprint_of_code_is_the_same_on_every_python():
    assert source_digest(SAMPLE)[:16] == "a669a09ba98ab338"


def test_registries_and_settings_classes_stay_out_of_every_key(tiny):
    for artifact in plan_of(methods=["lp", "ft", "ttt"]).artifacts:
        modules = keyed_modules((artifact.function, *artifact.also_uses))
        assert modules and not any(".study" in name or ".cli" in name for name in modules)


def test_package_files_hold_no_logic_that_keys_would_miss():
    files = list(PACKAGE.glob("*/**/__init__.py"))
    assert files and all(len(ast.parse(file.read_bytes()).body) == 1 for file in files)
