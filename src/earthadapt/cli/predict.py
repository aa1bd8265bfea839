"""`earthadapt predict`: from its options to a table of points or a map.

`predict` runs the steps in order, and `Request` turns its options into the objects of
`earthadapt.prediction`. On a cluster, `map_part` rebuilds those in each job from a saved request.
"""

import json
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from datetime import date
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from earthadapt.cli import point_options
from earthadapt.cli.options import Config, confirm, load_plan
from earthadapt.cli.own_data import MAX_LISTED_ROWS, atomic_output, refuse_input_as_output
from earthadapt.cli.point_options import log_skipped_rows, parse_layers, table_settings
from earthadapt.labels.settings import TablePoints
from earthadapt.runtime.errors import UserError, unknown_name_message
from earthadapt.runtime.files import remove_partials, write_text
from earthadapt.runtime.formats import require_replaceable
from earthadapt.runtime.logs import Logger
from earthadapt.runtime.provenance import redact_output
from earthadapt.runtime.settings import is_data
from earthadapt.sources.rasters.settings import RasterLayer
from earthadapt.study.plan import Plan
from earthadapt.workflow import launcher

if TYPE_CHECKING:
    from earthadapt.labels.point_set import Points
    from earthadapt.labels.table import LabelTable
    from earthadapt.prediction.class_areas import ReferenceSample
    from earthadapt.prediction.maps import MapJob
    from earthadapt.prediction.model import Cost, Model
    from earthadapt.sources.extraction import TileExtractor

MAP_SUFFIXES = (".tif", ".tiff")
TABLE_SUFFIXES = (".csv", ".parquet", ".geoparquet")
MAX_REQUESTS_WITHOUT_ASKING = 1000
BOUNDARY_OPTIONS = ("sheet", "where")  # with --sample, the other reading options are the sample's
NEEDS_A_DATE = (
    "a layer has a timeline. Give the day on which its steps begin, as in --date 2021-06-30"
)

log = Logger("predict")


def _run_option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="Choosing the run")


def _map_option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="Maps")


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
    task: Annotated[str | None, _run_option("NAME", "The task, if the study has several.")] = None,
    method: Annotated[
        str | None,
        _run_option(
            "NAME",
            "By default, the method with the best mean score in cross-validation. "
            "Without folds, name one: test scores never choose.",
        ),
    ] = None,
    encoder: Annotated[
        str | None, _run_option("NAME", "By default, the best in cross-validation.")
    ] = None,
    seed: Annotated[int | None, _run_option("SEED", "By default, the first.")] = None,
    layer: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=RASTER...",
            help="Other files for a layer, in the same units. Bands are matched by name. Class "
            "codes that training did not see are no data.",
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
    is_for_points = places and not (resolution or sample or workflow_profile)
    if not (is_map or (out.suffix.lower() in TABLE_SUFFIXES and is_for_points)):
        raise UserError(
            f"{out}: for points, give their file and end --out in .csv or .parquet. For a map, "
            "which alone takes --resolution, --sample and --workflow-profile, end it in .tif."
        )
    if jobs < 1:
        raise UserError("--jobs: give 1 or more.")
    profile = launcher.find_profile(workflow_profile) if workflow_profile else None
    filters = {"task": task, "method": method, "encoder": encoder, "seed": seed}
    layer_options = layer or [], without or [], water or [], as_given or []
    request = Request(
        places, reading, config or [], filters, *layer_options, resolution, date, bool(sample)
    )
    model = request.load_model()
    _require_writable(out, model, request.input_paths(model) | ({sample} if sample else set()))
    with ExitStack() as open_files:
        extractor = request.open_extractor(model, open_files, is_map)
        if is_map:
            reference = request.read_sample(model, sample, sample_value) if sample else None
            job = request.plan_map(model, extractor)
            model.check_new_layers(extractor, job.sample_points())
            if not _should_proceed(model, job.estimate_cost(), dry_run, yes):
                return
            run_jobs = partial(_run_map_parts, request, job, profile, jobs) if profile else None
            job.run(out, reference, run_jobs)
        else:
            from earthadapt.prediction.points import estimate_cost, predict_points, write_table

            has_masks = model.reads_chips and model.label.per_pixel
            masks = out.with_name(f"{out.stem}_masks") if has_masks else None
            if masks and masks.exists():
                raise UserError(f"{masks} exists. Delete it, or name another file with --out.")
            points, table = request.read_points(model, extractor)
            log_skipped_rows(table.path, len(points), points.ledger, MAX_LISTED_ROWS)
            model.check_new_layers(extractor, points)
            if not _should_proceed(model, estimate_cost(model, extractor, points), dry_run, yes):
                return
            write_table(predict_points(model, extractor, points, masks), table, out)
        for remark in (*extractor.remarks(), model.describe_calibration()):
            log.info(remark)
    typer.echo(out)


@dataclass(frozen=True)
class Request:
    """The options that decide the predicted values. `map_part` reads them as JSON."""

    places: str | None
    reading: dict[str, Any]
    config: list[str]
    wanted: dict[str, Any]  # --task, --method, --encoder and --seed
    layers: list[str]
    without: list[str]
    water: list[str]
    as_given: list[str]
    resolution: str | None
    date: str | None
    has_sample: bool

    @cached_property
    def plan(self) -> Plan:
        return load_plan(self.config)

    def load_model(self) -> "Model":
        """Return the chosen run's model, with the layers of --layer and --without replaced."""
        from earthadapt.prediction.runs import load_model

        replacements: dict[str, tuple[Path, ...]] = dict.fromkeys(self.without, ())
        for name, patterns in parse_layers(self.layers).items():
            flag = f"--layer {name}"
            layer = point_options.validate_options(RasterLayer, {"raster": patterns}, raster=flag)
            if not layer.local_files:
                raise UserError(f"{flag}: give files. Atlas layers go in a study.")
            replacements[name] = layer.local_files
        return load_model(self.plan, self.wanted, replacements, self.as_given)

    def input_paths(self, model: "Model") -> set[Path]:
        """Return all that the command reads, or that the study names now or did in its last run."""
        artifacts = [artifact.path for artifact in model.plan.artifacts]
        named = self.plan.named_paths | model.plan.named_paths
        return {Path(self.places or ""), *chain(*model.replacements.values()), *artifacts, *named}

    def open_extractor(self, model: "Model", stack: ExitStack, is_map: bool) -> "TileExtractor":
        """Return the extractor that cuts new tiles as the model's training tiles were cut."""
        if not model.reads_chips and point_options.CHIP_OPTIONS.keys() & self.reading:
            raise UserError("--chips and --folder are for a study of chips. Leave them out.")
        layers = model.source.modalities
        if unknown := sorted(set(self.as_given) - set(layers)):
            raise UserError(f"--as-given: {unknown_name_message('layer', unknown[0], layers)}")
        extractor = model.open_extractor(stack, None if is_map else self._point_settings(model))
        if self.date and (extractor.is_remote or not model.source.has_dates()):
            raise UserError("--date: it is for rasters with a timeline, and this study has none.")
        return extractor

    def plan_map(self, model: "Model", extractor: "TileExtractor") -> "MapJob":
        """Lay out the map's pixels, water mask and chunks, without predicting anything yet."""
        from earthadapt.prediction.area import Area, read_boundary
        from earthadapt.prediction.maps import MapJob
        from earthadapt.prediction.sliding import SlidingWindow, find_water_codes

        if (self.date or extractor.needs_dates) and self._day is None:
            raise UserError(f"--date: {NEEDS_A_DATE}.")
        boundary = None
        if self.places is not None:
            file, reading = Path(self.places), self.reading
            if self.has_sample:
                reading = {name: reading[name] for name in BOUNDARY_OPTIONS if name in reading}
            settings = table_settings(file, "", reading) if is_data(file) else None
            boundary = read_boundary(self.places, settings)
        area = Area.covering(boundary, extractor, self.resolution, model.label.per_pixel)
        log.info(
            f"{area.width:,} x {area.height:,} pixels of {area.transform.a:.6g} in "
            f"{area.crs[:30]}, each {area.coarseness} of the source's wide"
        )
        water = find_water_codes(model.store.modalities, self.water)
        masked = f"masked by {', '.join(water)}" if water else "not masked: see --water"
        log.info(f"water is {masked}")
        return MapJob(SlidingWindow(model, extractor, area, water, self._day))

    def read_sample(self, model: "Model", file: Path, column: str | None) -> "ReferenceSample":
        """Read --sample, whose true classes are in `column`, or in that of the training plots."""
        from earthadapt.labels.reader import read_points
        from earthadapt.prediction.class_areas import match_sample

        task, plots = model.run.task, model.source.points_file
        if not model.label.categorical:
            raise UserError(f"--sample: it gives the areas of classes, and {task} has none.")
        if not (column := column or (plots.value if plots else None)):
            raise UserError("--sample-value: name the sample's column of classes.")
        reading = self.reading | {"classes": True, "valid": model.label.bands}
        if is_data(Path(self.places or "")):
            reading = {name: reading[name] for name in reading if name not in BOUNDARY_OPTIONS}
        settings = table_settings(file, column, reading)
        points = read_points(model.source.settings_for_new_points(settings))
        log_skipped_rows(file, len(points), points.ledger, MAX_LISTED_ROWS)
        return match_sample(points, file, model)

    def read_points(
        self, model: "Model", extractor: "TileExtractor"
    ) -> tuple["Points", "LabelTable"]:
        """Return the points to predict at, with their days if needed, and their file's table."""
        import numpy as np

        from earthadapt.labels.table import match_columns

        settings = self._point_settings(model)
        points, table = model.source.read_points(settings)
        if self._day is not None:
            return replace(points, days=np.full(len(points), self._day)), table
        column = self.date
        if extractor.needs_dates and not column:
            column = model.source.points_file.date if model.source.points_file else None
            if not (column and match_columns(column, table.columns)):
                raise UserError(f"{NEEDS_A_DATE}, or name a column of such days.")
        dated = settings.model_copy(update={"date": column})
        return model.source.read_points(dated) if column else (points, table)

    def _point_settings(self, model: "Model") -> TablePoints:
        reading = {"chips": None} | self.reading if model.reads_chips else self.reading
        settings = table_settings(Path(self.places or ""), "", reading)
        return model.source.settings_for_new_points(settings)

    @property
    def _day(self) -> float | None:
        """--date in days since 1970, or None if it is absent or names a column."""
        try:
            return float((date.fromisoformat(self.date or "") - date(1970, 1, 1)).days)
        except ValueError:
            return None


def _require_writable(out: Path, model: "Model", inputs: set[Path]) -> None:
    """Refuse an output that may not or cannot be written, before hours are spent on it."""
    others = []
    if out.suffix.lower() in MAP_SUFFIXES:
        from earthadapt.prediction.map_files import side_files

        others = side_files(out, model.label.categorical)
    for file in (out, *others):
        refuse_input_as_output(file, inputs)
    require_replaceable(others)
    for file in (out, *others):
        remove_partials(file.parent, file.name)
    probe = out.with_name(f".{out.name}.probe")
    try:
        with atomic_output(probe):
            pass
    except UserError as error:
        raise UserError(str(error).replace(str(probe), str(out))) from error
    probe.unlink()


def _should_proceed(model: "Model", cost: "Cost", dry_run: bool, yes: bool) -> bool:
    """Log the estimate, and ask before spending much of the user's Earth Engine quota."""
    log.info(cost.describe(model.plan.grid.study.machine.earth_engine.requests))
    if not (dry_run or yes or cost.requests <= MAX_REQUESTS_WITHOUT_ASKING or confirm("Go on?")):
        raise UserError(
            "nothing was predicted. Pass --yes to spend that quota without being asked."
        )
    return not dry_run


def _run_map_parts(request: Request, job: "MapJob", profile: Path, jobs: int) -> None:
    """Save the request, fixed to the chosen run, and have Snakemake run `map_part` on it."""
    file = job.cache.folder / "request.json"
    chosen = {name: getattr(job.model.run, name) for name in request.wanted}
    write_text(file, json.dumps(asdict(replace(request, wanted=chosen))))
    launcher.run_map_parts(file, min(jobs, len(job.chunks)), profile, not job.model.is_baseline)


def map_part(file: Path, part: int, parts: int) -> None:
    """Predict one share of a map's chunks into its cache. workflow/map.smk calls this."""
    request = Request(**json.loads(file.read_text("utf-8")))
    redact_output(request.plan.named_paths)
    model = request.load_model()
    redact_output(request.input_paths(model))
    with ExitStack() as open_files:
        extractor = request.open_extractor(model, open_files, is_map=True)
        job = request.plan_map(model, extractor)
        if job.cache.folder != file.parent:
            raise UserError("the study, its inputs or the code changed after the map was begun.")
        job.predict_chunks(list(job.chunks)[part::parts])
        for remark in extractor.remarks():
            log.info(remark)
