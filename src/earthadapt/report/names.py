"""The readable names of a study's methods, tasks, encoders and splits."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import pandas as pd

from earthadapt.evaluation.settings import NO_ENCODER, Run
from earthadapt.report.settings import ReportSettings
from earthadapt.tiles.settings import SEVERAL_REGIONS
from earthadapt.tiles.splits import (
    GEOGRAPHIC_TEST,
    RANDOM_TEST,
    SPATIAL_CV,
    TRAIN,
    TUNING,
    VAL,
)

# Each built-in method's name as a title, and within a sentence.
METHOD_NAMES = {
    "mean": ("Mean label", "the mean label"),
    "trees": ("Boosted trees", "boosted trees"),
    "forest": ("Forest ensemble", "the forest ensemble"),
    "ridge": ("Ridge regression", "ridge regression"),
    "lp": ("Linear probing", "linear probing"),
    "ft": ("Fine-tuning", "fine-tuning"),
    "jt": ("Joint training", "joint training"),
    "ttt": ("Test-time training, random batches", "test-time training with random batches"),
    "ttt_geo": (
        "Test-time training, geographic batches",
        "test-time training with geographic batches",
    ),
    "assimilate": ("Assimilation", "assimilation"),
    "ttt_input": ("Test-time training, input only", "test-time training on the input only"),
    "ttt_smooth": ("Test-time training, then smoothing", "test-time training with smoothing"),
    "tent": ("Tent", "Tent"),
    "fused": ("Fusion of trees and encoder", "the fusion of trees and encoder"),
}
SPLIT_NAMES = {
    TRAIN: "Training tiles",
    VAL: "Validation tiles",
    TUNING: "Tuning region",
    RANDOM_TEST: "Random test tiles",
}
METRIC_NAMES = {
    "r2": "R²",
    "map": "mAP",
    "accuracy": "Accuracy",
    "miou": "mIoU",
    "f1": "macro F1",
    "f1_micro": "micro F1",
}


class Line(NamedTuple):
    """A row or curve of the report: a method on one of the `encoder_groups`."""

    method: str
    encoder: str  # the first of the group


class Names:
    """Readable names: from `report.names`, or else built in, or else the identifier with spaces.

    `validation` is the study's kind of cross-validation in words, and `region` its held-out region.
    """

    def __init__(self, settings: ReportSettings, validation: str = "cross-validation") -> None:
        self.validation = validation
        self._settings = settings
        self._custom = {
            identifier: " ".join(name.split())
            for identifier, name in settings.options.names.items()
            if name.strip()
        }
        runs = (*settings.runs, *settings.missing)
        self._methods = _disambiguate({run.method: self._method_title(run.method) for run in runs})
        self._tasks = _disambiguate({task: self.readable(task) for task in settings.tasks})
        self._encoders = _disambiguate({name: self.readable(name) for name in settings.encoders})
        self.region = self.readable(settings.hold_out) or "the held-out region"
        held_out = f"{self.region} (held out)" if settings.hold_out else "Held-out region"
        if settings.hold_out == SEVERAL_REGIONS:
            self.region, held_out = f"the {SEVERAL_REGIONS}", SEVERAL_REGIONS.capitalize()
        self._groups = {group[0]: group for group in settings.encoder_groups}
        others = {name for group in settings.encoder_groups[1:] for name in group}
        self._in_other_groups = {run.method for run in runs if run.encoder in others}
        splits = SPLIT_NAMES | {SPATIAL_CV: validation.capitalize(), GEOGRAPHIC_TEST: held_out}
        self._splits = _disambiguate(splits | {s: self.readable(s) for s in settings.shifts})

    def readable(self, identifier: str) -> str:
        """Return the name of anything that has no built-in one, such as a modality."""
        return self._custom.get(identifier) or identifier.replace("_", " ")

    def task(self, task: str) -> str:
        return self._tasks.get(task) or self.readable(task)

    def tasks(self, tasks: Iterable[str]) -> str:
        return ", ".join(map(self.task, tasks))

    def encoder(self, encoder: str) -> str:
        return self._encoders.get(encoder, encoder)

    def method(self, method: str) -> str:
        return self._methods.get(method) or self._method_title(method)

    def _method_title(self, method: str) -> str:
        # A task may well be called "forest", and the custom name is then the task's.
        is_renamed = method in self._custom and method not in self._settings.tasks
        if method in METHOD_NAMES and not is_renamed:
            return METHOD_NAMES[method][0]
        return self.readable(method)

    def is_built_in(self, method: str) -> bool:
        """Return whether a method is shown under its built-in name."""
        return method in METHOD_NAMES and self.method(method) == METHOD_NAMES[method][0]

    def phrase(self, method: str) -> str:
        """Return a method's name as it stands within a sentence."""
        return METHOD_NAMES[method][1] if self.is_built_in(method) else self.method(method)

    def capitalised_phrase(self, method: str) -> str:
        """Return a method's name as it begins a sentence."""
        phrase = self.phrase(method)
        return phrase[0].upper() + phrase[1:] if self.is_built_in(method) else phrase

    def comparison(self, method: str, baseline: str) -> str:
        return f"{self.method(method)} over {self.phrase(baseline)}"

    def run(self, run: Run, in_a_sentence: bool = True) -> str:
        method = self.phrase(run.method) if in_a_sentence else self.method(run.method)
        return method if run.encoder == NO_ENCODER else f"{method} on {self.encoder(run.encoder)}"

    def group(self, encoder: str) -> str:
        """Return the name of the group of encoders that this one is the first of."""
        if encoder == NO_ENCODER:
            return "No network"
        first, *others = map(self.encoder, self._groups[encoder])
        return join_words([first, f"{len(others)} more"] if len(others) > 1 else [first, *others])

    def line(self, line: Line, in_a_sentence: bool = False) -> str:
        """Return a method's name. Its encoders are named, unless only the fullest group has it."""
        method = self.phrase(line.method) if in_a_sentence else self.method(line.method)
        is_plain = line.encoder == NO_ENCODER or line.method not in self._in_other_groups
        return method if is_plain else f"{method} on {self.group(line.encoder)}"

    def split(self, split: str) -> str:
        return self._splits.get(split) or self.readable(split)

    def on_split(self, split: str) -> str:
        """Return a test split's name with its preposition, such as "in Africa"."""
        phrases = {
            RANDOM_TEST: "on random test tiles",
            SPATIAL_CV: f"in {self.validation}",
            GEOGRAPHIC_TEST: f"in {self.region}",
        }
        return phrases.get(split) or f"under the shift “{self.split(split)}”"

    def gap(self, title: str) -> str:
        """Return the name of a `Gap`, whose title is a task or `task:shift`."""
        task, _, shift = title.partition(":")
        return f"{self.task(task)}: {self.split(shift)}" if shift else self.task(task)

    def apply_to(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return the table with names in its columns `task`, `method`, `encoder` and `split`."""
        namers = {
            "task": self.gap,
            "method": self.method,
            "encoder": self.encoder,
            "split": self.split,
        }
        return table.assign(**{c: table[c].map(namer) for c, namer in namers.items() if c in table})

    def identifiers(self, splits: Iterable[str]) -> dict[str, dict[str, str]]:
        """Return {kind: {name: identifier}} for the names that differ from their identifiers."""
        kinds = {
            "Methods": self._methods,
            "Tasks": self._tasks,
            "Encoders": {run.encoder: self.encoder(run.encoder) for run in self._settings.runs},
            "Test sets": {split: self.split(split) for split in splits},
        }
        differing = {
            kind: {name: identifier for identifier, name in names.items() if name != identifier}
            for kind, names in kinds.items()
        }
        return {kind: names for kind, names in differing.items() if names}


def _disambiguate(names: Mapping[str, str]) -> dict[str, str]:
    """Add the identifier to a name that is used twice, since tables would pool the two."""
    uses = Counter(names.values())
    return {key: name if uses[name] == 1 else f"{name} ({key})" for key, name in names.items()}


def join_words(items: Sequence[str], conjunction: str = "and") -> str:
    *first, last = items
    return f"{', '.join(first)} {conjunction} {last}" if first else last
