"""From the options of `earthadapt predict` to a model, and to points or a map."""

import json
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import typer

from earthadapt.cli.point_options import checked, layer_files, table_settings
from earthadapt.cli.study_options import plan_for
from earthadapt.evaluation.runs import Run
from earthadapt.keys.input_files import InputWatch
from earthadapt.labels.settings import TablePoints
from earthadapt.runtime.errors import UserError, unknown_name
from earthadapt.runtime.job import numbered_inputs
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
    from earthadapt.sources.cutting import Cutter

OF_A_BOUNDARY = ("sheet", "where")
NEEDS_A_DATE = (
    "a layer has a timeline. Give the day on which its steps begin, as in --date 2021-06-30"
)


def say(message: str) -> None:
    typer.echo(f"[predict] {message}", err=True)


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
        from earthadapt.prediction import staleness
        from earthadapt.prediction.choice import choose_run
        from earthadapt.prediction.model import Model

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
            staleness.require_same_label(model, self.plan)
        staleness.require_learnt_layers(model, self._replacements)
        staleness.require_same_trees(model)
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

    def cutter(self, model: "Model", opened: ExitStack, is_map: bool = True) -> "Cutter":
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
        cutter: "Cutter",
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

    def points(self, model: "Model", cutter: "Cutter") -> tuple["Points", "LabelTable"]:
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

    def map_job(self, model: "Model", cutter: "Cutter", watch: InputWatch) -> "MapJob":
        from earthadapt.prediction import area
        from earthadapt.prediction.maps import MapJob
        from earthadapt.prediction.sliding import Slider
        from earthadapt.prediction.water import water_classes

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
        return MapJob(Slider(model, cutter, grid, wet, self._day()), replaced, watch)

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
