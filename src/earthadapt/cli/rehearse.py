"""What `earthadapt rehearse` prints. `workflow.rehearsal` runs the trials behind it."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rich.console import Console
from rich.table import Column, Table

from earthadapt.evaluation.settings import NO_ENCODER
from earthadapt.runtime.job import format_duration
from earthadapt.runtime.locations import DATA, SCRATCH
from earthadapt.storage.estimates import ASSUMED_TILES, TaskSizes, format_bytes
from earthadapt.storage.listing import uses_dvc
from earthadapt.study.plan import Plan
from earthadapt.workflow.checks import check_unfinished_runs
from earthadapt.workflow.rehearsal import Cost, Outcomes, Rehearsal, costs_by_encoder

STEP_NAMES = {"checkpoints": "training {}", "records": "scoring {}", "": "{}"}


def rehearse_study(plan: Plan, config: Mapping[str, Any]) -> bool:
    """Try the study, print its costs, warnings and failures, and return whether nothing failed."""
    check_unfinished_runs(plan)
    sizes = TaskSizes(plan)
    SCRATCH.mkdir(exist_ok=True)
    with TemporaryDirectory(prefix="rehearsal-", dir=SCRATCH) as folder:
        rehearsal = Rehearsal(plan, config, Path(folder))
        outcomes = rehearsal.run()
    costs = costs_by_encoder(plan, outcomes, sizes)
    devices = {job.device for jobs in outcomes.values() for job in jobs.values() if job.device}
    where = " and ".join(sorted(devices)) or "this machine"
    print(f"{plan.grid.study.name}: {len(plan.grid.runs):,} runs, rehearsed on {where}\n")
    _print_table(costs, outcomes)
    _print_totals(plan, list(costs.values()), rehearsal, sizes)
    for (task, encoder), jobs in outcomes.items():
        # An encoder's adapting methods all give the same warning.
        for message in dict.fromkeys(text for job in jobs.values() for text in job.warnings):
            print(f"warning: {encoder} on {task}\n  {message}")
    failures = [(trial, job) for trial in outcomes for job in outcomes[trial].values() if job.error]
    for (task, encoder), job in failures:
        step = STEP_NAMES[job.stage].format(job.method)
        print(f"\nfailed: {encoder} on {task}, {step}\n  {job.error}")
        if job.stage:
            print(f"  log: {rehearsal.log_path(task, encoder)}")
    if not failures:
        print("Nothing failed.")
    return not failures


def _print_table(costs: Mapping[str, Cost], outcomes: Outcomes) -> None:
    titles = ("peak memory", "on the GPU", "time", "disk")
    columns = (Column(title, justify="right") for title in titles)
    table = Table("encoder", *columns, box=None, pad_edge=False)
    for encoder, cost in costs.items():
        jobs = [job for task, e in outcomes if e == encoder for job in outcomes[task, e].values()]
        memory = max((job.memory for job in jobs), default=0)
        gpu_memory = max((job.gpu_memory for job in jobs), default=0)
        table.add_row(
            "(baselines)" if encoder == NO_ENCODER else encoder,
            *(format_bytes(peak) if peak else "-" for peak in (memory, gpu_memory)),
            "unknown" if cost.untried_jobs else format_duration(cost.seconds),
            "unknown" if cost.untried_jobs else format_bytes(cost.disk),
        )
    seconds = sum(cost.seconds for cost in costs.values())
    disk = sum(cost.disk for cost in costs.values())
    table.add_row("in all", "", "", format_duration(seconds), format_bytes(disk))
    Console(highlight=False).print(table)


def _print_totals(plan: Plan, costs: list[Cost], rehearsal: Rehearsal, sizes: TaskSizes) -> None:
    at_once = rehearsal.runs_at_once
    total = format_duration(sum(cost.seconds for cost in costs) / at_once)
    left = format_duration(sum(cost.seconds_left for cost in costs) / at_once)
    rest = "" if left == total else f", of which {left} is left"
    print(f"\nEstimated time with {at_once} at once: {total}{rest}, apart from making the tiles.")
    if untried := sum(cost.untried_jobs for cost in costs):
        print(f"That leaves out {untried:,} jobs whose trial did not finish.")
    inputs = (artifact for artifact in plan.artifacts if artifact not in plan.jobs_of_runs)
    if needed := sum(data.expected_bytes or 0 for data in inputs if not data.path.exists()):
        print(f"Downloads and tiles need at least {format_bytes(needed)} more.")
    if uses_dvc():
        print(f"DVC keeps a second copy of {DATA}/.")
    if tasks := ", ".join(rehearsal.synthetic_tasks):
        print(f"The tiles of {tasks} do not exist yet, so made-up ones were used.")
    if tasks := ", ".join(sizes.assumed):
        print(f"The size of {tasks} is not known yet: {ASSUMED_TILES:,} tiles each were assumed.")
