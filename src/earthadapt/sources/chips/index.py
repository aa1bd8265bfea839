"""`ChipIndex`: a task's chips as a table, from an index file or from the names of their folders.

The table is then read like any file of labels. Every chip is opened once, for its position and to
refuse one that is damaged or unlike the others, and what is found is cached.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
import pandas as pd
import shapely
from affine import Affine

from earthadapt.keys.input_files import cached_by_file, input_files
from earthadapt.keys.revisions import code_digest
from earthadapt.labels.columns import class_names, first_failed_condition
from earthadapt.labels.files import read_table
from earthadapt.labels.ledger import DROPPED
from earthadapt.labels.point_set import Points
from earthadapt.labels.positions import has_positions
from earthadapt.labels.reader import read_points
from earthadapt.labels.settings import MAX_CLASSES
from earthadapt.labels.table import LabelTable, NumberParser, cell_texts, option, parse_codes
from earthadapt.runtime.errors import UserError
from earthadapt.sources.chips import files
from earthadapt.sources.chips.settings import CHIP, CLASS, IMAGE_SUFFIXES, SPLIT, ChipPoints
from earthadapt.sources.datasets.chips import Footprint, place_chips
from earthadapt.tiles.quantities import matches_any, split_words
from earthadapt.tiles.splits import RANDOM_TEST, TRAIN, VAL

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev"), VAL),
    **dict.fromkeys(("test", "testing"), RANDOM_TEST),
}
MASK_FOLDER = re.compile(
    r"(?i)(.*[\W_])?(mask|label|annotation|target|gt|ground.?truth)s?([\W_]\D*)?"
)
MAX_STRAY_SHARE = 0.1  # of the images in a folder, which may lie deeper or higher than the rest
POINTS_STAGE = "earthadapt.sources.chips.importing:make_points"  # its revision covers a survey
WRITE_AN_INDEX = "give an index of the chips, with --chips and --value (in a study, points.chips)"


class Survey(NamedTuple):
    """What the files of some chips hold, as plain data."""

    shape: Sequence[int]  # bands, y, x
    bands: Sequence[str]  # as the files name them, if they do
    grids: Sequence[Sequence]  # each chip's CRS and affine transform, or nothing
    codes: Sequence[int]  # in the masks, if those hold a few whole numbers
    is_rounded: bool  # whether some hold 64-bit floats


class ChipIndex:
    """The chips that `reading` describes. `cells` is their table, if that has been read already.

    `names` and `masks` give each row's files within `root`, a folder or an archive. Rows that fail
    `where` or lack a label have none.
    """

    def __init__(self, reading: ChipPoints, cells: LabelTable | None = None) -> None:
        self.reading = reading
        file = reading.file
        is_container = file.is_dir() or files.is_archive(file)
        self.root = reading.folder or (file if is_container else file.parent)
        if reading.chips and is_container and file.suffix.lower() != ".zip":
            raise UserError(f"{file}: give the index's own file, and this as {option('folder')}.")
        self.cells = cells = cells or (read_table(reading) if reading.chips else _list(reading))
        names = cell_texts(cells.column(reading.chips or CHIP, "chips"), {""})
        failed = first_failed_condition(
            cells, reading.where, NumberParser(cells, reading.decimal, ())
        )
        is_used = (names != "") & (failed == "")
        labels = pd.Series("", names.index)
        if reading.value:
            labels = cell_texts(cells.column(reading.value, "value"), {""})
            is_used &= labels != ""
        if not is_used.any():
            raise UserError(f"{file}: no row is left that has both a chip and a label.")
        if reading.value and not reading.chips:
            # A folder is a class even if its name is NA.
            like_no_data = set(labels[class_names(labels, valid=reading.valid) == ""])
            valid = *reading.valid, *sorted(like_no_data - {"", *reading.missing})
            self.reading = reading.model_copy(update={"valid": valid})
        self.names = self._locate(names[is_used])
        self.masks = self._locate(labels[is_used]) if reading.masks else pd.Series()
        if len(repeated := self.names[self.names.duplicated()]):
            raise cells.row_error(repeated.index[0], f"{repeated.iloc[0]} is listed twice.")

    def _locate(self, names: pd.Series) -> pd.Series:
        """Return the files that an index names, also by the end of a path, or without a suffix."""
        if not self.reading.chips:
            return names
        names = names.str.replace("\\", "/").str.removeprefix("./")
        is_there = [(self.root / name).is_file() for name in names]
        if all(is_there):
            return names
        by_ending = defaultdict(list)
        for path in map(PurePosixPath, files.list_images(self.root)):
            for form in (path, path.with_suffix("")):
                for start in range(len(form.parts)):
                    by_ending["/".join(form.parts[start:])].append(str(path))
        found: list[str] = []
        for (row, name), is_exact in zip(names.items(), is_there, strict=True):
            paths = [name] if is_exact or name in by_ending[name] else by_ending[name]
            if len(paths) != 1:
                choices = " or ".join(paths[:2])
                cause = f"{name} may be {choices}" if paths else f"there is no {name}"
                remedy = f"Correct the row, or give the chips' folder with {option('folder')}."
                raise self.cells.row_error(row, f"{cause} in {self.root}/. {remedy}")
            found += paths
        return pd.Series(found, names.index)

    @property
    def files(self) -> list[Path]:
        """The files that the chips and their labels are read from."""
        index = input_files(self.reading.file) if self.reading.chips else []
        if not self.root.is_dir():
            return [*index, self.root]
        chips = [self.root / name for name in (*self.names, *self.masks)]
        if absent := [chip for chip in chips if not chip.is_file()]:
            raise UserError(f"{absent[0]}: it is a link to nothing. Mend it, or remove it.")
        return [*index, *chips]

    @cached_property
    def survey(self) -> Survey:
        key = code_digest((POINTS_STAGE,), ()), list(self.names), list(self.masks)
        text = cached_by_file(self.root, key, lambda: json.dumps(self._survey()), self.files)
        return Survey(*json.loads(text))

    def _survey(self) -> Survey:
        grids, shapes, band_names = [], {}, {}
        bands: tuple[str, ...] = ()
        is_rounded = False
        with files.open_folder(self.root) as folder:
            for name in self.names:
                image = files.read_image(folder / name)
                files.pixels_of(image, folder / name)  # refuses values that no tile can hold
                if image.bands:
                    bands = bands or image.bands
                    band_names[name] = f"the bands {', '.join(sorted(image.bands))}"
                is_rounded |= image.values.dtype == np.float64
                depth = " of 8 bits" if image.values.dtype == np.uint8 else ""
                shapes[name] = files.describe_shape(*image.values.shape) + depth
                place = image.footprint
                grids.append([place.crs, *place.transform[:6]] if place else [])
            _require_alike(folder, shapes)
            _require_alike(folder, band_names)
            codes = _mask_codes([folder / name for name in self.masks], image.values.shape[1])
        return Survey(image.values.shape, bands, grids, codes, is_rounded)

    def footprints(self, rows: np.ndarray) -> list[Footprint | None]:
        """Return where the files of these rows say that they lie."""
        size = self.survey.shape[1]
        grids = (self.survey.grids[index] for index in self.names.index.get_indexer(rows.tolist()))
        return [Footprint(g[0], Affine(*g[1:]), size, size) if g else None for g in grids]

    @cached_property
    def table(self) -> LabelTable:
        """The table, with GeoTIFFs' own centres unless the settings name the index's positions."""
        reading = self.reading
        if reading.lon or reading.lat or reading.crs or not all(self.survey.grids):
            return self.cells
        place = place_chips(self.footprints(self.names.index.to_numpy()), self.survey.shape[1])
        centres = pd.Series(shapely.points(place.lon, place.lat), self.names.index)
        # Rows without a file are dropped for what they lack, and not for their position.
        shapes = centres.reindex(self.cells.cells.index).ffill().bfill().to_numpy()
        return replace(self.cells, shapes=shapes, crs=None)

    def points(self) -> Points:
        """Return a point for each usable chip. Those of masks have no labels, but their classes."""
        reading = self.reading
        if reading.positions and not has_positions(self.table, reading):
            pairs = zip(self.names, self.survey.grids, strict=True)
            name = next((name for name, grid in pairs if not grid), "")
            raise UserError(
                f"{self.root / name}: it has no position. Give an index with columns of longitude "
                "and latitude, or set points.positions to false."
            )
        unlabelled = reading.model_copy(update={"value": ""})
        points = read_points(unlabelled if reading.masks else reading, self.table)
        has_file = np.isin(points.ids, self.names.index)
        ledger = (*points.ledger, *points.entries(np.flatnonzero(~has_file), DROPPED, "no file"))
        points = replace(points.only(has_file), ledger=ledger)
        if not (reading.masks and reading.classes):
            return points
        codes = np.setdiff1d(self.survey.codes, parse_codes(reading.missing)).astype(int)
        if len(codes) < 2:
            raise UserError(
                f"{reading.file}: masks of classes must hold from 2 to {MAX_CLASSES:,} whole "
                "numbers, and these do not. For a quantity, set points.classes to false."
            )
        return replace(points, classes=tuple(map(str, codes)))

    def split_names(self, rows: np.ndarray) -> np.ndarray:
        """Return the split that the user gives each of these rows."""
        cells = cell_texts(self.cells.column(self.reading.split or SPLIT, "split"))[rows]
        names = cells.map(split_named)
        if len(unknown := cells[names == ""]):
            cause = f"split: {unknown.iloc[0][:40]!r} is not train, val or test."
            raise self.cells.row_error(unknown.index[0], cause)
        if TRAIN not in set(names) or names.nunique() < 2:
            raise UserError(f"{self.reading.file}: split: it needs train, and val or test.")
        return names.to_numpy()


def _require_alike(folder: Path, descriptions: dict[str, str]) -> None:
    """Refuse the first chip that differs from most. `descriptions` are by the chips' names."""
    for usual, count in Counter(descriptions.values()).most_common(1):
        if odd := [name for name, text in descriptions.items() if text != usual]:
            raise UserError(
                f"{folder / odd[0]}: it has {descriptions[odd[0]]}, and most chips have {usual} "
                f"({count:,} of {len(descriptions):,}). Chips are never resized or converted: make "
                "it like the others, or leave it out."
            )


def _mask_codes(paths: Sequence[Path], size: int) -> list[int]:
    """Check every mask, and return their values if those are a few whole numbers."""
    values: set[float] = set()
    for path in paths:
        mask = read_mask(path, size)
        if len(values) <= MAX_CLASSES:
            values.update(np.unique(mask[~np.isnan(mask)]).tolist())
    are_codes = len(values) <= MAX_CLASSES and all(value % 1 == 0 for value in values)
    return sorted(map(int, values)) if are_codes else []


def read_mask(path: Path, size: int, missing: Sequence[str] = ()) -> np.ndarray:
    """Return a mask as (y, x), with NaN for no label. A no-data value of 0 is taken as a label."""
    image = files.read_image(path, is_mask=True)
    if image.values.shape != (1, size, size):
        raise UserError(
            f"{path}: it has {files.describe_shape(*image.values.shape)}, and the mask of its chip "
            f"must have {files.describe_shape(1, size, size)}."
        )
    mask = files.pixels_of(image._replace(no_data=image.no_data or None), path)[0]
    return np.where(matches_any(mask, parse_codes(missing)), np.nan, mask)


def split_named(text: str) -> str:
    """Return the split that a name such as `Validation` or `seg_train` means, or ""."""
    splits = {SPLIT_WORDS[word] for word in split_words(text) if word in SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 else ""


def _list(reading: ChipPoints) -> LabelTable:
    """Return the table of a folder, an archive or one image. Labels are the names of folders."""
    path = reading.file
    if path.is_dir() and Path.cwd().is_relative_to(path.resolve()):
        raise UserError(f"{path}: figures would be taken for chips. Work outside this folder.")
    if not files.holds_chips(path):
        raise UserError(f"{path}: name its column of the chips' files, with {option('chips')}.")
    names = files.list_images(path) if path.is_dir() or files.is_archive(path) else [path.name]
    if not names:
        raise UserError(f"{path}: it holds no file that ends in {', '.join(IMAGE_SUFFIXES)}.")
    cells = pd.DataFrame({CHIP: names}, range(1, len(names) + 1))
    if reading.value:
        cells = cells.join(_read_folders(path, cells[CHIP]))
    return LabelTable(path, cells)


def _read_folders(root: Path, names: pd.Series) -> pd.DataFrame:
    """Return the class of each file, and its split if the folders give one.

    Levels of folders that all chips share are passed over. A file above the classes has no class.
    """
    folders = names.str.split("/").str[:-1]
    depths = folders.str.len()
    depth = int(depths.quantile(1 - MAX_STRAY_SHARE, interpolation="lower"))
    chips = folders[depths >= depth]
    levels = [chips.str[level] for level in range(depth) if chips.str[level].nunique() > 1]
    splits = [level for level in levels if all(map(split_named, level.unique()))]
    classes = [level for level in levels if not any(level is split for split in splits)]
    # Many images in higher folders are a class too, unless they are unlabelled ones beside `train`.
    is_uneven = depths.between(1, depth - 1).mean() > MAX_STRAY_SHARE
    loses_a_class = is_uneven and not any(map(split_named, chips.iloc[0]))
    if len(classes) != 1 or loses_a_class or any(map(MASK_FOLDER.fullmatch, set(classes[0]))):
        raise UserError(
            f"{root}: the folders of chips such as {names[chips.index[-1]]} do not name one class "
            f"for each. Put each class in a folder of its own, or {WRITE_AN_INDEX}."
        )
    return pd.DataFrame({CLASS: classes[0]} | ({SPLIT: splits[0]} if splits else {}))
