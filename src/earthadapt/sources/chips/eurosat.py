"""The job that imports every third chip of EuroSAT, with its position and eight variables.

The chips and the three index files come from two repositories, and are checked by their contents.
They become a `ChipIndex`, which is then treated like a user's own.
"""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from earthadapt.labels.table import LabelTable
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import hash_file
from earthadapt.runtime.job import Job
from earthadapt.sources.chips import files
from earthadapt.sources.chips.importing import write_training_chips
from earthadapt.sources.chips.index import ChipIndex
from earthadapt.sources.chips.settings import CHIP, CLASS, ChipPoints, ChipSettings

MEMBER = re.compile(r"(?:^|/)((\w+)/\2_(\d+)\.jpg)$")  # such as Forest/Forest_12.jpg
STEP = 3
COLUMNS = {
    "longitude": "lon", "latitude": "lat", "label": CLASS,
    "elevation_m": "elevation", "slope_deg": "slope", "humidity_pct": "humidity",
    "soil_moisture": "soil_moisture", "temperature_c": "temperature", "ndvi": "ndvi",
    "night_lights": "log_night_lights", "pop_density": "log_population",
}  # fmt: skip
REMEDY = "Delete it, and fetch it again."


def make_store(
    job: Job, source: ChipSettings, digest: str, checksums: Mapping[str, str], folder: Path | None
) -> None:
    """Write the tile store, from the job's downloads or from a `folder`.

    `checksums` are those of the index files, and `digest` is that of the chips: the SHA-256 of what
    `sha256sum` prints for `<class>/<file>`, in the order of those names.
    """
    tables = {name: folder / name if folder else job.inputs[name] for name in checksums}
    for name, path in tables.items():
        if hash_file(path) != checksums[name]:
            raise UserError(f"{path}: it is not the published {name}. {REMEDY}")
    if folder:
        candidates = [*sorted(folder.glob("*.zip")), folder]
        root = next((path for path in candidates if _members(path)), folder)
    else:
        root = job.inputs["chips.zip"]
    members = _members(root)
    with files.open_folder(root) as unpacked:
        lines = (f"{hash_file(unpacked / members[name])}  {name}\n" for name in sorted(members))
        if hashlib.sha256("".join(lines).encode()).hexdigest() != digest:
            raise UserError(
                f"{root}: its {len(members):,} chips whose number divides by {STEP} are not the "
                f"published ones. {REMEDY}"
            )
        # The store names chips from their class on, whatever folders an archive puts above that.
        first = min(members)
        classes = unpacked / members[first].removesuffix(first)
        reading = ChipPoints(file=classes, value=CLASS, classes=True)
        cells = _read_variables(list(tables.values())).loc[sorted(members)].reset_index(names=CHIP)
        index = ChipIndex(reading, LabelTable(root, cells))
        write_training_chips(job, source, index, index.points())


def _members(root: Path) -> dict[str, str]:
    """Return the path of every third chip in a folder or archive, by its `<class>/<file>`."""
    matches = filter(None, map(MEMBER.search, files.list_images(root)))
    return {match[1]: match.string for match in matches if int(match[3]) % STEP == 0}


def _read_variables(paths: list[Path]) -> pd.DataFrame:
    """Return the rows of all chips, by `<class>/<file>`."""
    rows = pd.concat(pd.read_csv(path, float_precision="round_trip") for path in paths)
    cells = rows.set_index(rows["image_path"].str.partition("/")[2])[list(COLUMNS)]
    cells = cells.rename(columns=COLUMNS)
    for name in cells.columns.drop(["lon", "lat", CLASS]):
        # Gaps were filled with the column's mean, which would give away the class of water.
        values = cells[name].mask(np.isclose(cells[name], cells[name].mean(), rtol=1e-10, atol=0))
        cells[name] = np.log10(1 + values) if name.startswith("log_") else values
    return cells
