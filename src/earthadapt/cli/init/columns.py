"""The source of a first study whose modalities are columns of the file itself."""

from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

from earthadapt.cli.init.sources import usable_name
from earthadapt.cli.point_options import checked, note, table_settings
from earthadapt.labels.settings import POINT_ID, TablePoints
from earthadapt.runtime.errors import UserError, unknown_name
from earthadapt.sources.table.settings import TableSettings
from earthadapt.tiles.settings import RESERVED_NAMES

if TYPE_CHECKING:
    from earthadapt.labels.table import LabelTable

USUAL_NAME, SOURCE = "covariates", "table"
IDENTIFIERS = ("", "id", "fid", "objectid", "index", "systemindex", "row", "unnamed0", "geo")
FEWEST_TO_OFFER, MOST_NAMED = 5, 12


def without_positions_if_need_be(file: Path, value: str, reading: dict[str, Any]) -> dict[str, Any]:
    from earthadapt.labels.files import read_table
    from earthadapt.labels.positions import has_positions

    settings = table_settings(file, value, reading)
    if settings.lon or settings.lat or has_positions(read_table(settings), settings):
        return reading
    if not (settings.group or settings.regions):
        note(
            "the rows have no positions, so the folds are random, which flatters a model if rows "
            "share a place. Name a column with --group or --regions, or with --lon and --lat."
        )
    return reading | {"positions": False}


def offer_columns(table: "LabelTable", values: list[str]) -> None:
    if (count := len(table.columns) - len(values) - 2) >= FEWEST_TO_OFFER:
        note(f"the file has {count} more columns. If some are covariates, see --columns.")


def over_columns(
    entries: list[str],
    categorical: list[str],
    no_data: list[str],
    table: "LabelTable",
    settings: TablePoints,
    values: list[str],
) -> dict[str, Any]:
    """Draft a table source. A column of text becomes a modality of classes of its own."""
    from earthadapt.labels.table import matches

    chosen = _chosen_columns(entries, table, settings, values)
    groups: dict[str, dict[str, Any]] = {}
    of_classes = []
    for name in (name for entry in categorical for name in entry.split(",")):
        every = [column for columns in chosen.values() for column in columns]
        if not (found := chosen.get(name) or [every[place] for place in matches(name, every)]):
            raise UserError(f"--categorical: {unknown_name('column', name, every)}")
        of_classes += found
    for name, columns in chosen.items():
        classes = [c for c in columns if c in of_classes or _holds_text(table, settings, c)]
        if numbers := [column for column in columns if column not in classes]:
            groups[name] = {"columns": numbers}
        for column in classes:
            own = name if len(columns) == 1 and name != USUAL_NAME else usable_name(column, "class")
            while own in (*groups, *RESERVED_NAMES, POINT_ID) or (own in chosen and own != name):
                own += "_class"
            groups[own] = {"columns": [column], "categorical": True}
    for name, _, value in (entry.partition("=") for entry in no_data):
        if name not in groups:
            raise UserError(f"--no-data: {unknown_name('modality', name, groups)} Give NAME=VALUE.")
        groups[name].setdefault("missing", []).append(value)
    source = {"kind": "table", "modalities": groups}
    checked(TableSettings, source, modalities="--columns")
    for name, group in groups.items():
        names, kind = group["columns"], "classes" if group.get("categorical") else "numbers"
        more = f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
        note(f"{name}: {kind} from {', '.join(names[:MOST_NAMED])}{more}.")
    return {"description": "from its other columns.", "sources": {SOURCE: source}}


def _chosen_columns(
    entries: list[str], table: "LabelTable", settings: TablePoints, values: list[str]
) -> dict[str, list[str]]:
    """Read [NAME=]COLUMN,... entries. A column goes to the first that names it."""
    from earthadapt.labels.table import matches

    free, chosen = _free_columns(table, settings, values), dict[str, list[str]]()
    labels = [table.columns[place] for value in values for place in matches(value, table.columns)]
    for entry in entries:
        is_named = "=" in entry and entry not in table.columns
        name, listed = entry.split("=", 1) if is_named else (USUAL_NAME, entry)
        for pattern in [listed] if listed in table.columns else listed.split(","):
            if pattern in table.columns or not set("*?") & set(pattern):
                found = [str(table.column(pattern, "--columns").name)]
            elif not (found := [c for c in free if fnmatchcase(c.casefold(), pattern.casefold())]):
                raise UserError(f"--columns: {unknown_name('column', pattern, free)}")
            if leaks := [column for column in found if column in labels]:
                raise UserError(f"--columns: {leaks[0]!r} holds the labels. Leave it out.")
            taken = {column for columns in chosen.values() for column in columns}
            chosen.setdefault(name, []).extend(c for c in found if c not in taken)
    return {name: columns for name, columns in chosen.items() if columns}


def _free_columns(table: "LabelTable", settings: TablePoints, values: list[str]) -> list[str]:
    """Return those that a * may stand for: no label, position, group, date or identifier."""
    from earthadapt.labels.merging import depth_columns
    from earthadapt.labels.numbers import texts
    from earthadapt.labels.positions import Positions
    from earthadapt.labels.table import matches, plain

    used = [*values, settings.group, settings.regions, *Positions(table, settings).column_names]
    used += depth_columns(table, settings) if settings.depth else []
    taken = {place for name in used if name for place in matches(name, table.columns)}
    free = []
    for place, name in enumerate(table.columns):
        cells = texts(table.cells.iloc[:, place])
        cells = cells[cells != ""]
        if place in taken or plain(name) in IDENTIFIERS or cells.empty:
            continue
        is_a_date = cells.str.match(r"\d{1,4}([-/.])\d\d?\1\d{1,4}").all()
        if not (
            is_a_date or (2 * cells.nunique() > len(cells) and _holds_text(table, settings, name))
        ):
            free.append(name)
    return list(dict.fromkeys(free))


def _holds_text(table: "LabelTable", settings: TablePoints, column: str) -> bool:
    from earthadapt.labels.positions import Positions
    from earthadapt.sources.table.rows import holds_text

    return holds_text(table.column(column, "--columns"), Positions(table, settings).numbers)
