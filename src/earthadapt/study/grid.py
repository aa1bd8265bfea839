"""The runs that a study asks for."""

from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from earthadapt.evaluation.settings import NO_ENCODER, Run
from earthadapt.methods.registry import FULL_BUDGET, method_kind
from earthadapt.methods.settings import AdaptationSettings, TttSettings
from earthadapt.runtime.errors import FieldError, unknown_name
from earthadapt.runtime.settings import PluginSettings
from earthadapt.study.checks import check_shifts, check_task
from earthadapt.study.schema import Study

MOST_RUNS = 20_000
MOST_EXAMPLE_ENCODERS = 3


class Grid:
    """A study, narrowed to the selected tasks, encoders and methods.

    The baselines always run, and so does any method that a selected one starts from.
    """

    def __init__(
        self, settings: dict[str, Any], selected: dict[str, list[str]], file: Path
    ) -> None:
        self.settings, self.selected, self.file = settings, selected, file
        self.study = study = Study.model_validate(settings)
        self.tasks = _select("tasks", study.tasks, selected)
        if "tasks" not in selected:
            self.tasks = [task for task in self.tasks if task not in study.test_only]
        self.encoders = _select("encoders", study.encoders, selected)
        chosen = _select("methods", study.methods, selected)
        entries = [study.methods[name] for name in chosen]
        chosen += [each.starts_from for each in entries if isinstance(each, AdaptationSettings)]
        chosen += [whole for name in chosen if (whole := study.with_every_modality(name))]
        self.methods = [name for name in study.methods if name in chosen or self.is_baseline(name)]
        if not self.tasks:
            raise FieldError("tasks", "the list is empty. Name at least one task.")
        self._check_size()
        for task in self.tasks:
            check_task(study, task, self.encoders, self.methods_of(task))
            check_shifts(study, task, self.encoders)
        self.runs = [
            Run(task, encoder, method, budget, seed)
            for task in self.tasks
            for method in self.methods_of(task)
            for encoder in self.encoders_of(method)
            for budget, seed in product(self.budgets_of(method), self.seeds_of(method))
        ]
        self.idle_methods = [name for name in self.methods if not self.budgets_of(name)]
        busy = {run.method for run in self.runs}
        if self.idle_methods and all(map(self.is_baseline, busy)):
            raise FieldError("budgets", self.idle_note() + " Add a budget.")
        self._narrowed_away = [
            name
            for name in self.methods
            if not self.seeds_of(name) or all(name not in self.methods_of(t) for t in self.tasks)
        ]
        if not self.runs:
            raise FieldError("methods", self._narrowed_note())

    def notes(self) -> list[str]:
        alone = [
            name
            for name in self.methods
            if isinstance(method := self.study.methods[name], TttSettings)
            and method.without
            and not self.study.with_every_modality(name)
        ]
        on_ablations = (
            f"no method equals {', '.join(alone)} but for `without`, so they are reported as "
            "methods of their own, and not in the leave-one-out figure."
        )
        notes = {
            self.idle_note(): self.idle_methods,
            self._narrowed_note(): self._narrowed_away,
            on_ablations: alone,
        }
        return [note for note, methods in notes.items() if methods]

    def _narrowed_note(self) -> str:
        return (
            f"there is no run of {', '.join(self._narrowed_away)}, whose own `tasks` or `seeds` "
            "name none of the study's."
        )

    def idle_note(self) -> str:
        return (
            f"the budgets {list(self.study.budgets)} give no run of "
            f"{', '.join(self.idle_methods)}. Joint training and adaptation take {FULL_BUDGET} "
            "alone, unless their own `budgets` say otherwise."
        )

    def is_baseline(self, method: str) -> bool:
        return method_kind(self.study.methods[method].kind).baseline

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
            and ((taken := self.study.encoders[name].methods) is None or method in taken)
        ]

    def budgets_of(self, method: str) -> list[int]:
        settings = self.study.methods[method]
        allowed = settings.budgets or method_kind(settings.kind).budgets or self.study.budgets
        return [budget for budget in self.study.budgets if budget in allowed]

    def starting_point(self, run: Run) -> Run | None:
        """The run whose checkpoint `run` predicts with; baselines have none."""
        settings = self.study.methods[run.method]
        if isinstance(settings, AdaptationSettings):
            return run._replace(method=settings.starts_from)
        return run if method_kind(settings.kind).train else None

    def drops_checkpoints_of(self, method: str) -> bool:
        kind, policy = method_kind(self.study.methods[method].kind), self.study.machine.checkpoints
        dropped = policy == "drop" or (policy == "keep_joint" and not kind.trains_decoder)
        return dropped and bool(kind.train) and kind.stores_encoder

    @property
    def example_runs(self) -> list[Run]:
        """A run with a modality decoder for each task: of the first few encoders, and plug-ins."""
        chosen: dict[tuple[str, str], Run] = {}
        by_falling_budget = sorted(self.runs, key=lambda run: -run.budget)
        for run in filter(None, map(self.starting_point, by_falling_budget)):
            has_maps = any(m.per_pixel for m in self.study.source_of(run.task).modalities.values())
            if has_maps and method_kind(self.study.methods[run.method].kind).trains_decoder:
                chosen.setdefault((run.task, run.encoder), run)
        candidates = list(dict.fromkeys(encoder for _, encoder in chosen))
        if any(self.drops_checkpoints_of(run.method) for run in chosen.values()):
            candidates = list(self.study.encoders)  # or a slice would train again for a picture
        first = candidates[:MOST_EXAMPLE_ENCODERS]
        return [
            run
            for run in chosen.values()
            if run.encoder in first or isinstance(self.study.encoders[run.encoder], PluginSettings)
        ]

    def _check_size(self) -> None:
        runs_a_task = {
            name: len(self.budgets_of(name))
            * len(self.encoders_of(name))
            * len(self.seeds_of(name))
            for name in self.methods
        }
        size = sum(
            (1 + (self.study.splits_of(task).folds or 0)) * runs_a_task[method]
            for task in self.tasks
            for method in self.methods_of(task)
        )
        if size > MOST_RUNS:
            raise FieldError(
                "seeds", f"the grid has {size:,} runs; the limit is {MOST_RUNS:,}. Split the study."
            )


def _select(
    section: str, defined: Mapping[str, object], selected: Mapping[str, Sequence[str]]
) -> list[str]:
    names = selected.get(section, list(defined))
    for name in names:
        if name not in defined:
            raise FieldError(section, unknown_name(section.removesuffix("s"), name, defined))
    return [name for name in defined if name in names]
