"""Opening any vector file that OGR reads, also within an archive, for labels and for regions.

Importing pyogrio is slow, so code that runs during planning imports this module inside functions.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pyogrio

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.text import ARCHIVES, NAME_THE_ENCODING, decode, note_encoding, unpacked

PARQUET = (".parquet", ".geoparquet")
# An archive's main files are those of the first group that it has. The last are often mere notes.
MAIN_SUFFIXES = (
    (".shp", ".gpkg", ".gdb", ".fgb", ".kml", ".kmz", ".gpx", ".gml", ".geojson", ".mif", ".h5"),
    (*PARQUET, ".geojsonl", ".geojsons", ".hdf5", ".sqlite", ".tab"),
    (".csv", ".tsv", ".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".dbf"),
    (".json", ".txt", ".dat"),
)
CODE_PAGE_OFFSET = 29  # in a .dbf. pyogrio does not report this byte
UNDECLARED_CODE_PAGES = (0x00, 0x57)  # none, and whichever the writer's Windows had


@contextmanager
def open_main_files(path: Path) -> Iterator[list[Path]]:
    """Yield the file itself, or an archive's unpacked main files. Errors then name the archive."""
    if path.suffix.lower() not in ARCHIVES:
        yield [path]
        return
    with unpacked(path) as folder:
        files = sorted(folder.rglob("*"))
        groups = [[file for file in files if file.suffix.lower() in ends] for ends in MAIN_SUFFIXES]
        if not any(groups) and len(files) != 1:
            raise UserError(f"{path}: it holds no table or vector file. Check the archive.")
        try:
            yield next((group for group in groups if group), files)
        except UserError as error:
            raise UserError(str(error).replace(str(folder), str(path))) from error


@contextmanager
def translate_ogr_errors(path: Path) -> Iterator[None]:
    """Turn OGR's errors into a `UserError` that names the file."""
    try:
        with warnings.catch_warnings(action="ignore"):  # GDAL's remarks on ids and measures
            yield
    except (RuntimeError, ValueError, OSError) as error:
        cause = str(error).partition(";")[0]
        parts = " It needs its .shx and .dbf beside it." if path.suffix.lower() == ".shp" else ""
        raise UserError(f"{path}: not a readable vector file ({cause}).{parts}") from error


def read_layer(path: Path, layer: str, encoding: str | None) -> pd.DataFrame:
    """Return one layer as a data frame. `encoding` applies to shapefiles, and else is detected."""
    tables = _sidecars(path, ".dbf")
    if not tables or path.suffix.lower() not in (".shp", ".dbf"):
        return pyogrio.read_dataframe(path, layer=layer, on_invalid="fix")
    with tables[0].open("rb") as file:
        file.seek(CODE_PAGE_OFFSET)
        code_page = int.from_bytes(file.read(1))
    declared = [cpg.read_text("latin-1").strip() for cpg in _sidecars(path, ".cpg")]
    if not (encoding or any(declared)) and code_page in UNDECLARED_CODE_PAGES:
        # GDAL would assume Latin-1, although most such files are UTF-8. Latin-1 keeps every byte.
        raw = pyogrio.read_dataframe(path, encoding="ISO-8859-1", read_geometry=False)
        text = f"field names and then records:   {_all_text(raw)}"  # the detector judges the start
        content = text.encode("latin-1").ljust(len(text) | 1)  # an odd length rules out UTF-16
        encoding = decode(content, path, None, NAME_THE_ENCODING)[1]
    encoding = encoding and encoding.replace("_", "-")
    frame = pyogrio.read_dataframe(path, encoding=encoding, on_invalid="fix")
    if not encoding:
        name = next(filter(None, declared), f"the code page {code_page:#x} of its .dbf")
        note_encoding(path, _all_text(frame), name, NAME_THE_ENCODING)
    return frame


def _all_text(frame: pd.DataFrame) -> str:
    cells = frame.select_dtypes(["object", "string"]).to_numpy().ravel()
    return " ".join(str(text) for text in (*frame.columns, *cells))


def _sidecars(path: Path, suffix: str) -> list[Path]:
    return [file for end in (suffix, suffix.upper()) if (file := path.with_suffix(end)).is_file()]
