"""How much disk a study still needs."""

import shutil
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean

from earthadapt.keys.artifact import Artifact, to_make
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.locations import DATA, DOWNLOADS, SCRATCH
from earthadapt.storage.listing import uses_dvc
from earthadapt.storage.tracking import dvc_repository
from earthadapt.study.plan import BasePlan


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.0f} MB"


def space_to_finish(plan: BasePlan) -> tuple[dict[str, float], int]:
    """Bytes by purpose, and how many files have neither a known size nor a finished likeness."""
    finished = defaultdict(list)
    for artifact in plan.artifacts:
        if artifact.path.exists():
            finished[_likeness(artifact)].append(artifact.path.stat().st_size)
    dropped = set(plan.passing_checkpoints)
    downloads, kept, passing, unknown = 0.0, 0.0, 0.0, 0
    for artifact in to_make(plan.report_inputs):
        alike = finished.get(_likeness(artifact))
        size = fmean(alike) if alike else artifact.expected_bytes
        if size is None:
            unknown += 1
        elif not artifact.stage.is_tracked:
            downloads += size
        elif artifact in dropped:
            passing = max(passing, size)
        else:
            kept += size
    return {
        f"in {DOWNLOADS}/": downloads,
        f"in {DATA}/": kept + passing,
        "for DVC's copy": kept if uses_dvc() else 0,
    }, unknown


def _likeness(artifact: Artifact) -> tuple[object, ...]:
    """Return what files of about one size have in common: for runs, a task, encoder and method."""
    return artifact.stage, *artifact.name.split("/")[:3]


def require_space(downloads: Iterable[tuple[float, float, float]]) -> None:
    """Refuse too small a disk. A download is its size, what is here, and what is made of it."""
    sizes, begun, made = (sum(column) for column in zip(*downloads, strict=True))
    # Files are written under scratch/, and need room twice if they then move to another disk.
    needs = [({SCRATCH, DOWNLOADS}, sizes - begun, "downloads"), ({SCRATCH, DATA}, made, "tiles")]
    if uses_dvc():
        with dvc_repository() as repository:
            needs.append(({Path(repository.cache.local.path)}, made, "DVC's copy of the tiles"))
    by_disk: dict[int, Counter[str]] = defaultdict(Counter)
    places = {}
    for folders, size, purpose in needs:
        for folder in map(_nearest_existing, folders):
            places[folder.stat().st_dev] = folder
            by_disk[folder.stat().st_dev][purpose] = round(size)
    for disk, purposes in by_disk.items():
        if (free := shutil.disk_usage(places[disk]).free) < purposes.total():
            parts = ", ".join(f"{gigabytes(n)} for {what}" for what, n in purposes.items() if n)
            raise UserError(
                f"not enough disk: {places[disk]} has {gigabytes(free)} free, and the study needs "
                f"{gigabytes(purposes.total())} there ({parts}). Free some space, select fewer "
                "tasks, or move the folders with the `machine` settings and `dvc cache dir`."
            )


def _nearest_existing(folder: Path) -> Path:
    folder = folder.resolve()
    return next(each for each in (folder, *folder.parents) if each.exists())
