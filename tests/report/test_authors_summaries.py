"""The summaries that `paper` makes as its authors do, against the libraries that they use."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.cbook import boxplot_stats
from torchmetrics.functional import r2_score
from torchmetrics.functional.classification import multiclass_accuracy

from earthadapt.evaluation.records import ResidualBins
from earthadapt.methods.networks import ReconstructionQuality
from earthadapt.report.figures.residuals import box_statistics
from earthadapt.report.tables.paper import encoder_order
from earthadapt.tiles.modality import StoredModality


def test_reconstruction_is_scored_as_by_torchmetrics():
    torch.manual_seed(0)
    modalities = [
        StoredModality("place", 2, per_pixel=False, encodes="location"),
        StoredModality("rain", 2, per_pixel=False),
        StoredModality("biome", 6, per_pixel=False, categorical=True),
    ]
    values = torch.randn(40, 2) * torch.tensor([1, 0.2]) + torch.tensor([0, 3])
    guess, logits, classes = (
        values + 0.2 * torch.randn(40, 2),
        torch.randn(40, 6),
        torch.arange(40) % 4 - 1,
    )
    scores = []
    for as_authors in (True, False):
        quality = ReconstructionQuality(modalities, as_authors)
        outputs = {"place": guess, "rain": guess, "biome": logits}
        quality.add(outputs, {"place": values, "rain": values, "biome": classes})
        scores.append(quality.take()["reconstruction"])
    pooled = r2_score(guess.flatten(), values.flatten()).item()
    accuracy = multiclass_accuracy(logits, classes, 6, ignore_index=-1).item()
    assert scores[0] == pytest.approx(
        {"place": r2_score(guess, values).item(), "rain": pooled, "biome": accuracy}, 1e-5
    )
    assert scores[1] == pytest.approx(
        {"place": pooled, "rain": pooled, "biome": 2 * accuracy}, 1e-5
    )


@given(st.lists(st.tuples(st.integers(-50, 50), st.integers(1, 9)), min_size=1, max_size=30))
def test_a_box_statistics_counted_values_is_matplotlibs(counted):
    values, counts = np.array(counted).T
    (expected,) = boxplot_stats(np.repeat(values**3, counts))
    box = box_statistics(values**3, counts)
    assert box == pytest.approx({name: expected[name] for name in box})


def test_a_maps_residuals_are_counted_in_bins_that_include_their_upper_edge():
    bins, labels = ResidualBins(10, counted=True), np.array([0, 200, 200, 200.5, np.nan])
    bins.add(labels, labels + np.array([1.2, -3, -3.1, 7, 0]))
    assert bins.summary()["residual_counts"] == [[0, 1, 1], [195, -3, 2], [205, 7, 1]]


def test_ties_in_mean_rank_go_by_score_or_by_name():
    rows = [("b", 1, 0.9), ("b", 2, 0.4), ("a", 1, 0.1), ("a", 2, 0.5)]
    scores = pd.DataFrame(rows, columns=["encoder", "seed", "value"]).assign(task="t", split="s")
    assert encoder_order(scores, "s", "t") == ["b", "a"]
    assert encoder_order(scores, "s", "t", ties_by_name=True) == ["a", "b"]
