"""Calling a tool by name. Its signature is both the schema and the check of its arguments."""

import inspect
import json
from collections.abc import Collection
from functools import cache
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, create_model

from earthadapt.agents.gym.families import FAMILIES
from earthadapt.agents.gym.site import ToolError
from earthadapt.agents.gym.tools import compute, describe, detection, sensor, space, spectral, time
from earthadapt.agents.gym.workspace import Workspace, quoted

TOOLS = {
    name: getattr(module, name)
    for module in (time, sensor, space, detection, spectral, compute, describe)
    for name in FAMILIES[module.__name__.rpartition(".")[2]]
}
PORTABLE_KEYS = ("type", "enum", "required")  # every provider takes these


def schema_of(name: str) -> dict[str, Any]:
    """Return a tool's schema, as OpenAI's function calling wants it."""
    whole = _arguments_of(name).model_json_schema()
    parameters = _portable(whole, whole.get("$defs", {}))
    return {"name": name, "description": inspect.getdoc(TOOLS[name]), "parameters": parameters}


def output_of(workspace: Workspace, offered: Collection[str], name: Any, arguments: Any) -> str:
    """JSON text, which holds `error` if the call is at fault."""
    try:
        if not isinstance(name, str) or name not in offered:
            raise ToolError(f"there is no tool {quoted(name)}. Use one that is offered.")
        return json.dumps(TOOLS[name](workspace, **_checked(name, arguments)))
    except ToolError as error:
        workspace.shown.clear()
        return json.dumps({"error": str(error)})


def _checked(name: str, arguments: Any) -> dict[str, Any]:
    model = _arguments_of(name)
    usage = f"{name} takes a JSON object of {', '.join(model.model_fields)}."
    if not isinstance(arguments, dict):
        raise ToolError(usage)
    try:
        return dict(model.model_validate(arguments))
    except ValidationError as error:
        fault = error.errors()[0]
        field = quoted(".".join(map(str, fault["loc"])))
        raise ToolError(f"{field}: {fault['msg']}. {usage}") from None


@cache
def _arguments_of(name: str) -> type[BaseModel]:
    _, *parameters = inspect.signature(TOOLS[name]).parameters.values()
    fields: dict[str, Any] = {each.name: (each.annotation, ...) for each in parameters}
    strictness = ConfigDict(extra="forbid", allow_inf_nan=False, str_strip_whitespace=True)
    return create_model(name, __config__=strictness, **fields)


def _portable(schema: dict[str, Any], defined: dict[str, Any]) -> dict[str, Any]:
    schema = defined.get(schema.get("$ref", "").rpartition("/")[2], schema)
    kept = {key: schema[key] for key in PORTABLE_KEYS if key in schema}
    if "items" in schema:
        kept["items"] = _portable(schema["items"], defined)
    if "properties" in schema:
        kept["properties"] = {n: _portable(s, defined) for n, s in schema["properties"].items()}
    return kept
