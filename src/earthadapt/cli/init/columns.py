"""The source of a first study whose modalities are columns of the file itself."""

from collections import defaultdict
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

from earthadapt.cli.init.sources import usable_name
from earthadapt.cli.point_options import LayerOptions, checked, note, table_settings
from earthadapt.labels.settings import POINT_ID, TablePoints
from earthadapt.runtime.errors import UserError, unknown_name
from earthadapt.sources.table.settings import TableSettings
from earthadapt.tiles.settings import DEFAULT_FOLDS, RESERVED_NAMES

if TYPE_CHECKING:
    from earthadapt.labels.description import ColumnRoles
    from earthadapt.labels.table import LabelTable

USUAL_NAME, SOURCE = "covariates", "table"
FEWEST_TO_OFFER, MOST_NAMED = 5, 12


def without_positions_if_need_be(
    file: Path, value: str, reading: dict[str, Any], table: "LabelTable"
) -> dict[str, Any]:
    """Without positions, rows that share an identifier stay in one fold."""
    from earthadapt.labels.description import IDENTIFIER, ColumnRoles
    from earthadapt.labels.numbers import texts
    from earthadapt.labels.positions import has_positions

    settings = table_settings(file, value, reading)
    if settings.lon or settings.lat or has_positions(table, settings):
        return reading
    reading = reading | {"positions": False}
    if settings.group or settings.regions:
        return reading
    roles = ColumnRoles(table, table_settings(file, value, reading))
    identifiers = (name for name in roles.names if roles.by_name(name) == IDENTIFIER)
    cells = {name: texts(table.column(name, "group")) for name in identifiers}
    counts = {name: text.nunique() for name, text in cells.items() if (text != "").all()}
    repeated = [name for name, count in counts.items() if DEFAULT_FOLDS <= count < len(table.cells)]
    if group := min(repeated, key=counts.__getitem__, default=None):
        note(f"without positions, the rows of one {group!r} share a fold. --group changes that.")
        return reading | {"group": group}
    note(
        "the rows have no positions and no repeated identifier, so the folds are random. If some "
        "rows share a place, name a column with --group or --regions, or with --lon and --lat."
    )
    return reading


def offer_columns(table: "LabelTable", values: list[str]) -> None:
    if (count := len(table.columns) - len(values) - 2) >= FEWEST_TO_OFFER:
        note(f"the file has {count} more columns. If some are covariates, see --columns.")


def over_columns(
    entries: list[str],
    options: LayerOptions,
    table: "LabelTable",
    settings: TablePoints,
    values: list[str],
) -> dict[str, Any]:
    """Draft a table source. A column of classes becomes a modality of its own."""
    from earthadapt.labels.description import ColumnRoles

    roles = ColumnRoles(table, settings)
    chosen = _chosen_columns(entries, roles, _named_columns(table, settings, values), values)
    of_classes = _columns_named(options.categorical, chosen, "--categorical")
    of_numbers = _columns_named(
        [n for n in options.numbers if n not in values], chosen, "--numbers"
    )
    groups: dict[str, dict[str, Any]] = {}
    for name, columns in chosen.items():
        classes = dict.fromkeys(
            c
            for c in columns
            if c in of_classes or (c not in of_numbers and roles.holds_classes(c))
        )
        if numbers := [column for column in columns if column not in classes]:
            groups[name] = {"columns": numbers}
        for column in classes:
            own = name if len(columns) == 1 and name != USUAL_NAME else usable_name(column, "class")
            while own in (*groups, *RESERVED_NAMES, POINT_ID) or (own in chosen and own != name):
                own += "_class"
            groups[own] = {"columns": [column], "categorical": True}
    options.add_values_to(groups, "modality")
    source = {"kind": "table", "modalities": groups}
    checked(TableSettings, source, modalities="--columns")
    for name, group in groups.items():
        kind = "classes" if group.get("categorical") else "numbers"
        note(f"{name}: {kind} from {_listed(group['columns'])}.")
    return {"description": "from its other columns.", "sources": {SOURCE: source}}


def _columns_named(names: list[str], chosen: dict[str, list[str]], flag: str) -> set[str]:
    """Return the chosen columns that have one of these names, or whose modality has."""
    from earthadapt.labels.table import matches

    every, found = [column for columns in chosen.values() for column in columns], set[str]()
    for name in names:
        if not (own := chosen.get(name) or [every[place] for place in matches(name, every)]):
            raise UserError(f"{flag}: {unknown_name('column', name, every)}")
        found.update(own)
    return found


def _chosen_columns(
    entries: list[str], roles: "ColumnRoles", named: set[str], values: list[str]
) -> dict[str, list[str]]:
    """Read [NAME=]COLUMN,... entries. A column goes to the first that names it."""
    table, taken = roles.table, set[str]()
    chosen: dict[str, list[str]] = defaultdict(list)
    free = [name for name in roles.names if name not in named]
    labels = {table.columns[place] for value in values for place in table.places_of(value)}
    left_out: dict[str, str] = {}
    for entry in entries:
        is_named = "=" in entry and entry not in table.columns
        name, listed = entry.split("=", 1) if is_named else (USUAL_NAME, entry)
        for pattern in [listed] if listed in table.columns else listed.split(","):
            if pattern in table.columns or not set("*?") & set(pattern):
                found = [str(table.column(pattern, "--columns").name)]
            else:
                matched = [c for c in free if fnmatchcase(c.casefold(), pattern.casefold())]
                left_out |= {column: role for column in matched if (role := roles.of(column))}
                if not (found := [column for column in matched if column not in left_out]):
                    cause = (
                        f"{pattern!r} matches no covariate. Name each column." if matched else ""
                    )
                    raise UserError(f"--columns: {cause or unknown_name('column', pattern, free)}")
            if leaks := labels.intersection(found):
                raise UserError(f"--columns: {min(leaks)!r} holds the labels. Leave it out.")
            chosen[name] += [column for column in found if column not in taken]
            taken.update(found)
    if unused := [f"{name} ({role})" for name, role in left_out.items() if name not in taken]:
        note(f"left out: {_listed(unused, most=50)}. To learn from one, name it in --columns.")
    return {name: columns for name, columns in chosen.items() if columns}


def _named_columns(table: "LabelTable", settings: TablePoints, values: list[str]) -> set[str]:
    """Return the columns that the study uses for something else."""
    from earthadapt.labels.merging import depth_columns
    from earthadapt.labels.positions import Positions

    used = [*values, settings.group, settings.regions, settings.date]
    used += [str(column.name) for column in Positions(table, settings).columns]
    used += depth_columns(table, settings) if settings.depth else []
    return {table.columns[place] for name in used if name for place in table.places_of(name)}


def _listed(names: list[str], most: int = MOST_NAMED) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
