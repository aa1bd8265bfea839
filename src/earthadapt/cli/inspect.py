"""`earthadapt inspect`."""

from pathlib import Path
from typing import Annotated

import typer

from earthadapt.cli.options import Config, plan_for
from earthadapt.cli.own_data import writing_out
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.formats import require_replaceable
from earthadapt.runtime.locations import DATA
from earthadapt.storage.last_run import plan_with_results
from earthadapt.storage.manifests import verify_checksums
from earthadapt.storage.sharing import has_private_plots, keep_out_of_git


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

    found: dict[str, tuple[Path, Path | None]] = {}
    if store and not store.is_file():
        raise UserError(f"there is no file {store}. Check the path.")
    is_private = True  # a store alone does not say whose plots it holds
    if config or not store:
        plan = plan_for(config)
        if not any(plan.tiles(task).path.exists() for task in plan.grid.tasks):
            plan, note = plan_with_results(plan)
            typer.echo(f"note: {note}\n" if note else "", err=True, nl=False)
        is_private = has_private_plots(plan)
        for run, record in plan.records.items():
            tiles, splits = (record.input_paths[role] for role in ("tiles", "splits"))
            if tiles.exists() and (not store or store.samefile(tiles)):
                found[run.task] = tiles, splits if splits.exists() else None
    if store and not found:
        found[store.stem] = store, None
    if not found:
        raise UserError("the study has no tile store yet. Run it, or name a store's file.")
    for name, (tiles, its_splits) in found.items():
        folder = out or (Path() if tiles.resolve().is_relative_to(DATA.resolve()) else tiles.parent)
        verify_checksums(filter(None, [tiles, its_splits]))
        pictures = [folder / f"{name}_{ending}.png" for ending in ("map", "tiles")]
        require_replaceable(pictures)
        seen = inspection.Inspection(tiles, its_splits)
        seen.print()
        for picture, draw in zip(pictures, (seen.draw_map, seen.draw_tiles), strict=True):
            with writing_out(picture) as partial:
                draw(partial)
                if is_private:
                    keep_out_of_git(picture)
            typer.echo(picture)
