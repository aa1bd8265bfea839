"""A stamp vouches for files with stable names, by their checksums."""

from pathlib import Path

from earthadapt.keys.artifact import Artifact
from earthadapt.runtime.files import hash_of, move_into_place
from earthadapt.runtime.job import Job


def export(artifact: Artifact, job: Job) -> None:
    """Put the job's files in place, and make its output their stamp."""
    job.output.write_text(_checksums([job.staged(path) for path in artifact.exports]))
    for stamp in artifact.folder.glob(f"*{artifact.suffix}"):
        stamp.unlink()
    for destination in artifact.exports:
        move_into_place(job.staged(destination), destination)


def discard_if_untrue(artifact: Artifact) -> None:
    """Delete a stamp whose files git, or the user, has since replaced."""
    if artifact.path.exists() and artifact.path.read_text() != _checksums(list(artifact.exports)):
        artifact.path.unlink()


def _checksums(paths: list[Path]) -> str:
    return "\n".join(hash_of(path) if path.exists() else "missing" for path in paths)
