"""JSON Schemas of the settings: pydantic's, completed with what only their validators know."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from earthadapt.agents.study.archives import Series, ViewSettings
from earthadapt.agents.study.schema import AgentStudy
from earthadapt.labels.settings import POINT_KINDS, TablePoints
from earthadapt.methods.registry import METHOD_KINDS
from earthadapt.methods.settings import TrainedSettings
from earthadapt.models.encoders.settings import EncoderSettings
from earthadapt.runtime.settings import Settings, as_list
from earthadapt.sources.chips.settings import ChipPoints, ChipSettings, ChipTask, PublishedChips
from earthadapt.sources.datasets.catalogue import DATA_SETS
from earthadapt.sources.datasets.source import DatasetSettings, DatasetTask
from earthadapt.sources.interface import TaskSettings
from earthadapt.sources.points import PointTask
from earthadapt.sources.rasters.settings import Download, ModalityLayer, RasterLayer, RasterTask
from earthadapt.sources.release.settings import LABELS, ReleasedTask
from earthadapt.sources.table.settings import ColumnGroup, PublishedRows, TableTask
from earthadapt.study.schema import Study
from earthadapt.tiles.settings import SplitSettings
from earthadapt.tiles.shift_settings import Shift
from earthadapt.tiles.task_kinds import TASK_KINDS
from earthadapt.training.settings import Training
from reference.descriptions import descriptions, summary
from reference.outline import CHOICES, HEADINGS, TASKS, Model

Schema = dict[str, Any]
DEFINITIONS = "#/definitions/"
NULL: Schema = {"type": "null"}
OF_ANOTHER_KIND = NULL | {"errorMessage": "This key belongs to another kind."}
TEXT: Schema = {"type": "string"}
PATH: Schema = {"type": "string", "format": "path"}
DAY: Schema = {"type": "string", "format": "date"}
EXTENDS = TEXT | {
    "description": "A shipped study's name, or a file, to start from. Mappings merge key by key, "
    "`null` removes an inherited entry or setting, and everything else replaces."
}


def _ref(model: Model | str) -> Schema:
    return {"$ref": DEFINITIONS + (model if isinstance(model, str) else model.__name__)}


def _any_of(*schemas: Schema) -> Schema:
    return {"anyOf": list(schemas)}


def _one_or_list(item: Schema, **limits: int) -> Schema:
    return _any_of(item, {"type": "array", "items": item, **limits})


def _by_name(entry: Schema) -> Schema:
    return {"type": "object", "additionalProperties": entry}


def _defined_or_selected(entry: Schema) -> Schema:
    return _any_of(_by_name(entry), _one_or_list(TEXT | {"title": "name"}))


def _enum(names: Iterable[str | None]) -> Schema:
    return {"enum": list(names)}


COUNTRY = TEXT | {"title": "country name"}
REGION = _any_of(TEXT | {"title": "region"}, {"type": "array", "items": COUNTRY})
PERIOD = _one_or_list({"type": ["string", "integer"], "title": "year or day"}, maxItems=2)
TIMELINE = _any_of(PATH, {"type": "array", "items": DAY})
# What a file may write for the fields whose validators, and not their annotations, decide that.
WRITTEN_AS: dict[tuple[Model, str], Schema] = {
    (Study, "sources"): _by_name(_ref("sources")),
    (Study, "tasks"): _defined_or_selected(_ref(TaskSettings)),
    (Study, "encoders"): _defined_or_selected(_ref("encoders")),
    (Study, "methods"): _defined_or_selected(_ref("methods")),
    (Study, "local_labels"): _any_of(_one_or_list({"type": "integer"}), _ref("LocalLabels")),
    (AgentStudy, "agents"): _defined_or_selected(_ref("Agent")),
    (TaskSettings, "training"): _ref(Training),
    (EncoderSettings, "training"): _ref(Training),
    (TrainedSettings, "training"): _ref(Training),
    (PointTask, "points"): _any_of(*map(_ref, POINT_KINDS.values())),
    (TableTask, "points"): _any_of(_ref(TablePoints), _ref(PublishedRows)),
    (ChipTask, "points"): _any_of(_ref(ChipPoints), _ref(PublishedChips)),
    (ChipSettings, "modalities"): _by_name(_any_of(_ref(ColumnGroup), _ref(ModalityLayer))),
    (RasterTask, "kind"): _enum(kind for kind in TASK_KINDS if kind != "single_label"),
    (RasterLayer, "raster"): _any_of(_one_or_list(PATH), _ref(Download)),
    (RasterLayer, "missing"): _one_or_list({"type": "number"}),
    (ModalityLayer, "timeline"): TIMELINE,
    (ReleasedTask, "id"): _enum(LABELS),
    (DatasetSettings, "name"): _enum(DATA_SETS),
    (DatasetTask, "classes"): _any_of(_one_or_list(TEXT), _by_name(TEXT)),
    **{(SplitSettings, name): REGION for name in ("tune_on", "leave_out", "map_area")},
    (SplitSettings, "hold_out"): _any_of(*REGION["anyOf"], _by_name(REGION)),
    (Shift, "region"): REGION,
    (Shift, "dates"): PERIOD,
    (Series, "timeline"): TIMELINE,
    (Series, "files"): PATH,
    (ViewSettings, "dates"): PERIOD,
}
# Their models require these, and loading fills them in.
FILLED_IN = {
    (Study, "name"),
    (Study, "methods"),
    (AgentStudy, "name"),
    (DatasetSettings, "tile_size"),
}


class _Generator(GenerateJsonSchema):
    def function_before_schema(self, schema: Any) -> Schema:
        checked = super().function_before_schema(schema)
        if schema["function"]["function"] is as_list:
            return _any_of(checked["items"], checked)
        return checked

    def function_plain_schema(self, schema: Any) -> Schema:
        return {}  # `WRITTEN_AS` has these

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def definitions() -> dict[str, Schema]:
    """Return the schema of each model, by its name, as it holds once all files are merged."""
    _, combined = models_json_schema(
        [(model, "validation") for model in HEADINGS],
        ref_template=DEFINITIONS + "{model}",
        schema_generator=_Generator,
    )
    return {
        model.__name__: _completed(model, combined["$defs"][model.__name__]) for model in HEADINGS
    }


def _completed(model: Model, schema: Schema) -> Schema:
    written_as = {name: form for (of, name), form in WRITTEN_AS.items() if issubclass(model, of)}
    properties = {"extends": EXTENDS} if model in (Study, AgentStudy) else {}
    for name, field in model.model_fields.items():
        generated = dict(schema["properties"][name])
        default = generated.pop("default", None)
        properties[name] = written_as.get(name, generated) | {
            "description": descriptions(model).get(name, "")
        }
        # A path may differ by machine, and a nested model has its own defaults.
        if default not in (None, "", []) and not isinstance(field.default, Path | dict | Settings):
            properties[name]["default"] = default
    required = [name for name in schema.get("required", []) if (model, name) not in FILLED_IN]
    return {"description": summary(model), "properties": properties, "required": required}


def editor_schema(models: dict[str, Schema]) -> Schema:
    """Return the schema of one study file, which may hold only changes to the one it extends."""
    partial = {name: _partial(schema) for name, schema in models.items()}
    for choice, sections in CHOICES.items():
        partial[choice] = _any_of(*(_ref(section.model) for section in sections))
        keys = {key for section in sections for key in section.model.model_fields}
        for _, model, kinds in sections:
            entry = partial[model.__name__]
            if kinds:
                entry["properties"]["kind"] |= _enum([*kinds, None])
            # An entry that changes its kind removes the keys of the kind that it had.
            others = "|".join(sorted(keys - model.model_fields.keys()))
            entry["patternProperties"] = {f"^({others})$": OF_ANOTHER_KIND}
    # No key tells the models of tasks apart, so an editor would blame a typo on the wrong one.
    of_tasks = [partial.pop(section.model.__name__)["properties"] for section in TASKS]
    task = partial[TaskSettings.__name__]
    task["properties"] = {key: form for fields in of_tasks for key, form in fields.items()}
    task["properties"]["points"] |= _any_of(_ref("points"))
    # Without `kind`, a method that is named after a kind is of that kind.
    partial["Study"]["properties"]["methods"]["properties"] = {
        name: {"if": {"required": ["kind"]}, "else": _ref(kind.settings)}
        for name, kind in METHOD_KINDS.items()
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "An earthadapt study",
        **_any_of(_ref(Study), _ref(AgentStudy)),
        "definitions": partial,
    }


def _partial(model: Schema) -> Schema:
    """Return a model's schema in which any key may be left out, or be `null`."""
    return {
        "description": model["description"],
        "type": ["object", "null"],
        "properties": {name: _or_null(field) for name, field in model["properties"].items()},
        "additionalProperties": False,
    }


def _or_null(schema: Schema) -> Schema:
    notes = {key: schema[key] for key in ("description", "default") if key in schema}
    form = {key: value for key, value in schema.items() if key not in notes}
    forms = [_as_written(option) for option in alternatives(form)]
    # A model takes `null` itself. Given the choice, an editor would report a typo as "not null".
    return notes | _any_of(*forms, *([] if any("$ref" in form for form in forms) else [NULL]))


def alternatives(schema: Schema) -> list[Schema]:
    """Return the forms that a value may take, apart from `null`."""
    if "anyOf" not in schema:
        return [] if schema == NULL else [schema]
    # Beside a choice between one value and a list, pydantic gives the list's limits as a text's.
    names = {"minLength": "minItems", "maxLength": "maxItems"}
    limits = {names[key]: value for key, value in schema.items() if key in names}
    forms = (form for option in schema["anyOf"] for form in alternatives(option))
    return [form | limits if "items" in form else form for form in forms]


def _as_written(schema: Schema) -> Schema:
    """Allow what loading allows, in the terms of draft 7, which every editor knows."""
    dropped = ("format", "title", "minProperties", "propertyNames", "prefixItems")
    written = {key: value for key, value in schema.items() if key not in dropped}
    if schema.get("type") == "string" and schema.keys().isdisjoint({"enum", "const", "format"}):
        written["type"] = ["string", "number"]  # a number is taken for its text
    if "items" in schema:
        written["items"] = _as_written(schema["items"])
    if "prefixItems" in schema:
        written["items"] = [_as_written(item) for item in schema["prefixItems"]]
    if isinstance(schema.get("additionalProperties"), dict):
        written["additionalProperties"] = _or_null(schema["additionalProperties"])
    return written
