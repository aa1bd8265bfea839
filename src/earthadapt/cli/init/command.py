"""`earthadapt init`: writing a first study for a file of the user's plots, or for chips (chips.py).

It reads the plots (points.py), drafts a source for them (sources.py), chooses folds and tiles on
which they can be validated, and writes the study only once it loads without an error.
"""

import shlex
from io import StringIO
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from ruamel.yaml import YAML

from earthadapt.cli import point_options
from earthadapt.cli.init import points, sources
from earthadapt.cli.init.points import Plots, fit_grid, read_plots
from earthadapt.cli.init.sources import TABLE_SOURCE, draft_rasters, study_path, usable_name
from earthadapt.cli.own_data import atomic_output, plain_number_settings
from earthadapt.cli.point_options import LayerOptions, table_settings, validate_options
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.locations import SHIPPED_STUDIES
from earthadapt.runtime.logs import logger
from earthadapt.runtime.settings import is_data
from earthadapt.sources.chips.settings import ARCHIVE_ENDINGS, CLASS, IMAGE
from earthadapt.sources.table.settings import ROW_GRID
from earthadapt.study.loading import load_grid
from earthadapt.tiles.settings import SplitSettings, TileGrid

if TYPE_CHECKING:
    from earthadapt.labels.table import LabelTable

PLOTS_FOR_A_NETWORK = 10_000
NETWORK_TRAINING = {"epochs": 20, "warmup_epochs": 2, "peak_rate": 0.003}
HEADING = "# A study of your plots. docs/settings.md has every setting.\n"


@point_options.with_reading_options(
    point_options.LABEL_OPTIONS | point_options.CHIP_OPTIONS | point_options.SPLIT_OPTION
)
def init(
    file: Annotated[
        Path,
        typer.Argument(
            help="A table, workbook, vector file or GEDI L4A granule; or a folder or archive of "
            "chips, with a folder for each class."
        ),
    ],
    value: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="The column of the labels. Repeat it for more tasks."),
    ] = None,
    layer: point_options.Layers = None,
    columns: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]COLUMN,...",
            help="Learn from these columns of the file, in place of layers. NAME is their "
            "modality's. A `*` matches any text, but never a label, a position, a group, "
            "a date or an identifier. Repeat it for more modalities.",
        ),
    ] = None,
    categorical: point_options.Categorical = None,
    numbers: point_options.PlainNumbers = None,
    no_data: point_options.NoData = None,
    valid_data: point_options.ValidData = None,
    earth_engine: Annotated[
        int | None,
        typer.Option(
            metavar="YEAR", help="Take the paper's 12 modalities for this year from Earth Engine."
        ),
    ] = None,
    size: Annotated[
        int | None,
        typer.Option(
            metavar="PIXELS",
            help="The side of a tile. Without it, tiles shrink if a fold would lose over half "
            "of the other plots to overlap.",
        ),
    ] = None,
    resolution: Annotated[
        float | None,
        typer.Option(
            metavar="METRES",
            help="With --layer: the side of a pixel, and tiles then lie in UTM. By default, "
            "they take the CRS and pixels of the first continuous layer. For chips that are no "
            "GeoTIFFs: the side of their pixels.",
        ),
    ] = None,
    hold_out: Annotated[
        str | None,
        typer.Option(
            metavar="REGION",
            help="Add a geographic test in this continent, country or polygon file.",
        ),
    ] = None,
    map_area: Annotated[
        str | None,
        typer.Option(
            metavar="REGION",
            help="Match the folds to a map of this continent, country or polygon file.",
        ),
    ] = None,
    pixels: Annotated[
        int | None,
        typer.Option(
            metavar="COUNT",
            help="The most pixels to take of a polygon; 0 keeps one point for each. By "
            "default, polygons that hold two pixels or more on average give up to 1,000 "
            "each, and 10,000 in all.",
        ),
    ] = None,
    network: Annotated[
        bool | None,
        typer.Option(
            help="Train a small network too: a CNN on the first continuous layer, or an MLP on "
            f"--columns. It is the default for chips, and from {PLOTS_FOR_A_NETWORK:,} plots on."
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="STUDY.yaml", help="The study to write. By default, it is named after the file."
        ),
    ] = None,
    *,
    reading: dict[str, Any],
) -> None:
    """Write a short study of chips, or of a file's plots over columns, rasters or global layers.

    The study runs `forest`, `trees` and `mean`, with a task for each --value.
    Without --layer, --columns or --earth-engine, it learns from the atlas. The
    command says what it chose. A study of chips runs a small CNN in place of `forest`.
    """
    out = out or Path(f"{usable_name(file.stem, 'plots')}.yaml")
    if out.exists():
        raise UserError(f"{out} exists. Delete it, or name another file with --out.")
    if not file.exists():
        raise UserError(f"there is no file {file}. Check the path.")
    is_folder = file.is_dir() and not is_data(file)
    is_archive = not value and file.name.lower().endswith(ARCHIVE_ENDINGS)  # else it holds labels
    has_chips = is_folder or is_archive or "chips" in reading
    if has_chips and "chips" not in reading:
        value = value or [CLASS]
    if not value:
        raise UserError("--value: name the column that holds the labels.")
    if not has_chips and {"folder", "split"} & reading.keys():
        raise UserError("--folder and --split are for an index of chips. Give --chips too.")
    if has_chips:
        if earth_engine or size or pixels:
            raise UserError("chips are tiles. Leave out --earth-engine, --size and --pixels.")
    elif columns and (layer or earth_engine or size or resolution or pixels):
        raise UserError(
            "--columns: a row is all that the model sees, so leave out --layer, --earth-engine, "
            "--size, --resolution and --pixels."
        )
    has_two_sources = layer and earth_engine
    resamples = resolution and not has_chips
    has_options_of_layers_only = not (layer or columns) and (
        resamples or categorical or no_data or valid_data or set(numbers or ()) - set(value)
    )
    if has_two_sources or has_options_of_layers_only:
        raise UserError(
            "give either --earth-engine, or --layer with its options, such as --resolution, "
            "--categorical and --no-data."
        )
    if len({usable_name(name, "value").casefold() for name in value}) < len(value):
        raise UserError("--value: two of the columns would give their tasks one name.")
    options = LayerOptions.of(categorical, numbers, no_data, valid_data)
    folder = out.parent
    image: str | None
    if has_chips:
        from earthadapt.cli.init.chips import draft_chips, read_chips

        takes_own_split = not (hold_out or map_area)
        tasks, index = read_chips(file, value, reading, options, takes_own_split)
        study = draft_chips(index, tasks, columns or [], layer or [], options, resolution, folder)
        grid, image = ROW_GRID, IMAGE
    else:
        tasks, table = _read_tasks(file, value, reading, options, bool(columns))
        if columns:
            row_settings = table_settings(file, value[0], tasks[0].reading)
            study = sources.draft_columns(columns, options, table, row_settings, value)
            grid, image = ROW_GRID, TABLE_SOURCE
        elif layer:
            study, grid, image = draft_rasters(layer, options, value, size, resolution, folder)
            tasks = [plots.sample_polygons(grid, pixels) for plots in tasks]
            tasks = [plots.drop_uncovered(study["sources"]["local"], folder) for plots in tasks]
        elif earth_engine:
            study, grid, image = sources.draft_earth_engine(earth_engine, size)
        else:
            study, grid, image = sources.draft_atlas(size)
            sources.offer_columns(tasks[0].table, value)
            tasks = [plots.sample_polygons(grid, pixels) for plots in tasks]
        if not (columns or layer or "lon" in reading):
            for plots in tasks:
                points.require_unswapped(plots.points)
    if earth_engine and pixels:
        raise UserError("--pixels: polygons are sampled at the pixels of your own rasters only.")
    if network and not image:
        raise UserError("--network: it needs a continuous layer, and all are categorical.")
    count = min(len(set(plots.points.ids)) for plots in tasks)
    suits_a_network = has_chips or count >= PLOTS_FOR_A_NETWORK
    has_network = bool(image) and (suits_a_network if network is None else network)
    splits: dict[str, Any] = {}
    if "split" not in tasks[0].reading:
        splits["folds"] = min(plots.count_folds() for plots in tasks)
    region_options = {"hold_out": hold_out, "map_area": map_area}
    regions = {name: region for name, region in region_options.items() if region}
    files = {name: Path(region) for name, region in regions.items() if Path(region).is_file()}
    settings = validate_options(SplitSettings, splits | regions | files)
    fitted = grid
    for plots in () if columns or has_chips else tasks:
        may_refine = not (resolution or earth_engine or plots.reading.get("pixels"))
        fitted = fit_grid(fitted, plots.points, settings, not size, may_refine, has_network)
    ((source_name, source),) = study["sources"].items()
    if changes := _grid_changes(grid, fitted):
        (source if earth_engine else source.setdefault("grid", {})).update(changes)
    if not source:
        del study["sources"]
    study |= {
        "description": f"{', '.join(value)} in {file.name}, " + study.get("description", ""),
        "tasks": {
            usable_name(plots.value, "value"): {
                "source": source_name,
                "points": plots.study_settings(folder),
            }
            for plots in tasks
        },
        "splits": splits
        | regions
        | {name: study_path(folder, path) for name, path in files.items()},
        "methods": ["trees" if has_chips else "forest"],
        "budgets": [100],
        "seeds": [41],
    }
    if image and has_network:
        has_positions = tasks[0].reading.get("positions", True)
        study["encoders"], methods = _draft_network(source, image, has_positions)
        study["methods"] += methods
        study["training"] = NETWORK_TRAINING | {"batch_size": 16 if count < 1000 else 64}
    elif image and network is None:
        logger.note(f"with {count:,} plots, the study has no network. --network adds one.")
    if (SHIPPED_STUDIES / out.name).exists():
        study["name"] = f"my_{out.stem}"
    _write_study(out, {name: section for name, section in study.items() if section}, tasks)
    typer.echo(out)
    logger.note(f"next: earthadapt run --config {shlex.quote(f'study={out}')}")


def _read_tasks(
    file: Path, values: list[str], reading: dict[str, Any], options: LayerOptions, as_rows: bool
) -> tuple[list[Plots], "LabelTable"]:
    """Return the plots of each label column, and the file's table. `as_rows` is for --columns."""
    from earthadapt.labels.files import read_table

    table = read_table(table_settings(file, values[0], reading))
    if as_rows:
        # Rows at one place may differ in their columns, as those of two dates do.
        reading = sources.infer_table_reading(file, values[0], {"merge": "keep"} | reading, table)
    tasks = []
    for name in values:
        sheet = table if table.column_indices(name) else None  # else another sheet may have it
        tasks.append(read_plots(file, name, reading | plain_number_settings(name, options), sheet))
    return tasks, table


def _draft_network(
    source: dict[str, Any], image: str, has_positions: bool
) -> tuple[dict[str, Any], list[str]]:
    """Return the encoders for a drafted source, and the methods that use them."""
    modalities = list(source.get("modalities", ()))
    if source.get("kind") == "table":
        return {"mlp": {"kind": "mlp", "inputs": modalities}}, ["ft"]
    encoders = {"cnn": {"kind": "cnn", "input": image}}
    if source.get("kind") == "chips" and not modalities:
        return encoders, ["ft"]
    methods = ["jt", "ttt_geo" if has_positions else "ttt"]
    if modalities != [image]:  # `assimilate` needs a layer that the encoder does not read
        methods += ["assimilate", "ridge"]
    return encoders, methods


def _grid_changes(grid: TileGrid, fitted: TileGrid) -> dict[str, Any]:
    """Return the settings in which the fitted grid differs, and tell the user about them."""
    changes = {
        name: getattr(fitted, name)
        for name in ("tile_size", "resolution")
        if getattr(fitted, name) != getattr(grid, name)
    }
    if changes:
        logger.note(f"the plots lie close together, so tiles have {fitted.tile_size} px a side.")
    if "resolution" in changes:
        logger.note(
            f"their pixels are {grid.resolution / fitted.resolution:.0f} times finer than the "
            "layers', which can hardly tell these plots apart. Finer rasters (--layer) or "
            "--earth-engine could."
        )
    return changes


def _write_study(out: Path, study: dict[str, Any], tasks: list[Plots]) -> None:
    """Write the study, unless it fails to load or its held-out region has no plots."""
    yaml, text = YAML(typ="safe", pure=True), StringIO()
    yaml.width, yaml.sort_base_mapping_type_on_output = 1000, False  # type: ignore[assignment]
    yaml.dump(study, text)
    with atomic_output(out) as partial:
        partial.write_text(HEADING + text.getvalue(), encoding="utf-8")
        try:
            written = load_grid({"study": str(partial)}).study
        except UserError as error:
            raise UserError(str(error).removeprefix(f"{partial}: ")) from error
        for name, plots in zip(written.tasks, tasks, strict=True):
            if region := written.splits_of(name).regions.get("hold_out"):
                points.require_some_held_out(plots.points, region)
