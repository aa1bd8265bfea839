"""NWPU-RESISC45: JPEG scenes without positions, in the splits of arXiv:1911.06721."""

from pathlib import Path

from torchgeo.datasets import RESISC45

from earthadapt.sources.datasets.chip import Chip
from earthadapt.sources.datasets.scenes import scene_chips


def chips(folder: Path) -> list[Chip]:
    return scene_chips(folder, RESISC45, RESISC45.directory, "resisc45-{}.txt")
