"""Drafts of a first study's source: the atlas, Earth Engine, the user's rasters, or table columns.

Each draft is a part of the study as plain data, which command.py completes and writes.
"""

import os
import re
from collections import defaultdict
from contextlib import ExitStack
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

from earthadapt.cli.own_data import RASTER_FLAGS, infer_layer_settings, infer_utm_origin
from earthadapt.cli.point_options import LayerOptions, table_settings, validate_options
from earthadapt.labels.settings import POINT_ID, TablePoints
from earthadapt.runtime.errors import UserError, unknown_name_message
from earthadapt.runtime.logs import logger
from earthadapt.sources.chips.settings import ChipPoints, is_image
from earthadapt.sources.earth_engine.settings import PIXEL_METRES, EarthEngineSettings
from earthadapt.sources.rasters.settings import ATLAS_PREFIX, RasterSettings
from earthadapt.sources.table.settings import TableSettings
from earthadapt.study.loading import find_study, is_path_setting, read_documents
from earthadapt.tiles.settings import DEFAULT_FOLDS, RESERVED_NAMES, UTM, TileGrid

if TYPE_CHECKING:
    from earthadapt.labels.description import ColumnRoles
    from earthadapt.labels.table import LabelTable


ATLAS = "atlas_layers"
TABLE_SOURCE = "table"
DEFAULT_TILE_SIZE = 32
DEFAULT_MODALITY = "covariates"
MIN_COLUMNS_TO_OFFER = 5
MAX_COLUMNS_LISTED = 12
# A part of the study, its grid, and the layer that an encoder would read.
Draft = tuple[dict[str, Any], TileGrid, str | None]


def draft_atlas(size: int | None) -> Draft:
    """Draft a source of the atlas's global layers."""
    changes = {"tile_size": size} if size else {}
    grid = validate_options(TileGrid, _atlas_source()["grid"] | changes, **RASTER_FLAGS)
    source = {"grid": changes} if changes else {}
    description = "over the atlas: global layers at about 7 km a pixel."
    return {"extends": ATLAS, "description": description, "sources": {"atlas": source}}, grid, "rgb"


def draft_atlas_layers(entries: list[str]) -> dict[str, Any]:
    """Draft the modalities of --layer entries such as `atlas:elevation` or `z=atlas:elevation`."""
    shipped = _atlas_source()["modalities"]
    # A layer goes by its raster, the first of several that share one, or by its modality's name.
    known = {layer["raster"]: layer for layer in reversed(shipped.values())}
    known |= {ATLAS_PREFIX + name: layer for name, layer in shipped.items()}
    layers = {}
    for name, _, raster in (entry.rpartition("=") for entry in entries):
        if raster not in known:
            raise UserError(f"--layer: {unknown_name_message('layer', raster, known)}")
        layers[name or raster.removeprefix(ATLAS_PREFIX)] = known[raster]
    return layers


def _atlas_source() -> dict[str, Any]:
    (shipped,) = read_documents(find_study(ATLAS, Path(), "init"), is_path_setting)
    return shipped.content["sources"]["atlas"]


def draft_earth_engine(year: int, size: int | None) -> Draft:
    """Draft a source of the paper's 12 modalities, from Earth Engine."""
    source = {"kind": "earth_engine", "year": year, "remove_overlaps": False}
    if size:
        source["tile_size"] = size
    settings = validate_options(EarthEngineSettings, source, year="--earth-engine", **RASTER_FLAGS)
    grid = TileGrid(crs=UTM, resolution=PIXEL_METRES, tile_size=settings.tile_size)
    description = f"over Earth Engine's layers of {year}."
    return {"description": description, "sources": {"earth_engine": source}}, grid, "Sentinel2"


def draft_rasters(
    entries: list[str],
    options: LayerOptions,
    values: list[str],
    size: int | None,
    metres: float | None,
    folder: Path,
) -> Draft:
    """Draft a source whose tiles take the first continuous layer's pixels, unless those vary."""
    from earthadapt.sources.rasters.files import native_grid, open_files

    size = size or DEFAULT_TILE_SIZE
    grid: dict[str, Any] = {"crs": UTM, "resolution": metres or 1, "tile_size": size}
    layers = infer_layer_settings(entries, options, values, grid)
    image = next((name for name, layer in layers.items() if not layer.get("categorical")), None)
    name = image or next(iter(layers))
    source = RasterSettings.model_validate({"grid": grid, "modalities": layers})
    with ExitStack() as exit_stack:
        files = open_files(source.modalities[name].local_files, name, name, exit_stack)
    grid |= {} if metres else native_grid(files)
    grid |= infer_utm_origin(layers, grid) if grid["crs"] == UTM else {}
    for layer in layers.values():
        moved = [study_path(folder, Path(path)) for path in layer["raster"]]
        layer["raster"] = moved if len(moved) > 1 else moved[0]
    study = {
        "description": f"over {', '.join(layers)}.",
        "sources": {"local": {"grid": grid, "modalities": layers}},
    }
    return study, validate_options(TileGrid, grid, **RASTER_FLAGS), image


def usable_name(text: str, fallback: str) -> str:
    """Turn any text into a name that a study accepts."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[:40]
    return name if name[:1].isalpha() else f"{fallback}_{name}".rstrip("_")


def study_path(folder: Path, path: Path) -> str:
    """Return a path as a study in `folder` should name it: relative, unless it is far away."""
    relative = Path(os.path.relpath(path, folder))
    return (path.absolute() if relative.parts[:2] == ("..", "..") else relative).as_posix()


def infer_table_reading(
    file: Path, value: str, reading: dict[str, Any], table: "LabelTable"
) -> dict[str, Any]:
    """Return the settings for reading a table, with `positions` off if it has none.

    Rows that share an identifier then stay in one fold.
    """
    from earthadapt.labels.description import IDENTIFIER, ColumnRoles
    from earthadapt.labels.positions import has_positions
    from earthadapt.labels.table import cell_texts

    settings = table_settings(file, value, reading)
    if settings.lon or settings.lat or has_positions(table, settings):
        return reading
    reading = reading | {"positions": False}
    if settings.group or settings.regions:
        return reading
    roles = ColumnRoles(table, table_settings(file, value, reading))
    identifiers = (name for name in roles.names if roles.by_name(name) == IDENTIFIER)
    cells = {name: cell_texts(table.column(name, "group")) for name in identifiers}
    counts = {name: text.nunique() for name, text in cells.items() if (text != "").all()}
    repeated = [name for name, count in counts.items() if DEFAULT_FOLDS <= count < len(table.cells)]
    if group := min(repeated, key=counts.__getitem__, default=None):
        logger.note(
            f"without positions, the rows of one {group!r} share a fold. --group changes that."
        )
        return reading | {"group": group}
    logger.note(
        "the rows have no positions and no repeated identifier, so the folds are random. If some "
        "rows share a place, name a column with --group or --regions, or with --lon and --lat."
    )
    return reading


def offer_columns(table: "LabelTable", values: list[str]) -> None:
    """Suggest --columns if the file has many columns besides its labels and two coordinates.

    Suggest --chips if a column names images.
    """
    if images := [name for name, cell in table.cells.iloc[0].items() if is_image(str(cell))]:
        logger.note(f"{images[0]!r} names images. To learn from those, give it to --chips.")
    if (count := len(table.columns) - len(values) - 2) >= MIN_COLUMNS_TO_OFFER:
        logger.note(f"the file has {count} more columns. If some are covariates, see --columns.")


def draft_columns(
    entries: list[str],
    options: LayerOptions,
    table: "LabelTable",
    settings: TablePoints,
    values: list[str],
) -> dict[str, Any]:
    """Draft a table source. A column of classes becomes a modality of its own."""
    from earthadapt.labels.description import ColumnRoles

    roles = ColumnRoles(table, settings)
    chosen = _chosen_columns(entries, roles, _reserved_columns(table, settings, values), values)
    class_columns = _columns_named(options.categorical, chosen, "--categorical")
    covariates = [name for name in options.numbers if name not in values]
    number_columns = _columns_named(covariates, chosen, "--numbers")
    modalities: dict[str, dict[str, Any]] = {}
    for name, columns in chosen.items():
        classes = dict.fromkeys(
            column
            for column in columns
            if column in class_columns
            or (column not in number_columns and roles.holds_classes(column))
        )
        if numbers := [column for column in columns if column not in classes]:
            modalities[name] = {"columns": numbers}
        for column in classes:
            keeps_name = len(columns) == 1 and name != DEFAULT_MODALITY
            modality = name if keeps_name else usable_name(column, "class")
            while modality in (*modalities, *RESERVED_NAMES, POINT_ID) or (
                modality in chosen and modality != name
            ):
                modality += "_class"
            modalities[modality] = {"columns": [column], "categorical": True}
    options.add_fill_values(modalities, "modality")
    source = {"kind": "table", "modalities": modalities}
    validate_options(TableSettings, source, modalities="--columns")
    for name, entry in modalities.items():
        kind = "classes" if entry.get("categorical") else "numbers"
        logger.note(f"{name}: {kind} from {_format_names(entry['columns'])}.")
    return {"description": "from its other columns.", "sources": {TABLE_SOURCE: source}}


def _columns_named(names: list[str], chosen: dict[str, list[str]], flag: str) -> set[str]:
    """Return the chosen columns that have one of these names, or whose modality has."""
    from earthadapt.labels.table import match_columns

    columns_chosen = [column for columns in chosen.values() for column in columns]
    found = set[str]()
    for name in names:
        by_column = [columns_chosen[index] for index in match_columns(name, columns_chosen)]
        if not (matches := chosen.get(name) or by_column):
            raise UserError(f"{flag}: {unknown_name_message('column', name, columns_chosen)}")
        found.update(matches)
    return found


def _chosen_columns(
    entries: list[str], roles: "ColumnRoles", reserved: set[str], values: list[str]
) -> dict[str, list[str]]:
    """Return the columns of each modality, from the `[NAME=]COLUMN,...` entries of --columns.

    A column goes to the first entry that names it.
    """
    table, taken = roles.table, set[str]()
    chosen: dict[str, list[str]] = defaultdict(list)
    free = [name for name in roles.names if name not in reserved]
    labels = {table.columns[index] for value in values for index in table.column_indices(value)}
    left_out: dict[str, str] = {}
    for entry in entries:
        is_named = "=" in entry and entry not in table.columns
        name, listed = entry.split("=", 1) if is_named else (DEFAULT_MODALITY, entry)
        for pattern in [listed] if listed in table.columns else listed.split(","):
            if pattern in table.columns or not set("*?") & set(pattern):
                found = [str(table.column(pattern, "--columns").name)]
            else:
                matched = [
                    column for column in free if fnmatchcase(column.casefold(), pattern.casefold())
                ]
                left_out |= {column: role for column in matched if (role := roles.of(column))}
                if not (found := [column for column in matched if column not in left_out]):
                    if matched:
                        raise UserError(
                            f"--columns: {pattern!r} matches no covariate. Name each column."
                        )
                    raise UserError(f"--columns: {unknown_name_message('column', pattern, free)}")
            if leaks := labels.intersection(found):
                raise UserError(f"--columns: {min(leaks)!r} holds the labels. Leave it out.")
            chosen[name] += [column for column in found if column not in taken]
            taken.update(found)
    if unused := [f"{name} ({role})" for name, role in left_out.items() if name not in taken]:
        logger.note(
            f"left out: {_format_names(unused, limit=50)}. To learn from one, name it in --columns."
        )
    return {name: columns for name, columns in chosen.items() if columns}


def _reserved_columns(table: "LabelTable", settings: TablePoints, values: list[str]) -> set[str]:
    """Return the columns that the study uses for something else."""
    from earthadapt.labels.merging import depth_columns
    from earthadapt.labels.positions import PositionReader

    used = [*values, settings.group, settings.regions, settings.date]
    used += [settings.chips, settings.split] if isinstance(settings, ChipPoints) else []
    used += [str(column.name) for column in PositionReader(table, settings).columns]
    used += depth_columns(table, settings) if settings.depth else []
    return {table.columns[index] for name in used if name for index in table.column_indices(name)}


def _format_names(names: list[str], limit: int = MAX_COLUMNS_LISTED) -> str:
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more
