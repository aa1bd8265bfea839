"""`load_study`: a finished study's scores, predictions, tiles and models, for use from Python."""

import json
from contextlib import chdir
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from earthadapt.api.model import FittedModel, open_model
from earthadapt.cli.request import Request
from earthadapt.evaluation.few_shot_scores import few_shot_details
from earthadapt.evaluation.records import Columns
from earthadapt.evaluation.results import Results
from earthadapt.evaluation.scoring import to_label_units
from earthadapt.evaluation.sweeps import validation_scores
from earthadapt.keys.artifact import Artifact
from earthadapt.prediction.runs import filter_runs, require_files
from earthadapt.runtime.errors import UserError, unknown_name_message
from earthadapt.runtime.locations import RESULTS
from earthadapt.runtime.logs import logger
from earthadapt.storage.last_run import plan_with_results
from earthadapt.study.plan import Plan
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.splits import SPATIAL_CV, Splits
from earthadapt.tiles.store import TileStore
from earthadapt.tiles.summary import Summary

if TYPE_CHECKING:
    from earthadapt.api.network import TileDataset


def load_study(
    study: str | PathLike[str] | None = None,
    folder: str | PathLike[str] | None = None,
    **changes: Any,
) -> "FinishedStudy":
    """Open a study that has run, by its name or its file. Without one, it is the default study.

    `folder` is where it ran. By default that is the folder of the study's file, if results/ is
    there, and otherwise the current one. `changes` are those that followed `--config`.
    """
    file = Path(study or "")
    if file.is_file():
        study = file.absolute()
        folder = folder or (file.parent if (file.parent / RESULTS).is_dir() else None)
    if not (root := Path(folder or "").absolute()).is_dir():
        raise UserError(f"there is no folder {folder}. Check the path.")
    if isinstance(study, Path) and study.is_relative_to(root):
        study = study.relative_to(root)  # as the run named it
    entries = {"study": study} if study else {}
    config = [f"{key}={_as_text(value)}" for key, value in (entries | changes).items()]
    return FinishedStudy(root, config)


def _as_text(value: Any) -> str:
    return str(value) if isinstance(value, str | PathLike) else json.dumps(value, default=str)


class FinishedStudy:
    """The finished runs of a study, or of its last finished run if it has been edited since.

    `name` and `tasks` are the study's, and `runs` has a row for each run.
    """

    def __init__(self, folder: Path, config: list[str]) -> None:
        self._folder, self._config = folder, config
        with chdir(folder):
            plan, note = plan_with_results(Request(config).plan)
            self._plan = plan = Plan(plan.grid, finished_only=True, keys=plan.earlier_keys)
            settings = plan.report_settings
            self._inputs = {role: folder / p for role, p in plan.scores.input_paths.items()}
            require_files(plan, list(plan.scores.input_paths.values()))
            self._results = Results.read(settings.runs, self._inputs)
        if note:
            logger.warning(note)
        if settings.missing:
            logger.warning(f"{len(settings.missing):,} runs have not finished, and are left out.")
        self.name, self.tasks = settings.study, list(settings.tasks)
        self.runs = pd.DataFrame(settings.runs)

    def __repr__(self) -> str:
        return f"<study {self.name}: {len(self.runs):,} runs on {', '.join(self.tasks)}>"

    def scores(self, by_region: bool = False) -> pd.DataFrame:
        """Return the rows of scores.csv, or of regions.csv."""
        return self._results.scores_by_region() if by_region else self._results.scores()

    def validation(self) -> pd.DataFrame:
        """Return the rows of validation.csv: the scores of every sweep's candidates."""
        return validation_scores(self._inputs)

    def few_shot(self) -> pd.DataFrame:
        """Return the rows of few_shot_details.csv: the scores with a few local labels."""
        return few_shot_details(self._inputs, self._plan.grid.study.report.development)

    def predictions(
        self,
        task: str,
        method: str,
        encoder: str | None = None,
        seed: int | None = None,
        budget: int | None = None,
        split: str | None = None,
    ) -> pd.DataFrame:
        """Return a row for each test tile of the matching runs, by default at the largest budget.

        `tile` is the tile's index in the task's store, as in `dataset`. Values are in the label's
        units. A pixel task has each tile's score, and its pixels come from `model`.
        """
        filters = {"task": task, "method": method, "encoder": encoder, "seed": seed}
        runs = filter_runs(self._results.records, filters | {"budget": budget}, prefix="")
        runs = [run for run in runs if run.budget == max(run.budget for run in runs)]
        test_sets, label = self._results.test_sets(task), self._label(task)
        if split and split not in test_sets:
            raise UserError(f"split: {unknown_name_message('test split', split, test_sets)}")
        splits, parts = self._results.splits[task], []
        for run in runs:
            for name in [split] if split else test_sets:
                columns = self._results.records[run].splits[name]
                rows, shifted = columns["row"], self._results.shifted[task].get(name)
                if shifted and not shifted.split:  # its tiles are another store's
                    lon, lat = shifted.lon, shifted.lat
                else:
                    lon, lat = splits.lon[rows], splits.lat[rows]
                place = {"split": name, "tile": rows, "lon": lon, "lat": lat}
                if name == SPATIAL_CV and splits.folds is not None:
                    place["fold"] = splits.folds + 1
                parts.append(pd.DataFrame(run._asdict() | place | _describe(columns, label)))
        return pd.concat(parts, ignore_index=True)

    def dataset(self, task: str, split: str) -> "TileDataset":
        """Return a split's tiles as a torch Dataset. A sample is a dict, in the source's units."""
        from earthadapt.api.network import TileDataset

        record = self._record_of(task)
        with chdir(self._folder):
            paths = [record.input_paths[role] for role in ("tiles", "splits")]
            require_files(self._plan, paths)
            store, rows = TileStore(paths[0]), Splits.read(paths[1]).rows
        if split not in rows:
            raise UserError(f"split: {unknown_name_message('split', split, rows)}")
        return TileDataset(store, rows[split])

    def model(
        self,
        task: str | None = None,
        method: str | None = None,
        encoder: str | None = None,
        seed: int | None = None,
        budget: int | None = None,
    ) -> FittedModel:
        """Return a run's fitted model, chosen as by `earthadapt predict`.

        That of `lp`, `ft` or `jt` is a `torch.nn.Module`.
        """
        wanted = {
            "task": task,
            "method": method,
            "encoder": encoder,
            "seed": seed,
            "budget": budget,
        }
        filter_runs(self._results.records, wanted, prefix="")
        return open_model(Request(self._config, wanted), self._folder)

    def _record_of(self, task: str) -> Artifact:
        return self._plan.records[filter_runs(self._results.records, {"task": task}, prefix="")[0]]

    def _label(self, task: str) -> StoredModality:
        """Return the label from the task's summary, which is published where its tiles are not."""
        with chdir(self._folder):
            if summary := self._plan.summary_of(task):
                return Summary.read(summary.path).label
            require_files(self._plan, [tiles := self._record_of(task).input_paths["tiles"]])
            return TileStore(tiles).label


def _describe(columns: Columns, label: StoredModality) -> dict[str, Any]:
    """Return the columns of `predictions` that a record's own give."""
    if "hits" in columns:
        pixels = columns["labelled"].sum(axis=1)
        return {"pixels": pixels, "accuracy": columns["hits"].sum(axis=1) / pixels.clip(min=1)}
    if "count" in columns:
        rmse = np.sqrt(columns["squared_error"] / columns["count"].clip(min=1))
        return {"pixels": columns["count"].astype(int), "rmse": rmse}
    observed, predicted = columns["label"], columns["prediction"]
    if label.channels == 1 and not label.categorical:
        pair = (to_label_units(values[:, 0], label) for values in (observed, predicted))
        return dict(zip(("observed", "predicted"), pair, strict=True))
    probabilities = {f"p({name})": p for name, p in zip(label.bands, predicted.T, strict=True)}
    if label.categorical:
        observed, predicted = (
            np.take(label.bands, v.argmax(axis=1)) for v in (observed, predicted)
        )
        return {"observed": observed, "predicted": predicted} | probabilities
    present = {f"observed({name})": y > 0 for name, y in zip(label.bands, observed.T, strict=True)}
    return present | probabilities
