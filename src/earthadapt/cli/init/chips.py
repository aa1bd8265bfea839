"""The chips of a first study: how to read their folder or index, and the draft of their source.

Each decision that the files suggest is logged with what overrules it.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from earthadapt.cli.init import sources
from earthadapt.cli.init.points import Plots, read_plots
from earthadapt.cli.own_data import plain_number_settings
from earthadapt.cli.point_options import LayerOptions, table_settings, validate_options
from earthadapt.labels.positions import has_positions
from earthadapt.labels.table import cell_texts
from earthadapt.runtime.logs import logger
from earthadapt.sources.chips.files import describe_shape
from earthadapt.sources.chips.importing import place_and_check
from earthadapt.sources.chips.index import ChipIndex, split_named
from earthadapt.sources.chips.settings import IMAGE, SPLIT, ChipPoints, ChipSettings, is_image
from earthadapt.sources.rasters.settings import ATLAS_PREFIX

UNLABELLED = 255  # the usual code for it in masks of a few classes
MAX_CODE_BESIDE_IT = 100


def read_chips(
    file: Path,
    values: list[str],
    reading: dict[str, Any],
    options: LayerOptions,
    takes_own_split: bool,
    study_folder: Path,
) -> tuple[list[Plots], ChipIndex]:
    """Return the chips of each label column, and the index of the last."""

    def index_of(value: str, reading: dict[str, Any]) -> ChipIndex:
        return ChipIndex(cast(ChipPoints, table_settings(file, value, reading)))

    reading = {"chips": None, "merge": "keep"} | reading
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
            settings = _mask_settings(index_of(value, settings | {"masks": True})) | settings
            index = index_of(value, settings)
            plots = Plots(index.points(), index.table, value, settings)
        else:
            index = index_of(value, settings)
            settings |= {"valid": list(index.reading.valid)} if index.reading.valid else {}
            plots = read_plots(file, value, settings, index.table)
        written = {name: setting for name, setting in plots.reading.items() if name != "merge"}
        if "folder" in written:
            written["folder"] = sources.study_path(study_folder, Path(written["folder"]))
        tasks.append(replace(plots, reading=written))
    return tasks, index


def _has_splits(index: ChipIndex) -> bool:
    """Whether a column named `split` has training chips and others, and nothing else."""
    if not index.cells.column_indices(SPLIT):
        return False
    cells = cell_texts(index.cells.column(SPLIT, SPLIT))[index.names.index]
    names = set(map(split_named, cells.unique()))
    return "" not in names and "train" in names and len(names) > 1


def _mask_settings(index: ChipIndex) -> dict[str, Any]:
    """Return the settings of a column of masks, which hold classes if they have a few codes."""
    value, codes = index.reading.value, list(index.survey.codes or ())
    if not codes or "classes" in index.reading.model_fields_set:
        return {"masks": True}
    if len(codes) > MAX_CODE_BESIDE_IT:
        logger.note(
            f"{value} has {len(codes)} values, taken as a quantity. --classes changes that."
        )
        return {"masks": True}
    logger.note(
        f"{value} has masks of the classes {codes}. For a quantity, give --numbers {value}."
    )
    settings: dict[str, Any] = {"masks": True, "classes": True}
    if len(codes) > 2 and codes[-1] == UNLABELLED and codes[-2] < MAX_CODE_BESIDE_IT:
        logger.note(f"{UNLABELLED} is taken to mean no label. The study has that under `missing`.")
        settings["missing"] = [UNLABELLED]
    return settings


def draft_chips(
    index: ChipIndex,
    tasks: list[Plots],
    columns: list[str] | None,
    layers: list[str] | None,
    options: LayerOptions,
    metres: float | None,
    folder: Path,
) -> dict[str, Any]:
    """Draft a source of chips, with the modalities of --columns and --layer."""
    values, points = [plots.value for plots in tasks], tasks[-1].points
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
    of_atlas = [entry for entry in layers or () if entry.split("=")[-1].startswith(ATLAS_PREFIX)]
    modalities = sources.draft_atlas_layers(of_atlas)
    if files := [entry for entry in layers or () if entry not in of_atlas]:
        draft = sources.draft_rasters(files, options, values, size, 1, folder)[0]
        modalities |= draft["sources"]["local"]["modalities"]
    place_and_check(settings, index, points, modalities)
    if columns:
        draft = sources.draft_columns(columns, options, index.table, index.reading, values)
        modalities = draft["sources"][sources.TABLE_SOURCE]["modalities"] | modalities
    source |= {"modalities": modalities} if modalities else {}
    return {"description": "from the chips.", "sources": {"chips": source}}
