"""The report's settings.

`ReportOptions` is the `report` section of a study file. `ReportSettings` is all that the report's
job knows of the study. `study.plan` builds it, and it decides which figures and tables there are.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, Field

from earthadapt.evaluation.settings import NO_ENCODER, Bootstrap, Gap, Run
from earthadapt.methods.registry import FULL_BUDGET
from earthadapt.methods.settings import Seeds
from earthadapt.runtime.settings import Names, OptionalFile, Settings

RANKED_METHOD = "ft"
ALL_TASKS = "all"
TEST_SPLITS = ("random_test", "geographic_test", "spatial_cv")
MIN_COMPARED_ENCODERS = 3  # with fewer, a figure or table that compares them says nothing


def _check_rising(edges: tuple[float, ...]) -> tuple[float, ...]:
    if any(low >= high for low, high in pairwise(edges)):
        raise ValueError("each edge must be above the one before.")
    return edges


Edges = Annotated[tuple[float, ...], Field(min_length=1), AfterValidator(_check_rising)]


class ReportOptions(Settings):
    """What the report draws, and how."""

    label_bins: dict[str, dict[str, Edges]] = {}
    """By task and then by test split, the rising edges of the label bins in the figures `residuals`
    and `residual_boxes`. A pixel task's residuals are stored in bins whose width is a power of ten,
    2 to 20 to a standard deviation, so use round edges."""
    residual_seeds: Seeds | None = None
    """The seeds that `residuals` and `residual_boxes` pool; by default all."""
    published_ranking: dict[str, dict[str, tuple[str, ...]]] = {}
    """By test split and then by task (or `all`), a published order of the encoders from best to
    worst. The table `encoder_ranking` compares the study's order with it."""
    group_by: str | None = None
    """A categorical modality, such as `biome`. The report then gives the scores in each of its
    classes."""
    development: Names = ()
    """The regions whose scores you looked at while choosing settings, from `splits.hold_out` or
    `points.regions`. The report marks them, and scores them apart from the others."""
    published_scores: OptionalFile = None
    """A CSV file of up to 10 MB, with the columns `task,encoder,method,split,value` and optionally
    `budget`. The study's scores are drawn against these."""
    authors_reconstruction: bool = False
    """Score reconstruction as the paper's authors do, with a table for each task and method. They
    average R² over the channels of location and month, and count a class that is only predicted as
    0. Turning it on scores those runs again."""
    residual_boxes: bool = False
    """Draw the figure `residual_boxes`. For a pixel task, the runs of `jt` and of adaptation are
    then scored again, to count their residuals in steps of a tenth of a stored bin."""
    ties_by_name: bool = False
    """Order encoders of equal mean rank by name, and not by mean score."""
    share_plots: Annotated[bool, Field(exclude=True)] = False
    """Let git track the files that give the positions or values of your own plots, and let
    `earthadapt publish` take their study."""
    names: dict[str, Annotated[str, Field(min_length=1, max_length=60)]] = {}
    """What the report calls a task, encoder, method, shift or modality, by its identifier."""


class Ablation(NamedTuple):
    """A method that leaves the modalities `without` out of its reconstruction loss."""

    whole: str  # the same method with every modality
    without: str


@dataclass(frozen=True)
class ReportSettings:
    """The study as its report sees it. All fields enter the report's key."""

    study: str
    description: str
    hold_out: str  # empty if there is none
    with_regions: list[str]  # the tasks whose regions are each held out in turn
    has_every_task: bool  # whether all the tasks that the study defines are reported
    left_out: list[str]  # sentences on the methods that have nothing to read
    tasks: dict[str, str]  # with their descriptions
    credits: list[tuple[str, str]]
    # Each encoder's `twin_of`. It has all that the study defines, so that an encoder keeps its
    # colour in a slice of the grid.
    encoders: dict[str, str | None]
    kinds: dict[str, str]  # each method's kind
    changes: dict[str, str]  # each method's settings that are not at their defaults, in words
    trained: list[str]  # the methods that train a network
    starting_points: dict[str, str]  # for each adaptation method, the method whose model it adapts
    ablations: dict[str, Ablation]
    step_choosers: list[str]  # the methods that choose their number of adaptation steps
    sweeps: dict[str, dict[str, dict[str, Any]]]  # by method, each candidate's swept values
    runs: list[Run]  # those that are reported
    few_shot_runs: list[Run]  # those that were corrected by local labels
    missing: list[Run]  # those of the grid that have not finished
    example_runs: list[Run]
    summarised: list[str]  # the tasks that have a `Summary`
    with_ledger: list[str]  # the tasks that have a ledger of dropped points
    with_intervals: list[str]  # the tasks that have conformal intervals
    bounds: dict[str, tuple[float, float] | None]  # of each task's label, as the study states them
    with_classes: list[str]  # the tasks with one class for each tile
    bootstrap: Bootstrap
    options: ReportOptions
    has_tests: bool
    order: list[str]  # of encoders and tasks; for the key, which ignores the order of a mapping
    has_published_scores: bool
    published_tiles: dict[str, int | None]  # how many the paper has, by task of its release
    gaps: list[Gap]
    shifts: dict[str, str]  # those that the study names, with their descriptions
    own_tasks: list[str]  # whose labels are from the user's file
    mapped: list[str]  # those of them that `predict` has made a map of
    unplaced: list[str]  # the tasks without positions
    with_folds: list[str]  # the tasks under cross-validation
    with_whole_validation: list[str]  # the tasks whose networks get all validation tiles

    @property
    def is_a_benchmark(self) -> bool:
        return len(self.own_tasks) < len(self.tasks)

    @property
    def ranks_methods(self) -> bool:
        """Whether ranks would add anything to the table `methods` of the user's own tasks."""
        return self.is_a_benchmark or len({r.encoder for r in self.runs} - {NO_ENCODER}) > 1

    @property
    def compares_encoders(self) -> bool:
        return count_encoders(self.runs) >= MIN_COMPARED_ENCODERS

    @property
    def has_budgets(self) -> bool:
        return len({run.budget for run in self.runs}) > 1

    @property
    def encoder_groups(self) -> list[list[str]]:
        """The encoders that have the same runs at the largest budget. The fullest group is first.

        A mean over encoders stays within a group, so that it compares methods and not encoders.
        """
        top = max(run.budget for run in self.runs)
        cells: dict[str, set] = {name: set() for name in self.encoders}
        for run in (*self.runs, *self.missing):
            if run.budget == top and run.encoder in cells and run.method not in self.ablations:
                cells[run.encoder].add((run.task, run.method, run.seed))
        groups = defaultdict(list)
        for name in dict.fromkeys(run.encoder for run in self.runs if run.encoder in cells):
            groups[frozenset(cells[name])].append(name)
        return [groups[key] for key in sorted(groups, key=len, reverse=True)]

    @property
    def region_subjects(self) -> list[tuple[str, ...]]:
        """The tasks with regions, as subjects of a report item. A lone task is not named."""
        return [(task,) if len(self.tasks) > 1 else () for task in self.with_regions]

    def of_kind(self, *kinds: str) -> list[Run]:
        return [run for run in self.runs if self.kinds[run.method] in kinds]

    def own_tasks_with(self, classes: bool) -> list[tuple[str]]:
        """Return the user's tasks with classes, or those without, as subjects of a report item."""
        return [(task,) for task in self.own_tasks if (task in self.with_classes) == classes]

    @property
    def adapted_pairs(self) -> list[tuple[Run, Run]]:
        """Runs that adapt with every modality, each with the run that it starts from."""
        starts = {m: start for m, start in self.starting_points.items() if m not in self.ablations}
        return self._pairs(lambda run: run._replace(method=starts.get(run.method, "")))

    @property
    def ablated_pairs(self) -> list[tuple[Run, Run]]:
        """Runs that leave a modality out, each with the run that has every modality."""
        full = {name: ablation.whole for name, ablation in self.ablations.items()}
        return self._pairs(lambda run: run._replace(method=full.get(run.method, "")))

    def twin_pairs(self, method: str) -> list[tuple[Run, Run]]:
        """Return a method's runs whose encoder has a `twin_of`, each with that encoder's run."""
        pairs = self._pairs(lambda run: run._replace(encoder=self.encoders.get(run.encoder) or ""))
        return [pair for pair in pairs if pair[0].method == method]

    @property
    def runs_with_gaps(self) -> list[Run]:
        """The runs that robustness.csv is computed from."""
        tasks = {gap.task for gap in self.gaps}
        return [run for run in self.runs if run.task in tasks and run.budget == FULL_BUDGET]

    @property
    def methods_with_budgets(self) -> list[str]:
        """The trained methods that have several budgets."""
        budgets = Counter(method for method, _ in {(run.method, run.budget) for run in self.runs})
        return [method for method in self.trained if budgets[method] > 1]

    def _pairs(self, partner_of: Callable[[Run], Run]) -> list[tuple[Run, Run]]:
        present = set(self.runs)
        return [(run, partner) for run in self.runs if (partner := partner_of(run)) in present]


def count_encoders(runs: Iterable[Run]) -> int:
    """Return the largest number of encoders that any one method has among `runs`."""
    pairs = {(run.method, run.encoder) for run in runs}
    return max(Counter(method for method, _ in pairs).values(), default=0)
