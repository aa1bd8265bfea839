"""The figure of example tiles, with what each jointly trained encoder makes of them."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import product
from math import ceil
from textwrap import fill

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.patches import Patch

from earthadapt.evaluation.metrics import THRESHOLD
from earthadapt.evaluation.records import ExampleTiles
from earthadapt.evaluation.scoring import to_label_units
from earthadapt.evaluation.settings import Run
from earthadapt.report.content import Content
from earthadapt.report.items import format_measurement, report_item
from earthadapt.report.style import INK, PAGE_WIDTH, CaptionedFigure, encoder_style, wrap_name
from earthadapt.tiles.modality import MISSING_CLASS, StoredModality
from earthadapt.tiles.splits import GEOGRAPHIC_TEST, RANDOM_TEST, SPATIAL_CV
from earthadapt.tiles.store import LABEL

# Tol's muted set, then his light one; rarer classes share the grey.
CLASS_COLOURS = (
    "#88CCEE", "#117733", "#DDCC77", "#882255", "#44AA99",
    "#CC6677", "#332288", "#999933", "#AA4499", "#EE8866",
    "#77AADD", "#FFAABB", "#BBCC33", "#99DDAA", "#664400", "#000000",
)  # fmt: skip
OTHER_COLOUR = "#DDDDDD"
NO_DATA_COLOUR = "#FFFFFF"
MAX_HEADROOM = 1.5  # white is at most so many times as bright as a tile's brightest pixels
MIN_SHARED_RANGE = 0.3  # of all bands' range, that each band of a colour image spans
MAX_TILE_SIDE = 0.9  # inches
TEXT_HEIGHT = 0.36

Class = tuple[str, str]  # a modality's name, and that of one of its classes


@report_item(
    "examples",
    for_each=lambda settings: [(run.task,) for run in settings.example_runs],
    title="Example tiles",
)
def draw_examples(content: Content, task: str) -> CaptionedFigure:
    """Draw a column for each tile. Each modality has a row as observed, and one per encoder."""
    everywhere = {
        run: ExampleTiles.read(content.inputs[f"examples {run.slot}"])
        for run in content.settings.example_runs
    }
    by_run = {run: tiles for run, tiles in everywhere.items() if run.task == task}
    first = next(iter(by_run.values()))  # all encoders have the same tiles
    names, splits = content.names, content.results.splits[task]
    class_colours = _class_colours(everywhere.values())
    strips, legend = [], []
    for modality in first.modalities:
        observed = _maps(modality, first.observed)
        versions = {"observed": observed} | {
            run.encoder: _maps(modality, tiles.reconstructed) for run, tiles in by_run.items()
        }
        if modality.categorical:
            shown = np.stack(list(versions.values()))
            palette, entries = _class_palette(modality, shown, class_colours)
            pictures = [palette[values] for values in versions.values()]
            legend += entries
        else:
            pictures = [_to_rgb(values, observed) for values in versions.values()]
        for index, (source, picture) in enumerate(zip(versions, pictures, strict=True)):
            colour = encoder_style(content, source)["color"] if index > 0 else INK
            title = "prediction" if modality.name == LABEL and index else modality.name
            lines = names.readable(title), names.encoder(source) if index > 0 else source
            strips.append(("\n".join(wrap_name(line, 14) for line in lines), colour, picture))

    # Each test split gives as many tiles, or all that it has.
    sizes = [len(splits.rows[name]) for name in splits.test_splits]
    candidates = (np.minimum(sizes, most) for most in range(1, len(first.rows) + 1))
    counts = next(counts for counts in candidates if counts.sum() == len(first.rows))
    tested = list(zip(np.repeat(splits.test_splits, counts), first.rows, strict=True))
    texts = _label_texts(content, list(by_run), tested)
    side = min(MAX_TILE_SIDE, (PAGE_WIDTH - 0.9) / len(first.rows))
    height = side * len(strips) + 0.4 + 0.19 * ceil(len(legend) / 4) + TEXT_HEIGHT * len(texts)
    layout = ConstrainedLayoutEngine(w_pad=0.015, h_pad=0.015, wspace=0, hspace=0)
    figure = Figure((PAGE_WIDTH, height), layout=layout)
    ratios = [side] * len(strips) + [TEXT_HEIGHT] * len(texts)
    axes = figure.subplots(len(ratios), len(first.rows), squeeze=False, height_ratios=ratios)
    for row, (title, cells) in zip(axes[len(strips) :], texts.items(), strict=True):
        for panel, text in zip(row, cells, strict=True):
            place = {"ha": "center", "va": "center", "in_layout": False}
            panel.text(0.5, 0.5, fill(text, 14, max_lines=3, placeholder="…"), size=6, **place)
            panel.set(xticks=[], yticks=[], frame_on=False)
        row[0].set_ylabel(title, rotation=0, ha="right", va="center")
    for row, (title, colour, pictures) in zip(axes, strips, strict=False):
        for panel, picture in zip(row, pictures, strict=True):
            panel.imshow(picture, interpolation="none")
            panel.set(xticks=[], yticks=[], frame_on=False)
        row[0].set_ylabel(title, color=colour, rotation=0, ha="right", va="center")
    titles = {SPATIAL_CV: "Training", RANDOM_TEST: "Random test", GEOGRAPHIC_TEST: names.region}
    for panel, (split, tile) in zip(axes[0], tested, strict=True):
        title = titles.get(split) or names.split(split)
        if split == GEOGRAPHIC_TEST and splits.regions is not None:
            title = splits.regions[tile]
        position = _format_position(splits.lon[tile], splits.lat[tile])
        panel.set_title(f"{wrap_name(title, 12)}\n{position}", fontsize=7, fontweight="normal")
    if legend:
        figure.legend(
            handles=legend, loc="outside lower center", ncols=4, frameon=False, fontsize=7
        )
    refit = " The pictures are by the final model, which may have learnt from these tiles."
    return CaptionedFigure(
        figure,
        f"Test tiles of {names.task(task)}, and what each encoder reconstructs and predicts after "
        "joint training with its first seed, before any adaptation. The tiles are evenly spaced "
        "through each split, not chosen by eye. A tile and its reconstructions share one linear "
        "stretch, which brightens dark colour images; bands in different units get one each. "
        "Classes show the likeliest." + (refit if splits.tested_by_folds else ""),
    )


def _label_texts(
    content: Content, runs: list[Run], tested: list[tuple[str, int]]
) -> dict[str, list[str]]:
    """Return, by the title of their row, the tiles' labels and each run's recorded predictions."""
    summary = content.summaries.get(runs[0].task)
    if not summary or (summary.label.per_pixel and summary.label.categorical):
        return {}
    label = summary.label
    runs = [run for run in runs if run in content.results.records]

    def describe(values: np.ndarray) -> str:
        if label.categorical or label.channels > 1:
            chosen = [values.argmax()] if label.categorical else np.flatnonzero(values > THRESHOLD)
            return ", ".join(label.bands[index].replace("_", " ") for index in chosen) or "none"
        return format_measurement(to_label_units(values, label).item())

    label_title, title = ("mean label", "RMSE") if label.per_pixel else ("label", "prediction")
    texts = defaultdict(list)
    for run, (split, tile) in product(runs, tested):
        columns = content.results.columns(run, split)
        index = np.flatnonzero(columns["row"] == tile).item()
        if label.per_pixel:  # a record holds only sums over the pixels
            error = np.sqrt(columns["squared_error"][index] / columns["count"][index])
            label_text, text = map(format_measurement, (columns["label_mean"][index], error))
        else:
            label_text, text = (describe(columns[name][index]) for name in ("label", "prediction"))
        if run == runs[0]:
            texts[label_title].append(label_text)
        texts[f"{title}\n{wrap_name(content.names.encoder(run.encoder), 14)}"].append(text)
    return texts


def _maps(modality: StoredModality, arrays: dict[str, np.ndarray]) -> np.ndarray:
    """Return a modality's maps. A label's probabilities become class indices, like any other's."""
    values = arrays[modality.name]
    if modality.categorical and modality.name == LABEL:
        return np.where(np.isnan(values).any(axis=1), MISSING_CLASS, values.argmax(axis=1))
    return values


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


def _class_colours(examples: Iterable[ExampleTiles]) -> dict[Class, str]:
    """Give colours to the classes that cover most of all the study's examples."""
    pixels: Counter[Class] = Counter()
    for tiles in examples:
        for modality in (modality for modality in tiles.modalities if modality.categorical):
            maps = np.stack([_maps(modality, tiles.observed), _maps(modality, tiles.reconstructed)])
            codes, counts = np.unique(maps[maps != MISSING_CLASS], return_counts=True)
            classes = [(modality.name, modality.bands[code]) for code in codes]
            pixels.update(dict(zip(classes, counts, strict=True)))
    return dict(zip(dict(pixels.most_common()), CLASS_COLOURS, strict=False))


def _class_palette(
    modality: StoredModality, shown: np.ndarray, colours: dict[Class, str]
) -> tuple[np.ndarray, list[Patch]]:
    """Return (classes + 1, 3) colours, the last for no data, and a legend of the classes shown."""
    palette = [colours.get((modality.name, name), OTHER_COLOUR) for name in modality.bands]
    codes = np.unique(shown[shown != MISSING_CLASS])
    titles = {palette[code]: modality.bands[code] for code in codes}
    if titles.pop(OTHER_COLOUR, None):
        titles[OTHER_COLOUR] = f"other {modality.name}"
    entries = [Patch(color=colour, label=t.replace("_", " ")) for colour, t in titles.items()]
    return mpl.colors.to_rgba_array([*palette, NO_DATA_COLOUR])[:, :3], entries
