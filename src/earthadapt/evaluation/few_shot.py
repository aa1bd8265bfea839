"""The job that measures `LocalCorrection` in each held-out region of a run, beside two controls.

Each draw halves the region, keeping groups together. Labels are drawn from one half, and a smaller
number of them is among a larger one. The other half is scored, without the tiles that overlap a
labelled one. `Region.predict` is given the drawn tiles' labels alone.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree
from scipy.special import expit, logit, softmax
from sklearn.ensemble import ExtraTreesRegressor

from earthadapt.adaptation.local_labels import LocalCorrection
from earthadapt.evaluation.evaluate import read_training_data
from earthadapt.evaluation.few_shot_scores import FAR_SHARE, VARIANTS, FewShotScores
from earthadapt.evaluation.metrics import score, task_metrics
from earthadapt.evaluation.records import Record
from earthadapt.labels.point_set import Points
from earthadapt.methods.features import fit_summary_scales, scaled_summaries
from earthadapt.methods.interface import Context, Predictor
from earthadapt.methods.settings import MethodSettings
from earthadapt.runtime.importing import load
from earthadapt.runtime.job import Job
from earthadapt.tiles.geography import MEAN_RADIUS_KM, unit_vectors
from earthadapt.tiles.regions import overlaps_any, tile_outlines
from earthadapt.tiles.splits import GEOGRAPHIC_TEST, MIN_TILES, SPATIAL_CV, Splits
from earthadapt.tiles.store import TileStore
from earthadapt.tiles.subset import LabelledTiles, Tiles

MAX_SCALING_TILES = 2000
TREES_ON_LABELS_ALONE = 50
# Of the retrained head's distance from the trained one. They were the best on development data.
HEAD_PENALTIES = {"identity": 2, "softmax": 0.5, "sigmoid": 0.5}
HEAD_ITERATIONS = 100


@dataclass(frozen=True)
class Region:
    """A held-out region's tiles, with the predictions and features of a model that never saw it."""

    tiles: Tiles
    predictions: np.ndarray
    features: list[np.ndarray]  # the summaries of the layers, and then any embeddings
    link: str
    # Fits a baseline again with these rows of the store among its own. A network has none.
    refit: Callable[[np.ndarray], Predictor] | None

    def predict(
        self, labelled: np.ndarray, labels: np.ndarray, scored: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Return each variant's predictions at the indices `scored`."""
        lon, lat, before = self.tiles.lon, self.tiles.lat, self.predictions
        known, new = ([block[rows] for block in self.features] for rows in (labelled, scored))
        correct = LocalCorrection(
            before[labelled], labels, known, lon[labelled], lat[labelled], self.link
        )
        if self.refit:
            refitted = self.refit(self.tiles.rows[labelled]).predict_all(self.tiles.part(scored))
        else:
            refitted = self._retrain_head(labelled, labels)[scored]
        table = np.nan_to_num(np.hstack([*self.features, unit_vectors(lon, lat)]))
        trees = ExtraTreesRegressor(TREES_ON_LABELS_ALONE, max_features=1 / 3, random_state=0)
        trees.fit(table[labelled], labels if labels.shape[1] > 1 else labels[:, 0])
        alone = trees.predict(table[scored]).reshape(len(scored), -1)
        corrected = correct(before[scored], new, lon[scored], lat[scored])
        return dict(zip(VARIANTS, (before[scored], corrected, refitted, alone), strict=True))

    def _retrain_head(self, labelled: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Fit a penalised change to the linear head, and return the predictions of all tiles."""
        embeddings, link = self.features[-1].astype(np.float64), self.link
        std = embeddings[labelled].std(axis=0)
        z = (embeddings - embeddings[labelled].mean(axis=0)) / np.where(std > 1e-9, std, np.inf)
        design = np.column_stack([z.clip(-4, 4) / np.sqrt(z.shape[1]), np.ones(len(z))])
        bounded = self.predictions.clip(1e-6, 1 - 1e-6)
        start = {
            "identity": self.predictions,
            "softmax": np.log(bounded),
            "sigmoid": logit(bounded),
        }
        apply = {"identity": np.asarray, "softmax": lambda x: softmax(x, axis=1), "sigmoid": expit}
        known, penalty = design[labelled], HEAD_PENALTIES[link]
        # Newton's method, with a fixed bound on the curvature.
        curvature = known.T @ known * (1 if link == "identity" else 0.5)
        step = np.linalg.inv(curvature + penalty * np.eye(len(curvature)))
        weights = np.zeros((design.shape[1], labels.shape[1]))
        for _ in range(HEAD_ITERATIONS):
            errors = labels - apply[link](start[link][labelled] + known @ weights)
            weights += step @ (known.T @ errors - penalty * weights)
        return apply[link](start[link] + design @ weights)


def make_few_shot(
    job: Job,
    predictor: str,
    methods: Mapping[str, MethodSettings],
    budget: int,
    seed: int,
    counts: Sequence[int],
    draws: int,
    folds: Sequence[int | None],
) -> None:
    """Write a run's `FewShotScores`. `methods` has its settings under "", and any candidates'.

    Each of the `folds` is a held-out region, whose inputs begin with its number. `predictor` refits
    a baseline, or gives a network's embeddings. The predictions themselves are the record's.
    """
    store, splits = TileStore(job.inputs["tiles"]), Splits.read(job.inputs["splits"])
    record = Record.read(job.inputs["record"])
    method = methods[record.provenance.get("candidate", "")]
    split = SPATIAL_CV if folds[0] is not None and splits.regions is None else GEOGRAPHIC_TEST
    tested, shapes = record.splits[split], tile_outlines(store)
    metric = task_metrics(store.task_kind)[store.kind.main_metric]
    groups, region_names = _groups_and_regions(job.inputs, store, splits)
    scores = np.full((len(folds), draws, len(counts), len(VARIANTS), 2), np.nan)
    far_km, names = np.full(scores.shape[:3], np.nan), []
    for number, fold in enumerate(folds):
        prefix = f"{fold} "
        inputs = {r.removeprefix(prefix): p for r, p in job.inputs.items() if r.startswith(prefix)}
        inputs |= {"tiles": job.inputs["tiles"], "whole splits": job.inputs["splits"]}
        rows = Splits.read(inputs["splits"]).rows[split]
        names.append("" if fold is None else str(region_names[rows[0]]))
        columns = {key: a[np.searchsorted(tested["row"], rows)] for key, a in tested.items()}
        context = Context(replace(job, inputs=inputs), read_training_data(inputs, budget), seed)
        region = _region(store, rows, columns["prediction"], predictor, method, context)
        possible = [count for count in counts if count <= len(rows) / 2]
        for draw in range(draws if possible else 0):
            generator = np.random.default_rng([seed, number, draw])
            pool, scored = draw_tiles(groups[rows], shapes[rows], max(possible), generator)
            if len(scored) < MIN_TILES:
                continue
            # The same tiles are far for every count, so that their scores can be compared.
            distances = _km_to_nearest(region.tiles, pool, scored)
            is_far = distances >= np.quantile(distances, 1 - FAR_SHARE)
            for column, count in enumerate(possible):
                labelled = pool[:count]
                if is_far.any():
                    distances = _km_to_nearest(region.tiles, labelled, scored[is_far])
                    far_km[number, draw, column] = distances.min()
                predictions = region.predict(labelled, columns["label"][labelled], scored)
                for variant, values in enumerate(predictions.values()):
                    own = {"row": scored, "label": columns["label"][scored], "prediction": values}
                    far = {key: array[is_far] for key, array in own.items()}
                    far_score = score(metric, far) if is_far.sum() >= MIN_TILES else np.nan
                    scores[number, draw, column, variant] = score(metric, own), far_score
            job.progress(number * draws + draw + 1, len(folds) * draws, "draw")
    if np.isnan(scores[..., 0, 0]).any():
        job.log.note(
            "a region has too few separate tiles for some of local_labels, which get no score"
        )
    FewShotScores(split, names, list(counts), scores, far_km).write(job)


def _region(
    store: TileStore,
    rows: np.ndarray,
    predictions: np.ndarray,
    predictor: str,
    method: MethodSettings,
    context: Context,
) -> Region:
    """Return a region with the features that `predict` would use."""
    tiles, data = Tiles(store, rows), context.data
    scales = fit_summary_scales(data.train.subsample(MAX_SCALING_TILES))
    features = [scaled_summaries(scales, tiles)]
    if "checkpoint" in context.job.inputs:
        network = load(predictor)(method, context).network
        return Region(tiles, predictions, [*features, network.embed(tiles)], store.kind.link, None)

    def refit(extra: np.ndarray) -> Predictor:
        train = LabelledTiles(store, np.union1d(data.train.rows, extra))
        return load(predictor)(method, Context(context.job, data.with_train(train), context.seed))

    if explain := load(predictor)(method, context).explain:
        features = [explain(tiles).features]
    return Region(tiles, predictions, features, store.kind.link, refit)


def draw_tiles(
    groups: np.ndarray, shapes: np.ndarray, count: int, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of `count` tiles to label, in random order, and of those to score.

    The labels come from whole groups that hold half of the tiles.
    """
    members, sizes = np.unique(groups, return_inverse=True, return_counts=True)[1:]
    order = generator.permutation(len(sizes))
    before = np.cumsum(sizes[order]) - sizes[order]
    in_pool = np.isin(members, order[before < len(groups) / 2])
    labelled, scored = (
        generator.permutation(np.flatnonzero(in_pool))[:count],
        np.flatnonzero(~in_pool),
    )
    return labelled, scored[~overlaps_any(shapes[scored], shapes[labelled])]


def _groups_and_regions(
    inputs: Mapping[str, Path], store: TileStore, splits: Splits
) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each row of the store, what keeps it with others, and its region's name."""
    groups, regions = np.arange(len(store)), splits.regions
    if "points" in inputs:
        points, groups = Points.read(inputs["points"]), store.ids()
        order = np.argsort(points.ids, kind="stable")
        points = points.only(order[np.searchsorted(points.ids, groups, sorter=order)])
        # Without groups of their own, a region's points are one group.
        if points.groups is not None and np.any(points.groups != points.regions):
            groups = points.groups
        if points.regions is not None:
            regions = np.array([points.region_name(number) for number in points.regions])
    return groups, np.full(len(store), "") if regions is None else regions


def _km_to_nearest(tiles: Tiles, labelled: np.ndarray, scored: np.ndarray) -> np.ndarray:
    """Return each scored tile's distance to a labelled one, or NaN if any tile has no position."""
    vectors = unit_vectors(tiles.lon, tiles.lat)
    if not np.isfinite(vectors).all():
        return np.full(len(scored), np.nan)
    chords = KDTree(vectors[labelled]).query(vectors[scored])[0]
    return 2 * MEAN_RADIUS_KM * np.arcsin(chords / 2)
