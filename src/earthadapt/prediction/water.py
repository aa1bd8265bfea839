"""Where a tile lies on water."""

from collections.abc import Iterable, Mapping

import numpy as np

from earthadapt.runtime.errors import UserError, unknown_name
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.subset import Tiles

WATER_NAMES = {"water", "ocean", "sea", "lake", "open_water", "water_bodies"}


def water_classes(
    modalities: Mapping[str, StoredModality], given: Iterable[str]
) -> dict[str, list[int]]:
    """By class map, the positions of classes that are named like water, or given as NAME=CODE."""
    maps = {name: each for name, each in modalities.items() if each.categorical and each.per_pixel}
    found = {
        name: [place for place, title in enumerate(each.bands) if title.lower() in WATER_NAMES]
        for name, each in maps.items()
    }
    for entry in given:
        name, _, code = entry.partition("=")
        if name not in maps:
            raise UserError(f"--water: {unknown_name('class map', name, maps)}")
        codes = list(map(str, maps[name].codes))
        if code not in codes:
            raise UserError(f"--water: {name} has the codes {', '.join(codes)}, and not {code!r}.")
        found[name].append(codes.index(code))
    return {name: places for name, places in found.items() if places}


def on_water(tiles: Tiles, classes: Mapping[str, list[int]], pixels: int) -> np.ndarray:
    """Whether over half of a square around each tile's point is water, in any of the maps.

    The square is about `pixels` wide, and no wider than about half of the tile.
    """
    radius = min(pixels // 2, tiles.tile_size // 4)
    wet = np.zeros(len(tiles), dtype=bool)
    for positions in tiles.batches(tiles.patches_at_once) if classes else ():
        maps = [(tiles.patches(name, positions, radius), each) for name, each in classes.items()]
        water = np.any([np.isin(patches.values, places) for patches, places in maps], axis=0)
        wet[positions] = maps[0][0].holding(water).sums(radius)[0] > (2 * radius + 1) ** 2 / 2
    return wet


def water_in(tiles: Tiles, position: int, classes: Mapping[str, list[int]]) -> np.ndarray:
    """(y, x): where any of the class maps says so."""
    maps = tiles.read(classes, np.array([position]))
    wet = [np.isin(maps[name][0], places) for name, places in classes.items()]
    return np.any([np.zeros((tiles.tile_size,) * 2, dtype=bool), *wet], axis=0)
