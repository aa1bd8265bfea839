"""Opening whatever OGR reads, also within an archive, for labels and regions alike."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import pyogrio

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.text import ARCHIVES, NAME_THE_ENCODING, decoded, note_encoding, unpacked

if TYPE_CHECKING:
    import pandas as pd

PARQUET = (".parquet", ".geoparquet")
# In an archive, the first of these groups that it has counts. The last are often mere notes.
MAIN_FILES = (
    (".shp", ".gpkg", ".gdb", ".fgb", ".kml", ".kmz", ".gpx", ".gml", ".geojson", ".mif", ".h5"),
    (*PARQUET, ".geojsonl", ".geojsons", ".hdf5", ".sqlite", ".tab"),
    (".csv", ".tsv", ".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".dbf"),
    (".json", ".txt", ".dat"),
)
UNDECLARED_CODE_PAGES = (0x00, 0x57)  # in a .dbf: none, and whichever the writer's Windows had


@contextmanager
def main_files(path: Path) -> Iterator[list[Path]]:
    """Yield the file, or those that an archive holds. Messages then name them within it."""
    if path.suffix.lower() not in ARCHIVES:
        yield [path]
        return
    with unpacked(path) as folder:
        files = sorted(folder.rglob("*"))
        groups = ([file for file in files if file.suffix.lower() in g] for g in MAIN_FILES)
        if not (found := next(filter(None, groups), files if len(files) == 1 else [])):
            raise UserError(f"{path}: it holds no table or vector file. Check the archive.")
        try:
            yield found
        except UserError as error:
            raise UserError(str(error).replace(str(folder), str(path))) from error


@contextmanager
def reading_vectors(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # GDAL's remarks on ids and measures
            yield
    except (RuntimeError, ValueError, OSError) as error:
        cause = str(error).partition(";")[0]
        parts = " It needs its .shx and .dbf beside it." if path.suffix.lower() == ".shp" else ""
        raise UserError(f"{path}: not a readable vector file ({cause}).{parts}") from error


def read_layer(path: Path, layer: str, encoding: str | None) -> "pd.DataFrame":
    table = next((each for each in _beside(path, ".dbf")), None)
    if table and path.suffix.lower() in (".shp", ".dbf"):
        return _read_shapefile(path, table, encoding)
    return pyogrio.read_dataframe(path, layer=layer, on_invalid="fix")


def _read_shapefile(path: Path, table: Path, encoding: str | None) -> "pd.DataFrame":
    """GDAL takes text of an undeclared encoding for Latin-1, although most of it is UTF-8."""
    with table.open("rb") as file:
        header = file.read(32).ljust(32, b"\0")
        declared = [each.read_bytes().strip().decode("latin-1") for each in _beside(path, ".cpg")]
        if not (encoding or any(declared)) and header[29] in UNDECLARED_CODE_PAGES:
            fields = file.read(max(0, int.from_bytes(header[8:10], "little") - 33))
            names = [fields[at : at + 11].partition(b"\0")[0] for at in range(0, len(fields), 32)]
            text = b" ".join([b"field names and then records:  ", *names, file.read()[1:]])
            encoding = decoded(text.replace(b"\0", b" "), path, None, NAME_THE_ENCODING)[1]
    frame = pyogrio.read_dataframe(
        path, encoding=encoding and encoding.replace("_", "-"), on_invalid="fix"
    )
    if not encoding:
        texts = frame.select_dtypes(["object", "string"]).to_numpy().ravel()
        page = next(filter(None, declared), f"the code page {header[29]:#x} of its .dbf")
        note_encoding(path, " ".join(map(str, [*frame, *texts])), page, NAME_THE_ENCODING)
    return frame


def _beside(path: Path, suffix: str) -> list[Path]:
    return [file for end in (suffix, suffix.upper()) if (file := path.with_suffix(end)).is_file()]
