"""The options that every command which reads points has in common."""

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import typer
from pydantic import ValidationError

from earthadapt.labels.ledger import DROPPED, LedgerEntry, tally
from earthadapt.labels.settings import TablePoints
from earthadapt.runtime.errors import UserError, unknown_name
from earthadapt.runtime.logs import logger
from earthadapt.runtime.settings import Settings, first_error, is_data

Checked = TypeVar("Checked", bound=Settings)
CHOSEN = ("filtered out", "outside the depths")
Command = Callable[..., None]
OF_POSITIONS = {
    "lon": (str, "COLUMN", "The column of longitude or x, if its name is unusual."),
    "lat": (str, "COLUMN", "The column of latitude or y, if its name is unusual."),
    "crs": (
        str,
        "CRS",
        "The CRS of the positions, such as EPSG:32633. It overrides what the file says.",
    ),
    "sheet": (
        str,
        "NAME",
        "The sheet of a workbook, the layer of a vector file, or the file in an archive.",
    ),
    "decimal": (str, "MARK", 'The decimal mark, "." or ",", where the file leaves it unclear.'),
    "encoding": (
        str,
        "NAME",
        "The encoding of a text file or shapefile that is not UTF-8, such as cp1251.",
    ),
    "separator": (str, "MARK", 'What stands between the cells of a text file, such as ";".'),
    "header": (int, "ROW", "The number of the row with the columns' names."),
    "where": (
        list[str],
        "CONDITION",
        'Keep only such rows, as in "flag == 1". Repeat it for more.',
    ),
}
OF_VALUES = {
    "missing": (list[str], "VALUE", "One more value that means no data."),
    "valid": (list[str], "VALUE", "A real value that usually means no data, such as -9999 or NA."),
    "date": (str, "COLUMN", "The column of each row's day or year. Other dates are not merged."),
    "censored": (
        str,
        "RULE",
        "Keep a value such as `<0.5` as `half` its limit, as the `limit`, or as `zero`.",
    ),
    "depth": (tuple[float, float], "TOP BOTTOM", "Average each place's layers over these depths."),
    "top": (str, "COLUMN", "The column of each layer's top, if its name is unusual."),
    "bottom": (str, "COLUMN", "The column of each layer's bottom, if its name is unusual."),
    "merge": (str, "RULE", "For a repeated place: keep, mean, median, commonest or first."),
    "group": (
        str,
        "COLUMN",
        "Rows with one value in this column stay in one fold. `place` groups them by position.",
    ),
    "regions": (str, "COLUMN", "Hold out each value of this column in turn."),
    "units": (str, "TEXT", "The units of the values."),
    "classes": (bool, "", "The values are classes, even if they look like numbers."),
    "log": (bool, "", "Model log10(1 + value)."),
}
File = Annotated[Path, typer.Argument(help="A table, workbook, vector file or GEDI L4A granule.")]
Value = Annotated[str, typer.Option(metavar="COLUMN", help="The column of the labels.")]
Layers = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=RASTER...",
        help="A layer's files: bands, parts of a mosaic, or both. Repeat it for more layers.",
    ),
]
Categorical = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME...", help="The layers or columns that hold classes."),
]
NoData = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=VALUE", help="A number that means no data in a layer."),
]
ValidData = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=VALUE", help="A real value of a layer, which looks like a fill value."
    ),
]
Quantities = Annotated[
    list[str] | None,
    typer.Option(
        "--numbers",
        metavar="NAME",
        help="A label, layer or column that holds plain numbers, although they look like classes "
        "or angles.",
    ),
]


class LayerOptions(NamedTuple):
    """What the user has said of some layers or columns, which overrules how they look."""

    categorical: list[str]
    numbers: list[str]
    no_data: list[str]
    valid_data: list[str]

    @classmethod
    def of(cls, categorical: list[str] | None, *others: list[str] | None) -> "LayerOptions":
        names = [name for entry in categorical or () for name in entry.split(",")]
        return cls(names, *(given or [] for given in others))

    def add_values_to(self, entries: dict[str, dict[str, Any]], what: str) -> None:
        """Put the NAME=VALUE options into the settings of these layers or modalities."""
        flags = {"missing": ("--no-data", self.no_data), "valid": ("--valid-data", self.valid_data)}
        for setting, (flag, given) in flags.items():
            for name, _, value in (entry.partition("=") for entry in given):
                if name not in entries:
                    raise UserError(f"{flag}: {unknown_name(what, name, entries)} Give NAME=VALUE.")
                entries[name].setdefault(setting, []).append(value)


def taking(options: dict[str, Any]) -> Callable[[Command], Command]:
    """Adds these options to a command, which gets those that were given as `reading`."""

    def decorate(command: Command) -> Command:
        @wraps(command)
        def with_options(**given: Any) -> None:
            chosen = {name: given.pop(name) for name in options}
            command(**given, reading={name: value for name, value in chosen.items() if value})

        own = [
            each
            for each in inspect.signature(command).parameters.values()
            if each.name != "reading"
        ]
        added = [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=None,
                annotation=Annotated[
                    kind | None,
                    typer.Option(
                        f"--{name}",
                        metavar=shape or None,
                        help=text,
                        rich_help_panel="Reading the file",
                    ),
                ],
            )
            for name, (kind, shape, text) in options.items()
        ]
        signature = inspect.Signature([*own, *added])
        with_options.__dict__["__signature__"] = signature
        with_options.__annotations__ = {n: p.annotation for n, p in signature.parameters.items()}
        return with_options

    return decorate


def checked(settings: type[Checked], given: dict[str, Any], **flags: str) -> Checked:
    """Validate settings, and blame a fault on its flag. `flags` has those unlike their fields."""
    try:
        return settings.model_validate(given)
    except ValidationError as error:
        location, message = first_error(error)
        field = next((part for part in reversed(location) if part in flags), location[0])
        subject = f" {location[1]}" if field == "modalities" and len(location) > 1 else ""
        message = message.removesuffix(" Paths are relative to the study file.")
        raise UserError(
            f"{flags.get(field, '--' + field.replace('_', '-'))}{subject}: {message}"
        ) from error


def table_settings(file: Path, value: str, reading: dict[str, Any]) -> TablePoints:
    if not is_data(file):
        raise UserError(f"there is no file {file}. Check the path.")
    return checked(TablePoints, {"file": file, "value": value} | reading)


def layer_files(entries: Iterable[str]) -> dict[str, list[str]]:
    """Parse NAME=RASTER entries. A bare file, as a shell's * gives, joins the layer before it."""
    layers: dict[str, list[str]] = defaultdict(list)
    name = None
    for entry in entries:
        if "=" in entry and not (name and Path(entry).is_file()):
            name, _, entry = entry.partition("=")
        if name is None or not entry:
            raise UserError(f"--layer: expected NAME=RASTER, not {entry or name!r}.")
        parts = [entry] if Path(entry).exists() else entry.split(",")
        layers[name] += [
            str(Path(part).expanduser()) if part[:2] == "~/" else part for part in parts
        ]
    return dict(layers)


def note(text: str) -> None:
    logger.note(text)


def list_skipped(
    file: Path, kept: int, ledger: Iterable[LedgerEntry], most: int | None = None
) -> None:
    """List skipped rows on standard error. Those outside a filter or depth are only counted."""
    entries = sorted(ledger, key=lambda entry: entry.id)
    skipped = [each for each in entries if each.outcome == DROPPED and each.cause not in CHOSEN]
    lines = [
        f"row {e.id}: skipped: {', '.join(filter(None, (e.cause, e.detail)))}"
        for e in skipped[:most]
    ]
    if len(lines) < len(skipped):
        lines.append(f"and {len(skipped) - len(lines):,} more; `earthadapt labels` lists all")
    account = "; ".join(filter(None, [f"{kept:,} points", tally(entries)]))
    print(*lines, f"{file}: {account}", sep="\n", file=sys.stderr)
