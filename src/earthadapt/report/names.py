"""Readable names for a study's methods, tasks, encoders and splits."""

from collections import Counter
from collections.abc import Iterable, Mapping

import pandas as pd

from earthadapt.evaluation.runs import NO_ENCODER, Run
from earthadapt.report.settings import ReportSettings
from earthadapt.tiles.splits import GEOGRAPHIC_TEST, RANDOM_TEST, SPATIAL_CV, TRAIN, TUNING, VAL

# Each as a title, and within a sentence.
METHODS = {
    "mean": ("Mean label", "the mean label"),
    "trees": ("Boosted trees", "boosted trees"),
    "forest": ("Forest ensemble", "the forest ensemble"),
    "lp": ("Linear probing", "linear probing"),
    "ft": ("Fine-tuning", "fine-tuning"),
    "jt": ("Joint training", "joint training"),
    "ttt": ("Test-time training, random batches", "test-time training with random batches"),
    "ttt_geo": (
        "Test-time training, geographic batches",
        "test-time training with geographic batches",
    ),
    "assimilate": ("Assimilation (ours)", "assimilation"),
    "ttt_fast": ("Fast test-time training", "fast test-time training"),
    "ttt_tuned": ("Test-time training, tuned step size", "test-time training with a tuned step"),
    "ttt_input": ("Test-time training, input only", "test-time training on the input only"),
    "align": ("Feature alignment", "feature alignment"),
    "fused": ("Fusion of trees and encoder", "the fusion of trees and encoder"),
}
SPLITS = {
    TRAIN: "Training tiles",
    VAL: "Validation tiles",
    TUNING: "Tuning region",
    RANDOM_TEST: "Random test tiles",
}


class Names:
    """The name in `report.names`, or else a built-in one, or else the identifier with spaces."""

    def __init__(self, settings: ReportSettings, validation: str = "cross-validation") -> None:
        self.validation = validation  # in words, which say what kind it is
        self._settings = settings
        self._given = {
            identifier: " ".join(name.split())
            for identifier, name in settings.options.names.items()
            if name.strip()
        }
        methods = dict.fromkeys(run.method for run in (*settings.runs, *settings.missing))
        self._methods = _distinct({each: self._method_title(each) for each in methods})
        self._tasks = self._distinct_names(settings.tasks)
        self._encoders = self._distinct_names(settings.encoders)
        self.region = self.of(settings.hold_out) or "the held-out region"
        held_out = f"{self.region} (held out)" if settings.hold_out else "Held-out region"
        shifts = {shift: self.of(shift) for shift in settings.shifts}
        self._splits = _distinct(
            SPLITS | {SPATIAL_CV: validation.capitalize(), GEOGRAPHIC_TEST: held_out} | shifts
        )

    def of(self, identifier: str) -> str:
        """Return the name of anything that has no built-in one, such as a modality."""
        return self._given.get(identifier) or identifier.replace("_", " ")

    def task(self, task: str) -> str:
        return self._tasks.get(task) or self.of(task)

    def tasks(self, tasks: Iterable[str]) -> str:
        return ", ".join(map(self.task, tasks))

    def encoder(self, encoder: str) -> str:
        return self._encoders.get(encoder, encoder)

    def method(self, method: str) -> str:
        return self._methods.get(method) or self._method_title(method)

    def is_built_in(self, method: str) -> bool:
        return method in METHODS and self.method(method) == METHODS[method][0]

    def phrase(self, method: str) -> str:
        """Return a method's name as it stands within a sentence."""
        return METHODS[method][1] if self.is_built_in(method) else self.method(method)

    def opening(self, method: str) -> str:
        """Return a method's name as it begins a sentence."""
        phrase = self.phrase(method)
        return phrase[0].upper() + phrase[1:] if self.is_built_in(method) else phrase

    def comparison(self, method: str, baseline: str) -> str:
        return f"{self.method(method)} over {self.phrase(baseline)}"

    def run(self, run: Run, in_a_sentence: bool = True) -> str:
        method = self.phrase(run.method) if in_a_sentence else self.method(run.method)
        return method if run.encoder == NO_ENCODER else f"{method} on {self.encoder(run.encoder)}"

    def split(self, split: str) -> str:
        return self._splits.get(split) or self.of(split)

    def place(self, split: str) -> str:
        """Return a test split with its preposition, such as "in Africa"."""
        places = {
            RANDOM_TEST: "on random test tiles",
            SPATIAL_CV: f"in {self.validation}",
            GEOGRAPHIC_TEST: f"in {self.region}",
        }
        return places.get(split) or f"under the shift “{self.split(split)}”"

    def gap(self, title: str) -> str:
        """Return the name of a gap, whose title is a task or `task:shift`."""
        task, _, shift = title.partition(":")
        return f"{self.task(task)}: {self.split(shift)}" if shift else self.task(task)

    def within(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return the table with names in its columns `task`, `method`, `encoder` and `split`."""
        naming = {
            "task": self.gap,
            "method": self.method,
            "encoder": self.encoder,
            "split": self.split,
        }
        return table.assign(**{c: table[c].map(name) for c, name in naming.items() if c in table})

    def key(self, splits: Iterable[str]) -> dict[str, dict[str, str]]:
        """Return by kind the identifier of each name in the report that differs from it."""
        encoders = dict.fromkeys(run.encoder for run in self._settings.runs)
        kinds = {
            "Methods": self._methods,
            "Tasks": self._tasks,
            "Encoders": {encoder: self.encoder(encoder) for encoder in encoders},
            "Test sets": {split: self.split(split) for split in splits},
        }
        differing = {
            kind: {name: identifier for identifier, name in names.items() if name != identifier}
            for kind, names in kinds.items()
        }
        return {kind: names for kind, names in differing.items() if names}

    def _method_title(self, method: str) -> str:
        # A task may well be called "forest", and the name that is given is then the task's.
        is_renamed = method in self._given and method not in self._settings.tasks
        return METHODS[method][0] if method in METHODS and not is_renamed else self.of(method)

    def _distinct_names(self, identifiers: Iterable[str]) -> dict[str, str]:
        return _distinct({identifier: self.of(identifier) for identifier in identifiers})


def _distinct(names: Mapping[str, str]) -> dict[str, str]:
    """Add the identifier to a name that is used twice, since tables would pool the two."""
    uses = Counter(names.values())
    return {each: name if uses[name] == 1 else f"{name} ({each})" for each, name in names.items()}
