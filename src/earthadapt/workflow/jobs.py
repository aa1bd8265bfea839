"""The job runner, which every Snakemake rule calls to make one artifact.

`main` plans the study again, and finds the artifact by its path. `make` then reuses an equal
artifact or calls the recipe's function, writes the manifest, and moves the result into place. So an
output that exists is always complete.
"""

import json
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from earthadapt.keys import stages
from earthadapt.keys.artifact import Artifact
from earthadapt.keys.code_hash import definitions_used_by, sha256_of_text
from earthadapt.keys.input_files import InputChanged, InputWatch, input_files
from earthadapt.keys.revisions import clear_code_caches, code_digest, plugin_files, stages_of
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import (
    hash_file,
    move_into_place,
    remove_partials,
    translate_disk_errors,
    write_text,
)
from earthadapt.runtime.importing import allow_plugin, gc_paused, load
from earthadapt.runtime.job import FatalError, Job, announce_fatal_error
from earthadapt.runtime.locations import DATA, LOGS, SCRATCH
from earthadapt.runtime.logs import entry_point
from earthadapt.runtime.provenance import redact_output, redacted
from earthadapt.storage import reuse
from earthadapt.storage.manifests import Manifest, digest_of_file, manifest_file, verify_checksum
from earthadapt.workflow.planning import plan_study

JOBS = SCRATCH / "jobs"
LOG_TAIL_BYTES = 4000


def main() -> None:
    """Make one artifact. The arguments are Snakemake's config as JSON, and the artifact's path."""
    config_json, output = sys.argv[1:]
    with entry_point():
        with gc_paused():
            plan = plan_study(json.loads(config_json))
            artifact = plan.find(Path(output))
        user_files = [path for path in artifact.inputs.values() if isinstance(path, Path)]
        parts = [file for path in user_files for file in input_files(path)]
        redact_output([*plan.named_paths, *parts])
        make(artifact, plan.pending_readers_of(artifact))


def make(artifact: Artifact, last_readers: Sequence[Artifact] = ()) -> None:
    """Make an artifact, unless it exists, after the inline ones that it lacks.

    For a checkpoint that the study drops once it is scored, `last_readers` are the artifacts that
    read it.
    """
    with translate_disk_errors(SCRATCH):
        JOBS.mkdir(parents=True, exist_ok=True)
        # A job can outlive a killed Snakemake. Its successor then waits for it.
        with lock_of(artifact):
            if not all(path.exists() for path in (artifact.path, *artifact.exports)):
                _make_inline_sources(artifact)
                _attempt(artifact, scratch_of(artifact), last_readers)
            shutil.rmtree(scratch_of(artifact), ignore_errors=True)


def _make_inline_sources(artifact: Artifact) -> None:
    # A manifest without its file asks for the artifact to be made again, and so its folds too.
    is_remade = manifest_file(artifact.path).exists()
    for source in artifact.upstream:
        if source.is_inline and is_remade and source.folder == artifact.folder:
            source.path.unlink(missing_ok=True)
        if source.is_inline and not source.path.exists():
            make(source)


def _attempt(artifact: Artifact, scratch: Path, last_readers: Sequence[Artifact]) -> None:
    """Make an artifact in the folder `scratch`, and move it into place."""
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
        logger=artifact.logger,
    )
    try:
        with translate_disk_errors(scratch):
            for source in artifact.upstream:
                verify_checksum(source.path)
            with _watch_inputs(artifact, scratch):
                manifest = _reuse(artifact, job, last_readers) or _compute(artifact, job)
            if artifact.exports:
                _export(artifact, job)
            if manifest:
                manifest.write(artifact.path)
            move_into_place(job.output, artifact.path)
    except FatalError as error:
        announce_fatal_error(error)
        raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _compute(artifact: Artifact, job: Job) -> Manifest | None:
    """Call the recipe's function. Return the manifest, which only an artifact under data/ has."""
    if not artifact.recipe_number:
        _import_keyed_code(artifact)
    load(artifact.function)(job, **artifact.settings, **artifact.options)
    if artifact.stage is stages.DOWNLOAD:
        line = f"{hash_file(job.output)}  {artifact.path.name}\n"
        write_text(Path(f"{artifact.path}.sha256"), line)
    if not artifact.stage.is_tracked:
        return None
    digest, md5 = digest_of_file(job.output), hash_file(job.output, "md5")
    return reuse.manifest_for(artifact, digest, md5)


def _reuse(artifact: Artifact, job: Job, last_readers: Sequence[Artifact]) -> Manifest | None:
    """Write the job's output without computing it, if that is possible, and return its manifest."""
    if reused := reuse.reuse_artifact(artifact, job.output):
        cache_hit, manifest = reused
        job.log.info(f"reused from {cache_hit}, which has the same code, settings and input values")
        return manifest
    if last_readers and (digest := reuse.digest_if_unneeded(artifact, last_readers)):
        job.log.info("not trained: it was scored with the same code, settings and input values")
        job.output.touch()  # Snakemake wants a file, and deletes it when the readers are done
        return reuse.manifest_for(artifact, digest, hash_file(job.output, "md5"))
    return None


@contextmanager
def _watch_inputs(artifact: Artifact, scratch: Path) -> Iterator[None]:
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


def _import_keyed_code(artifact: Artifact) -> None:
    """Import a job's code now, so that no later edit reaches it, and notice an earlier one."""
    load(artifact.function)
    for plugin in artifact.plugins:
        allow_plugin(plugin)
    modules = {
        definition.module
        for stage in stages_of(*artifact.code)
        for definition in definitions_used_by(stage)
    }
    for module in sorted({*modules, *plugin_files(artifact.plugins)}):
        # A plug-in may guard an import, and one that is needed fails again when it is used.
        with suppress(UserError):
            load(module)
    clear_code_caches()
    if code_digest(*artifact.code) != artifact.recipe["code"][1]:
        raise UserError(
            f"{artifact.path}: its code was edited as the job began. Start the run again."
        )


def _export(artifact: Artifact, job: Job) -> None:
    """Move the job's files with fixed names into place, and write their checksums to its output."""
    job.output.write_text(_checksums([job.staged(path) for path in artifact.exports]))
    for sentinel in artifact.folder.glob(f"*{artifact.suffix}"):
        sentinel.unlink()
    for destination in artifact.exports:
        move_into_place(job.staged(destination), destination)


def discard_stale_sentinel(artifact: Artifact) -> None:
    """Delete a sentinel if git or the user has changed its files, so that they are made again."""
    if artifact.path.exists() and artifact.path.read_text() != _checksums(list(artifact.exports)):
        artifact.path.unlink()


def _checksums(paths: list[Path]) -> str:
    return "\n".join(hash_file(path) if path.exists() else "missing" for path in paths)


def scratch_of(artifact: Artifact) -> Path:
    """Return a job's folder, which exists from the first attempt until one succeeds."""
    return JOBS / sha256_of_text(artifact.path.as_posix())[:16]


def lock_of(artifact: Artifact) -> FileLock:
    """Return the lock that a job holds while it runs."""
    return FileLock(scratch_of(artifact).with_suffix(".lock"))


def label_of(artifact: Artifact) -> str:
    """Return the label of a job's messages, which is also the folder of its learning curve."""
    is_tracked = artifact.stage.is_tracked
    return artifact.folder.relative_to(DATA).as_posix() if is_tracked else artifact.name


def failure_message(log: Path) -> str:
    """Return why a job failed, as far as its log says."""
    tail = log.read_bytes()[-LOG_TAIL_BYTES:].decode(errors="replace") if log.exists() else ""
    last = tail.strip().rpartition("\n")[2]
    if not last or last.startswith("["):  # progress, so nothing was said about the end
        return f"stopped without a message: interrupted, or out of time or memory. {last}".strip()
    return last


if __name__ == "__main__":
    main()
