"""What goes with a map of classes: their colours, and a copy in whole numbers.

A picture of a predicted map: the prediction, how sure it is, and how unlike the plots.
"""

import json
import re
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from textwrap import fill
from typing import Any
from xml.etree import ElementTree

import numpy as np
import rasterio
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, ListedColormap, LogNorm, Normalize, to_hex
from matplotlib.ticker import LogLocator, StrMethodFormatter

from earthadapt.evaluation.conformal import PERCENT
from earthadapt.prediction.map_files import sidecar_of, whole_numbers_of, writing_geotiff
from earthadapt.report.style import PAGE_WIDTH, add_legend, key, panels, paper_style
from earthadapt.runtime.files import atomic_write, write_text
from earthadapt.runtime.formats import SIGNATURE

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


LONGEST_SIDE, DPI = 1200, 200
# Grey up to 1, and purple for unfamiliar ground, which no usual class has.
DISSIMILARITY = LinearSegmentedColormap.from_list(
    "dissimilarity", [(0, "#EDEDED"), (0.5, "#909090"), (0.5001, "#C77CE8"), (1, "#4B0A75")]
)
MOST_NAMED_CLASSES = 20
LONGEST_NAME = 30
WIDE = 0.55  # height over width; the panels of a flatter map stand below each other


def draw_preview(geotiff: Path, picture: Path) -> None:
    with rasterio.open(geotiff) as raster:
        step = -(-max(raster.shape) // LONGEST_SIDE)
        shape = [max(1, side // step) for side in raster.shape]
        first, *others = raster.descriptions
        shown = [first, *{"lower", "upper", "probability", "dissimilarity"}.intersection(others)]
        indexes = [raster.descriptions.index(name) + 1 for name in shown]
        bands = dict(zip(shown, raster.read(indexes, out_shape=(len(shown), *shape)), strict=True))
        west, south, east, north = raster.bounds
        tags, units = raster.tags(), raster.units[0]
        in_degrees, crs = raster.crs.is_geographic, raster.crs.to_string()
    classes = json.loads(tags.get("classes", "[]"))
    layers = _layers(bands, first, classes, units or "", bool(tags.get("scale")))
    task = tags["task"]
    titles = {first: task if first in ("prediction", "class") else f"{task}: {first}"}
    extent = np.array([west, east, south, north]) / (1 if in_degrees else 1000)
    with paper_style():
        ratio, count = shape[0] / shape[1], len(layers)
        if is_wide := ratio < WIDE:
            figure, axes = panels(count, 1, count * (5.5 * ratio + 0.5) + 0.8, sharex=True)
        else:
            height = min((PAGE_WIDTH - 0.9) / count * ratio, 5) + 1.7
            figure, axes = panels(1, count, height, sharey=True)
        for panel, (title, (values, label, colours)) in zip(axes.flat, layers.items(), strict=True):
            image = panel.imshow(values, extent=extent, interpolation="nearest", **colours)
            if label is not None:
                where = "right" if is_wide else "bottom"
                _scale(figure.colorbar(image, ax=panel, location=where, shrink=0.85, label=label))
            _label(panel, titles.get(title, title), in_degrees, crs)
            panel.label_outer()
            panel.set_anchor("N")
        named = [
            key(name[:LONGEST_NAME], marker="s", color=colour)
            for code, (name, colour) in enumerate(zip(classes, class_colours(classes), strict=True))
            if code in bands[first]
        ]
        add_legend(figure, named[:MOST_NAMED_CLASSES], 4)
        figure.suptitle(f"{tags['run']}\n{fill(tags['trust'], 100)}", fontsize=7.5)
        with atomic_write(picture) as partial:
            figure.savefig(partial, format="png", dpi=DPI, metadata={"Software": SIGNATURE})


def _layers(
    bands: dict[str, np.ndarray], first: str, classes: list[str], units: str, logarithmic: bool
) -> dict[str, tuple[np.ndarray, str | None, dict[str, Any]]]:
    """Return each panel's values, the label of its scale, and its colours, by its title."""
    layers: dict[str, tuple[np.ndarray, str | None, dict[str, Any]]] = {}
    if classes:
        colours = ListedColormap(class_colours(classes))
        layers[first] = bands[first], None, {"cmap": colours, "vmin": -0.5, "vmax": colours.N - 0.5}
        sure = {"cmap": "cividis", "vmin": 1 / len(classes), "vmax": 1}
        layers["Probability"] = bands["probability"], "of the mapped class", sure
    else:
        layers[first] = bands[first], units, _stretch(bands[first], "viridis", logarithmic)
    if "lower" in bands:
        width = bands["upper"] - bands["lower"]
        title = f"Width of the {PERCENT}% interval"
        layers[title] = width, units, _stretch(width, "magma_r", logarithmic)
    unlike = {"cmap": DISSIMILARITY, "vmin": 0, "vmax": 2}
    return layers | {"Dissimilarity": (bands["dissimilarity"], "unfamiliar above 1", unlike)}


def _stretch(values: np.ndarray, colours: str, logarithmic: bool) -> dict[str, Any]:
    known = values[np.isfinite(values)]
    low, high = np.percentile(known, [1, 99]) if len(known) else (0, 1)
    wide = logarithmic and high > 10 * low > 0
    return {"cmap": colours, "norm": (LogNorm if wide else Normalize)(low, high)}


def _scale(scale: Any) -> None:
    if isinstance(scale.norm, LogNorm):
        decades = np.log10(scale.vmax / scale.vmin)
        scale.locator = LogLocator(subs=(1, 2, 5) if decades < 2 else (1,))
        scale.formatter = StrMethodFormatter("{x:g}")
        scale.minorticks_off()


def _label(panel: Axes, title: str, in_degrees: bool, crs: str) -> None:
    system = f" in {crs}" if len(crs) <= LONGEST_NAME else ""
    axes = ("Longitude (°)", "Latitude (°)") if in_degrees else ("x / 1000", f"y / 1000{system}")
    panel.set(title=title, xlabel=axes[0], ylabel=axes[1])
    panel.locator_params(nbins=4)
    panel.ticklabel_format(useOffset=False)
    panel.grid(False)
