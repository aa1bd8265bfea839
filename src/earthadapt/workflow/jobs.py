"""Making one artifact."""

import hashlib
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from earthadapt.keys import stages
from earthadapt.keys.artifact import Artifact
from earthadapt.keys.code import code_digest, plugin_files, read_code_again, stages_of
from earthadapt.keys.input_files import InputChanged, InputWatch
from earthadapt.keys.logic import definitions_used_by
from earthadapt.runtime import plugins
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import (
    hash_of,
    move_into_place,
    naming_a_full_disk,
    remove_partials,
    write_text,
)
from earthadapt.runtime.halting import Halt, announce
from earthadapt.runtime.importing import load
from earthadapt.runtime.job import Job
from earthadapt.runtime.locations import DATA, LOGS, SCRATCH
from earthadapt.runtime.privacy import redacted
from earthadapt.storage import reuse
from earthadapt.storage.damage import require_whole
from earthadapt.storage.digests import digest_of_file
from earthadapt.storage.manifests import Manifest
from earthadapt.workflow import stamps

JOBS = SCRATCH / "jobs"
LOG_TAIL_BYTES = 4000


def scratch_of(artifact: Artifact) -> Path:
    """Return a job's folder, which exists from the first attempt until one succeeds."""
    return JOBS / hashlib.sha256(artifact.path.as_posix().encode()).hexdigest()[:16]


def lock_of(artifact: Artifact) -> FileLock:
    return FileLock(scratch_of(artifact).with_suffix(".lock"))


def label_of(artifact: Artifact) -> str:
    """Return what a job's lines begin with. A run's learning curve is filed under it too."""
    is_tracked = artifact.stage.is_tracked
    return artifact.folder.relative_to(DATA).as_posix() if is_tracked else artifact.name


def last_words(log: Path) -> str:
    """Return why a job failed, as far as its log says."""
    tail = log.read_bytes()[-LOG_TAIL_BYTES:].decode(errors="replace") if log.exists() else ""
    last = tail.strip().rpartition("\n")[2]
    if not last or last.startswith("["):  # progress, so nothing was said about the end
        return f"stopped without a message: interrupted, or out of time or memory. {last}".strip()
    return last


def make(artifact: Artifact, last_readers: Sequence[Artifact] = ()) -> None:
    """Make an artifact. `last_readers` are given for a checkpoint that is dropped after them."""
    with naming_a_full_disk(SCRATCH):
        JOBS.mkdir(parents=True, exist_ok=True)
        # A job can outlive a killed Snakemake. Its successor then waits for it.
        with lock_of(artifact):
            if not all(path.exists() for path in (artifact.path, *artifact.exports)):
                _attempt(artifact, scratch_of(artifact), last_readers)
            shutil.rmtree(scratch_of(artifact), ignore_errors=True)


def _attempt(artifact: Artifact, scratch: Path, last_readers: Sequence[Artifact]) -> None:
    for path in artifact.input_paths.values():
        if not path.exists():
            raise UserError(f"{path} has gone since the run began. Start the run again.")
    label = label_of(artifact)
    staging = scratch / "output"
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    for folder in {path.parent for path in (artifact.path, *artifact.exports)}:
        remove_partials(folder)
    job = Job(
        label=label,
        key=artifact.key,
        inputs=artifact.input_paths,
        output=staging / artifact.path.name,
        scratch=scratch,
        curves=LOGS / label / f"{artifact.key}.csv",
        recipe=redacted(artifact.recipe),
        workers=artifact.workers,
    )
    try:
        with naming_a_full_disk(scratch):
            for source in artifact.upstream:
                require_whole(source.path)
            with _inputs_as_keyed(artifact, scratch):
                manifest = _take_over(artifact, job, last_readers) or _work(artifact, job)
            if artifact.exports:
                stamps.export(artifact, job)
            if manifest:
                manifest.write(artifact.path)
            move_into_place(job.output, artifact.path)
    except Halt as halt:
        announce(halt)
        raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def _inputs_as_keyed(artifact: Artifact, scratch: Path) -> Iterator[None]:
    """Fail the job unless the user's files are those in its key, from its start to its end."""
    files = {role: path for role, path in artifact.inputs.items() if isinstance(path, Path)}
    watch = InputWatch(files.values())
    for role, path in files.items():
        if watch.checksums[path] != artifact.recipe["inputs"][role]:
            raise InputChanged(path)
    try:
        yield
    finally:  # a file that is being saved may well be why the job failed
        try:
            watch.require_unchanged()
        except InputChanged:
            shutil.rmtree(scratch)  # so that no later attempt resumes from it
            scratch.mkdir()
            raise


def _take_over(artifact: Artifact, job: Job, last_readers: Sequence[Artifact]) -> Manifest | None:
    if taken := reuse.take_over(artifact, job.output):
        twin, manifest = taken
        job.say(f"taken over from {twin}, which has the same code, settings and input values")
        return manifest
    if last_readers and (digest := reuse.digest_if_unneeded(artifact, last_readers)):
        job.say("not trained: it was scored with the same code, settings and input values")
        job.output.touch()  # Snakemake wants a file, and deletes it when the readers are done
        return reuse.manifest_for(artifact, digest, hash_of(job.output, "md5"))
    return None


def _work(artifact: Artifact, job: Job) -> Manifest | None:
    """Write the job's output. Only an artifact under data/ has a manifest."""
    if not artifact.recipe_number:
        _import_keyed_code(artifact)
    load(artifact.function)(job, **artifact.settings, **artifact.options)
    if artifact.stage is stages.DOWNLOAD:
        line = f"{hash_of(job.output)}  {artifact.path.name}\n"
        write_text(Path(f"{artifact.path}.sha256"), line)
    if not artifact.stage.is_tracked:
        return None
    digest, md5 = digest_of_file(job.output), hash_of(job.output, "md5")
    return reuse.manifest_for(artifact, digest, md5)


def _import_keyed_code(artifact: Artifact) -> None:
    """Import a job's code now, so that no later edit reaches it, and notice an earlier one."""
    load(artifact.function)
    for plugin in artifact.plugins:
        plugins.allow(plugin)
    used = (each for stage in stages_of(*artifact.code) for each in definitions_used_by(stage))
    for module in sorted({*(each.module for each in used), *plugin_files(artifact.plugins)}):
        # A plug-in may guard an import, and one that is needed fails again when it is used.
        with suppress(UserError):
            load(module)
    read_code_again()
    if code_digest(*artifact.code) != artifact.recipe["code"][1]:
        raise UserError(
            f"{artifact.path}: its code was edited as the job began. Start the run again."
        )
