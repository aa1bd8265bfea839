"""`predict --local-labels`: from a file's labelled points to the correction of a `Model`.

The intervals are rescaled too. They narrow where the labels tell most, and all widen if the labels'
leave-one-out errors show that they are too narrow for this region.
"""

from collections.abc import Sequence
from math import ceil
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from earthadapt.adaptation.local_labels import MAX_LABELS, MIN_LABELS, LocalCorrection
from earthadapt.evaluation.conformal import COVERAGE_PERCENT
from earthadapt.evaluation.scoring import to_label_units
from earthadapt.labels.columns import class_key
from earthadapt.labels.merging import POSITION_DECIMALS
from earthadapt.labels.point_set import Points
from earthadapt.prediction.model import Correction, Model, log
from earthadapt.prediction.points import cut_tiles
from earthadapt.runtime.errors import UserError, unknown_name_message
from earthadapt.sources.extraction import TileExtractor
from earthadapt.tiles.store import LABEL


def label_array(columns: Sequence[Points], file: Path, model: Model) -> np.ndarray:
    """Return the labels as (points, outputs), like the model's own.

    `columns` are the file's points as read with each column of labels. A multi-label task has one
    for each class.
    """
    points, names = columns[0], model.label.bands
    if len(points) > MAX_LABELS:
        raise UserError(
            f"{file}: it has {len(points):,} labels, and the limit is {MAX_LABELS:,}. With so "
            "many, add them to the study's own plots and run it again."
        )
    if model.label.categorical:
        index_of = {class_key(name): index for index, name in enumerate(names)}
        for name in points.classes:
            if class_key(name) not in index_of:
                message = unknown_name_message("class", name, names)
                raise UserError(f"{file}: {message} A correction cannot add a class.")
        indices = np.array([index_of[class_key(name)] for name in points.classes])
        return np.eye(len(names))[indices[points.labels.astype(int)]]
    if any(not np.array_equal(other.ids, points.ids) for other in columns):
        raise UserError(f"{file}: a row has a value for only some of {', '.join(names)}.")
    labels = np.column_stack([column.labels for column in columns]).astype(np.float64)
    if not model.store.kind.is_regression:
        if not np.isin(labels, (0, 1)).all():
            raise UserError(f"{file}: the columns {', '.join(names)} must hold 0 or 1.")
    elif LABEL not in model.as_given:
        model.schema.check_labels(labels, model.label)
    return labels


def fit_correction(
    model: Model, extractor: TileExtractor, points: Points, labels: np.ndarray, file: Path
) -> Correction:
    """Predict at the labelled points, fit the correction, and log its leave-one-out error."""
    with TemporaryDirectory() as folder:
        all_tiles, rows = cut_tiles(model, extractor, points, Path(folder))
        is_covered = model.coverage.at_points(all_tiles)
        is_new = ~_are_training_plots(model, points, labels)[rows]
        usable = np.flatnonzero(is_covered & is_new)
        causes = {"lack most layers": len(points) - is_covered.sum()}
        causes["are training plots"] = (is_covered & ~is_new).sum()
        unused = "".join(f"; {count:,} {cause}" for cause, count in causes.items() if count)
        if len(usable) < MIN_LABELS:
            raise UserError(
                f"{file}: a correction takes {MIN_LABELS} labels or more, and {len(usable)} can "
                f"be used{unused}."
            )
        tiles, labels = all_tiles.part(usable), labels[rows[usable]]
        predictions, spread, features = model.describe(tiles, with_embeddings=True)
        link = model.store.kind.link
        correct = LocalCorrection(predictions, labels, features, tiles.lon, tiles.lat, link)
    name, before = _error(model, labels, predictions)
    after = _error(model, labels, correct.leave_one_out)[1]
    log.info(
        f"{len(labels):,} local labels{unused}. Leaving out each in turn, the {name} is "
        f"{before:.3g} without the correction, and {after:.3g} with it"
    )
    widening = 1.0
    if model.interval:
        left_out = correct.leave_one_out[:, 0]
        widths = model.interval.calibration.half_widths(left_out, spread)
        widths *= correct.leave_one_out_spread
        ratios = np.sort(np.abs(labels[:, 0] - left_out) / np.maximum(widths, 1e-30))
        # The conformal quantile. Under 9 labels, the largest error is the most that is known.
        rank = min(ceil((len(ratios) + 1) * COVERAGE_PERCENT / 100), len(ratios))
        widening = max(1.0, float(ratios[rank - 1]))
    return Correction(correct, widening, len(labels))


def _are_training_plots(model: Model, points: Points, labels: np.ndarray) -> np.ndarray:
    """Return a mask of the points that repeat a training plot, whose error says too little."""

    def keys(lon: np.ndarray, lat: np.ndarray, values: np.ndarray) -> list[tuple[float, ...]]:
        places = np.round([lon, lat], POSITION_DECIMALS).T
        return list(map(tuple, np.column_stack([places, values.astype(np.float32)]).tolist()))

    train = model.context.data.train
    if not len(train):
        return np.zeros(len(points), dtype=bool)
    known = set(keys(train.lon, train.lat, train.labels(np.arange(len(train)))))
    return np.array([key in known for key in keys(points.lon, points.lat, labels)])


def _error(model: Model, labels: np.ndarray, predictions: np.ndarray) -> tuple[str, float]:
    if model.label.categorical:
        return "share of wrong classes", np.mean(predictions.argmax(1) != labels.argmax(1))
    if not model.store.kind.is_regression:
        return "share of wrong classes", np.mean((predictions > 0.5) != labels)
    errors = to_label_units(predictions, model.label) - to_label_units(labels, model.label)
    return "RMSE", np.sqrt(np.mean(errors**2))
