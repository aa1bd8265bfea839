"""The kinds of task. Code looks up a kind's properties here, and never compares its name."""

from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator

from earthadapt.runtime.errors import unknown_name_message


class TaskKind(NamedTuple):
    """What a task's label is, whether each pixel has one, and how predictions are scored."""

    label: Literal["a number", "one class", "several classes"]
    per_pixel: bool
    metrics: tuple[str, ...]  # higher is better; the main one comes first
    errors: tuple[str, ...] = ()  # lower is better

    @property
    def is_regression(self) -> bool:
        return self.label == "a number"

    @property
    def has_one_class(self) -> bool:
        return self.label == "one class"

    @property
    def has_several_classes(self) -> bool:
        return self.label == "several classes"

    @property
    def is_class_map(self) -> bool:
        return self.has_one_class and self.per_pixel

    @property
    def link(self) -> str:
        """The name of the function from a head's outputs to its predictions."""
        return "identity" if self.is_regression else "softmax" if self.has_one_class else "sigmoid"

    @property
    def main_metric(self) -> str:
        return self.metrics[0]


TASK_KINDS = {
    "tile_regression": TaskKind("a number", False, ("r2",), ("rmse",)),
    "pixel_regression": TaskKind("a number", True, ("r2",), ("rmse",)),
    "multilabel": TaskKind("several classes", False, ("map", "f1", "f1_micro")),
    "single_label": TaskKind("one class", False, ("accuracy", "f1")),
    "segmentation": TaskKind("one class", True, ("miou", "accuracy", "f1")),
}


def _check_name(name: str) -> str:
    if name not in TASK_KINDS:
        raise ValueError(unknown_name_message("kind of task", name, TASK_KINDS))
    return name


TaskKindName = Annotated[str, AfterValidator(_check_name)]
