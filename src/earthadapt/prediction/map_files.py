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


def files_of_a_map(geotiff: Path) -> list[Path]:
    return [geotiff, preview_of(geotiff), whole_numbers_of(geotiff), areas_of(geotiff)]
