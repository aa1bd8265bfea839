"""The commands `earthadapt predict` and `earthadapt export`, whose options make a `Request`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from earthadapt.cli import point_options
from earthadapt.cli.options import Config
from earthadapt.cli.request import MAP_SUFFIXES, Request
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.logs import logger
from earthadapt.workflow import launcher

TABLE_SUFFIXES = (".csv", ".parquet", ".geoparquet")


def _run_option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="Choosing the run")


def _map_option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="Maps")


Task = Annotated[str | None, _run_option("NAME", "The task, if the study has several.")]
Method = Annotated[
    str | None,
    _run_option(
        "NAME",
        "By default, the method with the best mean score in cross-validation. "
        "Without folds, name one: test scores never choose.",
    ),
]
Encoder = Annotated[str | None, _run_option("NAME", "By default, the best in cross-validation.")]
Seed = Annotated[int | None, _run_option("SEED", "By default, the first.")]


@point_options.with_reading_options(point_options.POSITION_OPTIONS | point_options.CHIP_OPTIONS)
def predict(
    out: Annotated[
        Path,
        typer.Option(
            metavar="FILE", help="The file to write: a .csv or .parquet of points, or a .tif map."
        ),
    ],
    places: Annotated[
        str | None,
        typer.Argument(
            help="A file of points. For a study of chips: a folder, archive, index or one chip. "
            "For a map: a boundary file, a continent, a country, or nothing, which maps where "
            "the layers have data."
        ),
    ] = None,
    config: Config = None,
    resolution: Annotated[
        str | None,
        _map_option(
            "SIZE",
            "The side of a pixel, such as 250m, 5km or 0.5deg, or a number in the units "
            "of the map's CRS. It is rounded down to a whole number of the source's "
            "pixels, and is one of them by default.",
        ),
    ] = None,
    task: Task = None,
    method: Method = None,
    encoder: Encoder = None,
    seed: Seed = None,
    model: Annotated[
        Path | None,
        _run_option(
            "FILE",
            "A model that `export` wrote, in place of a study. Give --layer for each of its "
            "rasters that is not from the atlas.",
        ),
    ] = None,
    plugin: Annotated[
        list[str] | None,
        _run_option("MODULE:NAME", "A plug-in that the --model needs, and that you trust."),
    ] = None,
    layer: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=RASTER...",
            help="Other files for a layer, in the same units. Bands are matched by name. Class "
            "codes that training did not see are no data. For a model of a table, these are "
            "rasters with its columns, and NAME may list their bands in order, as in a,b,c.",
        ),
    ] = None,
    without: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A layer, or a table's modality, to do without."),
    ] = None,
    as_given: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Take this layer, or this modality of a table, as it is: its bands in their "
            "order, and its values although they are unlike those of training.",
        ),
    ] = None,
    date: Annotated[
        str | None,
        typer.Option(
            metavar="DAY",
            help="For a source with a timeline, the day on which the steps begin. Points may "
            "name a column of days, and by default take the column that the plots had.",
        ),
    ] = None,
    local_labels: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="From 3 to 2,000 labelled points or chips of the new region, by which the "
            "predictions are corrected. Nothing is retrained. The options for reading a file "
            "apply to it too, but for --sheet, --where and --header.",
        ),
    ] = None,
    local_value: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN",
            help="The column of those labels. By default it is that of the study's plots, or else "
            "the task's name.",
        ),
    ] = None,
    water: Annotated[
        list[str] | None, _map_option("NAME=CODE", "One more class of a layer to mask as water.")
    ] = None,
    sample: Annotated[
        Path | None,
        _map_option(
            "FILE",
            "Points with their true class, to estimate each class's area. They must be "
            "drawn at random, and not be training plots. The options for reading a file are its "
            "own, but --sheet and --where are a boundary file's if there is one.",
        ),
    ] = None,
    sample_value: Annotated[
        str | None,
        _map_option("COLUMN", "The sample's column of classes. By default, that of the plots."),
    ] = None,
    draw_sample: Annotated[
        int | None,
        _map_option(
            "COUNT",
            "Draw about so many random points from the mapped classes, for you to label and give "
            "to --sample. They go to <out>_sample.csv.",
        ),
    ] = None,
    zones: Annotated[
        Path | None,
        _map_option(
            "FILE",
            "Up to 10,000 polygons. Each one's mean and total, with their 90% intervals, go to "
            "<out>_zones.csv.",
        ),
    ] = None,
    zone_name: Annotated[
        str | None,
        _map_option(
            "COLUMN",
            "The column that names the zones. Polygons with the same name are one zone. By "
            "default each is its own.",
        ),
    ] = None,
    workflow_profile: Annotated[
        str | None,
        _map_option(
            "NAME", "Predict the chunks in Snakemake jobs, under this profile, such as slurm."
        ),
    ] = None,
    jobs: Annotated[int, _map_option("COUNT", "The most jobs to share the chunks among.")] = 50,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only estimate the time and the requests.")
    ] = False,
    yes: Annotated[
        bool,
        typer.Option("--yes", help="Do not ask before making over 1,000 requests to Earth Engine."),
    ] = False,
    *,
    reading: dict[str, Any],
) -> None:
    """Predict with a finished study's best method, at points, on chips or over an area.

    It takes a run at the largest budget, and warns if that does not beat `mean`,
    or the best single value for all plots.
    """
    is_map = out.suffix.lower() in MAP_SUFFIXES
    is_for_points = places and not (
        resolution or sample or draw_sample or zones or workflow_profile
    )
    if not (is_map or (out.suffix.lower() in TABLE_SUFFIXES and is_for_points)):
        raise UserError(
            f"{out}: for points, give their file and end --out in .csv or .parquet. For a map, "
            "which alone takes --resolution, --zones, --sample, --draw-sample and "
            "--workflow-profile, end it in .tif."
        )
    if jobs < 1:
        raise UserError("--jobs: give 1 or more.")
    profile = launcher.find_profile(workflow_profile) if workflow_profile else None
    filters = {"task": task, "method": method, "encoder": encoder, "seed": seed}
    if model and (config or any(value is not None for value in filters.values())):
        raise UserError("--model: the file is one run. Leave out --config and the choice of a run.")
    if local_value and not local_labels:
        raise UserError("--local-value: it goes with --local-labels.")
    if plugin and not model:
        raise UserError("--plugin: it goes with --model. A study names its own plug-ins.")
    request = Request(
        config=config or [],
        wanted=filters,
        model_file=str(model) if model else None,
        plugins=plugin or [],
        places=places,
        reading=reading,
        layers=layer or [],
        without=without or [],
        water=water or [],
        as_given=as_given or [],
        resolution=resolution,
        date=date,
        sample=str(sample) if sample else None,
        sample_value=sample_value,
        draw_sample=draw_sample,
        zones=str(zones) if zones else None,
        zone_name=zone_name,
        local_labels=str(local_labels) if local_labels else None,
        local_value=local_value,
        dry_run=dry_run,
        yes=yes,
    )
    if is_map:
        request.write_map(out, profile, jobs)
    else:
        request.predict_points(out)
    if not dry_run:
        typer.echo(out)


def export(
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="The file to write, such as soc.model.")
    ],
    config: Config = None,
    task: Task = None,
    method: Method = None,
    encoder: Encoder = None,
    seed: Seed = None,
) -> None:
    """Write a finished study's best model as one file, which predicts without the study.

    It chooses the run as `predict` does. `predict --model` and `earthadapt.load_model`
    read the file.
    """
    filters = {"task": task, "method": method, "encoder": encoder, "seed": seed}
    for remark in Request(config or [], filters).export(out):
        logger.note(remark)
    typer.echo(out)
