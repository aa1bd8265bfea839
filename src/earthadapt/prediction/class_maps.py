"""What goes with a map of classes: their colours, and a copy in whole numbers."""

import re
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import rasterio
from matplotlib import colormaps
from matplotlib.colors import to_hex

from earthadapt.prediction.geotiffs import writing_geotiff
from earthadapt.prediction.map_files import sidecar_of, whole_numbers_of
from earthadapt.runtime.files import write_text
from earthadapt.runtime.outputs import SIGNATURE

# The first word that a class's name holds gives its colour, unless another class has taken that.
USUAL_COLOURS = {
    "water|ocean|sea|lake|river": ("#2B6CC4", "#7FB2E5"),
    "wetland|marsh|swamp|flooded|mangrove": ("#3FB5AE",),
    "forest|tree|wood": ("#1B6B34", "#4C9A57", "#0B4020"),
    "shrub|scrub|bush|savanna": ("#A58B45", "#C9B26B"),
    "grass|herb|pasture|meadow|range": ("#B5D96B", "#D7EBA5"),
    "crop|agric|farm|arable|cultivat": ("#F0C53C", "#E29A2D"),
    "urban|built|develop|artificial|settle": ("#C8372D", "#E88A80"),
    "bare|barren|sediment|sand|rock|desert": ("#B8ADA0",),
    "snow|ice|glacier": ("#DDEBF2",),
}


def class_colours(names: Sequence[str]) -> list[str]:
    usual = {words: list(colours) for words, colours in USUAL_COLOURS.items()}
    others = cycle(np.roll([*map(to_hex, colormaps["tab20"](np.r_[0:20:2, 1:20:2]))], -4).tolist())
    colours = []
    for name in (name.casefold().replace("_", " ") for name in names):
        is_denied = re.match(r"(no|non|not)\b|non(?=crop|forest)", name)
        left = [each for words, each in usual.items() if each and re.search(rf"\b({words})", name)]
        colours.append(left[0].pop(0) if left and not is_denied else next(others))
    return colours


def write_colours(geotiff: Path, names: Sequence[str], scratch: Path) -> None:
    """A GeoTIFF holds a colour table only for one band of whole numbers, so that gets a file.

    Both files get the names and colours in a sidecar, which GDAL and QGIS read.
    """
    table = [(*bytes.fromhex(colour[1:]), 255) for colour in class_colours(names)]
    dtype = np.min_scalar_type(len(names))
    gap, copy = np.iinfo(dtype).max, whole_numbers_of(geotiff)
    with rasterio.open(geotiff) as source:
        grid = source.crs, source.transform, source.shape
        with writing_geotiff(copy, scratch, *grid, 1, dtype.name, gap) as raster:
            raster.write_colormap(1, dict(enumerate(table)))
            raster.update_tags(**source.tags())
            for _, window in source.block_windows():
                classes = np.nan_to_num(source.read(1, window=window), nan=gap)
                raster.write(classes.astype(dtype), 1, window=window)
    for file in (geotiff, copy):
        write_text(sidecar_of(file), _sidecar(names, table))


def _sidecar(names: Sequence[str], table: Sequence[tuple[int, ...]]) -> str:
    root = ElementTree.Element("PAMDataset")
    root.append(ElementTree.Comment(SIGNATURE))
    band = ElementTree.SubElement(root, "PAMRasterBand", band="1")
    ElementTree.SubElement(band, "ColorInterp").text = "Palette"
    categories, colours = (ElementTree.SubElement(band, n) for n in ("CategoryNames", "ColorTable"))
    for name, colour in zip(names, table, strict=True):
        ElementTree.SubElement(categories, "Category").text = name
        ElementTree.SubElement(colours, "Entry", {f"c{n}": str(c) for n, c in enumerate(colour, 1)})
    return ElementTree.tostring(root, encoding="unicode") + "\n"
