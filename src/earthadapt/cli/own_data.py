"""The commands that read the user's labels and rasters."""

import csv
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from io import TextIOWrapper
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from earthadapt.cli.point_options import (
    OF_POSITIONS,
    OF_VALUES,
    Categorical,
    File,
    LayerOptions,
    Layers,
    NoData,
    Quantities,
    ValidData,
    Value,
    checked,
    layer_files,
    list_skipped,
    note,
    table_settings,
    taking,
)
from earthadapt.keys.input_files import InputWatch, input_files
from earthadapt.labels.settings import POINT_ID, TablePoints
from earthadapt.runtime.errors import UserError, unknown_name
from earthadapt.runtime.files import atomic_write, remove_partials
from earthadapt.runtime.job import Job
from earthadapt.runtime.settings import is_data
from earthadapt.sources.rasters.settings import ModalityLayer, RasterSettings
from earthadapt.sources.rasters.source import raster_inputs
from earthadapt.tiles.settings import UTM

if TYPE_CHECKING:
    from earthadapt.labels.table import LabelTable
    from earthadapt.sources.rasters.files import Stack

MOST_LISTED = 20
FLAGS = {
    "missing": "--no-data",
    "valid": "--valid-data",
    "modalities": "--layer",
    "tile_size": "--size",
    "resolution": "--resolution",
}


@taking(OF_POSITIONS | OF_VALUES)
def labels(file: File, value: Value, *, reading: dict[str, Any]) -> None:
    """Print a file's points as they are understood: lon,lat,value in WGS 84.

    The points are in the file's order. Standard error gets each skipped row, and
    why it was skipped.
    """
    from earthadapt.labels.reader import read_points
    from earthadapt.runtime.text import as_cell

    points = read_points(*with_its_kind(file, value, reading))
    names = [as_cell(name) for name in points.classes]
    values = (names[int(each)] if names else f"{each:.15g}" for each in points.labels)
    lon, lat = ((f"{each:.15g}" for each in axis) for axis in (points.lon, points.lat))
    if isinstance(sys.stdout, TextIOWrapper):  # the names of classes need not fit the locale
        sys.stdout.reconfigure(encoding="utf-8")
    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(["lon", "lat", "value"])
    table.writerows(zip(lon, lat, values, strict=True))
    list_skipped(file, len(points), points.ledger)


@taking(OF_POSITIONS | OF_VALUES)
def tiles(
    file: File,
    value: Value,
    layer: Layers,
    size: Annotated[int, typer.Option(metavar="PIXELS", help="The side of a tile.")],
    resolution: Annotated[float, typer.Option(metavar="METRES", help="The side of a pixel.")],
    out: Annotated[Path, typer.Option(metavar="FILE.nc", help="The tile store to write.")],
    categorical: Categorical = None,
    numbers: Quantities = None,
    no_data: NoData = None,
    valid_data: ValidData = None,
    *,
    reading: dict[str, Any],
) -> None:
    """Cut a tile around each point from local rasters, in its UTM zone, into a tile store.

    It needs no study.
    """
    from earthadapt.labels.reader import read_points
    from earthadapt.sources.rasters.point_tiles import cut_points

    grid = {"crs": UTM, "resolution": resolution, "tile_size": size}
    options = LayerOptions.of(categorical, numbers, no_data, valid_data)
    modalities = described_layers(layer or (), options, [value], grid)
    grid |= origin_in_utm(modalities, grid)
    source = checked(RasterSettings, {"grid": grid, "modalities": modalities}, **FLAGS)
    inputs = {role: Path(str(path)) for role, path in raster_inputs(source.modalities).items()}
    require_no_input(out, [file, *inputs.values()])
    watch = InputWatch([file, *inputs.values()])
    settings, table = with_its_kind(file, value, reading | of_plain_numbers(value, options))
    points = read_points(settings, table)
    list_skipped(file, len(points), points.ledger, MOST_LISTED)
    with writing_out(out) as partial:
        job = Job.of_command("tiles", inputs, partial)
        cut_points(job, points, source, settings.task_kind)
        watch.require_unchanged()
    typer.echo(out)


def of_plain_numbers(value: str, options: LayerOptions) -> dict[str, bool]:
    return {"classes": False, "angles": False} if value in options.numbers else {}


def with_its_kind(
    file: Path, value: str, reading: dict[str, Any], table: "LabelTable | None" = None
) -> tuple[TablePoints, "LabelTable"]:
    """Return the settings and the table, after seeing whether the values are classes."""
    from earthadapt.labels.description import holds_classes
    from earthadapt.labels.files import read_table

    if not value:
        raise UserError("--value: name the column that holds the labels.")
    settings = table_settings(file, value, reading)
    table = table or read_table(settings)
    if "classes" not in reading and holds_classes(table, settings) == "yes":
        settings = table_settings(file, value, reading | {"classes": True})
    return settings, table


def described_layers(
    entries: Iterable[str], options: LayerOptions, values: list[str], grid: dict[str, Any]
) -> dict[str, dict[str, Any]]:
    """Return the layers as a study has them, with all that is decided about how they are read."""
    from earthadapt.sources.rasters.description import Description
    from earthadapt.sources.rasters.files import Stack, open_files

    layers: dict[str, dict[str, Any]] = {n: {"raster": f} for n, f in layer_files(entries).items()}
    for flag, names, settings in (
        ("--categorical", options.categorical, {"categorical": True}),
        ("--numbers", set(options.numbers) - set(values), {"categorical": False, "angles": []}),
    ):
        for name in names:
            if name not in layers:
                raise UserError(f"{flag}: {unknown_name('layer', name, layers)}")
            layers[name] |= settings
    options.add_values_to(layers, "layer")
    if POINT_ID in layers:
        raise UserError(f"--layer {POINT_ID}: the tile store uses this name. Rename it.")
    unread = {name: {"raster": __file__} for name in layers}
    checked(RasterSettings, {"grid": grid, "modalities": unread}, **FLAGS)
    source = checked(RasterSettings, {"grid": grid, "modalities": layers}, **FLAGS)
    with ExitStack() as opened:
        for name, layer in source.modalities.items():
            if not layer.local_files:
                raise UserError(f"--layer {name}: give files. Atlas layers go in a study.")
            entry = layers[name]
            entry["raster"] = list(map(str, layer.local_files))
            entry |= {"valid": list(layer.valid)} if layer.valid else {}
            count = 1 if layer.categorical else None
            stack = Stack.of(open_files(layer.local_files, name, name, opened, count), count)
            _say_how_it_is_read(name, stack)
            if len(stack.band_names) > 1 and not layer.categorical:
                entry["bands"] = stack.band_names
            described = Description(name, ModalityLayer(**entry), layer.local_files, opened)
            entry |= described.as_settings()
            for decision in described.in_words():
                note(decision)
    return layers


def origin_in_utm(layers: dict[str, dict[str, Any]], grid: dict[str, Any]) -> dict[str, Any]:
    """Lay the tiles' pixels on those of the first layer in UTM. Landsat's begin 15 m off."""
    from earthadapt.sources.rasters.files import open_files
    from earthadapt.sources.rasters.lattice import corner_in_its_zone

    source = RasterSettings.model_validate({"grid": grid, "modalities": layers})
    with ExitStack() as opened:
        for name, layer in source.modalities.items():
            (file,) = open_files(layer.local_files[:1], name, name, opened)
            if corner := corner_in_its_zone(file, source.grid.resolution):
                return {"origin": list(corner)} if any(corner) else {}
    return {}


def _say_how_it_is_read(name: str, stack: "Stack") -> None:
    files, bands, places = (
        [f for part in stack.parts for f in part],
        stack.band_names,
        stack.parts[0],
    )
    if len(files) > 1:
        what = f"{len(bands)} bands" if len(bands) > 1 else "one band"
        where = f"in a mosaic of {len(places):,} parts" if len(places) > 1 else "of the same ground"
        hint = " To be bands, files must cover the same ground." if len(bands) == 1 else ""
        note(f"{name}: its {len(files):,} files are read as {what} {where}.{hint}")


def require_no_input(out: Path, inputs: Iterable[Path]) -> None:
    """Refuse an output that is one of these inputs, or a sidecar or member of one."""
    inputs = list(filter(is_data, inputs))
    is_taken = out.is_dir() or any(out.resolve().is_relative_to(path.resolve()) for path in inputs)
    parts = (file for path in inputs for file in input_files(path))
    if is_taken or (out.exists() and any(map(out.samefile, parts))):
        raise UserError(f"{out}: --out must name a file, and none of the inputs.")


@contextmanager
def writing_out(out: Path) -> Iterator[Path]:
    try:
        remove_partials(out.parent, out.name)
        with atomic_write(out) as partial:
            partial.touch()
            yield partial
    except (PermissionError, FileExistsError, FileNotFoundError, NotADirectoryError) as error:
        raise UserError(f"{out}: {error.strerror}. Check the path and its rights.") from error
