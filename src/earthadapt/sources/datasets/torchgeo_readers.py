"""Photographs in a folder for each class, as torchgeo lists them.

NWPU-RESISC45: JPEG scenes without positions, in the splits of arXiv:1911.06721.

UC Merced Land Use: TIFF scenes without positions, in the splits of arXiv:1911.06721.

DeepGlobe Land Cover: JPEG images with masks in colour, in torchgeo's train and test splits.

DFC2022: aerial GeoTIFFs with Urban Atlas masks. Only its training images have labels.
"""

import glob
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torchgeo.datasets import DFC2022, RESISC45, DeepGlobeLandCover, UCMerced

from earthadapt.sources.datasets.chips import (
    OFFICIAL_SPLITS,
    VAL_SHARE,
    Chip,
    Mask,
    carved,
    damaged,
    read_bands,
    read_mask,
    read_photograph,
    reading,
)
from earthadapt.tiles.splits import RANDOM_TEST, TRAIN, VAL


def scene_chips(folder: Path, data_set: Callable[..., Any], images: str, lists: str) -> list[Chip]:
    """List the chips. `lists` is the name of each split's list of files, with {} for the split."""
    present = {path.name for path in (folder / images).glob("*/*")}
    chips = []
    for theirs, split in OFFICIAL_SPLITS.items():
        listing = folder / lists.format(theirs)
        with reading(listing):
            named = set(listing.read_text("utf-8").split())
        # torchgeo would leave it out without a word.
        if missing := sorted(named - present):
            name = missing[0]
            raise damaged(folder / images, f"it lacks {name}, which {listing.name} lists")
        with reading(listing):
            listed = data_set(str(folder), theirs)
        chips += [
            Chip(Path(file).stem, split, partial(_scene_images, Path(file)), [listed.classes[code]])
            for file, code in listed.samples
        ]
    return chips


def _scene_images(path: Path) -> dict[str, np.ndarray]:
    return {"image": read_photograph(path)}


def resisc45_chips(folder: Path) -> list[Chip]:
    return scene_chips(folder, RESISC45, RESISC45.directory, "resisc45-{}.txt")


def ucmerced_chips(folder: Path) -> list[Chip]:
    return scene_chips(folder, UCMerced, UCMerced.base_dir, "uc_merced-{}.txt")


def deepglobe_chips(folder: Path) -> list[Chip]:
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
                partial(_deepglobe_images, image),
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


def _deepglobe_images(path: Path) -> dict[str, np.ndarray]:
    return {"image": read_photograph(path)}


def _mask(path: Path) -> Mask:
    # torchgeo's own conversion would call any stray colour urban.
    red, green, blue = read_photograph(path)
    codes = np.full(red.shape, -1, dtype=np.int8)
    for code, colour in enumerate(DeepGlobeLandCover.colormap):
        codes[(red == colour[0]) & (green == colour[1]) & (blue == colour[2])] = code
    return Mask(codes)


TEST_SHARE = 0.2


class _Labelled(DFC2022):
    def _verify(self) -> None:
        """Check nothing. torchgeo would also insist on the two archives without labels."""


def dfc2022_chips(folder: Path) -> list[Chip]:
    listed = _Labelled(glob.escape(str(folder)), "train")  # it makes a pattern of its root
    images = [Path(files["image"]) for files in listed.files]
    masks = [
        image.parent.with_name(DFC2022.target_root) / f"{image.stem}_UA2012.tif" for image in images
    ]
    # Only the masks show that an image is missing.
    if unlisted := sorted(set((folder / "labeled_train").rglob("[!.]*_UA2012.tif")) - set(masks)):
        mask = unlisted[0]
        name = mask.name.replace("_UA2012", "")
        raise damaged(mask.parent.with_name(DFC2022.image_root) / name, "there is no such file")
    found = [
        Chip(
            f"{image.parents[1].name}/{image.stem}",
            TRAIN,
            partial(_dfc2022_images, image),
            mask=partial(read_mask, mask),
        )
        for image, mask in zip(images, masks, strict=True)
    ]
    return carved(carved(found, RANDOM_TEST, TEST_SHARE), VAL, VAL_SHARE)


def _dfc2022_images(path: Path) -> dict[str, np.ndarray]:
    return {"image": read_bands(path, 3)}
