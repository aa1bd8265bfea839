"""What `earthadapt rehearse` prints."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rich.console import Console
from rich.table import Table

from earthadapt.evaluation.settings import NO_ENCODER
from earthadapt.runtime.job import duration
from earthadapt.runtime.locations import DATA, SCRATCH
from earthadapt.storage.estimates import ASSUMED_TILES, TaskSizes, gigabytes
from earthadapt.storage.listing import uses_dvc
from earthadapt.study.plan import Plan
from earthadapt.workflow.checks import check_unfinished_runs
from earthadapt.workflow.rehearsal import Cost, Outcomes, Rehearsal, costs_by_encoder, stand_ins

STEP_NAMES = {"checkpoints": "training {}", "records": "scoring {}", "": "{}"}


def run_rehearsal(plan: Plan, config: Mapping[str, Any]) -> bool:
    """Try the study, print what was found, and return whether everything worked."""
    check_unfinished_runs(plan)
    casting, sizes = stand_ins(plan.grid), TaskSizes(plan)
    SCRATCH.mkdir(exist_ok=True)
    with TemporaryDirectory(prefix="rehearsal-", dir=SCRATCH) as folder:
        rehearsal = Rehearsal(plan, config, Path(folder))
        outcomes = rehearsal.run(dict.fromkeys(casting.values()))
    costs = costs_by_encoder(plan, casting, outcomes, sizes)
    every = [each for of_trial in outcomes.values() for each in of_trial.values()]
    devices = " and ".join(sorted({each.device for each in every} - {""})) or "this machine"
    print(f"{plan.grid.study.name}: {len(plan.grid.runs):,} runs, rehearsed on {devices}\n")
    Console(highlight=False).print(_by_encoder(costs, outcomes))
    failures = list(_failures(outcomes, rehearsal))
    totals = _totals(plan, costs, rehearsal, sizes)
    for line in ("", *totals, *_warnings(outcomes), *(failures or ["Nothing failed."])):
        print(line)
    return not failures


def _by_encoder(costs: Mapping[str, Cost], outcomes: Outcomes) -> Table:
    table = Table("encoder", box=None, pad_edge=False)
    for title in ("peak memory", "on the GPU", "time", "disk"):
        table.add_column(title, justify="right")
    for encoder, cost in costs.items():
        own = [
            each for (_, e), trial in outcomes.items() if e == encoder for each in trial.values()
        ]
        peaks = (
            max((getattr(o, name) for o in own), default=0) for name in ("memory", "gpu_memory")
        )
        table.add_row(
            "(baselines)" if encoder == NO_ENCODER else encoder,
            *(gigabytes(peak) if peak else "-" for peak in peaks),
            *(
                ("unknown",) * 2
                if cost.untried_jobs
                else (duration(cost.seconds), gigabytes(cost.disk))
            ),
        )
    seconds, disk = (sum(getattr(c, name) for c in costs.values()) for name in ("seconds", "disk"))
    table.add_row("in all", "", "", duration(seconds), gigabytes(disk))
    return table


def _totals(
    plan: Plan, costs: Mapping[str, Cost], rehearsal: Rehearsal, sizes: TaskSizes
) -> Iterator[str]:
    at_once = rehearsal.runs_at_once
    whole = duration(sum(cost.seconds for cost in costs.values()) / at_once)
    left = duration(sum(cost.seconds_left for cost in costs.values()) / at_once)
    rest = "" if left == whole else f", of which {left} is left"
    yield f"Estimated time with {at_once} at once: {whole}{rest}, apart from making the tiles."
    if untried := sum(cost.untried_jobs for cost in costs.values()):
        yield f"That leaves out {untried:,} jobs whose trial did not finish."
    data = (each for each in plan.artifacts if each not in plan.jobs_of_runs)
    if to_come := sum(each.expected_bytes or 0 for each in data if not each.path.exists()):
        yield f"Downloads and tiles need at least {gigabytes(to_come)} more."
    if uses_dvc():
        yield f"DVC keeps a second copy of {DATA}/."
    if rehearsal.made_up:
        tasks = ", ".join(rehearsal.made_up)
        yield f"The tiles of {tasks} do not exist yet, so made-up ones were used."
    if sizes.assumed:
        tasks = ", ".join(sizes.assumed)
        yield f"The size of {tasks} is not known yet: {ASSUMED_TILES:,} tiles each were assumed."


def _warnings(outcomes: Outcomes) -> Iterator[str]:
    for (task, encoder), of_trial in outcomes.items():
        # An encoder's adapting methods all give the same warning.
        for message in dict.fromkeys(m for step in of_trial.values() for m in step.warnings):
            yield from (f"warning: {encoder} on {task}", f"  {message}")


def _failures(outcomes: Outcomes, rehearsal: Rehearsal) -> Iterator[str]:
    for (task, encoder), of_trial in outcomes.items():
        log = rehearsal.log_of(task, encoder)
        for outcome in of_trial.values():
            if outcome.fault:
                step = STEP_NAMES[outcome.stage].format(outcome.method)
                yield from ("", f"failed: {encoder} on {task}, {step}", f"  {outcome.fault}")
                if outcome.stage:
                    yield f"  log: {log}"
