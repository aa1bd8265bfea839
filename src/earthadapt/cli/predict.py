"""`earthadapt predict`."""

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from earthadapt.cli.own_data import MOST_LISTED, require_new_file, writing_out
from earthadapt.cli.point_options import (
    OF_POSITIONS,
    Layers,
    checked,
    layer_files,
    list_skipped,
    table_settings,
    taking,
)
from earthadapt.cli.study_options import Config, confirmed, plan_for
from earthadapt.keys.input_files import input_checksums
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.settings import is_data
from earthadapt.sources.rasters.settings import RasterLayer
from earthadapt.storage.last_run import plan_with_results

if TYPE_CHECKING:
    from earthadapt.prediction.estimate import Cost
    from earthadapt.prediction.model import Model

MAPS, TABLES = (".tif", ".tiff"), (".csv", ".parquet", ".geoparquet")
ASK_ABOVE_REQUESTS = 1000
Name = Annotated[str | None, typer.Option(metavar="NAME", rich_help_panel="Choosing the run")]


@taking(OF_POSITIONS)
def predict(
    places: Annotated[
        str, typer.Argument(help="A file of points; for a map, a boundary file or a continent.")
    ],
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="A .csv or .parquet of points, or a .tif map.")
    ],
    config: Config = None,
    resolution: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Of a map: 250m, 5km or 0.5deg.")
    ] = None,
    task: Name = None,
    method: Name = None,
    encoder: Name = None,
    seed: Annotated[int | None, typer.Option(rich_help_panel="Choosing the run")] = None,
    layer: Layers = None,
    without: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A layer to do without.")
    ] = None,
    water: Annotated[
        list[str] | None, typer.Option(metavar="NAME=CODE", help="One more class to mask.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only estimate the cost.")] = False,
    yes: Annotated[
        bool, typer.Option("--yes", help="Spend Earth Engine quota without asking.")
    ] = False,
    *,
    reading: dict[str, Any],
) -> None:
    """Predict with a finished study's best method, at points or over an area."""
    from earthadapt.labels.reader import read_points
    from earthadapt.prediction import area, at_points
    from earthadapt.prediction.choice import choose_run
    from earthadapt.prediction.estimate import Cost, seconds_a_tile
    from earthadapt.prediction.maps import MapJob
    from earthadapt.prediction.model import Model
    from earthadapt.prediction.sliding import Slider
    from earthadapt.prediction.water import water_classes

    is_map = out.suffix.lower() in MAPS
    if out.suffix.lower() not in (*MAPS, *TABLES) or is_map != bool(resolution):
        raise UserError(
            f"{out}: for points, end --out in .csv or .parquet. For a map, end it in .tif and give "
            "--resolution."
        )
    replacements = _replacements(layer or [], without or [])
    is_continent = is_map and not is_data(Path(places))
    settings = None if is_continent else table_settings(Path(places), "", reading)
    wanted = {"task": task, "method": method, "encoder": encoder, "seed": seed}
    plan, note = plan_with_results(plan_for(config), wanted)
    if note:
        _say(f"note: {note}")
    run = choose_run(plan, _say, **wanted)
    used = [
        path
        for each in (*plan.artifacts, plan.report)
        for path in each.inputs.values()
        if isinstance(path, Path)
    ]
    require_new_file(out, [Path(places), *used, *(p for ps in replacements.values() for p in ps)])
    _require_writable(out)
    model = Model(plan, run)
    with ExitStack() as opened:
        cutter = model.cutter(replacements, opened)
        if resolution:
            pixels = area.source_pixels(resolution, cutter.grid)
            boundary = area.read_boundary(places, settings)
            grid = area.Area.of(boundary, cutter.grid, pixels, dense=model.label.per_pixel)
            _say(
                f"{grid.width:,} x {grid.height:,} pixels of {grid.transform.a:.6g} in "
                f"{grid.crs[:30]}, each {grid.coarseness} of the source's wide"
            )
            wet = water_classes(model.store.modalities, water or [])
            _say(
                f"water is masked by {', '.join(wet)}"
                if wet
                else "water is not masked: see --water"
            )
            checksums = {
                name: [*map(input_checksums, files)] for name, files in replacements.items()
            }
            job = MapJob(Slider(model, cutter, grid, wet), checksums)
            if not _goes_ahead(model, job.estimate(), dry_run, yes):
                return
            job.run(out)
        else:
            assert settings
            points = read_points(settings)
            list_skipped(settings.file, len(points), points.ledger, MOST_LISTED)
            seconds = len(points) * seconds_a_tile(model, cutter, points.lon, points.lat)
            estimate = Cost(len(points), 0, seconds, cutter.requests(points.lon, points.lat))
            if not _goes_ahead(model, estimate, dry_run, yes):
                return
            at_points.write_table(at_points.predict_points(model, cutter, points), out)
        for remark in (*cutter.remarks(), model.on_trust()):
            _say(remark)
    typer.echo(out)


def _replacements(entries: list[str], without: list[str]) -> dict[str, tuple[Path, ...]]:
    found: dict[str, tuple[Path, ...]] = dict.fromkeys(without, ())
    for name, patterns in layer_files(entries).items():
        layer = checked(RasterLayer, {"raster": patterns}, raster=f"--layer {name}")
        if not layer.local_files:
            raise UserError(f"--layer {name}: give files. Atlas layers go in a study.")
        found[name] = layer.local_files
    return found


def _require_writable(out: Path) -> None:
    """Refuse an output that cannot be written, before hours are spent on it."""
    probe = out.with_name(f".{out.name}.probe")
    try:
        with writing_out(probe):
            pass
    except UserError as error:
        raise UserError(str(error).replace(str(probe), str(out))) from error
    probe.unlink()


def _goes_ahead(model: "Model", estimate: "Cost", dry_run: bool, yes: bool) -> bool:
    _say(estimate.in_words(model.plan.grid.study.machine.earth_engine.requests))
    if not (dry_run or yes or estimate.requests <= ASK_ABOVE_REQUESTS or confirmed("Go on?")):
        raise UserError(
            "nothing was predicted. Pass --yes to spend that quota without being asked."
        )
    return not dry_run


def _say(message: str) -> None:
    typer.echo(f"[predict] {message}", err=True)
