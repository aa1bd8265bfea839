"""The names of the files that go with a map."""

from pathlib import Path


def preview_of(geotiff: Path) -> Path:
    return geotiff.with_suffix(".png")


def sidecar_of(geotiff: Path) -> Path:
    return geotiff.with_name(f"{geotiff.name}.aux.xml")


def whole_numbers_of(geotiff: Path) -> Path:
    return geotiff.with_stem(f"{geotiff.stem}_classes")


def areas_of(geotiff: Path) -> Path:
    return geotiff.with_name(f"{geotiff.stem}_areas.csv")


def side_files_of(geotiff: Path, has_classes: bool) -> list[Path]:
    """Return the files that are replaced or deleted when this map is written."""
    copy = whole_numbers_of(geotiff)
    of_classes = [copy, sidecar_of(copy), areas_of(geotiff)] if has_classes else []
    return [preview_of(geotiff), sidecar_of(geotiff), *of_classes]
