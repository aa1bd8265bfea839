"""DeepGlobe Land Cover: JPEG images with masks in colour, in torchgeo's train and test splits."""

from functools import partial
from pathlib import Path

import numpy as np
from torchgeo.datasets import DeepGlobeLandCover

from earthadapt.sources.datasets.chip import OFFICIAL_SPLITS, VAL_SHARE, Chip, Mask, carved
from earthadapt.sources.datasets.files import damaged, read_photograph
from earthadapt.tiles.splits import VAL


def chips(folder: Path) -> list[Chip]:
    found = []
    for split in DeepGlobeLandCover.splits:
        listed = DeepGlobeLandCover(str(folder), split)
        pairs = zip(map(Path, listed.image_fns), map(Path, listed.mask_fns), strict=True)
        mask_of = {image: mask for image, mask in pairs if not image.name.startswith(".")}
        _require_every_image(set(mask_of.values()))
        found += [
            Chip(
                image.stem.removesuffix("_sat"),
                OFFICIAL_SPLITS[split],
                partial(_images, image),
                mask=partial(_mask, mask),
            )
            for image, mask in mask_of.items()
        ]
    return carved(found, VAL, VAL_SHARE)


def _require_every_image(masks: set[Path]) -> None:
    """Refuse a mask without its image. Only the masks show that one is missing."""
    for folder in {mask.parent for mask in masks}:
        if unlisted := sorted(set(folder.glob("[!.]*_mask.png")) - masks):
            name = unlisted[0].name.replace("_mask.png", "_sat.jpg")
            raise damaged(folder.with_name("images") / name, "there is no such file")


def _images(path: Path) -> dict[str, np.ndarray]:
    return {"image": read_photograph(path)}


def _mask(path: Path) -> Mask:
    # torchgeo's own conversion would call any stray colour urban.
    red, green, blue = read_photograph(path)
    codes = np.full(red.shape, -1, dtype=np.int8)
    for code, colour in enumerate(DeepGlobeLandCover.colormap):
        codes[(red == colour[0]) & (green == colour[1]) & (blue == colour[2])] = code
    return Mask(codes)
