"""The generated references are current and complete, and the schema suits real study files."""

import json
import re
import shutil

import pytest
from jsonschema import Draft7Validator
from ruamel.yaml import YAML

from earthadapt.runtime.settings import Settings
from reference.commands import commands
from reference.descriptions import descriptions, summary
from reference.files import COMMAND, generated_files
from reference.outline import HEADINGS
from tests.support.commands import earthadapt
from tests.support.plots import write_plots
from tests.support.project import REPOSITORY

# Models that only the code makes, and no study file.
INTERNAL = {"AtlasLayer", "FixedModality", "ReleasedLabel", "ViewFolder", "Wheel"}


def test_the_generated_files_are_current():
    stale = [
        name
        for name, text in generated_files().items()
        if (REPOSITORY / name).read_text("utf-8") != text
    ]
    assert not stale, f"Run `{COMMAND}`, and commit what it writes."


def subclasses(model):
    return {model}.union(*map(subclasses, model.__subclasses__()))


def test_every_settings_model_is_in_the_reference():
    shown = {base for model in HEADINGS for base in model.__mro__}
    defined = {
        model for model in subclasses(Settings) if model.__module__.startswith("earthadapt.")
    }
    assert {model.__name__ for model in defined - shown} == INTERNAL, (
        "Add it to reference/outline.py."
    )


def test_every_setting_has_a_description():
    lacking = [model.__name__ for model in HEADINGS if not summary(model)]
    lacking += [
        f"{model.__name__}.{name}"
        for model in HEADINGS
        for name in model.model_fields
        if not descriptions(model).get(name)
    ]
    assert not lacking, "Write a docstring under each."


def test_every_command_and_option_has_help():
    lacking = [
        f"{name}: {part.name}"
        for name, command in commands().items()
        for part in (command, *command.params)
        if not part.help
    ]
    assert not lacking


@pytest.fixture(scope="module")
def fits():
    """Whether the text of a study file fits the committed schema."""
    schema = json.loads((REPOSITORY / "config/study.schema.json").read_text("utf-8"))
    Draft7Validator.check_schema(schema)
    validator = Draft7Validator(schema)

    def check(text):
        # To an editor, every key and every date is text.
        study = json.loads(json.dumps(YAML(typ="safe").load(text), default=str))
        return validator.is_valid(study)

    return check


@pytest.mark.parametrize("file", sorted(REPOSITORY.glob("config/*.yaml")), ids=lambda f: f.stem)
def test_the_shipped_studies_fit_the_schema(fits, file):
    assert fits(file.read_text("utf-8"))


def test_the_manuals_studies_fit_the_schema(fits):
    pages = (page.read_text("utf-8") for page in REPOSITORY.glob("docs/*.md"))
    blocks = [block for page in pages for block in re.findall(r"```yaml\n(.*?)```", page, re.S)]
    studies = [block for block in blocks if re.search(r"^\w+:", block, re.M)]
    assert studies
    assert [study for study in studies if not fits(study)] == []


@pytest.mark.parametrize(
    "options",
    [
        "--network --hold-out Africa",
        "--earth-engine 2021 --log --missing 0",
        "--layer image=image.tif --layer cover=cover.tif --categorical cover --no-data image=-1",
        "--columns * --network",
    ],
)
def test_what_init_writes_fits_the_schema(fits, tiny, options):
    write_plots(tiny)
    for name in ("image.tif", "cover.tif"):
        shutil.copy(tiny / "rasters" / name, name)
    earthadapt("init", "plots.csv", "--value", "SOC", *options.split())
    assert fits((tiny / "plots.yaml").read_text("utf-8"))


@pytest.mark.parametrize(
    ("study", "right", "wrong"),
    [
        ("extends: atlas", "extends", "extend"),
        ("training: {epochs: 3}", "epochs", "epoch"),
        ("training: {epochs: 3}", "3", "0"),
        ("training: {keep: last}", "last", "final"),
        ("sources: {atlas: {grid: {tile_size: 8}}}", "tile_size", "tilesize"),
        ("sources: {a: {modalities: {b: {raster: {url: 'https://a'}}}}}", "url", "uri"),
        ("sources: {a: {kind: earth_engine, year: 2022}}", "earth_engine", "release"),
        ("tasks: {a: {id: null, points: {value: 2020, where: a > 1}}}", "where", "were"),
        ("tasks: {a: {training: {epochs: 3}}}", "epochs", "epoch"),
        ("encoders: {a: {kind: cnn, model: null, widths: [8]}}", "widths", "width"),
        ("encoders: {a: {kind: cnn, widths: [8]}}", "cnn", "timm"),
        ("encoders: {a: {kind: 'mine:build', options: {any: 1}}}", "mine:build", "mine"),
        ("methods: {ttt: {step_size: 0.1}}", "ttt", "lp"),
        ("methods: {lp: {kind: ttt, step_size: 0.1}, jt: null}", "step_size", "step"),
        ("methods: {mine: {seeds: 41}}", "seeds", "seed"),
        ("examples: {bands: {image: [a, b, c]}}", "c]", "c, d]"),
        ("shifts: {a: {dates: [2011-09-01, 2013]}}", "dates", "date"),
        ("agents: {a: {parallel: 2}}", "parallel", "paralel"),
        ("{agents: [a], earthrecord: {limits: {cpus: 2}}}", "cpus", "cpu"),
    ],
)
def test_the_schema_finds_a_mistake(fits, study, right, wrong):
    assert fits(study)
    assert not fits(study.replace(right, wrong))
