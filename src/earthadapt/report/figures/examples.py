"""Example tiles beside their reconstructions."""

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.patches import Patch

from earthadapt.evaluation.records import ExampleTiles
from earthadapt.report.content import Content
from earthadapt.report.items import report_item
from earthadapt.report.style import INK, PAGE_WIDTH, CaptionedFigure, look, wrapped
from earthadapt.tiles.modality import MISSING_CLASS, StoredModality
from earthadapt.tiles.splits import GEOGRAPHIC_TEST, RANDOM_TEST, SPATIAL_CV

# Tol's muted set; rarer classes share the grey.
CLASS_COLOURS = (
    "#88CCEE", "#117733", "#DDCC77", "#882255", "#44AA99",
    "#CC6677", "#332288", "#999933", "#AA4499",
)  # fmt: skip
OTHER_COLOUR, NO_DATA_COLOUR = "#DDDDDD", "#FFFFFF"
MOST_WHITE_HEADROOM = 1.5
LEAST_SHARED_RANGE = 0.3
LARGEST_SIDE = 0.9  # inches


@report_item(
    "examples",
    for_each=lambda settings: [(run.task,) for run in settings.example_runs],
    title="Example tiles",
)
def draw_examples(content: Content, task: str) -> CaptionedFigure:
    import seaborn as sns

    by_encoder = {
        run.encoder: ExampleTiles.read(content.inputs[f"examples {run.slot}"])
        for run in content.settings.example_runs
        if run.task == task
    }
    first, splits = next(iter(by_encoder.values())), content.results.splits[task]
    names, strips, legend = content.names, [], []
    for modality in first.modalities:
        observed = first.observed[modality.name]
        versions = {"observed": observed} | {
            encoder: tiles.reconstructed[modality.name] for encoder, tiles in by_encoder.items()
        }
        if modality.categorical:
            palette, keys = _class_palette(modality, np.stack(list(versions.values())))
            pictures = [palette[values] for values in versions.values()]
            legend += keys
        else:
            is_colour = modality.channels == 3 and _share_a_range(observed)
            pictures = [_stretched(values, observed, is_colour) for values in versions.values()]
        for place, (source, picture) in enumerate(zip(versions, pictures, strict=True)):
            colour = look(source, content.settings.encoders)["color"] if place else INK
            lines = names.of(modality.name), names.encoder(source) if place else source
            strips.append(("\n".join(wrapped(line, 14) for line in lines), colour, picture))

    side = min(LARGEST_SIDE, (PAGE_WIDTH - 0.9) / len(first.rows))
    height = side * len(strips) + 0.4 + 0.19 * np.ceil(len(legend) / 4)
    layout = ConstrainedLayoutEngine(w_pad=0.015, h_pad=0.015, wspace=0, hspace=0)
    figure = Figure((PAGE_WIDTH, height), layout=layout)
    axes = figure.subplots(len(strips), len(first.rows), squeeze=False)
    for row, (title, colour, pictures) in zip(axes, strips, strict=True):
        for panel, picture in zip(row, pictures, strict=True):
            panel.imshow(picture, interpolation="none")
            panel.set(xticks=[], yticks=[])
            sns.despine(ax=panel, left=True, bottom=True)
        row[0].set_ylabel(title, color=colour, rotation=0, ha="right", va="center")
    titles = {SPATIAL_CV: "Training", RANDOM_TEST: "Random test", GEOGRAPHIC_TEST: names.region}
    for panel, tile in zip(axes[0], first.rows, strict=True):
        split = next(name for name in splits.test_splits if tile in splits.rows[name])
        position = _position(splits.lon[tile], splits.lat[tile])
        panel.set_title(
            f"{wrapped(titles.get(split) or names.split(split), 12)}\n{position}",
            fontsize=7,
            fontweight="normal",
        )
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


def _position(lon: float, lat: float) -> str:
    if np.isnan(lon):
        return ""
    return f"{abs(lat):.0f}°{'NS'[int(lat < 0)]} {abs(lon):.0f}°{'EW'[int(lon < 0)]}"


def _share_a_range(observed: np.ndarray) -> bool:
    """Whether the bands could be a picture's, and are not measurements in different units."""
    low, high = (end.reduce(observed, axis=(0, 2, 3)) for end in (np.fmin, np.fmax))
    return bool(np.min(high - low) > LEAST_SHARED_RANGE * (high.max() - low.min()))


def _stretched(values: np.ndarray, observed: np.ndarray, is_colour: bool) -> np.ndarray:
    """(tiles, y, x, 3): three bands as colour, and otherwise the first through a colour map."""
    if values.shape[1] == 3 and not is_colour:
        least, most = (end.reduce(observed, (0, 2, 3), keepdims=True) for end in (np.fmin, np.fmax))
        scaled = (values - least) / np.where(most > least, most - least, 1)
        return np.nan_to_num(np.moveaxis(scaled, 1, -1).clip(0, 1), nan=1)
    bands = slice(3 if values.shape[1] == 3 else 1)
    known = observed[:, bands][np.isfinite(observed[:, bands])]
    low, high = np.percentile(known, [0.5, 99.5]) if len(known) else (0, 1)
    span = np.full((len(values), 1, 1, 1), high - low)
    if values.shape[1] == 3:  # one snowy tile would turn all the others black
        own = np.percentile(np.nan_to_num(observed, nan=low), 99.5, axis=(1, 2, 3), keepdims=True)
        span = np.minimum(span, MOST_WHITE_HEADROOM * (own - low))
    scaled = np.moveaxis(
        np.clip((values[:, bands] - low) / np.where(span > 0, span, 1), 0, 1), 1, -1
    )
    if scaled.shape[-1] == 3:
        return np.nan_to_num(scaled, nan=1)
    return mpl.colormaps["cividis"].with_extremes(bad=NO_DATA_COLOUR)(scaled[..., 0])[..., :3]


def _class_palette(modality: StoredModality, shown: np.ndarray) -> tuple[np.ndarray, list[Patch]]:
    """A colour for each class, then one for -1; and the legend of those that are shown."""
    counts = np.bincount(shown[shown != MISSING_CLASS], minlength=modality.channels)
    present = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    coloured = dict(zip(sorted(present[: len(CLASS_COLOURS)]), CLASS_COLOURS, strict=False))
    colours = [coloured.get(c, OTHER_COLOUR) for c in range(modality.channels)] + [NO_DATA_COLOUR]
    keys = [
        Patch(color=colour, label=modality.bands[c].replace("_", " "))
        for c, colour in coloured.items()
    ]
    if len(present) > len(coloured):
        keys.append(Patch(color=OTHER_COLOUR, label=f"other {modality.name.replace('_', ' ')}"))
    return mpl.colors.to_rgba_array(colours)[:, :3], keys
