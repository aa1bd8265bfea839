"""The options that `init`, `labels`, `tiles` and `predict` share, for reading points and layers.

The functions here turn them into validated settings, and blame a mistake on its flag.
"""

from collections.abc import Callable, Collection, Iterable
from functools import wraps
from inspect import Signature, signature
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import typer
from pydantic import ValidationError

from earthadapt.labels.ledger import DROPPED, LedgerEntry, summarise_ledger
from earthadapt.labels.settings import TablePoints
from earthadapt.runtime.errors import UserError, unknown_name_message
from earthadapt.runtime.logs import logger
from earthadapt.runtime.settings import Settings, first_error, is_data
from earthadapt.sources.chips.settings import ChipPoints

AnySettings = TypeVar("AnySettings", bound=Settings)
Command = Callable[..., None]

REQUESTED_DROPS = ("filtered out", "outside the depths")  # causes that are only counted
# Each option is named after a field of `TablePoints`, and has a type, a metavar and a help text.
POSITION_OPTIONS = {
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
LABEL_OPTIONS = POSITION_OPTIONS | {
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
CHIP_OPTIONS = {
    "chips": (str, "COLUMN", "The file is an index of chips, and this column names their files."),
    "folder": (str, "PATH", "The folder or archive of those files, if it is not the index's."),
}
SPLIT_OPTION = {"split": (str, "COLUMN", "The column that puts each chip in train, val or test.")}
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
PlainNumbers = Annotated[
    list[str] | None,
    typer.Option(
        "--numbers",
        metavar="NAME",
        help="A label, layer or column that holds plain numbers, although they look like classes "
        "or angles.",
    ),
]


class LayerOptions(NamedTuple):
    """The options that override what is inferred about some layers or columns."""

    categorical: list[str]
    numbers: list[str]
    no_data: list[str]
    valid_data: list[str]

    @classmethod
    def of(cls, categorical: list[str] | None, *others: list[str] | None) -> "LayerOptions":
        names = [name for entry in categorical or () for name in entry.split(",")]
        return cls(names, *(entries or [] for entries in others))

    def divide(self, layers: Collection[str]) -> tuple["LayerOptions", "LayerOptions"]:
        """Return the options that name one of these layers, and the others."""
        named = {entry for entries in self for entry in entries if entry.split("=")[0] in layers}
        return (
            LayerOptions(*([entry for entry in entries if entry in named] for entries in self)),
            LayerOptions(*([entry for entry in entries if entry not in named] for entries in self)),
        )

    def add_fill_values(self, layers: dict[str, dict[str, Any]], noun: str) -> None:
        """Put --no-data and --valid-data into the layers' settings. Errors call a layer `noun`."""
        flags = {"missing": ("--no-data", self.no_data), "valid": ("--valid-data", self.valid_data)}
        for setting, (flag, entries) in flags.items():
            for name, _, value in (entry.partition("=") for entry in entries):
                if name not in layers:
                    message = unknown_name_message(noun, name, layers)
                    raise UserError(f"{flag}: {message} Give NAME=VALUE.")
                layers[name].setdefault(setting, []).append(value)


def with_reading_options(options: dict[str, Any]) -> Callable[[Command], Command]:
    """Return a decorator that adds these options to the signature which Typer reads.

    The command receives those that were given as one dictionary, in its parameter `reading`.
    """

    def decorate(command: Command) -> Command:
        @wraps(command)
        def wrapper(**arguments: Any) -> None:
            values = {name: arguments.pop(name) for name in options}
            command(**arguments, reading={name: value for name, value in values.items() if value})

        parameters = dict(signature(command).parameters)
        template = parameters.pop("reading").replace(default=None)
        for name, (kind, metavar, text) in options.items():
            option = typer.Option(
                f"--{name}", metavar=metavar or None, help=text, rich_help_panel="Reading the file"
            )
            annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
            parameters[name] = template.replace(name=name, annotation=annotation)
        wrapper.__dict__["__signature__"] = Signature(list(parameters.values()))
        wrapper.__annotations__ = {name: value.annotation for name, value in parameters.items()}
        return wrapper

    return decorate


def validate_options(
    settings: type[AnySettings], values: dict[str, Any], **flags: str
) -> AnySettings:
    """Validate settings, and name the flag in an error. `flags` has those unlike their fields."""
    try:
        return settings.model_validate(values)
    except ValidationError as error:
        location, message = first_error(error)
        field = next((part for part in reversed(location) if part in flags), location[0])
        flag = flags.get(field, "--" + field.replace("_", "-"))
        layer = f" {location[1]}" if field == "modalities" and len(location) > 1 else ""
        message = message.removesuffix(" Paths are relative to the study file.")
        raise UserError(f"{flag}{layer}: {message}") from error


def table_settings(file: Path, value: str, reading: dict[str, Any]) -> TablePoints:
    """Return the settings for reading a file of points whose labels are in the column `value`.

    The entry `chips` says that it is an index of chips or, if that is None, the chips themselves.
    """
    has_chips = "chips" in reading
    if not (is_data(file) or (has_chips and file.is_dir())):
        raise UserError(f"there is no file {file}. Check the path.")
    settings: type[TablePoints] = ChipPoints if has_chips else TablePoints
    return validate_options(settings, {"file": file, "value": value} | reading)


def parse_layers(entries: Iterable[str]) -> dict[str, list[str]]:
    """Parse NAME=RASTER entries. A bare file, as a shell's * gives, joins the layer before it."""
    layers: dict[str, list[str]] = {}
    name = None
    for entry in entries:
        if "=" in entry and not (name and Path(entry).is_file()):
            name, _, entry = entry.partition("=")
        if name is None or not entry:
            raise UserError(f"--layer: expected NAME=RASTER, not {entry or name!r}.")
        for file in [entry] if Path(entry).exists() else entry.split(","):
            expanded = str(Path(file).expanduser()) if file.startswith("~/") else file
            layers.setdefault(name, []).append(expanded)
    return layers


def log_skipped_rows(
    file: Path, count: int, ledger: Iterable[LedgerEntry], limit: int | None = None
) -> None:
    """Log up to `limit` skipped rows with their causes, and then the `count` of points read."""
    entries = sorted(ledger, key=lambda entry: entry.id)
    skipped = [e for e in entries if e.outcome == DROPPED and e.cause not in REQUESTED_DROPS]
    for entry in skipped[:limit]:
        reason = ", ".join(filter(None, (entry.cause, entry.detail)))
        logger.info(f"row {entry.id}: skipped: {reason}")
    if limit and len(skipped) > limit:
        logger.info(f"and {len(skipped) - limit:,} more; `earthadapt labels` lists all")
    logger.info("; ".join(filter(None, [f"{file}: {count:,} points", summarise_ledger(entries)])))
