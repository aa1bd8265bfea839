"""Settings of published data sets that come as chips with labels."""

from typing import Literal

from earthadapt.study.artifact import Artifact
from earthadapt.study.base import Caption, Settings
from earthadapt.study.data_settings import TaskKind
from earthadapt.study.release import ReleasedModality
from earthadapt.study.run_settings import TrainingChanges


class DatasetSource(Settings):
    kind: Literal["dataset"]
    name: str
    tile_size: int

    @property
    def modalities(self) -> dict[str, ReleasedModality]:
        raise NotImplementedError


class DatasetTask(Settings):
    source: str
    description: Caption = ""
    training: TrainingChanges = {}

    @property
    def kind(self) -> TaskKind:
        raise NotImplementedError

    @property
    def class_names(self) -> tuple[str, ...]:
        raise NotImplementedError

    @property
    def stored_splits(self) -> tuple[str, ...]:
        raise NotImplementedError

    @property
    def credit(self) -> str:
        raise NotImplementedError


def dataset_task(entry: object, source: DatasetSource) -> DatasetTask:
    raise NotImplementedError


def dataset_tiles(name: str, task: DatasetTask, source: DatasetSource) -> Artifact:
    raise NotImplementedError
