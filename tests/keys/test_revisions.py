"""Which edits to the code give new keys, and how `earthadapt revise` takes them back."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from earthadapt.keys import code_hash, revisions
from earthadapt.keys.code_hash import source_digest
from earthadapt.keys.revisions import read_code_again
from earthadapt.methods import registry
from earthadapt.models.registry import ENCODER_KINDS, PLUGIN_ENCODER
from earthadapt.sources.datasets.catalogue import DATA_SETS
from earthadapt.sources.earth_engine.settings import FETCH_TILES
from tests.support.project import REPOSITORY
from tests.support.released import OwnCode

# Syntax whose tree differs between Python 3.11, 3.12 and 3.13.
SAMPLE = rb"""
class Box:
    def area(self, side: float = 1.5, *, unit=None):
        return f'{side:>{8}.{2}f} {unit!r}' '' f'{side=}', b'\x00', [], u'm\xb2', ...
"""


def test_the_revisions_are_up_to_date():
    assert not revisions.outdated(), "Run `earthadapt revise`, naming stages whose results change."


def test_every_built_in_kind_has_a_revision_that_covers_its_settings():
    encoders = [*ENCODER_KINDS.values(), PLUGIN_ENCODER]
    methods = [*registry.METHOD_KINDS.values(), registry.PLUGIN_METHOD]
    named = {each.build for each in encoders} | {each.predictor for each in methods}
    named |= {each.train for each in methods if each.train}
    named |= {f"earthadapt.sources.datasets.{name}:chips" for name in DATA_SETS}
    assert not named - revisions.stages().keys(), "Add them with `earthadapt revise PATH`."
    for kind in encoders:
        assert (kind.settings.__module__, kind.settings.__name__) in code_hash.definitions_used_by(
            kind.build
        )


def test_a_plug_ins_comments_docstrings_and_layout_do_not_count_and_its_logic_does():
    plain = source_digest(b"def f(x):\n    return x + 1\n")
    dressed = (
        b'"""Doc."""\r\n# note\r\ndef f(\r\n  x,\r\n):\r\n  """Doc."""\r\n  return (x + 1)  # why'
    )
    assert source_digest(dressed) == plain
    for other in (b"x + 1.0", b"x + True", b"x - 1", b"x + '1'"):
        assert source_digest(b"def f(x):\n    return " + other) != plain


def test_the_fingerprint_of_code_is_the_same_on_every_python():
    assert source_digest(SAMPLE)[:16] == "a669a09ba98ab338"


@pytest.fixture
def edited(tmp_path, monkeypatch):
    """Edits a copy of the package, and returns the stages whose hash that changes."""
    package = shutil.copytree(
        code_hash.PACKAGE, tmp_path / "earthadapt", ignore=shutil.ignore_patterns("__pycache__")
    )
    before = {path: code_hash.logic_hash(path) for path in revisions.stages()}
    monkeypatch.setattr(code_hash, "PACKAGE", package)

    def edit(file, old, new):
        assert old in (package / file).read_text()
        (package / file).write_text((package / file).read_text().replace(old, new))
        read_code_again()
        changed = (path for path in before if code_hash.logic_hash(path) != before[path])
        # The report's settings lead to the whole study's, and it is drawn in seconds.
        return {
            path.partition(":")[0].rpartition(".")[2]
            for path in changed
            if not path.endswith(revisions.ALWAYS_RAISED)
        }

    yield edit
    monkeypatch.undo()
    read_code_again()


TRAINING = {"fine_tune", "joint", "probe"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "old", "new", "stage"),
    [
        ("evaluation/settings.py", "append((run, partner))", "append((partner, run))", "scoring"),
        ("labels/settings.py", '"==" if match[2] == "="', '"!=" if match[2] == "="', "reader"),
        (
            "models/encoders/any_image_settings.py",
            "    stride = 8\n    millions = 92.1",
            "    stride = 4\n    millions = 92.1",
            "clay",
        ),
        (
            "models/encoders/any_image_settings.py",
            "galileo_weights(self.variant)",
            'galileo_weights("nano")',
            "galileo_image",
        ),
        (
            "models/encoders/settings.py",
            'Need("inputs", name, "")',
            'Need("inputs", name * 2, "")',
            "plugin",
        ),
        (
            "sources/rasters/settings.py",
            "self.categorical or self.classes",
            "self.categorical",
            "grid_tiles",
        ),
        (
            "sources/rasters/settings.py",
            "in sorted(self.label.classes.items())",
            "in self.label.classes.items()",
            "grid_tiles",
        ),
        (
            "sources/earth_engine/layers.py",
            "CLOUDY_FROM_PERCENT = 10",
            "CLOUDY_FROM_PERCENT = 20",
            "shards",
        ),
        ("agents/gym/compute_tools.py", "north is up", "south is up", "rollouts"),
        ("agents/gym/compute_tools.py", "mask_b: str", "mask_b: int", "rollouts"),
        ("tiles/split_jobs.py", "import numpy as np", "import jax.numpy as np", "split_jobs"),
    ],
)
def test_logic_counts_wherever_it_lives_and_only_for_the_stages_that_run_it(
    edited, file, old, new, stage
):
    changed = edited(file, old, new)
    assert stage in changed
    assert changed.isdisjoint(TRAINING)


@pytest.mark.slow
def test_the_reading_of_options_counts_for_the_stages_that_take_a_plug_in(edited):
    changed = edited("runtime/importing.py", "(bool, float, int)", "(bool, float)")
    assert changed == {"plugin", "fine_tune", "joint"}


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("report/settings.py", 'RANKED_METHOD = "ft"', 'RANKED_METHOD = "lp"'),
        ("report/settings.py", "if m not in self.ablations}", "if m}"),
    ],
)
def test_the_logic_of_the_report_counts_for_the_report_alone(edited, file, old, new):
    assert edited(file, old, new) == set()
    assert isinstance(revisions.revision_of("earthadapt.report.build:write_report"), str)


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("tiles/writer.py", "not every tile of", "some tile of"),
        ("training/fit.py", "training diverged at once", "the loss is not finite"),
        ("sources/rasters/settings.py", "give two days or more", "give at least two days"),
        ("training/settings.py", "Passes over the training tiles", "Rounds"),
        ("training/module.py", "resuming after", "going on from"),
        ("tiles/store.py", "rows: np.ndarray) -> np.ndarray:", "rows: Any) -> 'Any':"),
        ("tiles/store.py", "self.task_kind: str =", "self.task_kind ="),
        ("runtime/files.py", "def hash_of(", "def unused() -> None: ...\ndef hash_of("),
        (
            "models/registry.py",
            "ENCODER_KINDS = {",
            'ENCODER_KINDS = {"new": _encoder(CnnSettings, "a"),',
        ),
    ],
)
def test_messages_descriptions_annotations_and_additions_do_not_count(edited, file, old, new):
    assert edited(file, old, new) == set()


def test_an_edit_to_earth_engines_code_asks_for_other_tiles(edited, server):
    from earthadapt.sources.earth_engine.tile_files import TileRequest
    from tests.support.earth_engine import plan_for
    from tests.support.tiny import tiles_of

    def names():
        tiles = tiles_of(plan_for(server, [(10, 40)]))
        request = TileRequest.at(10, 40, tiles.settings["source"])
        return {request.path, tiles.path, tiles.input_paths["shard 0"], tiles.input_paths["ledger"]}

    before = names()
    assert isinstance(revisions.revision_of(FETCH_TILES), int)
    edited("sources/earth_engine/layers.py", "LARGEST_SHARE = 0.1", "LARGEST_SHARE = 0.2")
    assert names().isdisjoint(before)


ALL_KEYS = "sorted(each.key for each in plan_of(study='plots.yaml').artifacts)"


def move(code, old, new):
    package = code.root / "src/earthadapt"
    (package / f"{old.replace('.', '/')}.py").rename(package / f"{new.replace('.', '/')}.py")
    for file in package.rglob("*.py"):
        if f"earthadapt.{old}" in file.read_text():
            file.write_text(file.read_text().replace(f"earthadapt.{old}", f"earthadapt.{new}"))


@pytest.mark.slow
def test_moving_modules_keeps_every_key_before_and_after_revising(released):
    code = OwnCode.beside(released)
    before = code.value_of(ALL_KEYS)
    move(code, "tiles.writer", "runtime.store_writer")
    move(code, "methods.trees", "methods.boosting")
    move(code, "training.joint", "methods.joint_training")
    assert code.value_of(ALL_KEYS) == before
    assert "give its new path" in code.tool("earthadapt", "revise", status=2)
    moved = "earthadapt.methods.boosting:predictor", "earthadapt.methods.joint_training:train"
    assert code.tool("earthadapt", "revise", *moved).count("moved from") == 2
    code.tool("earthadapt", "revise", "--check")
    assert code.value_of(ALL_KEYS) == before


@pytest.mark.slow
def test_an_edit_reruns_until_it_is_revised_and_a_raised_revision_for_good(released):
    code = OwnCode.beside(released)
    before = code.value_of(ALL_KEYS)
    code.edit("methods/mean.py", "    return Predictor(", "    _ = 1\n    return Predictor(")
    while_edited = code.value_of(ALL_KEYS)
    assert len(set(before) - set(while_edited)) == 3  # two folds and the refit
    assert "methods.mean:predictor" in code.tool("earthadapt", "revise", "--check", status=2)
    assert "methods.mean:predictor stays at revision" in code.tool("earthadapt", "revise")
    assert code.value_of(ALL_KEYS) == before
    assert "Choose from" in code.tool("earthadapt", "revise", "ttt", status=2)
    assert "is now at revision" in code.tool("earthadapt", "revise", "mean")
    assert code.value_of(ALL_KEYS) not in (before, while_edited)


def test_an_edit_that_keeps_a_plug_ins_size_and_time_is_what_runs(released, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    code, file = OwnCode(released), Path("own.py")
    method = "def predict(encoder, head, decoder, inputs, targets):\n    raise SystemExit(41)\n"
    file.write_text(method)
    code.call(sys.executable, "-c", "import own")
    status = file.stat()
    file.write_text(method.replace("41", "42"))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    methods = {"own": {"kind": "own:predict"}}
    run = f"from tests.support.released import finish; finish('tiny.yaml', methods={methods})"
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY), prepend=os.pathsep)
    code.call(sys.executable, "-P", "-c", run, status=42)
