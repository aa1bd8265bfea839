"""The figure of example tiles, beside what each jointly trained encoder reconstructs of them."""

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.patches import Patch

from earthadapt.evaluation.records import ExampleTiles
from earthadapt.report.content import Content
from earthadapt.report.items import report_item
from earthadapt.report.style import INK, PAGE_WIDTH, CaptionedFigure, encoder_style, wrap_name
from earthadapt.tiles.modality import MISSING_CLASS, StoredModality
from earthadapt.tiles.splits import GEOGRAPHIC_TEST, RANDOM_TEST, SPATIAL_CV

# Tol's muted set; rarer classes share the grey.
CLASS_COLOURS = (
    "#88CCEE", "#117733", "#DDCC77", "#882255", "#44AA99",
    "#CC6677", "#332288", "#999933", "#AA4499",
)  # fmt: skip
OTHER_COLOUR = "#DDDDDD"
NO_DATA_COLOUR = "#FFFFFF"
MAX_HEADROOM = 1.5  # white is at most so many times as bright as a tile's brightest pixels
MIN_SHARED_RANGE = 0.3  # of all bands' range, that each band of a colour image spans
MAX_TILE_SIDE = 0.9  # inches


@report_item(
    "examples",
    for_each=lambda settings: [(run.task,) for run in settings.example_runs],
    title="Example tiles",
)
def draw_examples(content: Content, task: str) -> CaptionedFigure:
    """Draw a column for each tile. Each modality has a row as observed, and one per encoder."""
    by_encoder = {
        run.encoder: ExampleTiles.read(content.inputs[f"examples {run.slot}"])
        for run in content.settings.example_runs
        if run.task == task
    }
    first = next(iter(by_encoder.values()))  # all encoders have the same tiles
    names, splits = content.names, content.results.splits[task]
    strips, legend = [], []
    for modality in first.modalities:
        observed = first.observed[modality.name]
        versions = {"observed": observed} | {
            encoder: tiles.reconstructed[modality.name] for encoder, tiles in by_encoder.items()
        }
        if modality.categorical:
            palette, entries = _class_palette(modality, np.stack(list(versions.values())))
            pictures = [palette[values] for values in versions.values()]
            legend += entries
        else:
            pictures = [_to_rgb(values, observed) for values in versions.values()]
        for index, (source, picture) in enumerate(zip(versions, pictures, strict=True)):
            colour = encoder_style(content, source)["color"] if index > 0 else INK
            lines = names.readable(modality.name), names.encoder(source) if index > 0 else source
            strips.append(("\n".join(wrap_name(line, 14) for line in lines), colour, picture))

    side = min(MAX_TILE_SIDE, (PAGE_WIDTH - 0.9) / len(first.rows))
    height = side * len(strips) + 0.4 + 0.19 * np.ceil(len(legend) / 4)
    layout = ConstrainedLayoutEngine(w_pad=0.015, h_pad=0.015, wspace=0, hspace=0)
    figure = Figure((PAGE_WIDTH, height), layout=layout)
    axes = figure.subplots(len(strips), len(first.rows), squeeze=False)
    for row, (title, colour, pictures) in zip(axes, strips, strict=True):
        for panel, picture in zip(row, pictures, strict=True):
            panel.imshow(picture, interpolation="none")
            panel.set(xticks=[], yticks=[], frame_on=False)
        row[0].set_ylabel(title, color=colour, rotation=0, ha="right", va="center")
    titles = {SPATIAL_CV: "Training", RANDOM_TEST: "Random test", GEOGRAPHIC_TEST: names.region}
    for panel, tile in zip(axes[0], first.rows, strict=True):
        split = next(name for name in splits.test_splits if tile in splits.rows[name])
        title = wrap_name(titles.get(split) or names.split(split), 12)
        position = _format_position(splits.lon[tile], splits.lat[tile])
        panel.set_title(f"{title}\n{position}", fontsize=7, fontweight="normal")
    if legend:
        figure.legend(
            handles=legend, loc="outside lower center", ncols=4, frameon=False, fontsize=7
        )
    return CaptionedFigure(
        figure,
        f"Test tiles of {names.task(task)}, and what each encoder reconstructs from its input "
        "after joint training, before any adaptation. The tiles are evenly spaced through each "
        "split, not chosen by eye. A tile and its reconstructions share one linear stretch, which "
        "brightens dark colour images; bands in different units get one each. Classes show the "
        "likeliest.",
    )


def _format_position(lon: float, lat: float) -> str:
    if np.isnan(lon):
        return ""
    return f"{abs(lat):.0f}°{'S' if lat < 0 else 'N'} {abs(lon):.0f}°{'W' if lon < 0 else 'E'}"


def _to_rgb(values: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Turn (tiles, bands, y, x) into pictures (tiles, y, x, 3), stretched to the observed range.

    Three bands become red, green and blue. Otherwise the first band goes through a colour map.
    """
    has_three_bands = values.shape[1] == 3
    if not has_three_bands:
        values, observed = values[:, :1], observed[:, :1]
    low = np.fmin.reduce(observed, axis=(0, 2, 3), keepdims=True)
    high = np.fmax.reduce(observed, axis=(0, 2, 3), keepdims=True)
    span = high - low
    # Three bands in different units keep these separate ranges.
    if not has_three_bands or span.min() > MIN_SHARED_RANGE * (high.max() - low.min()):
        known = observed[np.isfinite(observed)]
        low, high = np.percentile(known if len(known) else [0, 1], [0.5, 99.5])
        span = high - low
        if has_three_bands:  # one snowy tile would turn all the others black
            filled = np.where(np.isnan(observed), low, observed)
            top = np.percentile(filled, 99.5, (1, 2, 3), keepdims=True)
            span = np.minimum(span, MAX_HEADROOM * (top - low))
    scaled = np.clip((values - low) / np.where(span > 0, span, 1), 0, 1)
    if has_three_bands:
        return np.nan_to_num(np.moveaxis(scaled, 1, -1), nan=1)
    return mpl.colormaps["cividis"].with_extremes(bad=NO_DATA_COLOUR)(scaled[:, 0])[..., :3]


def _class_palette(modality: StoredModality, shown: np.ndarray) -> tuple[np.ndarray, list[Patch]]:
    """Return (classes + 1, 3) colours, the last for no data, and a legend of the classes shown."""
    counts = np.bincount(shown[shown != MISSING_CLASS], minlength=modality.channels)
    present = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    coloured = dict(zip(sorted(present[: len(CLASS_COLOURS)]), CLASS_COLOURS, strict=False))
    colours = [coloured.get(c, OTHER_COLOUR) for c in range(modality.channels)] + [NO_DATA_COLOUR]
    entries = [
        Patch(color=colour, label=modality.bands[c].replace("_", " "))
        for c, colour in coloured.items()
    ]
    if len(present) > len(coloured):
        entries.append(Patch(color=OTHER_COLOUR, label=f"other {modality.name.replace('_', ' ')}"))
    return mpl.colors.to_rgba_array(colours)[:, :3], entries
