"""Sen1Floods11 v1.1, the part that its authors labelled by hand: a GeoTIFF for each layer."""

import json
import re
from functools import partial
from math import nan
from pathlib import Path

import numpy as np

from earthadapt.sources.datasets.chips import Chip, damaged, read_bands, read_mask, reading
from earthadapt.tiles.geography import days_since_1970
from earthadapt.tiles.splits import RANDOM_TEST, TRAIN, VAL

LISTS = {
    split: f"splits/flood_handlabeled/flood_{name}_data.csv"
    for name, split in (("train", TRAIN), ("valid", VAL), ("test", RANDOM_TEST))
}
EVENTS = "Sen1Floods11_Metadata.geojson"
CHIP_NAMES = {"Cambodia": "Mekong"}  # of an event whose chips do not bear its own
OPTICAL, RADAR, MASK = "S2Hand", "S1Hand", "LabelHand"


def chips(folder: Path) -> list[Chip]:
    dates = _dates(folder / EVENTS)
    return [
        Chip(
            name,
            split,
            partial(_images, folder, name),
            mask=partial(read_mask, folder / file_of(name, MASK)),
            date=dates.get(name.partition("_")[0], nan),
        )
        for split, listing in LISTS.items()
        for name in names_in(folder / listing)
    ]


def names_in(listing: Path) -> list[str]:
    """Return the chips that a list names. Each line has a radar file and its mask."""
    with reading(listing):
        lines = listing.read_text("utf-8").split()
    found = [re.fullmatch(rf"[^,]*,([\w-]+)_{MASK}\.tif", line) for line in lines]
    if not all(found):
        raise damaged(listing, f"{lines[found.index(None)]!r:.80} names no mask")
    return [match[1] for match in found if match]


def file_of(name: str, layer: str) -> str:
    return f"data/flood_events/HandLabeled/{layer}/{name}_{layer}.tif"


def _dates(path: Path) -> dict[str, float]:
    """Return the date of each flood's optical image."""
    if not path.exists():
        return {}
    with reading(path):
        events = [feature["properties"] for feature in json.loads(path.read_bytes())["features"]]
        return {
            CHIP_NAMES.get(e["location"], e["location"]): float(
                days_since_1970(e["s2_date"].replace("/", "-"))
            )
            for e in events
        }


def _images(folder: Path, name: str) -> dict[str, np.ndarray]:
    return {
        "image": read_bands(folder / file_of(name, OPTICAL), 13),
        "radar": read_bands(folder / file_of(name, RADAR), 2),
    }
