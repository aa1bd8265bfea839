"""The runs that a study asks for."""

from collections.abc import Collection, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

from earthadapt.runtime.errors import unknown_name
from earthadapt.study.base import FieldError
from earthadapt.study.registry import FULL_BUDGET, METHOD_KINDS, NO_ENCODER
from earthadapt.study.run_settings import AdaptationSettings
from earthadapt.study.schema import Study

MOST_RUNS = 20_000


class Run(NamedTuple):
    task: str
    encoder: str
    method: str
    budget: int
    seed: int

    @property
    def slot(self) -> str:
        return f"{self.task}/{self.encoder}/{self.method}/budget{self.budget}-seed{self.seed}"


def paired_runs(
    runs: Collection[Run], task: str, method: str, baseline: str
) -> list[tuple[Run, Run]]:
    """Runs of `method` at the full budget, each with `baseline`'s of the same encoder and seed."""
    pairs = []
    for run in runs:
        if (run.task, run.method, run.budget) == (task, method, FULL_BUDGET):
            partners = (run._replace(method=baseline, encoder=e) for e in (run.encoder, NO_ENCODER))
            if partner := next((each for each in partners if each in runs), None):
                pairs.append((run, partner))
    return pairs


class Grid:
    """A study, narrowed to the selected tasks, encoders and methods.

    The baselines always run, and so does any method that a selected one starts from.
    """

    def __init__(self, study: Study, selected: Mapping[str, Sequence[str]], file: Path) -> None:
        self.study, self.file = study, file
        self.tasks = _select("tasks", study.tasks, selected)
        self.encoders = _select("encoders", study.encoders, selected)
        chosen = _select("methods", study.methods, selected)
        entries = [study.methods[name] for name in chosen]
        chosen += [each.starts_from for each in entries if isinstance(each, AdaptationSettings)]
        self.methods = [name for name in study.methods if name in chosen or self.is_baseline(name)]
        if not self.tasks:
            raise FieldError("tasks", "the list is empty. Name at least one task.")
        self._check_size()
        for task in self.tasks:
            self._check_modalities(task)
        self.runs = [
            Run(task, encoder, method, budget, seed)
            for task, method in product(self.tasks, self.methods)
            for encoder in ([NO_ENCODER] if self.is_baseline(method) else self.encoders)
            for budget, seed in product(self.budgets_of(method), study.seeds)
        ]
        self.idle_methods = [name for name in self.methods if not self.budgets_of(name)]
        busy = {run.method for run in self.runs}
        if self.idle_methods and all(map(self.is_baseline, busy)):
            raise FieldError("budgets", self.idle_note() + " Add a budget.")

    def idle_note(self) -> str:
        return (
            f"the budgets {list(self.study.budgets)} give no run of "
            f"{', '.join(self.idle_methods)}. Joint training and adaptation take {FULL_BUDGET} "
            "alone, unless their own `budgets` say otherwise."
        )

    def is_baseline(self, method: str) -> bool:
        return METHOD_KINDS[self.study.methods[method].kind].baseline

    def budgets_of(self, method: str) -> list[int]:
        settings = self.study.methods[method]
        allowed = settings.budgets or METHOD_KINDS[settings.kind].budgets or self.study.budgets
        return [budget for budget in self.study.budgets if budget in allowed]

    def starting_point(self, run: Run) -> Run | None:
        """The run whose checkpoint `run` predicts with; baselines have none."""
        settings = self.study.methods[run.method]
        if isinstance(settings, AdaptationSettings):
            return run._replace(method=settings.starts_from)
        return run if METHOD_KINDS[settings.kind].train else None

    def _check_size(self) -> None:
        per_task_and_seed = sum(
            len(self.budgets_of(method)) * (1 if self.is_baseline(method) else len(self.encoders))
            for method in self.methods
        )
        size = per_task_and_seed * len(self.tasks) * len(self.study.seeds)
        if size > MOST_RUNS:
            raise FieldError(
                "seeds", f"the grid has {size:,} runs; the limit is {MOST_RUNS:,}. Split the study."
            )

    def _check_modalities(self, task: str) -> None:
        layers = self.study.source_of(task).modalities
        images = [name for name, layer in layers.items() if layer.per_pixel and not layer.classes]
        for name in self.encoders:
            encoder = self.study.encoders[name]
            if encoder.input not in images:
                message = unknown_name("continuous per-pixel modality", encoder.input, images)
                raise FieldError(f"encoders.{name}.input", message)
            bands = layers[encoder.input].bands or (encoder.input,)
            for band in set(encoder.bands) - set(bands):
                raise FieldError(f"encoders.{name}.bands", unknown_name("band", band, bands))
        maps = [name for name, layer in layers.items() if layer.per_pixel]
        for name in set(self.study.examples.modalities) - set(maps):
            raise FieldError("examples.modalities", unknown_name("per-pixel modality", name, maps))


def _select(
    section: str, defined: Mapping[str, object], selected: Mapping[str, Sequence[str]]
) -> list[str]:
    names = selected.get(section, list(defined))
    for name in names:
        if name not in defined:
            raise FieldError(section, unknown_name(section.removesuffix("s"), name, defined))
    return [name for name in defined if name in names]
