"""From the options of `earthadapt predict` to a model, and to points or a map.

`earthadapt predict`.
"""

import json
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from datetime import date
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

import typer

from earthadapt.cli.options import Config, confirmed, plan_for
from earthadapt.cli.own_data import MOST_LISTED, require_no_input, writing_out
from earthadapt.cli.point_options import (
    OF_POSITIONS,
    checked,
    layer_files,
    list_skipped,
    table_settings,
    taking,
)
from earthadapt.evaluation.settings import Run
from earthadapt.keys.input_files import InputWatch
from earthadapt.labels.settings import TablePoints
from earthadapt.runtime.errors import UserError, unknown_name
from earthadapt.runtime.files import remove_partials, write_text
from earthadapt.runtime.formats import require_replaceable
from earthadapt.runtime.job import numbered_inputs
from earthadapt.runtime.logs import logger
from earthadapt.runtime.provenance import redact_output
from earthadapt.runtime.settings import is_data
from earthadapt.sources.rasters.settings import RasterLayer
from earthadapt.storage.last_run import plan_with_results
from earthadapt.study.plan import Plan

if TYPE_CHECKING:
    import numpy as np

    from earthadapt.labels.point_set import Points
    from earthadapt.labels.table import LabelTable
    from earthadapt.prediction.maps import MapJob
    from earthadapt.prediction.model import Model
    from earthadapt.prediction.sliding import Cost
    from earthadapt.sources.extraction import TileExtractor


OF_A_BOUNDARY = ("sheet", "where")
NEEDS_A_DATE = (
    "a layer has a timeline. Give the day on which its steps begin, as in --date 2021-06-30"
)


def say(message: str) -> None:
    logger.info(f"[predict] {message}")


@dataclass(frozen=True)
class Request:
    """The options that decide the values. A job on another machine reads them as JSON."""

    places: str | None
    reading: dict[str, Any]
    config: list[str]
    wanted: dict[str, Any]
    layers: list[str]
    without: list[str]
    water: list[str]
    as_given: list[str]
    resolution: str | None
    date: str | None
    has_sample: bool

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(**json.loads(text))

    def as_json(self) -> str:
        return json.dumps(asdict(self))

    def for_the_run(self, run: Run) -> Self:
        return replace(self, wanted={name: getattr(run, name) for name in self.wanted})

    def model(self) -> tuple["Model", InputWatch]:
        """Return the chosen model, and a watch on the user's layers that it will read."""
        from earthadapt.prediction import runs
        from earthadapt.prediction.model import Model
        from earthadapt.prediction.runs import choose_run

        # The last finished run may have had another task, which is then not the one that is meant.
        only_task = self.plan.grid.tasks[0] if len(self.plan.grid.tasks) == 1 else None
        wanted = self.wanted | {"task": self.wanted["task"] or only_task}
        plan, note = plan_with_results(self.plan, wanted)
        if note:
            say(f"note: {note}")
        run = choose_run(plan, say, **wanted)
        model = Model(plan, run, [name for name, files in self._replacements.items() if not files])
        layers = {
            name: numbered_inputs(model.tiles.input_paths, name) for name in model.source.modalities
        }
        files = (file for paths in (layers | self._replacements).values() for file in paths)
        watch = InputWatch(filter(is_data, files))
        if note:
            runs.require_same_label(model, self.plan)
        runs.require_learnt_layers(model, self._replacements)
        runs.require_same_trees(model)
        return model, watch

    @cached_property
    def plan(self) -> Plan:
        return plan_for(self.config)

    def inputs(self, model: "Model") -> set[Path]:
        """Return all that the command reads, or that the study names now or did in its last run."""
        given = [path for paths in self._replacements.values() for path in paths]
        stored = [artifact.path for artifact in model.plan.artifacts]
        named = self.plan.named_paths | model.plan.named_paths
        return {Path(self.places or ""), *given, *stored, *named}

    def cutter(self, model: "Model", opened: ExitStack, is_map: bool = True) -> "TileExtractor":
        if unknown := sorted(set(self.as_given) - set(model.source.modalities)):
            known = model.source.modalities
            raise UserError(f"--as-given: {unknown_name('layer', unknown[0], known)}")
        places = None if is_map else self._places(model)
        cutter = model.cutter(self._replacements, opened, places, self.as_given)
        if self.date and (cutter.is_remote or not model.source.has_dates()):
            raise UserError("--date: it is for rasters with a timeline, and this study has none.")
        return cutter

    def require_fitting_layers(
        self,
        model: "Model",
        cutter: "TileExtractor",
        lon: "np.ndarray",
        lat: "np.ndarray",
        days: "np.ndarray | None",
    ) -> None:
        """Check the layers that --layer gives against the model, at these places."""
        new = [n for n, files in self._replacements.items() if files and n not in self.as_given]
        model.schema.require_fitting_layers(cutter, new, lon, lat, days)

    def reading_of_the_sample(self) -> dict[str, Any]:
        of_a_boundary = OF_A_BOUNDARY if is_data(Path(self.places or "")) else ()
        return {name: value for name, value in self.reading.items() if name not in of_a_boundary}

    def points(self, model: "Model", cutter: "TileExtractor") -> tuple["Points", "LabelTable"]:
        import numpy as np

        from earthadapt.labels.files import read_table
        from earthadapt.labels.reader import read_points
        from earthadapt.labels.table import matches

        settings = self._places(model)
        table, day, column = read_table(settings), self._day(), self.date
        if cutter.needs_dates and not column:
            column = model.source.own_file.date if model.source.own_file else None
            if not (column and matches(column, table.columns)):
                raise UserError(f"{NEEDS_A_DATE}, or name a column of such days.")
        if day is None:
            return read_points(settings.model_copy(update={"date": column}), table), table
        points = read_points(settings, table)
        return replace(points, days=np.full(len(points), day)), table

    def map_job(self, model: "Model", cutter: "TileExtractor", watch: InputWatch) -> "MapJob":
        from earthadapt.prediction import area
        from earthadapt.prediction.maps import MapJob
        from earthadapt.prediction.sliding import SlidingWindow, water_classes

        if (self.date or cutter.needs_dates) and self._day() is None:
            raise UserError(f"--date: {NEEDS_A_DATE}.")
        pixels = area.source_pixels(self.resolution, cutter.grid) if self.resolution else 1
        if self.places is None:
            crs, outline = area.of_the_layers(cutter)
        else:
            file = Path(self.places)
            reading = {
                name: value
                for name, value in self.reading.items()
                if name in OF_A_BOUNDARY or not self.has_sample
            }
            settings = table_settings(file, "", reading) if is_data(file) else None
            crs, outline = area.projected(area.read_boundary(self.places, settings), cutter.grid)
        grid = area.Area.of(outline, crs, cutter, pixels, dense=model.label.per_pixel)
        say(
            f"{grid.width:,} x {grid.height:,} pixels of {grid.transform.a:.6g} in "
            f"{grid.crs[:30]}, each {grid.coarseness} of the source's wide"
        )
        wet = water_classes(model.store.modalities, self.water)
        say(f"water is masked by {', '.join(wet)}" if wet else "water is not masked: see --water")
        replaced = {
            n: [watch.checksums[f] for f in files] for n, files in self._replacements.items()
        }
        return MapJob(SlidingWindow(model, cutter, grid, wet, self._day()), replaced, watch)

    def _places(self, model: "Model") -> TablePoints:
        given = table_settings(Path(self.places or ""), "", self.reading)
        return model.source.reading_of_places(given)

    def _day(self) -> float | None:
        """Return --date in days since 1970, if it is a day."""
        try:
            return float((date.fromisoformat(self.date or "") - date(1970, 1, 1)).days)
        except ValueError:
            return None

    @cached_property
    def _replacements(self) -> dict[str, tuple[Path, ...]]:
        found: dict[str, tuple[Path, ...]] = dict.fromkeys(self.without, ())
        for name, patterns in layer_files(self.layers).items():
            layer = checked(RasterLayer, {"raster": patterns}, raster=f"--layer {name}")
            if not layer.local_files:
                raise UserError(f"--layer {name}: give files. Atlas layers go in a study.")
            found[name] = layer.local_files
        return found


MAPS, TABLES = (".tif", ".tiff"), (".csv", ".parquet", ".geoparquet")
ASK_ABOVE_REQUESTS = 1000


def _of_the_run(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="Choosing the run")


def _of_maps(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="Maps")


@taking(OF_POSITIONS)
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
            help="A file of points. For a map: a boundary file, a continent, or nothing, which "
            "maps where the layers have data."
        ),
    ] = None,
    config: Config = None,
    resolution: Annotated[
        str | None,
        _of_maps(
            "SIZE",
            "The side of a pixel, such as 250m, 5km or 0.5deg, or a number in the units "
            "of the map's CRS. It is rounded down to a whole number of the source's "
            "pixels, and is one of them by default.",
        ),
    ] = None,
    task: Annotated[str | None, _of_the_run("NAME", "The task, if the study has several.")] = None,
    method: Annotated[
        str | None,
        _of_the_run(
            "NAME",
            "By default, the method with the best mean score in cross-validation. "
            "Without folds, name one: test scores never choose.",
        ),
    ] = None,
    encoder: Annotated[
        str | None, _of_the_run("NAME", "By default, the best in cross-validation.")
    ] = None,
    seed: Annotated[int | None, _of_the_run("SEED", "By default, the first.")] = None,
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
        list[str] | None, _of_maps("NAME=CODE", "One more class of a layer to mask as water.")
    ] = None,
    sample: Annotated[
        Path | None,
        _of_maps(
            "FILE",
            "Points with their true class, to estimate each class's area. They must be "
            "drawn at random, and not be training plots. The options for reading a file are its "
            "own, but --sheet and --where are a boundary file's if there is one.",
        ),
    ] = None,
    sample_value: Annotated[
        str | None,
        _of_maps("COLUMN", "The sample's column of classes, if it is not named as the plots' is."),
    ] = None,
    workflow_profile: Annotated[
        str | None,
        _of_maps(
            "NAME", "Predict the chunks in Snakemake jobs, under this profile, such as slurm."
        ),
    ] = None,
    jobs: Annotated[int, _of_maps("COUNT", "The most jobs to share the chunks among.")] = 50,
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
    """Predict with a finished study's best method, at points or over an area.

    It takes a run at the largest budget, and warns if that does not beat `mean`,
    or the best single value for all plots.
    """
    from earthadapt.prediction.map_files import side_files_of
    from earthadapt.workflow.launcher import profile_folder, run_parts

    is_map = out.suffix.lower() in MAPS
    is_for_points = places and not (resolution or sample or workflow_profile)
    if not (is_map or (out.suffix.lower() in TABLES and is_for_points)):
        raise UserError(
            f"{out}: for points, give their file and end --out in .csv or .parquet. For a map, "
            "which alone takes --resolution, --sample and --workflow-profile, end it in .tif."
        )
    if jobs < 1:
        raise UserError("--jobs: give 1 or more.")
    profile = profile_folder(workflow_profile) if workflow_profile else None
    wanted = {"task": task, "method": method, "encoder": encoder, "seed": seed}
    changes = layer or [], without or [], water or [], as_given or []
    request = Request(
        places, reading, config or [], wanted, *changes, resolution, date, bool(sample)
    )
    model, watch = request.model()
    side_files = side_files_of(out, model.label.categorical) if is_map else []
    _require_writable(out, side_files, {*request.inputs(model), *filter(None, [sample])})
    goes_ahead = partial(_goes_ahead, model, dry_run=dry_run, yes=yes)
    with ExitStack() as opened:
        cutter = request.cutter(model, opened, is_map)
        if is_map:
            from earthadapt.prediction.class_areas import write_areas

            reference = _read_sample(model, sample, sample_value, request) if sample else None
            job = request.map_job(model, cutter, watch)
            request.require_fitting_layers(model, cutter, *job.some_places())
            if not goes_ahead(job.estimate()):
                return
            elsewhere = None
            if profile:
                file, parts = job.folder.path / "request.json", min(jobs, len(job.chunks))
                write_text(file, request.for_the_run(model.run).as_json())
                elsewhere = partial(run_parts, file, parts, profile, not model.is_baseline)
            job.run(out, elsewhere)
            if model.label.categorical:
                write_areas(out, model.label.bands, reference, say)
        else:
            from earthadapt.prediction import points as at_points
            from earthadapt.prediction.sliding import cost_of_points

            points, table = request.points(model, cutter)
            list_skipped(table.path, len(points), points.ledger, MOST_LISTED)
            request.require_fitting_layers(model, cutter, points.lon, points.lat, points.days)
            if not goes_ahead(cost_of_points(model, cutter, points)):
                return
            predicted = at_points.predict_points(model, cutter, points, request.as_given)
            watch.require_unchanged()
            at_points.write_table(at_points.with_own_columns(predicted, table), out)
        for remark in (*cutter.remarks(), model.on_trust()):
            say(remark)
    typer.echo(out)


def map_part(file: Path, part: int, parts: int) -> None:
    """Predict every so many chunks of a map. workflow/map.smk calls this."""
    request = Request.from_json(file.read_text("utf-8"))
    redact_output(request.plan.named_paths)
    model, watch = request.model()
    redact_output(request.inputs(model))
    with ExitStack() as opened:
        cutter = request.cutter(model, opened)
        job = request.map_job(model, cutter, watch)
        if job.folder.path != file.parent:
            raise UserError("the study, its inputs or the code changed after the map was begun.")
        job.predict(list(job.chunks)[part::parts])
        for remark in cutter.remarks():
            say(remark)


def _read_sample(
    model: "Model", file: Path, column: str | None, request: Request
) -> tuple["Points", "np.ndarray", list[str]]:
    from earthadapt.labels.reader import read_points
    from earthadapt.prediction.class_areas import require_apart, true_classes

    if not model.label.categorical:
        raise UserError(f"--sample: it gives the areas of classes, and {model.run.task} has none.")
    plots = model.source.own_file
    if not (value := column or (plots and plots.value)):
        raise UserError("--sample-value: name the sample's column of classes.")
    reading = request.reading_of_the_sample() | {"classes": True, "valid": model.label.bands}
    points = read_points(model.source.reading_of_places(table_settings(file, value, reading)))
    list_skipped(file, len(points), points.ledger, MOST_LISTED)
    require_apart(points, file, model.data.train)
    return points, *true_classes(points, file, model.label.bands)


def _require_writable(out: Path, side_files: list[Path], inputs: set[Path]) -> None:
    """Refuse an output that may not or cannot be written, before hours are spent on it."""
    for file in (out, *side_files):
        require_no_input(file, inputs)
    require_replaceable(side_files)
    for file in (out, *side_files):
        remove_partials(file.parent, file.name)
    probe = out.with_name(f".{out.name}.probe")
    try:
        with writing_out(probe):
            pass
    except UserError as error:
        raise UserError(str(error).replace(str(probe), str(out))) from error
    probe.unlink()


def _goes_ahead(model: "Model", estimate: "Cost", dry_run: bool, yes: bool) -> bool:
    say(estimate.in_words(model.plan.grid.study.machine.earth_engine.requests))
    if not (dry_run or yes or estimate.requests <= ASK_ABOVE_REQUESTS or confirmed("Go on?")):
        raise UserError(
            "nothing was predicted. Pass --yes to spend that quota without being asked."
        )
    return not dry_run
