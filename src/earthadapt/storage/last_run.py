"""A study's last finished run, whose results stay usable after its keys have moved on."""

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
from earthadapt.runtime.settings import first_error, plugins_of
from earthadapt.storage.migration import keys_found, settings_found, tasks_as_described
from earthadapt.study.grid import Grid
from earthadapt.study.loading import as_document, names_a_path
from earthadapt.study.plan import Plan

FORMAT, FORMAT_VERSION = "last run", 1
FILE_NAME = "last_run.json"


class LastRun(NamedTuple):
    settings: dict[str, Any]  # the whole study, as its file would give it
    selected: dict[str, list[str]]
    keys: dict[str, str]  # by slot


def remember(plan: Plan) -> None:
    """Note the plan as the last run, unless the one that is noted is of more use."""
    finished, keys = _finished_runs(plan), _keys_of(plan)
    earlier = earlier_keys(plan)
    is_whole, is_a_slice = len(finished) == len(plan.records), keys.items() < earlier.items()
    if not finished or is_a_slice or (not is_whole and len(finished) < _records_among(earlier)):
        return
    settings = _as_json(plan.grid)
    # The note leaves out credentials and folders outside the project, which this copy keeps.
    if (shared := redacted(settings)) != settings:
        write_text(_private_file_of(plan.grid), json.dumps(settings))
    run = LastRun(shared, plan.grid.selected, dict(sorted(keys.items())))
    content = {"format": FORMAT, "format_version": FORMAT_VERSION, **run._asdict()}
    text, file = json.dumps(content, indent=1) + "\n", _file_of(plan.grid)
    if not file.exists() or file.read_bytes() != text.encode():
        write_text(file, text)


def earlier_keys(plan: Plan) -> dict[str, str]:
    """Return the key that each slot had in the last finished run."""
    noted = _read(plan.grid)
    return noted.keys if noted else keys_found(plan)


def plan_with_results(plan: Plan, wanted: Mapping[str, object] = {}) -> tuple[Plan, str]:
    """Return the plan to read results from, and what to tell the user if it is an earlier one.

    `wanted` narrows the runs that matter by some of their fields.
    """

    def among(runs: Iterable[Run]) -> set[Run]:
        return {r for r in runs if all(v in (None, getattr(r, f)) for f, v in wanted.items())}

    finished = among(_finished_runs(plan))
    waiting = among(plan.records) - finished
    if not waiting or not (earlier := earlier_plan(plan, is_needed=not finished)):
        return plan, ""
    usable = among(_finished_runs(earlier))
    if not (usable & waiting if finished else usable):
        return plan, ""
    return earlier, (
        "These results are from the study's last finished run. Its settings, inputs or code have "
        "changed since, and `earthadapt status` says which."
    )


def earlier_plan(plan: Plan, is_needed: bool = False) -> Plan | None:
    """Return the plan of the last finished run, if there is one.

    If a file that it names has gone, return None, or say so if the run `is_needed`.
    """
    present = plan.grid
    if noted := _read(present):
        settings = noted.settings
        with suppress(FileNotFoundError, ValueError):
            settings = unredacted(settings, json.loads(_private_file_of(present).read_bytes()))
        settings = unredacted(settings, _as_json(present))
        settings = as_document(FILE_NAME, settings, Path(), names_a_path).content
        selected, keys = noted.selected, noted.keys
    else:
        keys = keys_found(plan)
        settings, selected = settings_found(plan, keys), present.selected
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
    named = _plugins_of(present)
    strange = {name for name, plugin in _plugins_of(grid).items() if plugin not in named.values()}
    earlier = Plan(grid, keys=keys)
    tasks = grid.tasks if noted else tasks_as_described(earlier)
    grid.runs = [r for r in grid.runs if r.task in tasks and not strange & {r.encoder, r.method}]
    return Plan(grid, keys=keys) if grid.runs else None


def _plugins_of(grid: Grid) -> dict[str, tuple[str, Path]]:
    entries = [*grid.study.encoders.items(), *grid.study.methods.items()]
    return {n: (p.import_path, p.folder.resolve()) for n, e in entries for p in plugins_of(e)}


def _finished_runs(plan: Plan) -> list[Run]:
    return [run for run, record in plan.records.items() if record.path.exists()]


def _keys_of(plan: Plan) -> dict[str, str]:
    return {each.slot: each.key for each in plan.artifacts if each.stage.is_tracked}


def _records_among(keys: Mapping[str, str]) -> int:
    """Count those that exist. A fold's slot is no folder, so it is not counted."""
    records = (slot for slot in keys if Path(slot).is_relative_to(stages.RECORD.folder))
    return sum(Path(slot, f"{keys[slot]}.npz").exists() for slot in records)


def _as_json(grid: Grid) -> dict[str, Any]:
    settings = {name: section for name, section in grid.settings.items() if name != "machine"}
    return dict(json.loads(json.dumps(settings, default=_as_text)))


def _as_text(value: object) -> str:
    """Write a value as text. Paths are relative, so that a clone finds its own files."""
    return f"./{Path(os.path.relpath(value)).as_posix()}" if isinstance(value, Path) else str(value)


def _file_of(grid: Grid) -> Path:
    return RESULTS / grid.study.name / FILE_NAME


def _private_file_of(grid: Grid) -> Path:
    return private_folder(grid.study.name) / FILE_NAME


def _read(grid: Grid) -> LastRun | None:
    """Read the note. One that is unreadable counts as absent, and the next run writes it again."""
    file = _file_of(grid)
    try:
        content = json.loads(file.read_bytes())
        require_known_format(file, FORMAT, content["format_version"], FORMAT_VERSION)
        return TypeAdapter(LastRun).validate_python([content[name] for name in LastRun._fields])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
