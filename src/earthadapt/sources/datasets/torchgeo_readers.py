"""The readers of RESISC45, UC Merced, DeepGlobe and DFC2022, whose files torchgeo lists.

torchgeo skips a missing image silently, so each reader also checks for those.
"""

import glob
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torchgeo.datasets import DFC2022, RESISC45, DeepGlobeLandCover, UCMerced

from earthadapt.sources.datasets.chips import (
    OFFICIAL_SPLITS,
    Chip,
    Mask,
    blame_file,
    damage_error,
    hold_out,
    read_geotiffs,
    read_mask,
    read_photograph,
)
from earthadapt.tiles.splits import RANDOM_TEST, TRAIN, VAL

VAL_SHARE, TEST_SHARE = 0.1, 0.2  # of the training chips, where a data set lacks that split


def resisc45_chips(folder: Path) -> list[Chip]:
    """List NWPU-RESISC45's JPEG scenes, in the splits of arXiv:1911.06721."""
    return _scene_chips(folder, RESISC45, RESISC45.directory, "resisc45")


def ucmerced_chips(folder: Path) -> list[Chip]:
    """List UC Merced Land Use's TIFF scenes, in the splits of arXiv:1911.06721."""
    return _scene_chips(folder, UCMerced, UCMerced.base_dir, "uc_merced")


def _scene_chips(folder: Path, dataset_class: Any, images: str, prefix: str) -> list[Chip]:
    """List photographs that lie in `images/<class>/`, and are named in `<prefix>-<split>.txt`."""
    present = {path.name for path in (folder / images).glob("*/*")}
    chips = []
    for official_split, split in OFFICIAL_SPLITS.items():
        listing = folder / f"{prefix}-{official_split}.txt"
        with blame_file(listing):
            if missing := set(listing.read_text("utf-8").split()) - present:
                cause = f"it lacks {min(missing)}, which {listing.name} lists"
                raise damage_error(folder / images, cause)
            dataset = dataset_class(str(folder), official_split)
        chips += [
            Chip(Path(file).stem, split, partial(_read_image, Path(file)), [dataset.classes[code]])
            for file, code in dataset.samples
        ]
    return chips


def _read_image(path: Path) -> dict[str, np.ndarray]:
    return {"image": read_photograph(path)}


def deepglobe_chips(folder: Path) -> list[Chip]:
    """List DeepGlobe's JPEG images, in torchgeo's train and test splits, and hold out `val`."""
    chips = []
    for split in DeepGlobeLandCover.splits:
        dataset = DeepGlobeLandCover(str(folder), split)
        pairs = zip(map(Path, dataset.image_fns), map(Path, dataset.mask_fns), strict=True)
        masks = {image: mask for image, mask in pairs if not image.name.startswith(".")}
        for mask_folder in {mask.parent for mask in masks.values()}:
            if orphans := set(mask_folder.glob("[!.]*_mask.png")) - set(masks.values()):
                name = min(orphans).name.replace("_mask.png", "_sat.jpg")
                raise damage_error(mask_folder.with_name("images") / name, "there is no such file")
        chips += [
            Chip(
                image.stem.removesuffix("_sat"),
                OFFICIAL_SPLITS[split],
                partial(_read_image, image),
                mask=partial(_read_colour_mask, mask),
            )
            for image, mask in masks.items()
        ]
    return hold_out(chips, VAL, VAL_SHARE)


def _read_colour_mask(path: Path) -> Mask:
    # torchgeo's own conversion would call any stray colour urban.
    red, green, blue = read_photograph(path)
    codes = np.full(red.shape, -1, dtype=np.int8)
    for code, colour in enumerate(DeepGlobeLandCover.colormap):
        codes[(red == colour[0]) & (green == colour[1]) & (blue == colour[2])] = code
    return Mask(codes)


class _LabelledDFC2022(DFC2022):
    def _verify(self) -> None:
        """Check nothing. torchgeo would also insist on the two archives without labels."""


def dfc2022_chips(folder: Path) -> list[Chip]:
    """List DFC2022's labelled aerial images, and hold out `random_test` and `val`."""
    dataset = _LabelledDFC2022(glob.escape(str(folder)), "train")  # it globs its root
    chips = []
    orphans = set((folder / "labeled_train").rglob("[!.]*_UA2012.tif"))  # masks without an image
    for image in (Path(files["image"]) for files in dataset.files):
        mask = image.parent.with_name(DFC2022.target_root) / f"{image.stem}_UA2012.tif"
        orphans.discard(mask)
        name = f"{image.parents[1].name}/{image.stem}"
        images = partial(read_geotiffs, image=(image, 3))
        chips.append(Chip(name, TRAIN, images, mask=partial(read_mask, mask)))
    if orphans:
        mask = min(orphans)
        image = mask.parent.with_name(DFC2022.image_root) / mask.name.replace("_UA2012", "")
        raise damage_error(image, "there is no such file")
    return hold_out(hold_out(chips, RANDOM_TEST, TEST_SHARE), VAL, VAL_SHARE)
