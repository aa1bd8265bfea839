"""A study's last finished run, whose results stay usable after its keys have changed.

results/<study>/last_run.json holds that run's settings and keys. `predict`, `report` and `inspect`
read its artifacts until the study has been run again, and `prune` keeps them.
"""

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from earthadapt.evaluation.settings import Run
from earthadapt.keys import stages
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import write_text
from earthadapt.runtime.formats import require_known_format
from earthadapt.runtime.locations import RESULTS, private_folder
from earthadapt.runtime.provenance import redacted, unredacted
from earthadapt.runtime.settings import as_list, first_error, plugins_of
from earthadapt.study.grid import Grid
from earthadapt.study.loading import as_document, is_path_setting
from earthadapt.study.plan import Plan

FORMAT, FORMAT_VERSION = "last run", 1
FILE_NAME = "last_run.json"
# A stored run of release 0.1.0 or 0.2.0 may name these.
REMOVED_KINDS = ("align", "ttt_fast", "ttt_tuned")
REMOVED_BATCHING = "great_circle"


class LastRun(NamedTuple):
    """The content of last_run.json."""

    settings: dict[str, Any]  # the whole study, as its file would give it
    selected: dict[str, list[str]]  # the names of the tasks, encoders and methods that ran
    keys: dict[str, str]  # by slot
    migrated: bool = False  # whether migration.py inferred it from files of release 0.1.0


def save_last_run(plan: Plan) -> None:
    """Save a plan as the study's last run.

    The saved run stays if the plan is only a part of it, or if the plan is unfinished and has fewer
    records.
    """
    finished = _finished_runs(plan)
    keys = {artifact.slot: artifact.key for artifact in plan.artifacts if artifact.stage.is_tracked}
    saved_keys = earlier_keys(plan)
    is_part = keys.items() < saved_keys.items()
    is_behind = len(finished) < len(plan.records) and len(finished) < _count_records(saved_keys)
    if finished and not is_part and not is_behind:
        write_last_run(plan.grid, LastRun(plan.grid.settings, plan.grid.selected, keys))


def write_last_run(grid: Grid, run: LastRun) -> None:
    """Write last_run.json. Credentials and outside folders go only into a copy under scratch/."""
    settings = _as_json(run.settings)
    shared = redacted(settings)
    if shared != settings:
        write_text(_private_file_of(grid), json.dumps(settings))
    content: dict[str, Any] = {"format": FORMAT, "format_version": FORMAT_VERSION}
    content |= {
        "settings": shared,
        "selected": run.selected,
        "keys": dict(sorted(run.keys.items())),
    }
    if run.migrated:
        content["migrated"] = True
    text = json.dumps(content, indent=1) + "\n"
    file = _file_of(grid)
    if not file.exists() or file.read_bytes() != text.encode():
        write_text(file, text)


def read_last_run(grid: Grid) -> LastRun | None:
    """Return the saved run, or None if it is missing or unreadable. The next run writes it anew."""
    file = _file_of(grid)
    try:
        content = json.loads(file.read_bytes())
        require_known_format(file, FORMAT, content["format_version"], FORMAT_VERSION)
        fields = {name: content[name] for name in LastRun._fields if name in content}
        return TypeAdapter(LastRun).validate_python(fields)
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


def earlier_keys(plan: Plan) -> dict[str, str]:
    """Return the key that each slot had in the last finished run."""
    run = read_last_run(plan.grid)
    return run.keys if run else {}


def plan_with_results(plan: Plan, wanted: Mapping[str, object] = {}) -> tuple[Plan, str]:
    """Return the plan to read results from, and a note for the user if it is the earlier one.

    `wanted` selects the runs that matter by some of their fields, such as the method.
    """

    def matching(runs: Iterable[Run]) -> set[Run]:
        return {
            run
            for run in runs
            if all(value in (None, getattr(run, field)) for field, value in wanted.items())
        }

    finished = matching(_finished_runs(plan))
    waiting = matching(plan.records) - finished
    if not waiting or not (earlier := earlier_plan(plan, is_needed=not finished)):
        return plan, ""
    usable = matching(_finished_runs(earlier))
    if not (usable & waiting if finished else usable):
        return plan, ""
    return earlier, (
        "These results are from the study's last finished run. Its settings, inputs or code have "
        "changed since, and `earthadapt status` says which."
    )


def earlier_plan(plan: Plan, is_needed: bool = False) -> Plan | None:
    """Return the plan of the last finished run, or None if there is none.

    Its settings may no longer be valid, as when a file that they name has gone. That raises a
    `UserError` if the run `is_needed`, and gives None otherwise.
    """
    present = plan.grid
    run = read_last_run(present)
    if not run or run.selected.get("tasks") == []:
        return None
    settings = run.settings
    with suppress(FileNotFoundError, ValueError):
        settings = unredacted(settings, json.loads(_private_file_of(present).read_bytes()))
    settings = unredacted(settings, _as_json(present.settings))
    settings = as_document(FILE_NAME, settings, Path(), is_path_setting).content
    settings, selected = _without_removed_methods(settings, run.selected)
    own = {name: present.settings[name] for name in ("name", "machine") if name in present.settings}
    report = settings.get("report", {}) | {"share_plots": present.study.report.share_plots}
    try:
        grid = Grid(settings | own | {"report": report}, selected, present.file)
    except ValueError as error:
        if not is_needed:
            return None
        cause = first_error(error)[1] if isinstance(error, ValidationError) else error
        raise UserError(
            f"{present.file}: these runs have not finished, and the last finished run cannot be "
            f"used: {cause} Put that right, or run the study."
        ) from error
    # A stored file never chooses code to run.
    allowed = _plugins_of(present).values()
    refused = {name for name, plugin in _plugins_of(grid).items() if plugin not in allowed}
    grid.runs = [run for run in grid.runs if not refused & {run.encoder, run.method}]
    return Plan(grid, keys=run.keys) if grid.runs else None


def _without_removed_methods(
    settings: dict[str, Any], selected: dict[str, list[str]]
) -> tuple[dict[str, Any], dict[str, list[str]]]:
    """Drop the methods that only earlier releases had, so that the run's others stay usable."""
    removed = {
        name
        for name, method in settings.get("methods", {}).items()
        if method.get("kind") in REMOVED_KINDS or method.get("batching") == REMOVED_BATCHING
    }
    if not removed:
        return settings, selected

    def strip(entry: dict[str, Any]) -> dict[str, Any]:
        names = as_list(entry.get("methods"))
        if not isinstance(names, list):
            return entry
        return entry | {"methods": [name for name in names if name not in removed]}

    families = {name: strip(family) for name, family in settings["comparisons"].items()}
    methods = {name: entry for name, entry in settings["methods"].items() if name not in removed}
    return settings | {
        "methods": methods,
        "encoders": {name: strip(encoder) for name, encoder in settings["encoders"].items()},
        "comparisons": {
            name: family
            for name, family in families.items()
            if family["methods"] and family["baseline"] not in removed
        },
    }, strip(selected)


def _plugins_of(grid: Grid) -> dict[str, tuple[str, Path]]:
    entries = [*grid.study.encoders.items(), *grid.study.methods.items()]
    return {
        name: (plugin.import_path, plugin.folder.resolve())
        for name, entry in entries
        for plugin in plugins_of(entry)
    }


def _finished_runs(plan: Plan) -> list[Run]:
    return [run for run, record in plan.records.items() if record.path.exists()]


def _count_records(keys: Mapping[str, str]) -> int:
    """Count the records that exist. A fold's slot is no folder, so folds are not counted."""
    records = (slot for slot in keys if Path(slot).is_relative_to(stages.RECORD.folder))
    return sum(Path(slot, f"{keys[slot]}.npz").exists() for slot in records)


def _as_json(settings: dict[str, Any]) -> dict[str, Any]:
    settings = {name: section for name, section in settings.items() if name != "machine"}
    return dict(json.loads(json.dumps(settings, default=_as_text)))


def _as_text(value: object) -> str:
    """Write a value as text. Paths are relative, so that a clone finds its own files."""
    return f"./{Path(os.path.relpath(value)).as_posix()}" if isinstance(value, Path) else str(value)


def _file_of(grid: Grid) -> Path:
    return RESULTS / grid.study.name / FILE_NAME


def _private_file_of(grid: Grid) -> Path:
    return private_folder(grid.study.name) / FILE_NAME
