"""The page of all commands, from the help that they print."""

from collections import defaultdict
from typing import Any

import typer

from earthadapt.agents.commands import app as agents_app
from earthadapt.cli.app import app
from reference.markdown import link, one_line, paragraphs, table

INTRODUCTION = """
# Commands

`earthadapt COMMAND --help` prints the same help. A mistake in what you give ends a command with
exit status 2 and one message. An option that takes one value is refused if it is given twice.
"""
READING = "Reading the file"  # several commands have these options, and the page gives them once


def commands() -> dict[str, Any]:
    """Return the commands that are not hidden, by what follows `earthadapt`."""
    found: dict[str, Any] = {}
    for name, command in _commands_of(app).items():
        if name == "agents":  # it hands its arguments to an app that is loaded on demand
            found |= {f"{name} {sub}": each for sub, each in _commands_of(agents_app).items()}
        else:
            found[name] = command
    return found


def _commands_of(application: typer.Typer) -> dict[str, Any]:
    group = typer.main.get_group(application)
    return {name: command for name, command in group.commands.items() if not command.hidden}


def commands_page() -> str:
    listed = commands()
    contents = [
        (link(f"`{name}`"), one_line(command.help.partition("\n\n")[0]))
        for name, command in listed.items()
    ]
    sections = (_section(name, command) for name, command in listed.items())
    shared = [each for command in listed.values() for each in _panels(command).get(READING, [])]
    return paragraphs(
        [
            INTRODUCTION,
            table(("command", "does"), contents),
            *sections,
            f"## {READING}",
            "Each is also a [key under `points`](settings.md#points-table), which has the details.",
            _table("option", shared),
        ]
    )


def _section(name: str, command: Any) -> str:
    parts = [f"## `{name}`", f"```sh\nearthadapt {' '.join([name, *_usage(command)])}\n```"]
    parts += map(one_line, command.help.split("\n\n"))
    panels = _panels(command)
    parts.append(_table("argument or option", panels.pop("", [])))
    shared = ", ".join(f"`{each.opts[0]}`" for each in panels.pop(READING, []))
    parts += (_table(panel.lower(), parameters) for panel, parameters in panels.items())
    if shared:
        parts.append(f"For {link(READING, READING.lower())}, it takes {shared}.")
    return paragraphs(parts)


def _panels(command: Any) -> dict[str, list[Any]]:
    """Return a command's parameters by their heading in its help, which may be empty."""
    panels = defaultdict(list)
    for parameter in command.params:
        panels[parameter.rich_help_panel or ""].append(parameter)
    return panels


def _usage(command: Any) -> list[str]:
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    options = [each for each in command.params if each not in arguments]
    required = [each for each in options if each.required]
    takes_more = options != required or command.context_settings.get("allow_extra_args")
    return [*map(_as_typed, [*arguments, *required]), *(["[OPTIONS]"] if takes_more else [])]


def _table(title: str, parameters: list[Any]) -> str:
    rows = dict.fromkeys((f"`{_as_typed(each)}`", _help(each)) for each in parameters)
    return table((title, "meaning"), rows)


def _as_typed(parameter: Any) -> str:
    value = parameter.metavar or parameter.name.upper()
    if parameter.param_type_name == "argument":
        return value if parameter.required or value.startswith("[") else f"[{value}]"
    flags = " / ".join([*parameter.opts, *parameter.secondary_opts])
    return flags if parameter.is_flag else f"{flags} {value}"


def _help(parameter: Any) -> str:
    if parameter.required:
        return f"Required. {parameter.help}"
    default = f" The default is {parameter.default}." if parameter.default else ""
    return f"{parameter.help}{default}"
