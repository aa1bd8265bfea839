"""The chips of a first study: how to read their folder or index, and the draft of their source.

Each decision that the files suggest is logged with what overrules it.
"""

from pathlib import Path
from typing import Any, cast

from earthadapt.cli.init import sources
from earthadapt.cli.init.points import Plots, read_plots
from earthadapt.cli.own_data import plain_number_settings
from earthadapt.cli.point_options import (
    LayerOptions,
    parse_layers,
    table_settings,
    validate_options,
)
from earthadapt.labels.positions import has_positions
from earthadapt.labels.table import cell_texts, parse_codes
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.logs import logger
from earthadapt.sources.chips.files import describe_shape
from earthadapt.sources.chips.importing import place_and_check
from earthadapt.sources.chips.index import ChipIndex, split_named
from earthadapt.sources.chips.settings import IMAGE, SPLIT, ChipPoints, ChipSettings, is_image
from earthadapt.sources.rasters.settings import ATLAS_PREFIX

UNLABELLED = 255  # the usual code for it in masks of a few classes
MAX_INFERRED_CLASSES = 100


def read_chips(
    file: Path,
    values: list[str],
    reading: dict[str, Any],
    options: LayerOptions,
    takes_own_split: bool,
) -> tuple[list[Plots], ChipIndex]:
    """Return the chips of each label column, and the index of the last."""

    def index_of(value: str, reading: dict[str, Any]) -> ChipIndex:
        return ChipIndex(cast(ChipPoints, table_settings(file, value, reading)))

    reading = {"chips": None} | reading
    if not reading["chips"]:
        reading["classes"] = True
    index = index_of(values[0], reading)
    if not has_positions(index.table, index.reading):
        reading["positions"] = False
        logger.note(
            "not every chip has a position, so test chips may lie beside training chips and "
            "flatter a model. An index can give positions, or a column for --group or --regions."
        )
    if takes_own_split and not {"split", "regions"} & reading.keys() and _has_splits(index):
        reading["split"] = SPLIT
        logger.note("the chips' own split is kept. For folds, remove `split` from the study.")
    tasks = []
    for value in values:
        settings = reading | plain_number_settings(value, options)
        if all(is_image(cell) for cell in cell_texts(index.cells.column(value, "value")) if cell):
            settings["masks"] = True
            settings |= _mask_settings(index_of(value, settings))
            index = index_of(value, settings)
            tasks.append(Plots(index.points(), index.table, value, settings))
        else:
            index = index_of(value, settings)
            settings |= {"valid": list(index.reading.valid)} if index.reading.valid else {}
            tasks.append(read_plots(file, value, settings, index.table))
    return tasks, index


def _has_splits(index: ChipIndex) -> bool:
    """Whether a column named `split` has training chips and others, and nothing else."""
    if not index.cells.column_indices(SPLIT):
        return False
    cells = cell_texts(index.cells.column(SPLIT, SPLIT))[index.names.index]
    names = set(map(split_named, cells.unique()))
    return "" not in names and "train" in names and len(names) > 1


def _mask_settings(index: ChipIndex) -> dict[str, Any]:
    """Return `classes` and `missing` for masks, which hold classes if they have a few codes."""
    reading, value = index.reading, index.reading.value
    codes = [code for code in index.survey.codes if code not in parse_codes(reading.missing)]
    if not codes or ("classes" in reading.model_fields_set and not reading.classes):
        return {}
    if len(codes) > MAX_INFERRED_CLASSES and not reading.classes:
        logger.note(
            f"{value} has {len(codes)} values, taken as a quantity. --classes changes that."
        )
        return {}
    settings: dict[str, Any] = {"classes": True}
    stands_apart = len(codes) > 2 and codes[-1] == UNLABELLED and codes[-2] < MAX_INFERRED_CLASSES
    if stands_apart and UNLABELLED not in parse_codes(reading.valid):
        logger.note(f"{UNLABELLED} is taken to mean no label. --valid {UNLABELLED} changes that.")
        settings["missing"] = [*reading.missing, codes.pop()]
    logger.note(
        f"{value} has masks of the classes {codes}. For a quantity, give --numbers {value}."
    )
    return settings


def draft_chips(
    index: ChipIndex,
    tasks: list[Plots],
    columns: list[str],
    layers: list[str],
    options: LayerOptions,
    metres: float | None,
    folder: Path,
) -> dict[str, Any]:
    """Draft a source of chips, with the modalities of --columns and --layer."""
    values = [plots.value for plots in tasks]
    points = tasks[-1].points
    count, size, _ = shape = index.survey.shape
    bands = index.survey.bands or [f"band{number + 1}" for number in range(count)]
    source: dict[str, Any] = {"kind": "chips", "tile_size": size, "bands": list(bands)}
    source |= {"resolution": metres} if metres else {}
    settings = validate_options(ChipSettings, source)
    logger.note(f"{IMAGE}: {len(index.names):,} chips of {describe_shape(*shape)}.")
    if not index.survey.bands:
        logger.note("the files do not name their bands. Pretrained encoders need them in `bands`.")
    if index.reading.split:
        index.split_names(points.ids)  # refuses any that is not a split
    of_atlas = [entry for entry in layers if entry.split("=")[-1].startswith(ATLAS_PREFIX)]
    files = [entry for entry in layers if entry not in of_atlas]
    for_layers, for_columns = options.divide(parse_layers(files))
    modalities = sources.draft_atlas_layers(of_atlas)
    if files:  # the draft's grid is not used, since each chip has its own
        draft, _, _ = sources.draft_rasters(
            files, for_layers if columns else options, values, size, metres=1, folder=folder
        )
        modalities |= draft["sources"]["local"]["modalities"]
    place_and_check(settings, index, points, modalities)
    if columns:
        draft = sources.draft_columns(columns, for_columns, index.table, index.reading, values)
        groups = draft["sources"][sources.TABLE_SOURCE]["modalities"]
        if shared := groups.keys() & modalities.keys():
            raise UserError(f"--layer: {min(shared)} names columns too. Give it another NAME=.")
        modalities = groups | modalities
    source |= {"modalities": modalities} if modalities else {}
    return {"description": "from the chips.", "sources": {"chips": source}}
