"""The reader of Sen1Floods11 v1.1, the part that its authors labelled by hand.

A chip has one GeoTIFF for each layer. `fetching` uses the same names to download them.
"""

import json
import re
from functools import partial
from math import nan
from pathlib import Path

from earthadapt.sources.datasets.chips import (
    Chip,
    blame_file,
    damage_error,
    read_geotiffs,
    read_mask,
)
from earthadapt.tiles.geography import days_since_1970
from earthadapt.tiles.splits import RANDOM_TEST, TRAIN, VAL

LISTS = {
    split: f"splits/flood_handlabeled/flood_{name}_data.csv"
    for name, split in (("train", TRAIN), ("valid", VAL), ("test", RANDOM_TEST))
}
EVENTS = "Sen1Floods11_Metadata.geojson"
CHIP_NAMES = {"Cambodia": "Mekong"}  # the prefix of an event's chips, where it differs
MASK = "LabelHand"
LAYERS = ("S2Hand", "S1Hand", MASK)  # optical, radar and mask


def chips(folder: Path) -> list[Chip]:
    """List the chips of the official splits, each with its flood's date."""
    dates = _read_dates(folder / EVENTS)
    listed = []
    for split, listing in LISTS.items():
        for name in read_chip_names(folder / listing):
            optical, radar, mask = (folder / file_of(name, layer) for layer in LAYERS)
            images = partial(read_geotiffs, image=(optical, 13), radar=(radar, 2))
            date = dates.get(name.partition("_")[0], nan)
            listed.append(Chip(name, split, images, mask=partial(read_mask, mask), date=date))
    return listed


def read_chip_names(listing: Path) -> list[str]:
    """Return the chips that a list names. Each line has a radar file and its mask."""
    with blame_file(listing):
        lines = listing.read_text("utf-8").split()
    matches = [re.fullmatch(rf"[^,]*,([\w-]+)_{MASK}\.tif", line) for line in lines]
    if not all(matches):
        raise damage_error(listing, f"{lines[matches.index(None)]!r:.80} names no mask")
    return [match[1] for match in matches if match]


def file_of(name: str, layer: str) -> str:
    """Return the GeoTIFF of one layer of a chip, relative to the data set's folder."""
    return f"data/flood_events/HandLabeled/{layer}/{name}_{layer}.tif"


def _read_dates(path: Path) -> dict[str, float]:
    """Return the date of each flood's optical image."""
    if not path.exists():
        return {}
    with blame_file(path):
        events = [feature["properties"] for feature in json.loads(path.read_bytes())["features"]]
        dates = {event["location"]: event["s2_date"].replace("/", "-") for event in events}
        return {CHIP_NAMES.get(n, n): float(days_since_1970(date)) for n, date in dates.items()}
