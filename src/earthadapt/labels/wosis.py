"""The job that makes a soil task's points from the WoSIS snapshot."""

import zlib
from dataclasses import replace
from io import StringIO
from pathlib import Path
from zipfile import BadZipFile, ZipFile, is_zipfile

import numpy as np
import pandas as pd

from earthadapt.labels.ledger import DROPPED, MERGED, LedgerEntry
from earthadapt.labels.merging import depth_mean, overlapping
from earthadapt.labels.point_set import Points
from earthadapt.labels.settings import WosisPoints
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.job import Job
from earthadapt.runtime.text import NAME_THE_ENCODING, decoded

# Each property's code in the file names, and its units.
PROPERTIES = {
    "nitrogen": ("nitkjd", "g/kg"),
    "organic_carbon": ("orgc", "g/kg"),
    "pH": ("phaq", ""),
}
DEEPEST_CM = 5
PRECISE = "Circa 100 m"
NUMBERS = ["profile_id", "longitude", "latitude", "upper_depth", "lower_depth", "value_avg"]
UNCERTAINTY = "positional_uncertainty"


def make_points(job: Job, settings: WosisPoints, side: float | None) -> None:
    code, units = PROPERTIES[settings.property]
    layers = _read(job.inputs["file"], code, settings.encoding)
    near_the_top = layers[(layers["upper_depth"] < DEEPEST_CM) | _is_topsoil(layers)]
    candidates = layers.loc[_is_topsoil(layers), "profile_id"].unique()
    job.say(
        f"{len(candidates):,} of {layers['profile_id'].nunique():,} profiles have a layer within "
        f"0 to {DEEPEST_CM} cm"
    )
    rows, ledger = [], []
    for _, profile in near_the_top[near_the_top["profile_id"].isin(candidates)].groupby(
        "profile_id"
    ):
        label, entry = _label(profile)
        if label is not None:
            rows.append((entry.id, entry.lon, entry.lat, label))
        if entry.cause:
            ledger.append(entry)
    ids, lon, lat, labels = np.array(rows, dtype=float).reshape(-1, 4).T
    points = Points(ids.astype(np.int64), lon, lat, labels, units=units)
    replace(points, ledger=tuple(ledger)).without_overlaps(side).finish(job, job.inputs["file"])


def _is_topsoil(layers: pd.DataFrame) -> pd.Series:
    top, bottom = layers["upper_depth"], layers["lower_depth"]
    return (top >= 0) & (top <= bottom) & (bottom <= DEEPEST_CM)


def _label(profile: pd.DataFrame) -> tuple[float | None, LedgerEntry]:
    number, lon, lat, top, bottom, values = profile[NUMBERS].to_numpy(float).T
    if not (abs(lon[0]) <= 180 and abs(lat[0]) <= 90):
        return None, LedgerEntry(int(number[0]), None, None, DROPPED, "no position")
    entry = LedgerEntry(int(number[0]), lon[0], lat[0], DROPPED, "")
    if (uncertainty := profile[UNCERTAINTY].iloc[0]) != PRECISE:
        return None, entry._replace(cause="imprecise position", detail=f"WoSIS says {uncertainty}")
    used = _is_topsoil(profile).to_numpy() & np.isfinite(values)
    if not used.any():
        return None, entry._replace(cause="no value")
    overlaps = overlapping(top, bottom)
    if overlaps or used.sum() > 1:
        entry = entry._replace(
            outcome=MERGED,
            cause="overlapping layers" if overlaps else "several layers",
            detail=f"averaged {used.sum()} of {len(used)} layers; {overlaps} overlap another",
        )
    return depth_mean(top[used], bottom[used], values[used]), entry


def _read(path: Path, code: str, encoding: str | None) -> pd.DataFrame:
    """Read the snapshot's archive, or one property's file from it."""
    try:
        if path.suffix.lower() != ".zip" and not is_zipfile(path):
            if not path.name.endswith(f"_{code}.tsv"):
                raise ValueError(f"this property is in the file that ends in _{code}.tsv")
            content = path.read_bytes()
        else:
            with ZipFile(path) as archive:
                names = [name for name in archive.namelist() if name.endswith(f"_{code}.tsv")]
                if not names:
                    raise ValueError(f"no file in it ends in _{code}.tsv")
                content = archive.read(min(names, key=len))
        text = StringIO(decoded(content, path, encoding, NAME_THE_ENCODING)[0])
        layers = pd.read_csv(text, sep="\t", usecols=[*NUMBERS, UNCERTAINTY])
        return layers.astype(dict.fromkeys(NUMBERS, float))
    except (ValueError, BadZipFile, zlib.error, EOFError) as error:
        raise UserError(
            f"{path}: not the WoSIS snapshot, or cut short ({error}). Delete it and download it "
            "again."
        ) from error
