"""Where a tile lies on water."""

import re
from collections.abc import Iterable, Mapping

import numpy as np

from earthadapt.runtime.errors import UserError, unknown_name
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.subset import Tiles

WATER_NAMES = {"water", "ocean", "sea", "lake", "open_water", "water_bodies"}


def water_classes(
    modalities: Mapping[str, StoredModality], given: Iterable[str]
) -> dict[str, list[int]]:
    """By class map, the codes of classes that are named like water, or given as NAME=CODE."""
    maps = {name: each for name, each in modalities.items() if each.categorical and each.per_pixel}
    found = {
        name: [
            code
            for code, title in zip(each.codes, each.bands, strict=True)
            if title.lower() in WATER_NAMES
        ]
        for name, each in maps.items()
    }
    for entry in given:
        name, _, code = entry.partition("=")
        if name not in maps:
            raise UserError(f"--water: {unknown_name('class map', name, maps)}")
        codes = list(map(str, maps[name].codes))
        # Classes that only have their codes as names are just those that the plots' tiles reach.
        are_all = list(maps[name].bands) != codes
        if not re.fullmatch(r"-?\d+", code) or (are_all and code not in codes):
            raise UserError(f"--water: {name} has the codes {', '.join(codes)}, and not {code!r}.")
        found[name].append(int(code))
    return {name: codes for name, codes in found.items() if codes}


def _positions(tiles: Tiles, water: Mapping[str, list[int]]) -> dict[str, np.ndarray]:
    """Return the water's positions among the classes of those maps that the tiles have."""
    maps = (each for name, each in tiles.modalities.items() if name in water)
    return {layer.name: np.flatnonzero(np.isin(layer.codes, water[layer.name])) for layer in maps}


def on_water(tiles: Tiles, water: Mapping[str, list[int]], pixels: int) -> np.ndarray:
    """Whether over half of a square around each tile's point is water, in any of the maps.

    The square is about `pixels` wide, and no wider than about half of the tile.
    """
    radius, classes = min(pixels // 2, tiles.tile_size // 4), _positions(tiles, water)
    wet = np.zeros(len(tiles), dtype=bool)
    for positions in tiles.batches(tiles.patches_at_once) if classes else ():
        maps = [(tiles.patches(name, positions, radius), each) for name, each in classes.items()]
        is_wet = np.any([np.isin(patches.values, places) for patches, places in maps], axis=0)
        wet[positions] = maps[0][0].holding(is_wet).sums(radius)[0] > (2 * radius + 1) ** 2 / 2
    return wet


def water_in(tiles: Tiles, position: int, water: Mapping[str, list[int]]) -> np.ndarray:
    """(y, x): where any of the class maps says so."""
    classes = _positions(tiles, water)
    maps = tiles.read(classes, np.array([position]))
    wet = [np.isin(maps[name][0], places) for name, places in classes.items()]
    return np.any([np.zeros((tiles.tile_size,) * 2, dtype=bool), *wet], axis=0)
