"""`tent` and `ttt_smooth`, which adapt to a test set without its labels."""

from pathlib import Path

import numpy as np
import pytest
import torch

from earthadapt import load_study
from earthadapt.evaluation.records import Record
from earthadapt.methods.tent import entropy
from earthadapt.methods.ttt import smooth
from earthadapt.tiles.geography import unit_vectors
from tests.support.commands import earthadapt
from tests.support.plots import write_plots, write_study
from tests.support.tiny import build, plan_of, read_raster, record_of

METHODS = {
    "ft": None,
    "ttt_geo": {"min_steps": 1, "max_steps": 1},
    "ttt_smooth": {"min_steps": 1, "max_steps": 1},
    "control": {"kind": "ttt_smooth", "max_steps": 0},
    "tent": {"rate": 0.05, "batch_size": 8},
    "episodes": {"kind": "tent", "rate": 0.05, "batch_size": 8, "episodic": True},
}


def test_entropy_is_that_of_the_probabilities():
    logits = torch.tensor([[0.3, -1.2, 2.0]])
    assert entropy(logits, True) == pytest.approx(
        torch.distributions.Categorical(logits=logits).entropy().item()
    )
    assert entropy(logits, False) == pytest.approx(
        torch.distributions.Bernoulli(logits=logits).entropy().mean().item()
    )


def test_smoothing_turns_an_unsure_tile_and_leaves_a_sure_one():
    probabilities = np.tile([0.9, 0.1], (12, 1))
    probabilities[[3, 8]] = [0.4, 0.6], [0.001, 0.999]
    vectors = unit_vectors(np.arange(12.0), np.zeros(12))
    assert np.flatnonzero(smooth(probabilities, vectors, 8, 3).argmax(axis=1)).tolist() == [8]
    np.testing.assert_array_equal(smooth(probabilities[:1], vectors[:1], 8, 3), probabilities[:1])


def test_a_regression_leaves_them_out(tiny):
    grid = plan_of(methods={"tent": {}, "ttt_smooth": {}}).grid
    assert not {"tent", "ttt_smooth"} & {run.method for run in grid.runs}
    assert len(grid.left_out) == 2


@pytest.mark.slow
def test_in_a_study_and_on_a_map(tiny, recording):
    write_plots(tiny)
    splits = {"folds": 0, "hold_out": "Africa"}
    write_study(tiny, {"value": "land use", "classes": True}, methods=METHODS, splits=splits)
    plan = plan_of(study="plots.yaml")
    recording.check_artifacts("without_labels", *(record_of(plan, n) for n in ("tent", "control")))
    names = ["jt", *list(METHODS)[1:]]
    columns = {n: Record.read(build(record_of(plan, n))).splits["geographic_test"] for n in names}
    values = {name: own["prediction"] for name, own in columns.items()}

    confidence = {name: own.max(axis=1).mean() for name, own in values.items()}
    assert confidence["tent"] > confidence["episodes"] > confidence["jt"]
    study = load_study("plots.yaml")
    tiles = study.predictions("plots", "jt", split="geographic_test")
    vectors = unit_vectors(tiles["lon"].to_numpy(), tiles["lat"].to_numpy())
    for smoothed, start in (("ttt_smooth", "ttt_geo"), ("control", "jt")):
        np.testing.assert_allclose(
            values[smoothed], smooth(values[start], vectors, 8, 3), atol=1e-5
        )

    # The random test came first, and left nothing behind.
    again = study.model("plots", "tent").predict_points(tiles[["lon", "lat"]])
    np.testing.assert_allclose(again["p(low)"], values["tent"][:, 1], atol=1e-5)
    for method in ("tent", "ttt_smooth"):
        options = "--config=study=plots.yaml", f"--method={method}", "--resolution=2"
        earthadapt("predict", "region.gpkg", "--out=map.tif", *options)
        probabilities = read_raster(Path("map.tif"))[-2:].sum(axis=0)
        np.testing.assert_allclose(probabilities[np.isfinite(probabilities)], 1, 1e-5)
