"""The `earthadapt` program: its entry point `main`, its Typer app, and the shorter commands.

The commands' docstrings and help texts become docs/commands.md.
"""

import atexit
import gc
import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ValidationError

from earthadapt.cli import own_data
from earthadapt.cli.init.command import init
from earthadapt.cli.options import Config, StrictCommand, confirm, load_any_plan, load_plan
from earthadapt.cli.predict import export, predict
from earthadapt.cli.request import map_part
from earthadapt.keys import revisions
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import lock_folder
from earthadapt.runtime.importing import load
from earthadapt.runtime.job import Job
from earthadapt.runtime.locations import page_file
from earthadapt.runtime.logs import entry_point, logger
from earthadapt.runtime.settings import first_error
from earthadapt.sources.earth_engine.connection import Connection
from earthadapt.sources.earth_engine.settings import EarthEngineSettings
from earthadapt.sources.release.settings import LABELS, MODALITIES, local_files
from earthadapt.storage import pruning, sharing, tracking
from earthadapt.storage.last_run import plan_with_results
from earthadapt.storage.listing import POINTER, PUBLISHED, uses_dvc
from earthadapt.storage.references import references_of, write_references
from earthadapt.study.plan import Plan
from earthadapt.workflow import jobs, launcher
from earthadapt.workflow.planning import AGENT_PLAN

PASS_ARGUMENTS_ON = {"allow_extra_args": True, "ignore_unknown_options": True}

app = typer.Typer(
    help="Measure and narrow the geographic generalisation gap of Earth-observation models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

command = partial(app.command, cls=StrictCommand)
for function in (init, own_data.labels, own_data.tiles, own_data.inspect, predict, export):
    command()(function)


@app.command(context_settings=PASS_ARGUMENTS_ON)
def run() -> None:
    """Run a study in the current folder. Arguments go to Snakemake: --config study=NAME_OR_PATH.

    After `--config`, any top-level key of a study may follow, such as "seeds=[41,
    42]". Snakemake's own options work too, such as `--cores` and `--dry-run`.
    """
    # Not the parsed arguments, from which `--` has been dropped.
    launcher.launch(sys.argv[sys.argv.index("run", 1) + 1 :])


@command()
def status(
    config: Config = None,
    every_run: Annotated[
        bool, typer.Option("--all", help="List every run, its log and why it waits.")
    ] = False,
) -> None:
    """Show a study's done, running, waiting and failed runs, and the time and disk still needed."""
    from earthadapt.cli.status import print_status

    print_status(load_any_plan(config), every_run)


@command()
def rehearse(config: Config = None) -> None:
    """Try a study's weights, data and device on a few batches, and estimate its time and disk.

    It exits with 1 if anything failed.
    """
    from earthadapt.cli.rehearse import rehearse_study

    if not rehearse_study(load_plan(config), launcher.parse_config(config or [])):
        raise typer.Exit(1)


@command()
def report(
    config: Config = None,
    current: Annotated[
        bool,
        typer.Option(
            "--current",
            help="Report only what is up to date, and never fall back on the last finished run.",
        ),
    ] = False,
) -> None:
    """Report the runs that have finished, and name the others. It works during a run too."""
    plan = full_plan = load_any_plan(config)
    note = ""
    if isinstance(plan, Plan):
        if not current:
            plan, note = plan_with_results(plan)
        plan = Plan(plan.grid, finished_only=True, keys=plan.earlier_keys, note=note)
        missing = len(plan.report_settings.missing)
        finished = len(plan.records) - missing
    else:
        plan = load(AGENT_PLAN)(launcher.parse_config(config or []), finished_only=True)
        finished = len(plan.evaluations)
        missing = len(full_plan.evaluations) - finished
    name = plan.grid.study.name
    if note:
        logger.note(f"{note} --current reports only what is up to date.")
    else:
        write_references(plan.grid, references_of(name) | plan.data_files)
    sharing.keep_plots_out_of_git(plan)
    for artifact in (plan.scores, plan.report):
        jobs.discard_stale_sentinel(artifact)
        jobs.make(artifact)
    typer.echo(f"{page_file(name)}: {finished:,} runs, {missing:,} missing.")


@command("import")
def import_release(
    folder: Annotated[
        Path, typer.Argument(help="The release's folder, which holds ID/ID.h5 and its JSON files.")
    ],
    task: Annotated[
        str, typer.Option(metavar="ID", help=f"The task to import: {', '.join(LABELS)}.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE.nc", help="The tile store to write.")],
) -> None:
    """Turn one task of MMEarth-Bench's release into a tile store."""
    from earthadapt.sources.release.importing import import_task

    try:
        inputs = local_files(folder, task)
    except ValueError as error:
        raise UserError(str(error)) from error
    own_data.refuse_input_as_output(out, inputs.values())
    with own_data.atomic_output(out) as unfinished:
        job = Job.of_command(task, inputs, unfinished)
        import_task(job, task, LABELS[task], list(MODALITIES.items()))
    typer.echo(out)


@command("check-earth-engine")
def check_earth_engine(
    project: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="A registered Cloud project. By default, that of `earthengine set_project`, "
            "or of the key.",
        ),
    ] = None,
    key_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A service account's JSON key.")
    ] = None,
    url: Annotated[str | None, typer.Option(help="Another endpoint of the service.")] = None,
) -> None:
    """Fetch one live tile, and test what the recipe assumes of Earth Engine.

    It takes 15 to 30 requests, and exits with 1 if an assumption fails.
    """
    if not print_live_check(project=project, key_file=key_file, url=url):
        raise typer.Exit(1)


def print_live_check(**options: Any) -> bool:
    """Print each assumption about Earth Engine and what was observed. Return whether all hold."""
    from earthadapt.sources.earth_engine.live_check import LAND, LiveCheck
    from earthadapt.sources.earth_engine.service import Service
    from earthadapt.sources.earth_engine.tile_files import TileRequest

    try:
        connection = Connection(**{name: value for name, value in options.items() if value})
    except ValidationError as error:
        (name, *_), message = first_error(error)
        raise UserError(f"--{name.replace('_', '-')}: {message}") from error
    source = EarthEngineSettings(kind="earth_engine")
    service = Service(connection, source.assets)
    service.connect()
    results = []
    for holds, assumption, observed in LiveCheck(service, TileRequest.at(*LAND, source)).findings():
        print(f"{'ok' if holds else 'FAILED':7}{assumption}\n       {observed}", flush=True)
        results.append(holds)
    print(f"{sum(results)} of {len(results)} assumptions hold.")
    return all(results)


@command()
def snapshot(
    init: Annotated[
        bool,
        typer.Option("--init", help="First make this folder a DVC repository, with analytics off."),
    ] = False,
) -> None:
    """Track new artifacts in data.dvc, and join both sides of it after a merge."""
    with lock_folder():
        if init and not uses_dvc():
            tracking.start_tracking()
        typer.echo(tracking.snapshot())


@command()
def prune(
    config: Config = None,
    yes: Annotated[bool, typer.Option("--yes", help="Delete without asking.")] = False,
) -> None:
    """List a study's superseded artifacts, then delete them."""
    plan = load_any_plan(config)
    with lock_folder():
        files = pruning.superseded(plan)
        for holder, count in pruning.spared_for_other_projects(plan).items():
            logger.note(
                f"{count:,} files are spared, because another project claims them in "
                f"{holder}. If it no longer needs them, remove that claim."
            )
        for file in files:
            typer.echo(file)
        megabytes = sum(file.stat().st_size for file in files) / 1e6
        summary = f"{len(files)} superseded files ({megabytes:,.1f} MB)"
        if files and not yes and not confirm(f"Delete {summary}?"):
            typer.echo("Nothing was deleted. Pass --yes to delete without being asked.")
            return
        pruning.prune(plan, files)
        typer.echo(f"Deleted {summary}." if files else "Nothing is superseded.")


@command()
def publish(
    config: Config = None,
    check: Annotated[
        bool,
        typer.Option(
            "--check",
            help="Write nothing. Fail if published/ and data.dvc disagree, and warn if the "
            "code has moved on to other keys.",
        ),
    ] = False,
    also: Annotated[
        list[str] | None,
        typer.Option(metavar="STUDY", help="One more study to publish. Repeat it for more."),
    ] = None,
) -> None:
    """Replace the results in published/, and data.dvc, with a finished study's."""
    plans = [load_any_plan(config), *(load_any_plan([f"study={name}"]) for name in also or ())]
    if check:
        for warning in sharing.check(*plans):
            logger.warning(warning)
        typer.echo(f"{PUBLISHED}/ holds exactly what {POINTER} lists.")
        return
    with lock_folder():
        typer.echo(sharing.publish(*plans))


@command()
def revise(
    changed: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[STAGE]...",
            help="The stages whose results change, each by any unique part of its path. Give "
            "the whole path of one that is new or has moved.",
        ),
    ] = None,
    check: Annotated[
        bool,
        typer.Option(
            "--check", help="Write nothing. List the edited stages, and fail if there are any."
        ),
    ] = False,
) -> None:
    """After editing earthadapt's code, record it, so that only the named stages run again."""
    if not check:
        messages = revisions.update_revisions(changed or [])
        typer.echo("\n".join(messages) or "No stage has been edited.")
    elif edited := revisions.outdated():
        typer.echo("\n".join(edited))
        raise UserError(
            "the stages above have been edited. Run `earthadapt revise`, and name those whose "
            "results change."
        )


@app.command(context_settings=PASS_ARGUMENTS_ON, add_help_option=False)
def agents(context: typer.Context) -> None:
    """Score agents' stored answers."""
    load("earthadapt.agents.commands:app")(context.args, prog_name="earthadapt agents")


app.command(hidden=True)(map_part)


def main() -> None:
    """Run the command in `sys.argv`."""
    # These commands would spend much of their time on collecting garbage while they import.
    if sys.argv[1:2] in (["init"], ["predict"]):
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    with entry_point():
        app(prog_name="earthadapt")
