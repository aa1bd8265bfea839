"""Sentinel-2 products as ESA distributes them: a .SAFE folder with a JPEG 2000 file for each band.

GDAL opens such a product as several rasters, of which one is an 8-bit preview, and leaves the
offset of processing baseline 04.00 to its user. So a product is read here as its bands' own files.
"""

import re
from pathlib import Path
from xml.etree import ElementTree

from earthadapt.runtime.errors import UserError

# In the order of `band_id` in the metadata.
BANDS = ("B01", "B02", "B03", "B04", "B05", "B06", "B07", "B08", "B8A", "B09", "B10", "B11", "B12")
METADATA = "MTD_MSIL*.xml"
BAND_FILE = re.compile(rf"_({'|'.join(BANDS)})(?:_(\d\d)m)?\.jp2$")
OFFSET_TAGS = ("BOA_ADD_OFFSET", "RADIO_ADD_OFFSET")  # of levels 2A and 1C


def is_product(path: Path) -> bool:
    """Whether this is a product's folder, or its file of metadata."""
    return path.match(METADATA) if path.is_file() else path.suffix == ".SAFE" and path.is_dir()


def band_files(product: Path) -> list[Path]:
    """Return the file of each band of reflectance, at its finest resolution."""
    folder = product if product.is_dir() else product.parent
    files = sorted(folder.glob("GRANULE/*/IMG_DATA/**/*.jp2"), key=lambda file: file.name[-7:])
    by_band = {band_of(file): file for file in reversed(files)}
    if not (bands := [by_band[band] for band in BANDS if band in by_band]):
        raise ValueError(f"{folder} holds no bands under GRANULE/*/IMG_DATA/. Unpack it again.")
    return bands


def band_of(file: Path) -> str | None:
    """Return the band that a file holds, if it is one of a product's."""
    match = BAND_FILE.search(file.name)
    return match[1] if match and _metadata_of(file) else None


def offset_of(file: Path) -> float:
    """Return what the product's metadata adds to the numbers in a band's file."""
    metadata = _metadata_of(file)
    number = str(BANDS.index(str(band_of(file))))
    try:
        entries = ElementTree.parse(str(metadata)).iter()
        offsets = (e for e in entries if e.tag in OFFSET_TAGS and e.get("band_id") == number)
        return next((float(entry.text or "") for entry in offsets), 0.0)
    except (ElementTree.ParseError, ValueError) as error:
        raise UserError(f"{metadata}: not readable ({error}). Unpack the product again.") from error


def _metadata_of(file: Path) -> Path | None:
    product = next((p.parent for p in file.absolute().parents if p.name == "GRANULE"), None)
    return next(product.glob(METADATA), None) if product else None
