"""DFC2022: aerial GeoTIFFs with Urban Atlas masks. Only its training images have labels."""

import glob
from functools import partial
from pathlib import Path

import numpy as np
from torchgeo.datasets import DFC2022

from earthadapt.sources.datasets.chip import VAL_SHARE, Chip, carved
from earthadapt.sources.datasets.files import damaged, read_bands, read_mask
from earthadapt.tiles.splits import RANDOM_TEST, TRAIN, VAL

TEST_SHARE = 0.2


class _Labelled(DFC2022):
    def _verify(self) -> None:
        """Check nothing. torchgeo would also insist on the two archives without labels."""


def chips(folder: Path) -> list[Chip]:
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
            partial(_images, image),
            mask=partial(read_mask, mask),
        )
        for image, mask in zip(images, masks, strict=True)
    ]
    return carved(carved(found, RANDOM_TEST, TEST_SHARE), VAL, VAL_SHARE)


def _images(path: Path) -> dict[str, np.ndarray]:
    return {"image": read_bands(path, 3)}
