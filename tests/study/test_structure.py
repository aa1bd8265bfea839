"""What no type checker sees: import paths in strings, and the inputs that the rules name."""

import ast
import re
import tomllib
from importlib.util import find_spec
from pathlib import Path

import pytest

from earthadapt.keys import code_hash, revisions, stages
from earthadapt.runtime.locations import PACKAGE
from earthadapt.sources.datasets.catalogue import DATA_SETS
from earthadapt.sources.datasets.source import download_receipt
from earthadapt.workflow.planning import plan_study
from tests.support.project import REPOSITORY

IMPORT_PATH = re.compile(r"\bearthadapt(?:\.[a-z_0-9]+)+(?::\w+)?")
STUDIES = [
    {"study": "atlas_shifts"},
    {"study": "paper_quick"},
    {"study": "earthshift", "seeds": 1, "encoders": ["ResNet50"]},
    {"study": "recreate", "tasks": ["biomass", "soil_pH"], "seeds": 1, "encoders": ["Galileo"]},
    {"study": "agents_example"},
    {"study": "agents_smolvlm"},
]


@pytest.fixture
def plans(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return [plan_study(config) for config in STUDIES]


def exists(import_path):
    """Read the source, since importing every module would take long."""
    module, _, name = import_path.partition(":")
    if not code_hash.file_of(module).is_file():
        module, _, name = module.rpartition(".")
    return bool(find_spec(module)) and bool(not name or code_hash._resolved(module, name))


def test_every_import_path_in_a_string_resolves(plans):
    nodes = (n for file in PACKAGE.rglob("*.py") for n in ast.walk(ast.parse(file.read_bytes())))
    texts = [node.value for node in nodes if isinstance(getattr(node, "value", None), str)]
    for pattern in ("README.md", "docs/*.md", "config/*.yaml", "pyproject.toml"):
        texts += [file.read_text() for file in REPOSITORY.glob(pattern)]
    written = {path for text in texts for path in IMPORT_PATH.findall(text)}
    # These are put together from parts.
    written |= {path for plan in plans for each in plan.artifacts for path in each.code[0]}
    written |= {
        download_receipt(name, "").function for name in DATA_SETS if not DATA_SETS[name].by_hand
    }
    written |= revisions.stages().keys()
    written -= {"earthadapt.git", "earthadapt.__all__"}
    assert len(written) > 100
    assert [path for path in written if not exists(path)] == []
    assert not exists("earthadapt.tiles.store:Missing")


def test_the_rules_name_every_input_of_every_artifact(plans):
    rules = "".join(file.read_text() for file in REPOSITORY.glob("workflow/rules/*.smk"))
    named = {
        (getattr(stages, stage), getattr(stages, of))
        for stage, of in re.findall(r"upstream\((\w+), of=(\w+)\)", rules)
    }
    for plan in plans:
        assert {(up.stage, each.stage) for each in plan.artifacts for up in each.upstream} <= named
        for name, stamp in (("SCORES", plan.scores), ("REPORT", plan.report)):
            listed = ", ".join(re.findall(rf"upstream_of\({name}, (.*)\)", rules)).split(", ")
            assert {up.stage for up in stamp.upstream} <= {getattr(stages, n) for n in listed}


def test_the_pictures_of_the_architecture_are_true():
    def words_in(picture):
        return re.findall(r">(\w+)</text>", (REPOSITORY / "docs/images" / picture).read_text())

    settings = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
    layers = re.findall(
        r"\w+", " ".join(settings["tool"]["importlinter"]["contracts"][0]["layers"])
    )
    assert [word for word in words_in("packages.svg") if word in layers] == layers
    files = [REPOSITORY / "Snakefile", *REPOSITORY.glob("workflow/rules/*.smk")]
    rules = re.findall(r"(?:^rule| as) (\w+)(?: with)?:", "".join(map(Path.read_text, files)), re.M)
    assert {"train", "evaluate", "report"} <= set(words_in("rules.svg")) <= set(rules)
