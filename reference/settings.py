"""The page of all settings."""

from typing import Any

from reference.markdown import link, paragraphs, table
from reference.outline import CHAPTERS, CHOICES, HEADINGS, Chapter, Model
from reference.schema import DEFINITIONS, Schema, alternatives

INTRODUCTION = """
# Settings

Every key of a study file. [Studies](studies.md) shows how to write one, and how files combine.

For completion, help and checks as you type, put this line at the top of a study. It works in any
editor that uses the YAML language server, such as VS Code with Red Hat's YAML extension.

```yaml
# yaml-language-server: $schema=config/study.schema.json
```

The path is relative to the study file. An installed package has the schema in
`earthadapt/_workflow/config/`. The schema finds misspelt keys and wrong types. It requires no key,
since a file may extend another, and leaves the checks between keys to the start of a run.

In the tables, a *required* key may also be inherited. An empty default means that the key is unset,
or that its meaning gives the default. A path is relative to the file that holds it. A section also
takes the keys under the headings that it lists as *shared keys*. Where a meaning says that
something is "in a key" or "keyed", it speaks of
[the names of artifacts](architecture.md#keys).
"""
NOUNS = {
    "string": "text",
    "integer": "integer",
    "number": "number",
    "boolean": "`true` or `false`",
    "path": "path",
    "date": "day",
    "array": "list",
    "object": "mapping",
}
# The heading for each name that a schema can refer to.
TARGETS = {model.__name__: heading for model, heading in HEADINGS.items()} | {
    choice: f"`{choice}`" for choice in CHOICES
}


def settings_page(models: dict[str, Schema]) -> str:
    contents = ", ".join(link(chapter.heading) for chapter in CHAPTERS)
    chapters = (_chapter(chapter, models) for chapter in CHAPTERS)
    return paragraphs([INTRODUCTION, f"**Contents:** {contents}.", *chapters])


def _chapter(chapter: Chapter, models: dict[str, Schema]) -> str:
    parts = [f"## {chapter.heading}", _keys(chapter.model, models) if chapter.model else ""]
    if len(chapter.sections) > 1:
        links = (
            link(heading, ", ".join(f"`{kind}`" for kind in kinds))
            for heading, _, kinds in chapter.sections
        )
        parts.append(f"**Below:** {', '.join(links)}.")
    for heading, model, _ in chapter.sections:
        has_own_keys = model is not chapter.model
        body = _keys(model, models) if has_own_keys else f"Shared keys: {link(chapter.heading)}."
        parts += [f"### {heading}", body]
    return paragraphs(parts)


def _keys(model: Model, models: dict[str, Schema]) -> str:
    """Describe a model, without the keys that stand under another heading in the same form."""
    schema = models[model.__name__]
    bases = [base for base in model.__mro__[1:] if base in HEADINGS]
    inherited: Schema = {}
    for base in reversed(bases):
        inherited |= models[base.__name__]["properties"]
    rows = [
        (
            f"`{name}`",
            _type_in_words(field),
            "required" if name in schema["required"] else _default(field),
            field["description"],
        )
        for name, field in schema["properties"].items()
        if field != inherited.get(name)
    ]
    shared = ", ".join(link(HEADINGS[base]) for base in reversed(bases))
    own = table(("key", "type", "default", "meaning"), rows)
    return paragraphs([schema["description"], own, f"Shared keys: {shared}." if bases else ""])


def _default(field: Schema) -> str:
    return f"`{_as_yaml(field['default'])}`" if "default" in field else ""


def _as_yaml(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_as_yaml, value))}]"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _type_in_words(schema: Schema, plural: bool = False) -> str:
    forms, words = alternatives(schema), []
    for form in forms:
        if form.get("items") in forms:  # one value, or a list of them
            words.append(f"a list of {_count(form).strip() or 'them'}")
        else:
            words.append(_form_in_words(form, plural))
    return ", or ".join(dict.fromkeys(words))


def _form_in_words(form: Schema, plural: bool) -> str:
    if "$ref" in form:
        return link(TARGETS[form["$ref"].removeprefix(DEFINITIONS)])
    if "enum" in form or "const" in form:
        *others, last = (f"`{value}`" for value in form.get("enum") or [form["const"]])
        return f"{', '.join(others)} or {last}" if others else last
    noun = form.get("title") or NOUNS[form.get("format") or form["type"]]
    noun += "s" if plural else ""
    if items := form.get("prefixItems"):
        return f"{noun} of {len(items)} {_type_in_words(items[0], plural=True)}"
    if "items" in form:
        return f"{noun} of {_count(form)}{_type_in_words(form['items'], plural=True)}"
    if isinstance(values := form.get("additionalProperties"), dict):
        return f"{noun} to {_type_in_words(values)}"
    return noun + _range(form)


def _count(form: Schema) -> str:
    return f"up to {form['maxItems']:,} " if "maxItems" in form else ""


def _range(form: Schema) -> str:
    if "minimum" in form and "maximum" in form:
        return f" from {form['minimum']:,} to {form['maximum']:,}"
    signs = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
    return " and".join(f" {sign} {form[key]:,}" for key, sign in signs.items() if key in form)
