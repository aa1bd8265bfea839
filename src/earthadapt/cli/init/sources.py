"""The source of a first study: its settings, its grid and the layer that the encoder sees.

The source of a first study whose modalities are columns of the file itself.
"""

import os
import re
from collections import defaultdict
from contextlib import ExitStack
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

from earthadapt.cli.own_data import RASTER_FLAGS, infer_layer_settings, infer_utm_origin
from earthadapt.cli.point_options import (
    LayerOptions,
    table_settings,
    validate_options,
)
from earthadapt.labels.settings import POINT_ID, TablePoints
from earthadapt.runtime.errors import UserError, unknown_name_message
from earthadapt.runtime.logs import logger
from earthadapt.sources.earth_engine.settings import PIXEL_METRES, EarthEngineSettings
from earthadapt.sources.rasters.settings import RasterSettings
from earthadapt.sources.table.settings import TableSettings
from earthadapt.study.loading import find_study, is_path_setting, read_documents
from earthadapt.tiles.settings import DEFAULT_FOLDS, RESERVED_NAMES, UTM, TileGrid

if TYPE_CHECKING:
    from earthadapt.labels.description import ColumnRoles
    from earthadapt.labels.table import LabelTable
    from earthadapt.sources.rasters.files import RasterFile


ATLAS, USUAL_SIZE = "atlas_layers", 32
Draft = tuple[dict[str, Any], TileGrid, str | None]


def over_the_atlas(size: int | None) -> Draft:
    (shipped,) = read_documents(find_study(ATLAS, Path(), "init"), is_path_setting)
    own = {"tile_size": size} if size else {}
    grid = validate_options(
        TileGrid, shipped.content["sources"]["atlas"]["grid"] | own, **RASTER_FLAGS
    )
    source = {"grid": own} if own else {}
    description = "over the atlas: global layers at about 7 km a pixel."
    return {"extends": ATLAS, "description": description, "sources": {"atlas": source}}, grid, "rgb"


def over_earth_engine(year: int, size: int | None) -> Draft:
    source = {"kind": "earth_engine", "year": year, "remove_overlaps": False} | (
        {"tile_size": size} if size else {}
    )
    settings = validate_options(EarthEngineSettings, source, year="--earth-engine", **RASTER_FLAGS)
    grid = TileGrid(crs=UTM, resolution=PIXEL_METRES, tile_size=settings.tile_size)
    return (
        {
            "description": f"over Earth Engine's layers of {year}.",
            "sources": {"earth_engine": source},
        },
        grid,
        "Sentinel2",
    )


def over_rasters(
    entries: list[str],
    options: LayerOptions,
    values: list[str],
    size: int | None,
    metres: float | None,
    folder: Path,
) -> Draft:
    """Draft a source whose tiles take the first continuous layer's pixels, unless those vary."""
    from earthadapt.sources.rasters.files import open_files

    grid: dict[str, Any] = {"crs": UTM, "resolution": metres or 1, "tile_size": size or USUAL_SIZE}
    layers = infer_layer_settings(entries, options, values, grid)
    image = next((name for name, each in layers.items() if not each.get("categorical")), None)
    name = image or next(iter(layers))
    source = RasterSettings.model_validate({"grid": grid, "modalities": layers})
    with ExitStack() as exit_stack:
        files = open_files(source.modalities[name].local_files, name, name, exit_stack)
    grid |= {} if metres else _own_pixels(files)
    grid |= infer_utm_origin(layers, grid) if grid["crs"] == UTM else {}
    for each in layers.values():
        moved = [seen_from(folder, Path(path)) for path in each["raster"]]
        each["raster"] = moved if len(moved) > 1 else moved[0]
    study = {
        "description": f"over {', '.join(layers)}.",
        "sources": {"local": {"grid": grid, "modalities": layers}},
    }
    return study, validate_options(TileGrid, grid, **RASTER_FLAGS), image


def _own_pixels(files: list["RasterFile"]) -> dict[str, Any]:
    from earthadapt.sources.rasters.files import BandStack
    from earthadapt.tiles.geography import METRES_PER_EQUATORIAL_DEGREE

    by_pixel = sorted(files, key=lambda file: abs(file.transform.determinant))
    # Among bands the finest counts, and among the chips of a mosaic the usual one.
    finest = by_pixel[0 if len(BandStack.of(files, None).parts) > 1 else len(files) // 2]
    across, shear, _, tilt, down, _ = finest.transform[:6]
    square = not (shear or tilt) and abs(across + down) < 1e-6 * across
    if square and len({file.crs.to_wkt() for file in files}) == 1:
        # A code that only resembles the CRS may have another datum.
        code = finest.crs.to_epsg(confidence_threshold=100)
        crs = f"EPSG:{code}" if code else finest.crs.to_wkt()
        return {"crs": crs, "resolution": across, "bounds": finest.bounds.tolist()}
    unit = (
        METRES_PER_EQUATORIAL_DEGREE
        if finest.crs.is_geographic
        else finest.crs.linear_units_factor[1]
    )
    return {"resolution": float(f"{unit * abs(finest.transform.determinant) ** 0.5:.2g}")}


def usable_name(text: str, otherwise: str) -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[:40]
    return name if name[:1].isalpha() else f"{otherwise}_{name}".rstrip("_")


def seen_from(folder: Path, path: Path) -> str:
    relative = Path(os.path.relpath(path, folder))
    return (path.absolute() if relative.parts[:2] == ("..", "..") else relative).as_posix()


USUAL_NAME, SOURCE = "covariates", "table"
FEWEST_TO_OFFER, MOST_NAMED = 5, 12


def without_positions_if_need_be(
    file: Path, value: str, reading: dict[str, Any], table: "LabelTable"
) -> dict[str, Any]:
    """Without positions, rows that share an identifier stay in one fold."""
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
    if (count := len(table.columns) - len(values) - 2) >= FEWEST_TO_OFFER:
        logger.note(f"the file has {count} more columns. If some are covariates, see --columns.")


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
    options.add_fill_values(groups, "modality")
    source = {"kind": "table", "modalities": groups}
    validate_options(TableSettings, source, modalities="--columns")
    for name, group in groups.items():
        kind = "classes" if group.get("categorical") else "numbers"
        logger.note(f"{name}: {kind} from {_listed(group['columns'])}.")
    return {"description": "from its other columns.", "sources": {SOURCE: source}}


def _columns_named(names: list[str], chosen: dict[str, list[str]], flag: str) -> set[str]:
    """Return the chosen columns that have one of these names, or whose modality has."""
    from earthadapt.labels.table import match_columns

    every, found = [column for columns in chosen.values() for column in columns], set[str]()
    for name in names:
        if not (own := chosen.get(name) or [every[place] for place in match_columns(name, every)]):
            raise UserError(f"{flag}: {unknown_name_message('column', name, every)}")
        found.update(own)
    return found


def _chosen_columns(
    entries: list[str], roles: "ColumnRoles", named: set[str], values: list[str]
) -> dict[str, list[str]]:
    """Read [NAME=]COLUMN,... entries. A column goes to the first that names it."""
    table, taken = roles.table, set[str]()
    chosen: dict[str, list[str]] = defaultdict(list)
    free = [name for name in roles.names if name not in named]
    labels = {table.columns[place] for value in values for place in table.column_indices(value)}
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
                    raise UserError(
                        f"--columns: {cause or unknown_name_message('column', pattern, free)}"
                    )
            if leaks := labels.intersection(found):
                raise UserError(f"--columns: {min(leaks)!r} holds the labels. Leave it out.")
            chosen[name] += [column for column in found if column not in taken]
            taken.update(found)
    if unused := [f"{name} ({role})" for name, role in left_out.items() if name not in taken]:
        logger.note(
            f"left out: {_listed(unused, most=50)}. To learn from one, name it in --columns."
        )
    return {name: columns for name, columns in chosen.items() if columns}


def _named_columns(table: "LabelTable", settings: TablePoints, values: list[str]) -> set[str]:
    """Return the columns that the study uses for something else."""
    from earthadapt.labels.merging import depth_columns
    from earthadapt.labels.positions import PositionReader

    used = [*values, settings.group, settings.regions, settings.date]
    used += [str(column.name) for column in PositionReader(table, settings).columns]
    used += depth_columns(table, settings) if settings.depth else []
    return {table.columns[place] for name in used if name for place in table.column_indices(name)}


def _listed(names: list[str], most: int = MOST_NAMED) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
