"""The jobs that fetch a data set into its folder. Each one's output is a receipt, written last.

torchgeo supplies its data sets' addresses and checksums. Its own download cannot resume, and takes
a half-unpacked archive for a whole one.
"""

import json
import shutil
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import hash_of, move_into_place, naming_a_full_disk
from earthadapt.runtime.job import Job
from earthadapt.sources.datasets import bigearthnet, sen1floods11
from earthadapt.sources.transfer import download, verify

EUROSAT_URL = (
    "https://huggingface.co/datasets/recursix/geo-bench-1.0/resolve/"
    "1e5754337032f097396db62cc15a5ff88f4618e8/classification_v1.0/m-eurosat.zip"
)
BIGEARTHNET_URL = (
    f"https://huggingface.co/datasets/aialliance/benv2/resolve/main/{bigearthnet.FILE}"
)
BIGEARTHNET_SHA256 = "821c2f429c3e85c158c758bbb215bf61170a2451a11284efaf0f89cef97e468a"
FLOODS_URL = "https://storage.googleapis.com/sen1floods11/v1.1"

# By the name to save under: the address, and the MD5 or SHA-256 if one is published.
Files = Mapping[str, tuple[str, str | None]]


def fetch_resisc45(job: Job, folder: Path) -> None:
    from torchgeo.datasets import RESISC45

    lists = {
        f"resisc45-{split}.txt": (url, RESISC45.split_md5s[split])
        for split, url in RESISC45.split_urls.items()
    }
    _install(job, folder, lists | {RESISC45.filename: (RESISC45.url, RESISC45.md5)})


def fetch_ucmerced(job: Job, folder: Path) -> None:
    from torchgeo.datasets import UCMerced

    sums = {name: UCMerced.split_md5s[split] for split, name in UCMerced.split_filenames.items()}
    sums[UCMerced.filename] = UCMerced.md5
    _install(job, folder, {name: (UCMerced.url + name, md5) for name, md5 in sums.items()})


def fetch_ftw(job: Job, country: str, folder: Path) -> None:
    from torchgeo.datasets import FieldsOfTheWorld

    name, md5 = f"{country}.zip", FieldsOfTheWorld.country_to_md5[country]
    _install(job, folder, {name: (FieldsOfTheWorld.base_url + name, md5)})


def fetch_eurosat(job: Job, folder: Path) -> None:
    _install(job, folder, {"m-eurosat.zip": (EUROSAT_URL, None)})


def fetch_bigearthnet(job: Job, folder: Path) -> None:
    _install(job, folder, {bigearthnet.FILE: (BIGEARTHNET_URL, BIGEARTHNET_SHA256)})


def fetch_sen1floods11(job: Job, folder: Path) -> None:
    job.say(f"downloading from {FLOODS_URL}")
    names = [sen1floods11.EVENTS, *sen1floods11.LISTS.values()]
    for listing in sen1floods11.LISTS.values():
        names += [
            sen1floods11.file_of(chip, layer)
            for chip in sen1floods11.names_in(_fetched(job, listing, f"{FLOODS_URL}/{listing}"))
            for layer in (sen1floods11.OPTICAL, sen1floods11.RADAR, sen1floods11.MASK)
        ]
    _install(job, folder, {name: (f"{FLOODS_URL}/{name}", None) for name in names})


def _install(job: Job, folder: Path, files: Files) -> None:
    """Fetch the files, and only then move them into `folder`, over whatever is there."""
    arrived = {}
    for done, (name, (url, checksum)) in enumerate(files.items(), start=1):
        if name.endswith((".zip", ".tortilla")):
            job.say(f"downloading {url}")
        arrived[name] = _fetched(job, name, url, checksum)
        job.progress(done, len(files), "file")
    receipt = {name: {"url": files[name][0], "sha256": hash_of(f)} for name, f in arrived.items()}
    folder.mkdir(parents=True, exist_ok=True)
    with naming_a_full_disk(folder):
        for name in (name for name in arrived if name.endswith(".zip")):
            _unpack(arrived[name], files[name][0], folder)
        for name in (name for name in arrived if not name.endswith(".zip")):
            move_into_place(arrived[name], folder / name)
    job.output.write_text(json.dumps(receipt, indent=1))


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
