"""`earthadapt init`: a first study of the user's plots."""

import re
import shlex
from io import StringIO
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from ruamel.yaml import YAML

from earthadapt.cli.init.points import fitted_to, read_plots, require_some_held_out
from earthadapt.cli.init.sources import (
    over_earth_engine,
    over_rasters,
    over_the_atlas,
    seen_from,
)
from earthadapt.cli.own_data import writing_out
from earthadapt.cli.point_options import (
    OF_POSITIONS,
    OF_VALUES,
    Categorical,
    File,
    Layers,
    NoData,
    Value,
    note,
    taking,
)
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.locations import SHIPPED_STUDIES
from earthadapt.study.loading import load_grid
from earthadapt.tiles.settings import DEFAULT_FOLDS

if TYPE_CHECKING:
    from earthadapt.labels.point_set import Points

HEADING = "# A study of your plots. docs/own-data.md has every setting.\n"


@taking(OF_POSITIONS | OF_VALUES)
def init(
    file: File,
    value: Value,
    layer: Layers = None,
    categorical: Categorical = None,
    no_data: NoData = None,
    earth_engine: Annotated[
        int | None, typer.Option(metavar="YEAR", help="Take its 12 modalities.")
    ] = None,
    size: Annotated[int | None, typer.Option(metavar="PIXELS", help="Of a tile's side.")] = None,
    resolution: Annotated[
        float | None, typer.Option(metavar="METRES", help="Of a pixel, for --layer.")
    ] = None,
    hold_out: Annotated[
        str | None, typer.Option(metavar="REGION", help="A continent or a polygon file.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="STUDY.yaml")] = None,
    *,
    reading: dict[str, Any],
) -> None:
    """Write a short study of a file's plots, over your rasters, Earth Engine or else the atlas."""
    out = out or Path(f"{_name(file.stem, 'plots')}.yaml")
    if out.exists():
        raise UserError(f"{out} exists. Delete it, or name another file with --out.")
    has_two_sources = layer and earth_engine
    has_options_of_layers_only = not layer and (resolution or categorical or no_data)
    if has_two_sources or has_options_of_layers_only:
        raise UserError(
            "give either --earth-engine, or --layer with --resolution, --categorical and --no-data."
        )
    points, reading = read_plots(file, value, reading)
    if layer:
        study, grid, image = over_rasters(
            layer, categorical or [], no_data or [], size, resolution, out.parent, points
        )
    elif earth_engine:
        study, grid, image = over_earth_engine(earth_engine, size)
    else:
        study, grid, image = over_the_atlas(size)
    ((source_name, source),) = study["sources"].items()
    fitted = fitted_to(
        grid, points, may_shrink=not size, may_refine=not (resolution or earth_engine)
    )
    changes = {
        name: getattr(fitted, name)
        for name in ("tile_size", "resolution")
        if getattr(fitted, name) != getattr(grid, name)
    }
    if changes:
        note(f"the plots lie close together, so tiles have {fitted.tile_size} px a side.")
        if "resolution" in changes:
            note(
                f"their pixels are {grid.resolution / fitted.resolution:.0f} times finer than the "
                "layers', which can hardly tell these plots apart. Finer rasters (--layer) or "
                "--earth-engine could."
            )
        (source if earth_engine else source.setdefault("grid", {})).update(changes)
    if not source:
        del study["sources"]
    task = {
        "source": source_name,
        "points": {"file": seen_from(out.parent, file), "value": value} | reading,
    }
    region = (
        seen_from(out.parent, Path(hold_out)) if hold_out and Path(hold_out).is_file() else hold_out
    )
    study |= {
        "description": f"{value} in {file.name}, " + study.get("description", ""),
        "tasks": {_name(value, "value"): task},
        "splits": {"folds": DEFAULT_FOLDS} | ({"hold_out": region} if region else {}),
        "encoders": {"cnn": {"kind": "cnn", "input": image}} if image else None,
        "methods": ["jt", "ttt_geo"] if image else ["trees"],
        "budgets": [100],
        "seeds": [41],
        "training": {
            "epochs": 20,
            "warmup_epochs": 2,
            "peak_rate": 0.003,
            "batch_size": 16 if len(points) < 1000 else 64,
        }
        if image
        else None,
    }
    if (SHIPPED_STUDIES / out.name).exists():
        study["name"] = f"my_{out.stem}"
    _write(out, {name: section for name, section in study.items() if section}, points)
    typer.echo(out)
    note(f"next: earthadapt run --config {shlex.quote(f'study={out}')}")


def _write(out: Path, study: dict[str, Any], points: "Points") -> None:
    yaml, text = YAML(typ="safe", pure=True), StringIO()
    yaml.width, yaml.sort_base_mapping_type_on_output = 1000, False  # type: ignore[assignment]
    yaml.dump(study, text)
    with writing_out(out) as partial:
        partial.write_text(HEADING + text.getvalue(), encoding="utf-8")
        try:
            written = load_grid({"study": str(partial)}).study
        except UserError as error:
            raise UserError(str(error).removeprefix(f"{partial}: ")) from error
        if region := written.splits_of(*written.tasks).hold_out:
            require_some_held_out(points, region)


def _name(text: str, otherwise: str) -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[:40]
    return name if name[:1].isalpha() else f"{otherwise}_{name}".rstrip("_")
