"""The settings of a study's comparisons and example tiles, and the types that name its runs.

`study` builds these while it plans, so this module imports nothing slow.
"""

from collections.abc import Collection, Mapping
from math import inf
from typing import Annotated, Any, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, model_validator

from earthadapt.methods.registry import FULL_BUDGET
from earthadapt.runtime.errors import FieldError
from earthadapt.runtime.settings import Names, Settings, as_list

NO_ENCODER = "none"
# These begin the roles of a sweep's records, and of few-shot scores, among a job's inputs.
VALIDATION_ROLE, FEW_SHOT_ROLE = "validation", "few-shot"


class Run(NamedTuple):
    """One cell of a study's grid. `budget` is a percentage of the training tiles."""

    task: str
    encoder: str
    method: str
    budget: int
    seed: int

    @property
    def slot(self) -> str:
        """The run's path among the records, without its key."""
        return f"{self.task}/{self.encoder}/{self.method}/budget{self.budget}-seed{self.seed}"

    @classmethod
    def from_slot(cls, slot: str) -> Self:
        task, encoder, method, numbers = slot.split("/")
        budget, seed = numbers.removeprefix("budget").split("-seed")
        return cls(task, encoder, method, int(budget), int(seed))


SCORE_COLUMNS = [*Run._fields, "split", "metric", "value"]


def paired_runs(
    runs: Collection[Run], task: str, method: str, baseline: str
) -> list[tuple[Run, Run]]:
    """Pair each full-budget run of `method` with `baseline`'s of the same encoder and seed."""
    pairs = []
    for run in runs:
        if (run.task, run.method, run.budget) == (task, method, FULL_BUDGET):
            partners = (run._replace(method=baseline, encoder=e) for e in (run.encoder, NO_ENCODER))
            if partner := next((other for other in partners if other in runs), None):
                pairs.append((run, partner))
    return pairs


class Comparison(Settings):
    """A family of tests, whose p-values Holm's method corrects together."""

    methods: Annotated[tuple[str, ...], Field(min_length=1)]
    """The methods to test. Each is compared with `baseline`, on the task's main metric at budget
    100."""
    baseline: str
    """The method that they should beat."""

    @model_validator(mode="after")
    def _check_methods_differ(self) -> Self:
        if len({*self.methods, self.baseline}) <= len(self.methods):
            raise FieldError("methods", "name each method once, and not the baseline.")
        return self


class Bootstrap(Settings):
    """The intervals of scores and gains, which resample square blocks of test tiles and seeds."""

    block_degrees: Annotated[float, Field(ge=1e-6, le=180)] = 10
    """The side of a block, in degrees. Under spatial cross-validation, the folds' own blocks are
    used. Tiles in fewer than 5 blocks get no interval, and the report then names a side that gives
    one."""
    resamples: Annotated[int, Field(ge=100, le=100_000)] = 1000
    """How often the blocks are resampled."""
    seed: Annotated[int, Field(ge=0)] = 0
    """The seed of the resampling."""


class LocalLabels(Settings):
    """The measurement of what a few labels of each held-out region give. A list, as in
    `local_labels: [10, 30, 100]`, stands for `counts`."""

    counts: Annotated[
        tuple[Annotated[int, Field(ge=3, le=2000)], ...],
        AfterValidator(lambda counts: tuple(sorted(set(counts)))),
        BeforeValidator(as_list),
    ]
    """The numbers of labels to try in each region, each at most half of its tiles. An empty list
    turns the measurement off."""
    draws: Annotated[int, Field(ge=2, le=1000)] = 10
    """How often the labels are drawn, for each seed."""
    methods: Names | None = None
    """The methods to correct; by default all but `mean`. Each takes its largest budget."""
    most_seeds: PositiveInt | None = None
    """Limit it to the first so many of a network's seeds. A baseline takes only its first, since
    its control is fitted again for every draw."""

    def seed_count(self, run: Run) -> float:
        return 1 if run.encoder == NO_ENCODER else self.most_seeds or inf

    @model_validator(mode="before")
    @classmethod
    def _read_counts(cls, entry: Any) -> Any:
        return entry if isinstance(entry, Mapping) else {"counts": entry}


class Examples(Settings):
    """The figure of example tiles and their reconstructions."""

    modalities: tuple[str, ...] = ()
    """The per-pixel modalities to draw; by default the first three. A label that is a map is drawn
    with its prediction by default, or if this names `label`."""
    bands: dict[str, Annotated[Names, Field(min_length=1, max_length=3)]] = {}
    """By modality, one to three bands to draw; by default its first three."""
    tiles_per_split: Annotated[int, Field(ge=1, le=8)] = 4
    """How many tiles to draw from each test split."""

    @property
    def draws_label(self) -> bool:
        return not self.modalities or "label" in self.modalities


class Roles(NamedTuple):
    """The parts that a study's encoders and methods play in the paper's claims."""

    pretraining: dict[str, str]  # by encoder: none, unimodal or multimodal
    fine_tuning: str  # empty if the study has no such method
    trained: list[str]
    adapting: dict[str, str]  # from each method of TTT-MMR to the one that it starts from
    geographic: dict[str, str]  # from each with geographic batches to its random counterpart


class Gap(NamedTuple):
    """A task's test set in distribution, and one under a shift."""

    shift: str  # the kind
    title: str  # the task, with the shift's name if the task has several of this kind
    task: str
    inside: str  # the test set in distribution
    outside: str  # the shifted one
    metric: str
