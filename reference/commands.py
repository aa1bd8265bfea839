"""The page of all commands: a table of contents, and Typer's own Markdown for each command."""

from typing import Any

import typer
from typer.cli import get_docs_for_click

from earthadapt.agents.commands import app as agents_app
from earthadapt.cli.app import app
from reference.markdown import link, one_line, paragraphs, table

INTRODUCTION = """
# Commands

`earthadapt COMMAND --help` prints the same help. A mistake in what you give ends a command with
exit status 2 and one message. An option that takes one value is refused if it is given twice.
"""


def commands() -> dict[str, Any]:
    """Return the commands that are not hidden, by what follows `earthadapt`."""
    by_name = dict(typer.main.get_group(app).commands)
    del by_name["agents"]  # it only hands its arguments to an app that is loaded on demand
    for name, command in typer.main.get_group(agents_app).commands.items():
        by_name[f"agents {name}"] = command
    return {name: command for name, command in by_name.items() if not command.hidden}


def commands_page() -> str:
    contents, sections = [], []
    for name, command in commands().items():
        contents.append((link(f"`{name}`"), one_line(command.help.partition("\n\n")[0])))
        context = typer.Context(command, help_option_names=[])
        sections.append(
            get_docs_for_click(
                obj=command, ctx=context, indent=1, name=f"earthadapt {name}", title=f"`{name}`"
            )
        )
    return paragraphs([INTRODUCTION, table(("command", "does"), contents), *sections])
