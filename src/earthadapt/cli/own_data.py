"""The commands that show how the user's own files are read: `labels`, `tiles` and `inspect`.

Below them are the helpers that `init` and `predict` share: inferring the settings of labels and
layers, and writing an output safely.
"""

import csv
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from io import TextIOWrapper
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from earthadapt.cli import point_options
from earthadapt.cli.options import Config, load_plan
from earthadapt.cli.point_options import File, LayerOptions, Value, table_settings, validate_options
from earthadapt.keys.input_files import InputWatch, input_files
from earthadapt.labels.settings import POINT_ID, TablePoints
from earthadapt.runtime.errors import UserError, unknown_name_message
from earthadapt.runtime.files import atomic_write, remove_partials
from earthadapt.runtime.formats import require_replaceable
from earthadapt.runtime.job import Job
from earthadapt.runtime.locations import DATA
from earthadapt.runtime.logs import logger
from earthadapt.runtime.settings import is_data
from earthadapt.runtime.text import escape_cell
from earthadapt.sources.rasters.settings import ModalityLayer, RasterSettings
from earthadapt.sources.rasters.source import raster_inputs
from earthadapt.storage.last_run import plan_with_results
from earthadapt.storage.manifests import verify_checksum
from earthadapt.storage.sharing import has_private_plots, keep_out_of_git
from earthadapt.tiles.settings import UTM

if TYPE_CHECKING:
    from earthadapt.labels.table import LabelTable
    from earthadapt.sources.rasters.files import BandStack

MAX_LISTED_ROWS = 20  # skipped rows; only `earthadapt labels` lists all
# The flags of those settings of a raster source that have other names.
RASTER_FLAGS = {
    "missing": "--no-data",
    "valid": "--valid-data",
    "modalities": "--layer",
    "tile_size": "--size",
    "resolution": "--resolution",
}


@point_options.with_reading_options(point_options.LABEL_OPTIONS)
def labels(file: File, value: Value, *, reading: dict[str, Any]) -> None:
    """Print a file's points as they are understood: lon,lat,value in WGS 84.

    The points are in the file's order. Standard error gets each skipped row, and
    why it was skipped.
    """
    from earthadapt.labels.reader import read_points

    points = read_points(*infer_label_settings(file, value, reading))
    names = [escape_cell(name) for name in points.classes]
    if isinstance(sys.stdout, TextIOWrapper):  # the names of classes need not fit the locale
        sys.stdout.reconfigure(encoding="utf-8")
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["lon", "lat", "value"])
    for lon, lat, label in zip(points.lon, points.lat, points.labels, strict=True):
        cell = names[int(label)] if names else f"{label:.15g}"
        writer.writerow([f"{lon:.15g}", f"{lat:.15g}", cell])
    point_options.log_skipped_rows(file, len(points), points.ledger)


@point_options.with_reading_options(point_options.LABEL_OPTIONS)
def tiles(
    file: File,
    value: Value,
    layer: point_options.Layers,
    size: Annotated[int, typer.Option(metavar="PIXELS", help="The side of a tile.")],
    resolution: Annotated[float, typer.Option(metavar="METRES", help="The side of a pixel.")],
    out: Annotated[Path, typer.Option(metavar="FILE.nc", help="The tile store to write.")],
    categorical: point_options.Categorical = None,
    numbers: point_options.PlainNumbers = None,
    no_data: point_options.NoData = None,
    valid_data: point_options.ValidData = None,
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
    modalities = infer_layer_settings(layer or (), options, [value], grid)
    grid |= infer_utm_origin(modalities, grid)
    source = _raster_settings(grid, modalities)
    inputs = {role: Path(str(path)) for role, path in raster_inputs(source.modalities).items()}
    refuse_input_as_output(out, [file, *inputs.values()])
    watch = InputWatch([file, *inputs.values()])
    reading = reading | plain_number_settings(value, options)
    settings, table = infer_label_settings(file, value, reading)
    points = read_points(settings, table)
    point_options.log_skipped_rows(file, len(points), points.ledger, MAX_LISTED_ROWS)
    with atomic_output(out) as partial:
        job = Job.of_command("tiles", inputs, partial)
        cut_points(job, points, source, settings.task_kind)
        watch.require_unchanged()
    typer.echo(out)


def inspect(
    store: Annotated[
        Path | None, typer.Argument(help="A tile store (.nc). Without one, those of the study.")
    ] = None,
    config: Config = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER",
            help="Where to draw `<name>_map.png` and `<name>_tiles.png`. By default, the "
            "store's folder, or the current one for a store under data/.",
        ),
    ] = None,
) -> None:
    """Print a tile store's contents, missing shares and splits, and draw a map and some tiles."""
    from earthadapt.report import inspection

    if store and not store.is_file():
        raise UserError(f"there is no file {store}. Check the path.")
    stores: dict[str, tuple[Path, Path | None]] = {}  # each task's tiles and splits
    is_private = True  # a store alone does not say whose plots it holds
    if config or not store:
        plan = load_plan(config)
        if not any(plan.tiles(task).path.exists() for task in plan.grid.tasks):
            plan, note = plan_with_results(plan)
            if note:
                logger.note(note)
        is_private = has_private_plots(plan)
        for run, record in plan.records.items():
            path, split_path = record.input_paths["tiles"], record.input_paths["splits"]
            if path.exists() and (not store or store.samefile(path)):
                stores[run.task] = path, split_path if split_path.exists() else None
    if store and not stores:
        stores[store.stem] = store, None
    if not stores:
        raise UserError("the study has no tile store yet. Run it, or name a store's file.")
    for name, (path, splits) in stores.items():
        folder = out or (Path() if path.resolve().is_relative_to(DATA.resolve()) else path.parent)
        verify_checksum(path)
        if splits:
            verify_checksum(splits)
        pictures = [folder / f"{name}_map.png", folder / f"{name}_tiles.png"]
        require_replaceable(pictures)
        contents = inspection.Inspection(path, splits)
        contents.print()
        for picture, draw in zip(pictures, (contents.draw_map, contents.draw_tiles), strict=True):
            with atomic_output(picture) as partial:
                draw(partial)
                if is_private:
                    keep_out_of_git(picture)
            typer.echo(picture)


def plain_number_settings(value: str, options: LayerOptions) -> dict[str, bool]:
    """Return the settings that --numbers gives to the label in the column `value`."""
    return {"classes": False, "angles": False} if value in options.numbers else {}


def infer_label_settings(
    file: Path, value: str, reading: dict[str, Any], table: "LabelTable | None" = None
) -> tuple[TablePoints, "LabelTable"]:
    """Return a label file's settings and table, inferring whether its values are classes."""
    from earthadapt.labels.description import holds_classes
    from earthadapt.labels.files import read_table

    if not value:
        raise UserError("--value: name the column that holds the labels.")
    settings = table_settings(file, value, reading)
    table = table or read_table(settings)
    if "classes" not in reading and holds_classes(table, settings) == "yes":
        settings = table_settings(file, value, reading | {"classes": True})
    return settings, table


def infer_layer_settings(
    entries: Iterable[str], options: LayerOptions, values: list[str], grid: dict[str, Any]
) -> dict[str, dict[str, Any]]:
    """Return each --layer's settings for a study, with all that is inferred from its files.

    `values` are the columns of the labels, which --numbers may name too.
    """
    from earthadapt.sources.rasters.description import LayerDescription
    from earthadapt.sources.rasters.files import BandStack, open_files

    files_by_layer = point_options.parse_layers(entries)
    layers: dict[str, Any] = {name: {"raster": files} for name, files in files_by_layer.items()}
    for flag, names, settings in (
        ("--categorical", options.categorical, {"categorical": True}),
        ("--numbers", set(options.numbers) - set(values), {"categorical": False, "angles": []}),
    ):
        for name in names:
            if name not in layers:
                raise UserError(f"{flag}: {unknown_name_message('layer', name, layers)}")
            layers[name] |= settings
    options.add_fill_values(layers, "layer")
    if POINT_ID in layers:
        raise UserError(f"--layer {POINT_ID}: the tile store uses this name. Rename it.")
    # A mistake in the grid or in a layer's name is reported before any in the layers' files.
    _raster_settings(grid, {name: {"raster": __file__} for name in layers})
    source = _raster_settings(grid, layers)
    with ExitStack() as exit_stack:
        for name, layer in source.modalities.items():
            if not (files := layer.local_files):
                raise UserError(f"--layer {name}: give files. Atlas layers go in a study.")
            entry = layers[name]
            entry["raster"] = [str(file) for file in files]
            if layer.valid:
                entry["valid"] = list(layer.valid)
            count = 1 if layer.categorical else None
            stack = BandStack.of(open_files(files, name, name, exit_stack, count), count)
            _log_layout(name, stack)
            if len(stack.band_names) > 1 and not layer.categorical:
                entry["bands"] = stack.band_names
            description = LayerDescription(name, ModalityLayer(**entry), files, exit_stack)
            entry |= description.as_settings()
            for decision in description.notes():
                logger.note(decision)
    return layers


def infer_utm_origin(layers: dict[str, dict[str, Any]], grid: dict[str, Any]) -> dict[str, Any]:
    """Return the grid's origin that fits the first layer in UTM. Landsat's pixels are 15 m off."""
    from earthadapt.sources.rasters.files import open_files
    from earthadapt.sources.rasters.lattice import utm_pixel_offset

    source = RasterSettings.model_validate({"grid": grid, "modalities": layers})
    with ExitStack() as exit_stack:
        for name, layer in source.modalities.items():
            (file,) = open_files(layer.local_files[:1], name, name, exit_stack)
            if corner := utm_pixel_offset(file, source.grid.resolution):
                return {"origin": list(corner)} if any(corner) else {}
    return {}


def _raster_settings(grid: dict[str, Any], layers: dict[str, Any]) -> RasterSettings:
    return validate_options(RasterSettings, {"grid": grid, "modalities": layers}, **RASTER_FLAGS)


def _log_layout(name: str, stack: "BandStack") -> None:
    """Say whether a layer's files are read as bands, as a mosaic, or both."""
    files = sum(len(part) for part in stack.parts)
    bands, parts = len(stack.band_names), len(stack.parts[0])
    if files > 1:
        what = f"{bands} bands" if bands > 1 else "one band"
        where = f"in a mosaic of {parts:,} parts" if parts > 1 else "of the same ground"
        hint = " To be bands, files must cover the same ground." if bands == 1 else ""
        logger.note(f"{name}: its {files:,} files are read as {what} {where}.{hint}")


def refuse_input_as_output(out: Path, inputs: Iterable[Path]) -> None:
    """Refuse an output that is one of these inputs, or a sidecar or member of one."""
    inputs = list(filter(is_data, inputs))
    is_taken = out.is_dir() or any(out.resolve().is_relative_to(path.resolve()) for path in inputs)
    parts = (file for path in inputs for file in input_files(path))
    if is_taken or (out.exists() and any(map(out.samefile, parts))):
        raise UserError(f"{out}: --out must name a file, and none of the inputs.")


@contextmanager
def atomic_output(out: Path) -> Iterator[Path]:
    """Write a command's output atomically, and turn a bad path into a `UserError`."""
    try:
        remove_partials(out.parent, out.name)
        with atomic_write(out) as partial:
            partial.touch()
            yield partial
    except (PermissionError, FileExistsError, FileNotFoundError, NotADirectoryError) as error:
        raise UserError(f"{out}: {error.strerror}. Check the path and its rights.") from error
