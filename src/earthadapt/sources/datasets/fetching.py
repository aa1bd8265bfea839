"""The job that downloads a published data set, and unpacks it under downloads/datasets/.

Its output is a JSON receipt with the files' checksums, which `importing` checks. torchgeo's own
download is not used: it cannot resume, and takes a half-unpacked archive for a whole one.
"""

import json
import shutil
import zipfile
import zlib
from pathlib import Path, PurePosixPath

from earthadapt.keys.input_files import FolderCopy
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import hash_file, move_into_place, translate_disk_errors
from earthadapt.runtime.job import Job
from earthadapt.sources.datasets import sen1floods11
from earthadapt.sources.datasets.catalogue import DATA_SETS
from earthadapt.sources.datasets.chips import UNPACKED
from earthadapt.sources.downloads import download, verify_download


def fetch(job: Job, name: str, copy: FolderCopy, country: str = "") -> None:
    """Download a data set, or one country of it. `copy.folder` is filled once all has arrived."""
    url, checksums = DATA_SETS[name].url, DATA_SETS[name].checksums
    if name == "sen1floods11":
        files = _list_flood_files(job, url)
    else:
        files = [f"{country}.zip"] if country else list(checksums)
    paths = {}
    for done, file in enumerate(files, start=1):
        if file.endswith((".zip", ".tortilla")):
            job.log.info(f"downloading {url}/{file}")
        paths[file] = _download_once(job, file, f"{url}/{file}", checksums.get(file))
        job.progress(done, len(files), "file")
    receipt = {file: {"url": f"{url}/{file}", "sha256": hash_file(paths[file])} for file in paths}
    copy.folder.mkdir(parents=True, exist_ok=True)
    with translate_disk_errors(copy.folder):
        for file in (file for file in paths if file.endswith(".zip")):
            _unpack(paths[file], f"{url}/{file}", copy.folder)
        for file in (file for file in paths if not file.endswith(".zip")):
            move_into_place(paths[file], copy.folder / file)
    job.output.write_text(json.dumps(receipt | {UNPACKED: copy.current_checksum()}, indent=1))


def _list_flood_files(job: Job, url: str) -> list[str]:
    """Download Sen1Floods11's lists of splits, and return the names of all its files."""
    job.log.info(f"downloading from {url}")
    files = [sen1floods11.EVENTS, *sen1floods11.LISTS.values()]
    for listing in sen1floods11.LISTS.values():
        for chip in sen1floods11.read_chip_names(_download_once(job, listing, f"{url}/{listing}")):
            files += [sen1floods11.file_of(chip, layer) for layer in sen1floods11.LAYERS]
    return files


def _download_once(job: Job, name: str, url: str, checksum: str | None = None) -> Path:
    """Fetch a file into the job's scratch folder, which outlives a failed attempt."""
    finished = job.scratch / "whole" / name
    if not finished.exists():
        partial = job.scratch / f"{PurePosixPath(name).name}.partial"
        download(job, url, partial)
        if checksum:
            remedy = "get the data set yourself, and give a `folder`"
            verify_download(partial, url, checksum, remedy)
        move_into_place(partial, finished)
    return finished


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
