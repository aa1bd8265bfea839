"""Making one artifact."""

import hashlib
import shutil
from pathlib import Path

from filelock import FileLock

from earthadapt.cli import stamps
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import move_into_place, naming_a_full_disk
from earthadapt.runtime.importing import load
from earthadapt.runtime.job import Job
from earthadapt.study.artifact import Artifact
from earthadapt.study.locations import DATA, LOGS, SCRATCH

JOBS = SCRATCH / "jobs"


def make(artifact: Artifact) -> None:
    name = hashlib.sha256(artifact.path.as_posix().encode()).hexdigest()[:16]
    with naming_a_full_disk(SCRATCH):
        JOBS.mkdir(parents=True, exist_ok=True)
        # A job can outlive a killed Snakemake. Its successor then waits for it.
        with FileLock(JOBS / f"{name}.lock"):
            if not all(path.exists() for path in (artifact.path, *artifact.exports)):
                _attempt(artifact, JOBS / name)
            shutil.rmtree(JOBS / name, ignore_errors=True)


def _attempt(artifact: Artifact, scratch: Path) -> None:
    for path in artifact.input_paths.values():
        if not path.exists():
            raise UserError(f"{path} has gone since the run began. Start the run again.")
    folder = artifact.folder
    label = folder.relative_to(DATA) if folder.is_relative_to(DATA) else Path(folder.name)
    staging = scratch / "output"
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    job = Job(
        label=label.as_posix(),
        key=artifact.key,
        inputs=artifact.input_paths,
        output=staging / artifact.path.name,
        scratch=scratch,
        curves=LOGS / label / f"{artifact.key}.csv",
        recipe=artifact.recipe,
    )
    try:
        with naming_a_full_disk(scratch):
            load(artifact.function)(job, **artifact.settings)
            if artifact.exports:
                stamps.export(artifact, job)
            move_into_place(job.output, artifact.path)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
