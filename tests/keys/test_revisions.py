"""Which edits to the code give new keys, and how `earthadapt revise` takes them back."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from earthadapt.agents.gym.environment import TOOLS
from earthadapt.evaluation.settings import Comparison
from earthadapt.keys import code_hash, revisions
from earthadapt.keys.code_hash import definitions_used_by, source_digest
from earthadapt.keys.revisions import clear_code_caches
from earthadapt.labels.settings import TablePoints
from earthadapt.methods import mean, registry
from earthadapt.models.encoders.any_image_settings import ClaySettings, GalileoImageSettings
from earthadapt.models.encoders.settings import PluginEncoderSettings
from earthadapt.models.registry import ENCODER_KINDS, PLUGIN_ENCODER
from earthadapt.report.settings import ReportSettings
from earthadapt.runtime.importing import load_plugin
from earthadapt.sources.datasets.catalogue import DATA_SETS
from earthadapt.sources.datasets.source import READERS
from earthadapt.sources.earth_engine.settings import FETCH_TILES
from earthadapt.sources.earth_engine.tile_files import TileRequest
from earthadapt.sources.rasters.settings import RasterSettings
from tests.support.earth_engine import plan_for
from tests.support.project import REPOSITORY
from tests.support.released import OwnCode
from tests.support.tiny import as_if_edited, tiles_of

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
    named = {kind.build for kind in encoders} | {kind.predictor for kind in methods}
    named |= {kind.train for kind in methods if kind.train}
    named |= {READERS[name] for name in DATA_SETS}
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


TOY_STAGES = ("fit", "score", "roll_out")


@pytest.fixture
def edited(tmp_path, monkeypatch):
    """Edits a copy of the toy package, and returns the stages whose hash that changes."""
    package = shutil.copytree(Path(__file__).with_name("toy"), tmp_path / "toy")
    monkeypatch.setattr(code_hash, "PACKAGE", package)

    def hashes():
        clear_code_caches()
        return {stage: code_hash.logic_hash(f"toy.stages:{stage}") for stage in TOY_STAGES}

    def edit(file, old, new):
        before, text = hashes(), (package / file).read_text()
        assert old in text
        (package / file).write_text(text.replace(old, new))
        return {stage for stage, value in hashes().items() if value != before[stage]}

    yield edit
    monkeypatch.undo()
    clear_code_caches()


@pytest.mark.parametrize(
    ("file", "old", "new", "stages"),
    [
        ("stages.py", "return EPSILON", "return -EPSILON", {"score"}),
        ("shared.py", "length + EPSILON", "length - EPSILON", {"fit"}),
        ("shared.py", "1e-6", "1e-5", {"fit", "score"}),
        ("shared.py", "import numpy as np", "import jax.numpy as np", {"fit"}),
        ("shared.py", "def unused", "np.seterr(all='raise')\ndef unused", {"fit", "score"}),
        ("settings.py", "2 * self.rate", "3 * self.rate", {"fit"}),
        ("settings.py", "rate: float", "rate: int", {"fit"}),
        ("tools.py", "An agent reads this", "A model reads this", {"roll_out"}),
        ("tools.py", "metres: int", "metres: float", {"roll_out"}),
    ],
)
def test_logic_counts_wherever_it_lies_and_only_for_the_stages_that_run_it(
    edited, file, old, new, stages
):
    assert edited(file, old, new) == stages


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("shared.py", "all values are zero", "no value is set"),
        ("stages.py", '"fitting"', '"starting"'),
        ("shared.py", "Return values of unit length", "Reworded"),
        ("settings.py", "The step size", "Reworded"),
        ("shared.py", "values: list) -> np.ndarray", "values: Any) -> 'Any'"),
        ("shared.py", "length: float =", "length ="),
        ("shared.py", "return 1", "return 2"),
        ("shared.py", "def unused", "def added(): ...\ndef unused"),
        ("stages.py", '{"small": 1}', '{"small": 1, "new": 2}'),
    ],
)
def test_messages_descriptions_annotations_and_additions_do_not_count(edited, file, old, new):
    assert edited(file, old, new) == set()


def stages_that_use(definition):
    """Return the names of the stages' functions. The report's settings lead to all others."""
    target = definition.__module__, definition.__name__
    paths = (path for path in revisions.stages() if not path.endswith(revisions.ALWAYS_RAISED))
    return {path.rpartition(":")[2] for path in paths if target in definitions_used_by(path)}


@pytest.mark.parametrize(
    ("definition", "stage"),
    [
        (Comparison, "write_scores"),
        (TablePoints, "make_points"),
        (ClaySettings, "build_clay"),
        (GalileoImageSettings, "build_galileo_image"),
        (PluginEncoderSettings, "build"),
        (RasterSettings, "cut_tiles"),
    ],
)
def test_settings_count_for_the_stages_that_take_them_and_not_for_training(definition, stage):
    stages = stages_that_use(definition)
    assert stage in stages
    assert stages.isdisjoint({"fine_tune", "train_jointly", "train_probe"})


def test_the_reading_of_options_counts_for_the_stages_that_take_a_plug_in():
    assert stages_that_use(load_plugin) == {"build", "predictor", "fine_tune", "train_jointly"}


def test_the_logic_of_the_report_counts_for_the_report_alone():
    assert stages_that_use(ReportSettings) == set()
    used = definitions_used_by("earthadapt.report.build:write_report")
    assert (ReportSettings.__module__, "ReportSettings") in used


def test_the_text_of_eo_gyms_tools_counts_since_an_agent_reads_it():
    used = definitions_used_by("earthadapt.agents.gym.environment")
    assert {(tool.__module__, code_hash.INSPECTED) for tool in TOOLS.values()} <= used


def test_an_edit_to_earth_engines_code_asks_for_other_tiles(server):
    def names():
        tiles = tiles_of(plan_for(server, [(10, 40)]))
        request = TileRequest.at(10, 40, tiles.settings["source"])
        return {request.path, tiles.path, tiles.input_paths["shard 0"], tiles.input_paths["ledger"]}

    before = names()
    assert isinstance(revisions.revision_of(FETCH_TILES), int)
    with as_if_edited(FETCH_TILES):
        assert names().isdisjoint(before)


ALL_KEYS = "sorted(artifact.key for artifact in plan_of(study='plots.yaml').artifacts)"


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
    move(code, "training.probe", "training.linear_probe")
    assert code.value_of(ALL_KEYS) == before
    assert "give its new path" in code.tool("earthadapt", "revise", status=2)
    moved = "earthadapt.methods.boosting:predictor", "earthadapt.training.linear_probe:train_probe"
    assert code.tool("earthadapt", "revise", *moved).count("moved from") == 2
    code.tool("earthadapt", "revise", "--check")
    assert code.value_of(ALL_KEYS) == before


@pytest.mark.slow
def test_an_edit_reruns_until_it_is_revised_and_a_raised_revision_for_good(released):
    code = OwnCode.beside(released)
    before = code.value_of(ALL_KEYS)
    code.edit_function(mean.predictor)
    while_edited = code.value_of(ALL_KEYS)
    assert len(set(before) - set(while_edited)) == 3  # two folds and the refit
    assert "methods.mean:predictor" in code.tool("earthadapt", "revise", "--check", status=2)
    assert "methods.mean:predictor stays at revision" in code.tool("earthadapt", "revise")
    assert code.value_of(ALL_KEYS) == before
    assert "Choose from" in code.tool("earthadapt", "revise", "ttt", status=2)
    assert "is now at revision" in code.tool("earthadapt", "revise", "mean")
    assert code.value_of(ALL_KEYS) not in (before, while_edited)


@pytest.mark.slow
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
