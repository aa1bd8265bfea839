"""Reading a label file of any kind into a table."""

from dataclasses import replace
from pathlib import Path

from earthadapt.labels import sheets
from earthadapt.labels.geojson import read_geojson
from earthadapt.labels.positions import with_a_row_for_each_part
from earthadapt.labels.settings import GRANULES, JSON, TEXT, VECTORS, WORKBOOKS, TablePoints
from earthadapt.labels.table import LabelTable, matches
from earthadapt.runtime.errors import UserError


def read_table(settings: TablePoints) -> LabelTable:
    """Read the file, with a row for each part of a feature that has several."""
    return with_a_row_for_each_part(_read_file(settings), settings)


def _read_file(settings: TablePoints) -> LabelTable:
    path = settings.file
    try:
        if path.suffix.lower() in (*TEXT, *WORKBOOKS):  # these do without GDAL, which is slow
            return _read(path, settings)
        from earthadapt.tiles.vector_files import main_files

        with main_files(path) as files:
            table = _read(files[0], settings) if len(files) == 1 else _one_of(files, settings)
        return replace(table, path=path)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Check the path and its rights.") from error


def _one_of(files: list[Path], settings: TablePoints) -> LabelTable:
    """Read the file of an archive that is named as the sheet, or that alone has the labels."""
    names = [file.stem for file in files]
    chosen = sheets.chosen_sheets(settings.file, names, settings)
    within = settings.model_copy(update={"sheet": None})
    tables = [(file.stem, _read(file, within)) for file in files if file.stem in chosen]
    fitting = [each for each in tables if matches(settings.value, each[1].columns)] or tables
    if len(fitting) > 1:
        raise sheets.several_sheets(settings.file, (name for name, _ in fitting))
    name, table = fitting[0]
    return replace(table, layout={**table.layout, "sheet": name})


def _read(path: Path, settings: TablePoints) -> LabelTable:
    suffix = path.suffix.lower()
    if suffix in TEXT:
        return sheets.read_delimited(path, settings)
    if suffix in WORKBOOKS:
        return sheets.read_workbook(path, settings)
    if suffix in JSON and (table := read_geojson(path, settings.encoding)):
        return table
    from earthadapt.labels import vectors
    from earthadapt.tiles.vector_files import PARQUET

    if suffix in PARQUET:
        return vectors.read_parquet(path, settings)
    if suffix in GRANULES:
        return vectors.read_gedi(path, settings)
    if suffix in VECTORS or vectors.is_a_vector_file(path):
        return vectors.read_vector(path, settings)
    return sheets.read_delimited(path, settings)
