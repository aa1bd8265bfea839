"""The grid of a study: one run for each task, encoder, method, budget and seed that it selects.

`loading.load_grid` builds the grid, which validates the study, and `plan.Plan` takes it.
"""

from collections.abc import Mapping, Sequence
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from earthadapt.evaluation.settings import NO_ENCODER, Run
from earthadapt.methods.registry import FULL_BUDGET
from earthadapt.methods.settings import (
    AdaptationSettings,
    AssimilationSettings,
    SmoothingSettings,
    TentSettings,
)
from earthadapt.runtime.errors import FieldError, require_known
from earthadapt.runtime.settings import PluginSettings
from earthadapt.study.checks import check_shifts, check_task
from earthadapt.study.schema import Study

MAX_RUNS = 20_000
MAX_EXAMPLE_ENCODERS = 3


class Grid:
    """A validated study, and the `runs` of its selected `tasks`, `encoders` and `methods`.

    `settings` are the merged files, and `selected` holds the lists of names that they give. The
    baselines always run, and so does any method that a selected one starts from. `left_out` has a
    sentence for each method that has nothing to read in some task.
    """

    def __init__(
        self, settings: dict[str, Any], selected: dict[str, list[str]], file: Path
    ) -> None:
        self.settings, self.selected = settings, selected
        self.file = file
        self.study = study = Study.model_validate(settings)
        self.tasks = _select("tasks", study.tasks, selected)
        if "tasks" not in selected:
            self.tasks = [task for task in self.tasks if task not in study.test_only]
        self.encoders = _select("encoders", study.encoders, selected)
        chosen = _select("methods", study.methods, selected)
        entries = [study.methods[name] for name in chosen]
        chosen += [entry.starts_from for entry in entries if isinstance(entry, AdaptationSettings)]
        chosen += [unablated for name in chosen if (unablated := study.unablated_method(name))]
        self.methods = [name for name in study.methods if name in chosen or self.is_baseline(name)]
        if not self.tasks:
            raise FieldError("tasks", "the list is empty. Name at least one task.")
        self._check_size()
        for task in self.tasks:
            check_task(study, task, self.encoders, self.methods_of(task))
            check_shifts(study, task, self.encoders)
        reasons = {
            (task, encoder, method): self._reason_to_leave_out(task, encoder, method)
            for task in self.tasks
            for method in self.methods_of(task)
            for encoder in self.encoders_of(method)
        }
        self.left_out = list(dict.fromkeys(filter(None, reasons.values())))
        self.runs = [
            Run(task, encoder, method, budget, seed)
            for (task, encoder, method), reason in reasons.items()
            if not reason
            for budget, seed in product(self.budgets_of(method), self.seeds_of(method))
        ]
        if (note := self._note_on_budgets()) and all(self.is_baseline(r.method) for r in self.runs):
            raise FieldError("budgets", f"{note} Add a budget.")
        if not self.runs:
            raise FieldError("methods", self._note_on_tasks_and_seeds())
        self.few_shot_runs = self._select_few_shot_runs()

    def notes(self) -> list[str]:
        """Return messages about methods that do not run, or are not reported, as one may expect."""
        notes = self._note_on_budgets(), self._note_on_tasks_and_seeds(), self._note_on_ablations()
        return [note for note in notes if note] + self.left_out

    def is_baseline(self, method: str) -> bool:
        return self.study.kind_of(method).baseline

    def methods_of(self, task: str) -> list[str]:
        return [
            name
            for name in self.methods
            if (allowed := self.study.methods[name].tasks) is None or task in allowed
        ]

    def seeds_of(self, method: str) -> list[int]:
        settings = self.study.methods[method]
        allowed = settings.seeds or self.study.seeds
        return [seed for seed in self.study.seeds if seed in allowed][: settings.most_seeds]

    def encoders_of(self, method: str) -> list[str]:
        if self.is_baseline(method):
            return [NO_ENCODER]
        allowed = self.study.methods[method].encoders
        return [
            name
            for name in self.encoders
            if (allowed is None or name in allowed)
            and ((accepted := self.study.encoders[name].methods) is None or method in accepted)
        ]

    def budgets_of(self, method: str) -> list[int]:
        settings = self.study.methods[method]
        allowed = settings.budgets or self.study.kind_of(method).budgets or self.study.budgets
        return [budget for budget in self.study.budgets if budget in allowed]

    def starting_point(self, run: Run) -> Run | None:
        """Return the run whose checkpoint `run` predicts with: itself, another, or none."""
        settings = self.study.settings_of(run.method)
        if isinstance(settings, AdaptationSettings):
            return run._replace(method=settings.starts_from)
        return run if self.study.kind_of(run.method).train else None

    def drops_checkpoints_of(self, method: str) -> bool:
        """Whether `machine.checkpoints` has this method's checkpoints deleted once scored."""
        kind, policy = self.study.kind_of(method), self.study.machine.checkpoints
        drops = policy == "drop" or (policy == "keep_joint" and not kind.trains_decoder)
        return drops and bool(kind.train) and kind.stores_encoder

    @property
    def example_runs(self) -> list[Run]:
        """The runs whose reconstructions the report shows.

        Each task gets one run with a modality decoder for each of the first few encoders, and for
        each plug-in encoder.
        """
        chosen: dict[tuple[str, str], Run] = {}
        by_falling_budget = sorted(self.runs, key=lambda run: -run.budget)
        for run in filter(None, map(self.starting_point, by_falling_budget)):
            has_maps = any(m.per_pixel for m in self.study.source_of(run.task).modalities.values())
            if has_maps and self.study.kind_of(run.method).trains_decoder:
                chosen.setdefault((run.task, run.encoder), run)
        candidates = list(dict.fromkeys(encoder for _, encoder in chosen))
        if any(self.drops_checkpoints_of(run.method) for run in chosen.values()):
            # Otherwise a selection of encoders would train again, only for a picture.
            candidates = list(self.study.encoders)
        first = candidates[:MAX_EXAMPLE_ENCODERS]
        return [
            run
            for run in chosen.values()
            if run.encoder in first or isinstance(self.study.encoders[run.encoder], PluginSettings)
        ]

    def _select_few_shot_runs(self) -> list[Run]:
        """Return the runs that `local_labels` corrects, and note the tasks that it cannot serve."""
        study, settings = self.study, self.study.local_labels
        if not (settings and settings.counts):
            return []
        tasks = [task for task in self.tasks if not study.source_of(task).task_kind.per_pixel]
        tasks = [task for task in tasks if study.held_out_folds(task)]
        self.left_out += [
            f"local_labels leaves out {task}: it needs a held-out region, and one label a tile."
            for task in self.tasks
            if task not in tasks
        ]
        methods = settings.methods or [m for m in self.methods if study.methods[m].kind != "mean"]
        return [
            run
            for run in self.runs
            if run.task in tasks and run.method in methods
            if run.budget == max(self.budgets_of(run.method))
            if self.seeds_of(run.method).index(run.seed) < settings.seed_count(run)
        ]

    def _reason_to_leave_out(self, task: str, encoder: str, method: str) -> str:
        """Return why a method has nothing to read in this task, or an empty text."""
        study, settings = self.study, self.study.methods[method]
        if settings.needs_positions:
            for tested in study.with_test_tasks([task]):
                if not study.source_of(tested).has_positions():
                    return (
                        f"{method} is left out of {task}: it batches tiles by place, and those of "
                        f"{tested} have none."
                    )
        kind = study.source_of(task).task_kind
        if isinstance(settings, TentSettings) and kind.is_regression:
            return f"{method} is left out of {task}: it needs a task of classes."
        if isinstance(settings, SmoothingSettings) and (kind.per_pixel or not kind.has_one_class):
            return f"{method} is left out of {task}: it needs one class for each tile."
        if isinstance(settings, AssimilationSettings):
            layers = {m.name for m in study.source_of(task).expected_modalities() if not m.encodes}
            if layers <= {need.modality for need in study.encoders[encoder].needs()}:
                return (
                    f"{method} is left out of {task} on {encoder}: it adds the modalities that the "
                    "encoder does not read, and there are none."
                )
        return ""

    def _check_size(self) -> None:
        """Refuse a huge grid before its runs are listed. Each fold and candidate counts as one."""
        size = 0
        for task in self.tasks:
            fits = 1 + self.study.splits_of(task).fold_count
            for method in self.methods_of(task):
                axes = self.encoders_of(method), self.budgets_of(method), self.seeds_of(method)
                candidates = self.study.candidates[method]
                size += fits * prod(len(axis) for axis in axes) * max(1, len(candidates))
        if size > MAX_RUNS:
            message = f"the grid has {size:,} runs; the limit is {MAX_RUNS:,}. Split the study."
            raise FieldError("seeds", message)

    def _note_on_budgets(self) -> str:
        names = ", ".join(name for name in self.methods if not self.budgets_of(name))
        return names and (
            f"the budgets {list(self.study.budgets)} give no run of {names}. Joint training and "
            f"adaptation take {FULL_BUDGET} alone, unless their own `budgets` say otherwise."
        )

    def _note_on_tasks_and_seeds(self) -> str:
        with_task = {name for task in self.tasks for name in self.methods_of(task)}
        names = ", ".join(m for m in self.methods if m not in with_task or not self.seeds_of(m))
        return names and (
            f"there is no run of {names}, whose own `tasks` or `seeds` name none of the study's."
        )

    def _note_on_ablations(self) -> str:
        ablations = [m for m in self.methods if getattr(self.study.methods[m], "without", None)]
        names = ", ".join(name for name in ablations if not self.study.unablated_method(name))
        return names and (
            f"no method equals {names} but for `without`, so they are reported as methods of "
            "their own, and not in the leave-one-out figure."
        )


def _select(
    section: str, defined: Mapping[str, object], selected: Mapping[str, Sequence[str]]
) -> list[str]:
    """Return the selected names of a section, by default all, in the order of their definition."""
    names = selected.get(section, list(defined))
    require_known(section, section.removesuffix("s"), names, defined)
    return [name for name in defined if name in names]
