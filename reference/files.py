"""The generated files."""

import json
from typing import Any

from reference.commands import commands_page
from reference.schema import definitions, editor_schema
from reference.settings import settings_page

COMMAND = "python -m reference"
NOTICE = f"Generated from the code by `{COMMAND}`. Do not edit it by hand."
DEPTH_OF_A_SETTING = 4  # under definitions, its model and properties


def generated_files() -> dict[str, str]:
    """Return each file's text, by its path in the repository."""
    models = definitions()
    schema = {"$comment": NOTICE} | editor_schema(models)
    return {
        "docs/settings.md": f"<!-- {NOTICE} -->\n\n{settings_page(models)}\n",
        "docs/commands.md": f"<!-- {NOTICE} -->\n\n{commands_page()}\n",
        "config/study.schema.json": _as_json(schema) + "\n",
    }


def _as_json(value: Any, depth: int = 0) -> str:
    """Return JSON with one setting on each line, so that a change is easy to read in a diff."""
    if depth == DEPTH_OF_A_SETTING or not isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False)
    indent = "  " * depth
    lines = (f"{indent}  {json.dumps(k)}: {_as_json(v, depth + 1)}" for k, v in value.items())
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
