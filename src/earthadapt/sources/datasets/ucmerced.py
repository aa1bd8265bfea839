"""UC Merced Land Use: TIFF scenes without positions, in the splits of arXiv:1911.06721."""

from pathlib import Path

from torchgeo.datasets import UCMerced

from earthadapt.sources.datasets.chip import Chip
from earthadapt.sources.datasets.scenes import scene_chips


def chips(folder: Path) -> list[Chip]:
    return scene_chips(folder, UCMerced, UCMerced.base_dir, "uc_merced-{}.txt")
