"""The job that makes an altered or a placebo view of an archive."""

import numpy as np

from earthadapt.agents.archives.archive import Archive, ArchiveEntry, Raster, write_archive
from earthadapt.agents.study.archives import ViewSettings
from earthadapt.runtime.errors import UserError, unknown_name
from earthadapt.runtime.job import Job

CLEAR_SHARE = 0.5  # of a scene's pixels


def make_view(job: Job, view: ViewSettings) -> None:
    archive = Archive.unpack(job.inputs["of"], job.scratch / "archive", with_labels=True)
    touched = _touched(archive, view, f"views.{job.label.rpartition('/')[2]}")

    def shown(entry: ArchiveEntry) -> Raster:
        raster = archive.read(entry)
        factor = view.rescale.get(entry.band, 1) if entry in touched else 1
        return raster._replace(values=raster.values * factor)

    kept = [entry for entry in archive.entries if view.rescale or entry not in touched]
    write_archive(job.output, archive.readme, ((e, shown(e)) for e in kept), archive.labels())
    count = len({entry[:2] for entry in touched})
    job.say(f"{count:,} scenes are {'rescaled' if view.rescale else 'left out'}")


def _touched(archive: Archive, view: ViewSettings, field: str) -> set[ArchiveEntry]:
    sensors = sorted({entry.sensor for entry in archive.entries})
    if view.sensor and view.sensor not in sensors:
        raise UserError(f"{field}.sensor: {unknown_name('sensor', view.sensor, sensors)}")
    entries = [entry for entry in archive.entries if view.sensor in (None, entry.sensor)]
    bands = sorted({entry.band for entry in entries})
    if unknown := sorted(view.rescale.keys() - set(bands)):
        band = unknown[0]
        raise UserError(f"{field}.rescale: {unknown_name('band', band, bands)}")
    if view.dates:
        entries = [entry for entry in entries if view.dates[0] <= entry.date <= view.dates[1]]
    if view.placebo:
        known = (e for e in entries if np.isfinite(archive.read(e).values).mean() >= CLEAR_SHARE)
        clear = sorted({entry[:2] for entry in known})
        order = np.random.default_rng(view.seed).permutation(len(clear))
        dropped = {clear[place] for place in order[: max(1, round(view.placebo * len(clear)))]}
        entries = [entry for entry in entries if entry[:2] in dropped]
    if not entries or (len(entries) == len(archive.entries) and not view.rescale):
        raise UserError(
            f"{field}: it touches {'every' if entries else 'no'} scene. Change `dates`."
        )
    return set(entries)
