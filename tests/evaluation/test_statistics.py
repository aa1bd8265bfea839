"""Metrics, the bootstrap and paired tests."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import r2_score, root_mean_squared_error
from torchmetrics.functional.classification import multilabel_average_precision

from earthadapt.evaluation.bootstrap import ResampledScores, count_blocks, estimate
from earthadapt.evaluation.comparisons import (
    compare,
    holm,
    power_warnings,
    wilcoxon_p,
)
from earthadapt.evaluation.metrics import (
    block_weights,
    mean_average_precision,
    r2,
    rmse,
    spatial_blocks,
)
from earthadapt.evaluation.records import Record, tile_columns
from earthadapt.evaluation.results import Results
from earthadapt.evaluation.settings import Bootstrap, Comparison, Run
from earthadapt.runtime.errors import UserError
from earthadapt.tiles.splits import Splits

seeds = st.integers(0, 10_000)
TILES = 60


@given(seeds, st.sampled_from([(12, 1), (12, 1, 4, 4)]), st.sampled_from([0, 1e6]))
def test_regression_metrics_equal_scikit_learn_on_repeated_tiles(seed, shape, offset):
    generator = np.random.default_rng(seed)
    labels = (offset + generator.normal(size=shape)).astype(np.float32)
    predictions = (labels + generator.normal(size=shape)).astype(np.float32)
    if len(shape) == 4:
        labels[:, :, generator.integers(4)] = np.nan
    weights = generator.integers(1, 4, len(labels))
    truth, predicted = (np.repeat(x, weights, axis=0).astype(float) for x in (labels, predictions))
    pair = truth[~np.isnan(truth)], predicted[~np.isnan(truth)]
    columns = tile_columns(labels, predictions)
    assert r2(columns, weights[None]) == pytest.approx(r2_score(*pair), rel=1e-6)
    assert rmse(columns, weights[None]) == pytest.approx(root_mean_squared_error(*pair))


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(seeds)
def test_map_equals_torchmetrics_with_ties_and_an_absent_class(seed):
    generator = np.random.default_rng(seed)
    labels = (generator.random((30, 4)) < [0.5, 0.2, 0.9, 0]).astype(np.float32)
    scores = generator.random((30, 4)).round(1).astype(np.float32)
    weights = generator.integers(0, 3, 30)
    truth, predicted = (torch.tensor(np.repeat(x, weights, axis=0)) for x in (labels, scores))
    expected = multilabel_average_precision(predicted, truth.long(), 4).item()
    actual = mean_average_precision(tile_columns(labels, scores), weights[None])
    assert actual == pytest.approx(expected, abs=1e-6)


def test_r2_of_constant_labels_is_undefined():
    columns = tile_columns(np.full((5, 1), 0.1, np.float32), np.zeros((5, 1)))
    assert np.isnan(r2(columns, np.ones((1, 5))))


def test_wilcoxon_and_holm_by_hand():
    assert wilcoxon_p(np.array([1.0, 2, 3, 4, 5])) == pytest.approx(1 / 32)
    assert wilcoxon_p(np.array([0.0, -1, 2, 3])) == pytest.approx(2 / 8)
    assert wilcoxon_p(np.zeros(3)) == 1
    assert holm([0.04, 0.01, 0.03]) == pytest.approx([0.06, 0.03, 0.06])


def test_too_few_pairs_are_called_out():
    def family_of_eight(pairs):
        return pd.DataFrame({"family": ["f"] * 8, "n": pairs})

    (sentence,) = power_warnings(family_of_eight(7))
    assert "n = 7 is too small" in sentence
    assert "at least 8 pairs" in sentence
    assert power_warnings(family_of_eight(8)) == []


def test_tiles_of_a_block_are_drawn_together():
    blocks = spatial_blocks(np.array([1.0, 9, 11, -1]), np.array([1.0, 9, 1, 1]), 10)
    weights = np.concatenate(list(block_weights(blocks, 300, seed=0)))
    assert weights.shape == (300, 4)
    assert (weights[:, 0] == weights[:, 1]).all()
    assert (weights[:, 1:].sum(axis=1) == 3).all()


def test_without_positions_tiles_are_resampled():
    assert spatial_blocks(np.full(3, np.nan), np.zeros(3), 10).tolist() == [0, 1, 2]


def results(ttt_digest="same"):
    """Adaptation removes an error that is shared within each 10 degree block."""
    generator = np.random.default_rng(0)
    rows, labels = np.arange(TILES), generator.normal(size=(TILES, 1))
    error = np.repeat(generator.normal(size=(6, 1)), 10, axis=0)
    records = {}
    for seed in range(4):
        for method, share in (("jt", 1 + seed / 10), ("ttt", 0.5)):
            checkpoint = {"key": f"k{seed}", "digest": ttt_digest if method == "ttt" else "same"}
            columns = {"row": rows, **tile_columns(labels, labels + share * error)}
            record = Record("tile_regression", {"test": columns}, {"checkpoint": checkpoint})
            records[Run("t", "e", method, 100, seed)] = record
    splits = Splits({"test": rows}, np.array([]), {}, rows + 0.5, np.zeros(TILES))
    return Results(records, {run: Path(run.slot) for run in records}, {"t": splits})


def first_row(data, **bootstrap):
    comparisons = {"f": Comparison(methods=["ttt"], baseline="jt")}
    return compare(data, comparisons, ResampledScores(data, Bootstrap(**bootstrap))).iloc[0]


def test_comparison_pairs_runs_and_one_seed_gives_one_interval():
    data = results()
    row = first_row(data)
    means = data.scores().query("metric == 'r2'").groupby("method")["value"].mean()
    assert (row["n"], row["p"], row["p_holm"]) == (4, 1 / 16, 1 / 16)
    assert row["mean_gain"] == pytest.approx(means["ttt"] - means["jt"])
    assert row["ci_low"] < row["mean_gain"] < row["ci_high"]
    assert row.equals(first_row(data))
    assert not row.equals(first_row(data, seed=1))


def test_blocks_widen_the_interval_of_spatially_shared_errors():
    blocked, by_tile = (first_row(results(), block_degrees=size) for size in (10, 1))
    assert blocked["ci_high"] - blocked["ci_low"] > 1.3 * (by_tile["ci_high"] - by_tile["ci_low"])


@pytest.mark.parametrize("degrees", [180, 20, 15])  # one, three and four blocks
def test_too_few_blocks_give_no_interval_and_a_size_that_gives_one(degrees):
    data = results()
    row = first_row(data, block_degrees=degrees)
    assert np.isnan([row["ci_low"], row["ci_high"]]).all()
    assert row["mean_gain"] == first_row(data)["mean_gain"]
    scores = ResampledScores(data, Bootstrap(block_degrees=degrees))
    assert scores.remedies([("t", "test")]) == ["bootstrap.block_degrees of 5"]
    assert first_row(data, block_degrees=5)["ci_low"] > 0


def test_blocks_count_as_fewer_if_one_holds_most_tiles():
    assert count_blocks(np.repeat(range(6), 10)) == 6
    data = results()
    data.splits["t"].lon[:] = [*[0] * 51, *range(10, 100, 10)]
    assert count_blocks(data.blocks(10, "t", "test").numbers) == 1
    assert np.isnan(first_row(data)["ci_low"])
    assert ResampledScores(data, Bootstrap()).remedies([("t", "test")]) == [
        "test tiles in more places"
    ]


def test_an_interval_from_five_blocks_covers_the_truth_about_as_often_as_it_says():
    """Each block has its own accuracy, and their expectation is 0.5."""
    generator, run, rows = np.random.default_rng(0), Run("t", "e", "ft", 100, 1), np.arange(100)
    splits = Splits({"test": rows}, np.array([]), {}, rows / 2, np.zeros(100))
    covered = []
    for _ in range(400):
        is_right = generator.random(100) < np.repeat(generator.uniform(0.1, 0.9, 5), 20)
        columns = {"label": np.eye(2)[rows * 0], "prediction": np.eye(2)[1 - is_right]}
        record = Record("single_label", {"test": {"row": rows, **columns}}, {})
        data = Results({run: record}, {}, {"t": splits})
        mean = ResampledScores(data, Bootstrap(resamples=200)).mean([run], "test")
        assert 0 <= mean.low < mean.high <= 1
        covered.append(mean.low <= 0.5 <= mean.high)
    assert 0.91 < np.mean(covered) < 0.99  # plain percentiles cover 0.83


@given(seeds)
def test_an_estimate_is_the_mean_of_each_tasks_mean(seed):
    generator = np.random.default_rng(seed)
    cells = [Run(t, e, "ft", 100, s) for t in "ab" for e in "xy" for s in (1, 2, 3)]
    by_run = {run: np.full(101, generator.normal()) for run in cells if generator.random() < 0.7}
    by_run[Run("a", "z", "ft", 100, 1)] = np.zeros(101)
    table = pd.DataFrame(list(by_run)).assign(value=[v[0] for v in by_run.values()])
    mean = estimate(by_run | {Run("c", "x", "ft", 100, 1): np.full(101, np.nan)}, Bootstrap())
    assert mean.value == pytest.approx(table.groupby("task")["value"].mean().mean())
    assert mean.seeds == table.groupby("task")["seed"].nunique().min()


def test_a_gain_between_different_checkpoints_is_refused():
    with pytest.raises(UserError, match=r"different weights.*Delete these records"):
        first_row(results(ttt_digest="other"))
