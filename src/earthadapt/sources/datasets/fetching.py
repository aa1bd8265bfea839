"""The job that fetches a data set into its folder. Its output is a receipt, written last.

torchgeo's download cannot resume, and takes a half-unpacked archive for a whole one.
"""

import json
import shutil
import zipfile
import zlib
from pathlib import Path, PurePosixPath

from earthadapt.keys.input_files import FolderCopy
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import hash_of, move_into_place, translate_disk_errors
from earthadapt.runtime.job import Job
from earthadapt.sources.datasets import sen1floods11
from earthadapt.sources.datasets.catalogue import DATA_SETS
from earthadapt.sources.datasets.chips import UNPACKED
from earthadapt.sources.downloads import download, verify


def fetch(job: Job, name: str, copy: FolderCopy, country: str = "") -> None:
    """Fetch a data set or one country of it, and only then move the files into their folder."""
    url, checksums, folder = DATA_SETS[name].url, DATA_SETS[name].checksums, copy.folder
    if name == "sen1floods11":
        files = _flood_files(job, url)
    else:
        files = [f"{country}.zip"] if country else list(checksums)
    arrived = {}
    for done, file in enumerate(files, start=1):
        if file.endswith((".zip", ".tortilla")):
            job.log.info(f"downloading {url}/{file}")
        arrived[file] = _fetched(job, file, f"{url}/{file}", checksums.get(file))
        job.progress(done, len(files), "file")
    receipt = {file: {"url": f"{url}/{file}", "sha256": hash_of(arrived[file])} for file in arrived}
    folder.mkdir(parents=True, exist_ok=True)
    with translate_disk_errors(folder):
        for file in (file for file in arrived if file.endswith(".zip")):
            _unpack(arrived[file], f"{url}/{file}", folder)
        for file in (file for file in arrived if not file.endswith(".zip")):
            move_into_place(arrived[file], folder / file)
    job.output.write_text(json.dumps(receipt | {UNPACKED: copy.current_checksum()}, indent=1))


def _flood_files(job: Job, url: str) -> list[str]:
    """Return the names of Sen1Floods11's files, for which its lists of splits are fetched."""
    job.log.info(f"downloading from {url}")
    files = [sen1floods11.EVENTS, *sen1floods11.LISTS.values()]
    for listing in sen1floods11.LISTS.values():
        files += [
            sen1floods11.file_of(chip, layer)
            for chip in sen1floods11.names_in(_fetched(job, listing, f"{url}/{listing}"))
            for layer in (sen1floods11.OPTICAL, sen1floods11.RADAR, sen1floods11.MASK)
        ]
    return files


def _fetched(job: Job, name: str, url: str, checksum: str | None = None) -> Path:
    """Fetch a file into the job's scratch folder, which outlives a failed attempt."""
    whole = job.scratch / "whole" / name
    if not whole.exists():
        partial = job.scratch / f"{PurePosixPath(name).name}.partial"
        download(job, url, partial)
        if checksum:
            verify(partial, url, checksum, "get the data set yourself, and give a `folder`")
        move_into_place(partial, whole)
    return whole


def _unpack(archive: Path, url: str, folder: Path) -> None:
    staging = folder / ".unpacking"
    shutil.rmtree(staging, ignore_errors=True)
    try:
        with zipfile.ZipFile(archive) as members:
            members.extractall(staging)  # checks each CRC, and keeps every name inside `staging`
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        archive.unlink()
        raise UserError(
            f"{url}: not a whole zip archive ({error}). The file was discarded; run again."
        ) from error
    for entry in staging.iterdir():
        shutil.rmtree(folder / entry.name, ignore_errors=True)
        entry.replace(folder / entry.name)
    staging.rmdir()
