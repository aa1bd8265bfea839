"""Showing a finished map: a PNG preview, and colours and names for its classes in a GIS.

`MapJob.run` calls both public functions once the GeoTIFF is written. They read all else from it.
"""

import json
import re
from collections.abc import Sequence
from itertools import cycle
from math import ceil
from pathlib import Path
from textwrap import fill
from typing import Any
from xml.etree import ElementTree

import numpy as np
import rasterio
from matplotlib import colormaps
from matplotlib.colors import LinearSegmentedColormap, ListedColormap, LogNorm, Normalize, to_hex
from matplotlib.ticker import LogLocator, StrMethodFormatter
from pyproj import CRS

from earthadapt.evaluation.conformal import COVERAGE_PERCENT
from earthadapt.labels.columns import class_key
from earthadapt.prediction.map_files import classes_path, open_cog, preview_path, sidecar_path
from earthadapt.report.style import PAGE_WIDTH, add_legend, create_panels, legend_entry, paper_style
from earthadapt.runtime.files import atomic_write, write_text
from earthadapt.runtime.formats import SIGNATURE
from earthadapt.tiles import geography

MAX_PIXELS_PER_SIDE = 1200
DPI = 200
MAX_LEGEND_CLASSES = 20
MAX_NAME_LENGTH = 30
MIN_METRES_IN_KM = 1000  # a narrower map has its axes in metres
NEGATION = re.compile(
    r"(no|non|not|absent|absence|background|negative|stable)\b|non(?=crop|forest)|0$"
)
WIDE_RATIO = 0.55  # height over width; the panels of a flatter map stand below each other
# Grey up to 1, and purple for unfamiliar ground, which no usual class has.
DISSIMILARITY_COLOURS = LinearSegmentedColormap.from_list(
    "dissimilarity", [(0, "#EDEDED"), (0.5, "#909090"), (0.5001, "#C77CE8"), (1, "#4B0A75")]
)
# A class gets the first unused colour whose pattern is in its name.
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

# A title, (y, x) values, the label of the colour bar if there is one, and options for `imshow`.
Panel = tuple[str, np.ndarray, str | None, dict[str, Any]]


def draw_preview(geotiff: Path, plots: tuple[np.ndarray, np.ndarray] | None = None) -> None:
    """Draw a PNG beside the map, of the prediction, its uncertainty and the dissimilarity.

    `plots` are the longitudes and latitudes of the training plots.
    """
    with rasterio.open(geotiff) as raster:
        step = ceil(max(raster.shape) / MAX_PIXELS_PER_SIDE)
        shape = [max(1, side // step) for side in raster.shape]
        first, *others = raster.descriptions
        tags, units, crs = raster.tags(), raster.units[0], CRS(raster.crs)
        classes = json.loads(tags.get("classes", "[]"))
        certainty = f"p({_presence(classes)})" if len(classes) == 2 else "probability"
        names = [first, *{"lower", "upper", certainty, "dissimilarity"}.intersection(others)]
        indexes = [raster.descriptions.index(name) + 1 for name in names]
        bands = dict(zip(names, raster.read(indexes, out_shape=(len(names), *shape)), strict=True))
        west, south, east, north = raster.bounds
    contents = _panel_contents(bands, tags, classes, units or "")
    step_of_axes, xlabel, ylabel = _axis_labels(crs, east - west)
    extent = np.array([west, east, south, north]) / step_of_axes
    x, y = _plots_within(plots, crs, (west, south, east, north)) / step_of_axes
    with paper_style():
        ratio, count = shape[0] / shape[1], len(contents)
        if is_wide := ratio < WIDE_RATIO:
            figure, axes = create_panels(count, 1, count * (5.5 * ratio + 0.5) + 0.8, sharex=True)
        else:
            height = min((PAGE_WIDTH - 0.9) / count * ratio, 5) + 1.7
            figure, axes = create_panels(1, count, height, sharey=True)
        for panel, (title, values, label, options) in zip(axes.flat, contents, strict=True):
            image = panel.imshow(values, extent=extent, interpolation="nearest", **options)
            if label is not None:
                side = "right" if is_wide else "bottom"
                bar: Any = figure.colorbar(image, ax=panel, location=side, shrink=0.85, label=label)
                if isinstance(bar.norm, LogNorm):
                    decades = np.log10(bar.vmax / bar.vmin)
                    bar.locator = LogLocator(subs=(1, 2, 5) if decades < 2 else (1,))
                    bar.formatter = StrMethodFormatter("{x:g}")
                    bar.minorticks_off()
            panel.set(title=title, xlabel=xlabel, ylabel=ylabel, anchor="N")
            panel.locator_params(nbins=4)
            panel.ticklabel_format(useOffset=False)
            panel.grid(False)
            panel.label_outer()
        # On the last panel, the plots hide no prediction, and explain the dissimilarity.
        size = np.clip(1500 / max(len(x), 1), 0.6, 5)
        axes.flat[-1].scatter(x, y, size, "black", edgecolors="white", linewidths=size / 15)
        axes.flat[-1].set(xlim=extent[:2], ylim=extent[2:])
        handles = [
            legend_entry(classes[code][:MAX_NAME_LENGTH], marker="s", color=colour)
            for code, colour in enumerate(_class_colours(classes))
            if code in bands[first]
        ]
        dots = legend_entry("Training plots", marker=".", color="black")
        add_legend(figure, handles[:MAX_LEGEND_CLASSES] + [dots] * bool(len(x)), 4)
        figure.suptitle(f"{tags['run']}\n{fill(tags['trust'], 100)}", fontsize=7.5)
        with atomic_write(preview_path(geotiff)) as partial:
            figure.savefig(partial, format="png", dpi=DPI, metadata={"Software": SIGNATURE})


def _axis_labels(crs: CRS, width: float) -> tuple[float, str, str]:
    """Return how many of the CRS's units make one of the axes', and the labels of x and y."""
    if crs.is_geographic:
        return 1, "Longitude (°)", "Latitude (°)"
    metres = crs.axis_info[0].unit_conversion_factor
    unit, name = (1000, "km") if width * metres > MIN_METRES_IN_KM else (1, "m")
    system = f", {':'.join(code)}" if (code := crs.to_authority(min_confidence=100)) else ""
    return unit / metres, f"Easting ({name})", f"Northing ({name}){system}"


def _plots_within(
    plots: tuple[np.ndarray, np.ndarray] | None, crs: CRS, bounds: Sequence[float]
) -> np.ndarray:
    """Return the x and y, of shape (2, plots), of those within the map's bounds."""
    if plots is None:
        return np.empty((2, 0))
    west, south, east, north = bounds
    lon, lat = (degrees.tolist() for degrees in plots)
    x, y = np.array(geography.transformer_from_wgs84(crs.to_wkt()).transform(lon, lat))
    x = geography.unwrap_longitude(x, (west + east) / 2) if crs.is_geographic else x
    return np.array([x, y])[:, (west <= x) & (x <= east) & (south <= y) & (y <= north)]


def _presence(classes: Sequence[str]) -> str:
    """Return the one of two classes that is not named like an absence, or else the second."""
    first, second = classes
    return first if _is_negated(second) and not _is_negated(first) else second


def _is_negated(name: str) -> bool:
    return bool(NEGATION.match(class_key(name).replace("_", " ")))


def _panel_contents(
    bands: dict[str, np.ndarray], tags: dict[str, str], classes: list[str], units: str
) -> list[Panel]:
    name, values = next(iter(bands.items()))
    title = tags["task"] if name in ("prediction", "class") else f"{tags['task']}: {name}"
    is_log = bool(tags.get("scale"))
    contents: list[Panel] = []
    if classes:
        cmap = ListedColormap(_class_colours(classes))
        contents.append((title, values, None, {"cmap": cmap, "vmin": -0.5, "vmax": cmap.N - 0.5}))
        band, subject, least = "probability", "the mapped class", 1 / len(classes)
        if len(classes) == 2:
            band, subject, least = f"p({_presence(classes)})", _presence(classes), 0
        options = {"cmap": "cividis", "vmin": least, "vmax": 1}
        contents.append(("Probability", bands[band], f"of {subject[:MAX_NAME_LENGTH]}", options))
    else:
        contents.append((title, values, units, {"cmap": "viridis", "norm": _norm(values, is_log)}))
    if "lower" in bands:
        width = bands["upper"] - bands["lower"]
        options = {"cmap": "magma_r", "norm": _norm(width, is_log)}
        contents.append((f"Width of the {COVERAGE_PERCENT}% interval", width, units, options))
    options = {"cmap": DISSIMILARITY_COLOURS, "vmin": 0, "vmax": 2}
    return [*contents, ("Dissimilarity", bands["dissimilarity"], "unfamiliar above 1", options)]


def _norm(values: np.ndarray, is_log: bool) -> Normalize:
    """Stretch from the 1st to the 99th percentile, on a log scale if a log label spans a decade."""
    finite = values[np.isfinite(values)]
    low, high = np.percentile(finite, [1, 99]) if len(finite) else (0, 1)
    return LogNorm(low, high) if is_log and high > 10 * low > 0 else Normalize(low, high)


def write_class_colours(geotiff: Path, names: Sequence[str], scratch: Path) -> None:
    """Write an integer copy of the class band, since only such a GeoTIFF can hold a colour table.

    Both files also get the classes' names and colours in a sidecar, which GDAL and QGIS read.
    """
    colours = [(*bytes.fromhex(colour[1:]), 255) for colour in _class_colours(names)]
    dtype = np.min_scalar_type(len(names))
    nodata = np.iinfo(dtype).max
    with rasterio.open(geotiff) as source:
        profile = {name: source.profile[name] for name in ("crs", "transform", "height", "width")}
        profile |= {"count": 1, "dtype": dtype.name, "nodata": nodata}
        with open_cog(classes_path(geotiff), scratch, **profile) as raster:
            raster.write_colormap(1, dict(enumerate(colours)))
            raster.update_tags(**source.tags())
            for _, window in source.block_windows():
                classes = np.nan_to_num(source.read(1, window=window), nan=nodata)
                raster.write(classes.astype(dtype), 1, window=window)
    for file in (geotiff, classes_path(geotiff)):
        write_text(sidecar_path(file), _sidecar_xml(names, colours))


def _class_colours(names: Sequence[str]) -> list[str]:
    """Return a hex colour for each class: a usual one for its name, or else one of tab20."""
    unused = {words: list(colours) for words, colours in USUAL_COLOURS.items()}
    tab20 = [to_hex(colour) for colour in colormaps["tab20"](range(20))]
    strong, pale = tab20[::2], tab20[1::2]
    others = cycle(strong[4:] + pale + strong[:4])  # the first four resemble usual colours
    colours = []
    for name in (name.casefold().replace("_", " ") for name in names):
        matching = [words for words in unused if unused[words] and re.search(rf"\b({words})", name)]
        is_usual = matching and not _is_negated(name)
        colours.append(unused[matching[0]].pop(0) if is_usual else next(others))
    return colours


def _sidecar_xml(names: Sequence[str], colours: Sequence[tuple[int, ...]]) -> str:
    root = ElementTree.Element("PAMDataset")
    root.append(ElementTree.Comment(SIGNATURE))
    band = ElementTree.SubElement(root, "PAMRasterBand", band="1")
    ElementTree.SubElement(band, "ColorInterp").text = "Palette"
    categories = ElementTree.SubElement(band, "CategoryNames")
    table = ElementTree.SubElement(band, "ColorTable")
    for name, rgba in zip(names, colours, strict=True):
        ElementTree.SubElement(categories, "Category").text = name
        ElementTree.SubElement(table, "Entry", {f"c{n}": str(c) for n, c in enumerate(rgba, 1)})
    return ElementTree.tostring(root, encoding="unicode") + "\n"
