"""A `Request` to predict: the options of `earthadapt predict`, and the steps that follow from them.

The command and the Python interface both make one. On a cluster, `map_part` rebuilds the map's
objects in each job from a saved request.
"""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from datetime import date
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from earthadapt.cli import point_options
from earthadapt.cli.options import confirm, load_plan
from earthadapt.cli.own_data import MAX_LISTED_ROWS, atomic_output, refuse_input_as_output
from earthadapt.cli.point_options import log_skipped_rows, parse_layers, table_settings
from earthadapt.keys.artifact import missing_artifacts
from earthadapt.labels.settings import TablePoints
from earthadapt.runtime.errors import UserError, unknown_name_message
from earthadapt.runtime.files import remove_partials, write_text
from earthadapt.runtime.formats import require_replaceable
from earthadapt.runtime.logs import Logger
from earthadapt.runtime.provenance import redact_output
from earthadapt.runtime.settings import is_data
from earthadapt.sources.rasters.settings import RasterLayer
from earthadapt.study.plan import Plan
from earthadapt.workflow import jobs, launcher

if TYPE_CHECKING:
    import pandas as pd

    from earthadapt.labels.point_set import Points
    from earthadapt.labels.table import LabelTable
    from earthadapt.prediction.class_areas import ReferenceSample
    from earthadapt.prediction.maps import Extras, MapJob
    from earthadapt.prediction.model import Cost, Model
    from earthadapt.sources.extraction import Replacements, TileExtractor

MAP_SUFFIXES = (".tif", ".tiff")
MAX_REQUESTS_WITHOUT_ASKING = 1000
MAX_DRAWN_POINTS = 100_000
BOUNDARY_OPTIONS = ("sheet", "where")  # with --sample, the other reading options are the sample's
OWN_OPTIONS = (*BOUNDARY_OPTIONS, "header")  # the other reading options serve --local-labels too
# What the plots' labels mean. Local labels are read in the same way.
LABEL_SETTINGS = ("missing", "valid", "censored", "depth", "top", "bottom", "merge", "angles")
NEEDS_A_DATE = (
    "a layer has a timeline. Give the day on which its steps begin, as in --date 2021-06-30"
)

log = Logger("predict")


@dataclass(frozen=True)
class Request:
    """The options of a prediction, as values that JSON can hold. Files are given as text."""

    config: Sequence[str] = ()
    wanted: dict[str, Any] = field(default_factory=dict)  # --task, --method, --encoder and --seed
    model_file: str | None = None
    plugins: Sequence[str] = ()
    places: str | None = None
    reading: dict[str, Any] = field(default_factory=dict)
    layers: Sequence[str] = ()
    without: Sequence[str] = ()
    water: Sequence[str] = ()
    as_given: Sequence[str] = ()
    resolution: str | None = None
    date: str | None = None
    sample: str | None = None
    sample_value: str | None = None
    draw_sample: int | None = None
    zones: str | None = None
    zone_name: str | None = None
    local_labels: str | None = None
    local_value: str | None = None
    dry_run: bool = False
    yes: bool = False

    @cached_property
    def plan(self) -> Plan:
        return load_plan(list(self.config))

    def load_model(self, reads_layers: bool = True) -> "Model":
        """Return the file's model or the chosen run's, with --layer and --without applied."""
        from earthadapt.prediction.export import ExportedModel
        from earthadapt.prediction.runs import load_model

        replacements = self._replacements() if reads_layers else None
        if self.model_file:
            return ExportedModel(Path(self.model_file), self.plugins, replacements, self.as_given)
        return load_model(self.plan, self.wanted, replacements, self.as_given)

    def _replacements(self) -> "Replacements":
        replacements: dict[str, tuple[Path, ...]] = dict.fromkeys(self.without, ())
        for name, patterns in parse_layers(self.layers).items():
            flag = f"--layer {name}"
            layer = point_options.validate_options(RasterLayer, {"raster": patterns}, raster=flag)
            if not layer.local_files:
                raise UserError(f"{flag}: give files. Atlas layers go in a study.")
            replacements[name] = layer.local_files
        return replacements

    def input_paths(self, model: "Model") -> set[Path]:
        """Return all that the command reads, or that the study names now or did in its last run."""
        named = set() if self.model_file else self.plan.named_paths
        given = self.places, self.sample, self.zones, self.local_labels
        files = (Path(file or "") for file in given)
        return {*files, *chain(*model.replacements.values()), *model.input_paths, *named}

    def export(self, out: Path) -> list[str]:
        """Write the model as one file, and return what its receiver should be told."""
        from earthadapt.prediction.export import write_model

        model = self.load_model(reads_layers=False)
        refuse_input_as_output(out, self.input_paths(model))
        with atomic_output(out) as unfinished:
            return write_model(model, unfinished)

    def predict_points(self, out: Path | None) -> "pd.DataFrame | None":
        """Return the table of predictions, and write it to any `out`. A dry run gives None."""
        from earthadapt.prediction import points as at_points

        model = self.load_model()
        masks = None
        if out:
            _require_writable(out, model, self.input_paths(model))
            if model.reads_chips and model.label.per_pixel:
                masks = out.with_name(f"{out.stem}_masks")
        if masks and masks.exists():
            raise UserError(f"{masks} exists. Delete it, or name another file with --out.")
        with ExitStack() as open_files:
            settings = self._point_settings(model, Path(self.places or ""), "", self.reading)
            extractor = self.open_extractor(model, open_files, settings)
            points, table = self.read_points(model, extractor, settings)
            log_skipped_rows(table.path, len(points), points.ledger, MAX_LISTED_ROWS)
            model.check_new_layers(extractor, points)
            if not self._should_proceed(model, at_points.estimate_cost(model, extractor, points)):
                return None
            self.correct(model)
            predictions = at_points.predict_points(model, extractor, points, masks)
            predictions = at_points.append_input_columns(predictions, table)
            if out:
                at_points.write_table(predictions, out)
            for remark in (*extractor.remarks(), model.describe_calibration()):
                log.info(remark)
        return predictions

    def write_map(self, out: Path, profile: Path | None = None, job_count: int = 1) -> None:
        """Write the map and its side files. With a workflow `profile`, jobs share the chunks."""
        model = self.load_model()
        _require_writable(out, model, self.input_paths(model), bool(self.zones))
        with ExitStack() as open_files:
            extractor = self.open_extractor(model, open_files, None)
            self.correct(model)
            extras = self._read_extras(model, out)
            job = self.plan_map(model, extractor)
            model.check_new_layers(extractor, job.sample_points())
            if self._should_proceed(model, job.estimate_cost()):
                parts = partial(_run_map_parts, self, job, profile, job_count) if profile else None
                job.run(out, extras, parts)
                log.info(model.describe_calibration())

    def _read_extras(self, model: "Model", out: Path) -> "Extras":
        """Read and check --zones, --sample and --draw-sample, before time is spent on the map."""
        from earthadapt.prediction.maps import Extras, require_new_sample
        from earthadapt.prediction.zones import read_zones

        if self.zone_name and not self.zones:
            raise UserError("--zone-name: it goes with --zones.")
        if self.zones and not is_data(Path(self.zones)):
            raise UserError(f"--zones: there is no file {self.zones}. Check the path.")
        if self.draw_sample is not None:
            if not model.label.categorical:
                raise UserError(f"--draw-sample: it is for classes, and {model.run.task} has none.")
            if not 0 < self.draw_sample <= MAX_DRAWN_POINTS:
                raise UserError(f"--draw-sample: give from 1 to {MAX_DRAWN_POINTS:,} points.")
            require_new_sample(out)
        return Extras(
            read_zones(Path(self.zones), self.zone_name, model) if self.zones else None,
            self.read_sample(model, Path(self.sample)) if self.sample else None,
            self.draw_sample,
        )

    def _should_proceed(self, model: "Model", cost: "Cost") -> bool:
        """Log the estimate, and ask before spending much of the user's Earth Engine quota."""
        log.info(cost.describe(model.source.connection.requests))
        is_allowed = self.dry_run or self.yes or cost.requests <= MAX_REQUESTS_WITHOUT_ASKING
        if not (is_allowed or confirm("Go on?")):
            raise UserError(
                "nothing was predicted. Pass --yes to spend that quota without being asked."
            )
        return not self.dry_run

    def open_extractor(
        self, model: "Model", stack: ExitStack, points: TablePoints | None
    ) -> "TileExtractor":
        """Return the extractor that cuts tiles as in training: at a file's points, or for a map."""
        if not model.reads_chips and point_options.CHIP_OPTIONS.keys() & self.reading:
            raise UserError("--chips and --folder are for a study of chips. Leave them out.")
        layers = model.source.modalities
        if unknown := sorted(set(self.as_given) - {*layers, "label"}):
            raise UserError(f"--as-given: {unknown_name_message('layer', unknown[0], layers)}")
        for artifact in reversed(missing_artifacts(model.downloads.values())):
            jobs.make(artifact)
        extractor = model.open_extractor(stack, points)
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
            if self.sample:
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
        if any(modality.per_pixel for modality in model.store.modalities.values()):
            log.info(f"water is {masked}")
        return MapJob(SlidingWindow(model, extractor, area, water, self._day))

    def read_sample(self, model: "Model", file: Path) -> "ReferenceSample":
        """Read --sample, whose true classes are in --sample-value, or in the plots' column."""
        from earthadapt.labels.reader import read_points
        from earthadapt.prediction.class_areas import match_sample

        task, plots = model.run.task, model.source.points_file
        if not model.label.categorical:
            raise UserError(f"--sample: it gives the areas of classes, and {task} has none.")
        if not (column := self.sample_value or (plots.value if plots else None)):
            raise UserError("--sample-value: name the sample's column of classes.")
        reading = self.reading | {"classes": True, "valid": model.label.bands}
        if is_data(Path(self.places or "")):
            reading = {name: reading[name] for name in reading if name not in BOUNDARY_OPTIONS}
        settings = table_settings(file, column, reading)
        points = read_points(model.source.settings_for_new_points(settings))
        log_skipped_rows(file, len(points), points.ledger, MAX_LISTED_ROWS)
        return match_sample(points, file, model)

    def read_points(
        self, model: "Model", extractor: "TileExtractor", settings: TablePoints
    ) -> tuple["Points", "LabelTable"]:
        """Return the points to predict at, with their days if needed, and their file's table."""
        import numpy as np

        from earthadapt.labels.table import match_columns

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

    def _point_settings(
        self, model: "Model", file: Path, value: str, reading: dict[str, Any]
    ) -> TablePoints:
        reading = {"chips": None} | reading if model.reads_chips else reading
        settings = model.source.settings_for_new_points(table_settings(file, value, reading))
        # A table's rows may lack positions, but rasters are read at them.
        reads_rasters = any(model.replacements.values()) and not model.reads_chips
        return settings.model_copy(update={"positions": True}) if reads_rasters else settings

    def correct(self, model: "Model") -> None:
        """Give the model its correction by --local-labels, if there are any."""
        from earthadapt.prediction.local_labels import fit_correction, label_array
        from earthadapt.sources.chips.files import holds_chips

        if not self.local_labels:
            return
        file, label, plots = Path(self.local_labels), model.label, model.source.points_file
        if label.per_pixel:
            raise UserError(f"--local-labels: {model.run.task} has a label for each pixel.")
        reading = {name: value for name, value in self.reading.items() if name not in OWN_OPTIONS}
        reading |= {name: getattr(plots, name) for name in LABEL_SETTINGS} if plots else {}
        reading |= {"classes": label.categorical, "log": bool(label.encodes)}
        if label.categorical:
            reading["valid"] = label.bands
        columns = [self.local_value or (plots.value if plots else model.run.task)]
        if model.store.kind.has_several_classes:
            columns = list(label.bands)
        elif model.reads_chips and not self.local_value and holds_chips(file):
            columns = ["class"]  # the folders' names
        settings = [self._point_settings(model, file, column, reading) for column in columns]
        with ExitStack() as open_files:
            extractor = self.open_extractor(model, open_files, settings[0])
            # Each label keeps its own day, if the file has the plots' column of days.
            dated = replace(self, date=None) if _has_days(model, settings[0]) else self
            points = [dated.read_points(model, extractor, own)[0] for own in settings]
            log_skipped_rows(file, len(points[0]), points[0].ledger, MAX_LISTED_ROWS)
            labels = label_array(points, file, model)
            model.check_new_layers(extractor, points[0])
            model.correction = fit_correction(model, extractor, points[0], labels, file)

    @property
    def _day(self) -> float | None:
        """--date in days since 1970, or None if it is absent or names a column."""
        try:
            return float((date.fromisoformat(self.date or "") - date(1970, 1, 1)).days)
        except ValueError:
            return None


def _has_days(model: "Model", settings: TablePoints) -> bool:
    from earthadapt.labels.table import match_columns

    column = model.source.points_file.date if model.source.points_file else None
    return bool(column and match_columns(column, model.source.read_points(settings)[1].columns))


def _require_writable(
    out: Path, model: "Model", inputs: set[Path], has_zones: bool = False
) -> None:
    """Refuse an output that may not or cannot be written, before hours are spent on it."""
    others = []
    if out.suffix.lower() in MAP_SUFFIXES:
        from earthadapt.prediction.map_files import side_files

        others = side_files(out, model.label.categorical, has_zones)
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


def _run_map_parts(request: Request, job: "MapJob", profile: Path, count: int) -> None:
    """Save the request, fixed to the chosen run, and have Snakemake run `map_part` on it."""
    file = job.cache.folder / "request.json"
    chosen = {name: getattr(job.model.run, name) for name in request.wanted}
    write_text(file, json.dumps(asdict(replace(request, wanted=chosen))))
    launcher.run_map_parts(file, min(count, len(job.chunks)), profile, not job.model.is_baseline)


def map_part(file: Path, part: int, parts: int) -> None:
    """Predict one share of a map's chunks into its cache. workflow/map.smk calls this."""
    request = Request(**json.loads(file.read_text("utf-8")))
    redact_output([Path(request.model_file)] if request.model_file else request.plan.named_paths)
    model = request.load_model()
    redact_output(request.input_paths(model))
    with ExitStack() as open_files:
        extractor = request.open_extractor(model, open_files, None)
        request.correct(model)
        job = request.plan_map(model, extractor)
        if job.cache.folder != file.parent:
            raise UserError("the study, its inputs or the code changed after the map was begun.")
        job.predict_chunks(list(job.chunks)[part::parts])
        for remark in extractor.remarks():
            log.info(remark)
