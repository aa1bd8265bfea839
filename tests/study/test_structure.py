"""What no type checker sees: import paths in strings, and the inputs that the rules name."""

import ast
import gc
import os
import re
from importlib.util import find_spec
from xml.etree import ElementTree

import pytest
from snakemake.api import SnakemakeApi
from snakemake.settings.types import ConfigSettings, ResourceSettings, WorkflowSettings
from snakemake_interface_executor_plugins.settings import ExecMode

from earthadapt.keys import code_hash, revisions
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
def workflow(config, tmp_path, monkeypatch):
    """Snakemake's workflow of a study. As for a job on a cluster, no input file is checked."""
    monkeypatch.chdir(tmp_path)
    # After an error, the Snakefile would end this process. It also retunes garbage collection.
    monkeypatch.setattr(os, "_exit", lambda status: pytest.fail(f"exit status {status}"))
    monkeypatch.setattr(gc, "set_threshold", lambda *_: None)
    with SnakemakeApi() as api:
        workflow_api = api.workflow(
            ResourceSettings(cores=1),
            ConfigSettings(config=config),
            workflow_settings=WorkflowSettings(exec_mode=ExecMode.REMOTE),
            snakefile=REPOSITORY / "Snakefile",
        )
        workflow_api.dag()
        yield workflow_api._workflow


def exists(import_path):
    """Read the source, since importing every module would take long."""
    module, _, name = import_path.partition(":")
    if not code_hash.file_of(module).is_file():
        module, _, name = module.rpartition(".")
    return bool(find_spec(module)) and bool(not name or code_hash._resolved(module, name))


@pytest.mark.slow
def test_every_import_path_in_a_string_resolves(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nodes = (n for file in PACKAGE.rglob("*.py") for n in ast.walk(ast.parse(file.read_bytes())))
    texts = [node.value for node in nodes if isinstance(getattr(node, "value", None), str)]
    for pattern in ("README.md", "docs/*.md", "config/*.yaml", "pyproject.toml"):
        texts += [file.read_text() for file in REPOSITORY.glob(pattern)]
    written = {path for text in texts for path in IMPORT_PATH.findall(text)}
    # These are put together from parts.
    artifacts = [artifact for config in STUDIES for artifact in plan_study(config).artifacts]
    written |= {path for artifact in artifacts for path in artifact.code[0]}
    written |= {
        download_receipt(name, "").function for name in DATA_SETS if not DATA_SETS[name].by_hand
    }
    written |= revisions.stages().keys()
    written -= {"earthadapt.git", "earthadapt.__all__"}
    assert len(written) > 100
    assert [path for path in written if not exists(path)] == []
    assert not exists("earthadapt.tiles.store:Missing")


@pytest.mark.parametrize("config", STUDIES, ids=lambda config: config["study"])
def test_the_rules_name_every_input_of_every_artifact(workflow):
    plan = workflow.globals["RUN"].plan
    one_of_a_kind = {
        (artifact.stage, *(source.stage for source in artifact.upstream)): artifact
        for artifact in plan.artifacts
    }
    for artifact in (*one_of_a_kind.values(), plan.scores, plan.report):
        path = str(artifact.path)
        rules = [rule for rule in workflow.rules if rule.is_producer(path)]
        assert rules, path
        for rule in rules:
            inputs = rule.expand_input(rule.get_wildcards(path))[0]
            assert {str(source.path) for source in artifact.upstream} <= set(inputs), rule.name


def labels_in(picture):
    drawing = ElementTree.parse(REPOSITORY / "docs/images" / picture)
    return {element.text for element in drawing.iterfind(".//{*}text")}


def test_the_picture_of_the_packages_shows_every_package():
    packages = {file.parent.name for file in PACKAGE.glob("*/__init__.py")}
    assert packages <= labels_in("packages.svg")


@pytest.mark.parametrize("config", [{}], ids=["default"])
def test_the_picture_of_the_rules_shows_only_rules_that_exist(workflow):
    rules = {rule.name for rule in workflow.rules}
    assert {"train", "evaluate", "report"} <= labels_in("rules.svg") <= rules
