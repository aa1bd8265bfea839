"""Choosing among the candidates of a method's `sweep`, by their scores on validation tiles.

A candidate is a run with one combination of the swept values. It is scored on validation tiles
only, and the jobs that need the choice get those records as inputs. With folds or regions in turn,
each fold chooses on its own validation tiles, which never hold one of its test tiles.
"""

import shutil
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from earthadapt.evaluation.metrics import score, task_metrics
from earthadapt.evaluation.records import Record, concatenate
from earthadapt.evaluation.settings import SCORE_COLUMNS, VALIDATION_ROLE, Run
from earthadapt.runtime.job import Job
from earthadapt.tiles.splits import VAL


def validation_records(inputs: Mapping[str, Path]) -> dict[Run, list[Path]]:
    """Return the records of each candidate among a job's inputs: one, or one for each fold."""
    paths = defaultdict(list)
    for role, path in inputs.items():
        if role.startswith(f"{VALIDATION_ROLE} "):
            paths[Run.from_slot(role.split()[1])].append(path)
    return paths


def validation_scores(inputs: Mapping[str, Path]) -> pd.DataFrame:
    """Return the rows of validation.csv. The validation tiles of several folds are pooled."""
    rows = []
    for run, paths in validation_records(inputs).items():
        records = [Record.read(path) for path in paths]
        columns = concatenate([record.splits[VAL] for record in records])
        metrics = task_metrics(records[0].task_kind).items()
        rows += [(*run, VAL, name, score(metric, columns)) for name, metric in metrics]
    return pd.DataFrame(rows, columns=SCORE_COLUMNS)


def best_candidate(scores: pd.DataFrame) -> str:
    """Return the candidate with the best main metric over the seeds; of equals, the first by name.

    `scores` are rows of validation.csv for one task, encoder, method and budget.
    """
    main = scores[scores["metric"] == scores["metric"].iloc[0]]
    return str(main.groupby("method")["value"].mean().fillna(-np.inf).idxmax())


def copy_best_checkpoint(job: Job) -> None:
    """The job that makes the best candidate's checkpoint that of the method itself."""
    best = best_candidate(validation_scores(job.inputs))
    job.log.info(f"validation chose {best}")
    shutil.copyfile(job.inputs[f"checkpoint {best}"], job.output)
