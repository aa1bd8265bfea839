"""The paper's claims, on scores whose differences are known."""

from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest

from earthadapt.evaluation.comparisons import judge_claims, verdict
from earthadapt.evaluation.settings import Bootstrap, Roles, Run
from earthadapt.study.loading import load_grid
from earthadapt.study.plan import claim_roles

SPLITS = ("random_test", "geographic_test")
ROLES = Roles(
    pretraining={"new": "none", "photo": "unimodal", "sensors": "multimodal"},
    fine_tuning="ft",
    trained=["ft", "jt"],
    adapting={"ttt": "jt", "ttt_geo": "jt"},
    geographic={"ttt_geo": "ttt"},
)
FINE_TUNED = {
    5: {"new": 0.1, "photo": 0.4, "sensors": 0.2},
    100: {"new": 0.57, "photo": 0.6, "sensors": 0.6},
}
JOINT = {"jt": 0.5, "ttt": 0.54, "ttt_geo": 0.54}


def judged(runs, score, spread=0.005, roles=ROLES):
    def of(run, split):
        noise = np.random.default_rng(list(f"{run}{split}".encode())).normal(0, spread, 200)
        return score(run, split) + np.concatenate([[0], noise])

    scores = SimpleNamespace(of=of, bootstrap=Bootstrap())
    table = judge_claims(runs, lambda _: SPLITS, roles, scores)
    return {(row.claim, row.split): row for row in table.itertuples()}


def known_score(run, split):
    score = FINE_TUNED[run.budget][run.encoder] if run.method == "ft" else JOINT[run.method]
    return score - (0.2 if split == "geographic_test" else 0)


def test_a_difference_of_rounding_decides_nothing():
    assert verdict(1e-9, 3e-8, 0) == verdict(-3e-8, -1e-9, 0) == "undecided"
    assert (verdict(1e-4, 1, 0), verdict(-1, -1e-4, 0)) == ("supported", "contradicted")


def test_each_claim_gets_its_difference_and_verdict():
    methods = [("ft", 5), ("ft", 100), *product(JOINT, [100])]
    runs = [Run(t, e, *m, s) for t, e, m, s in product("ab", ROLES.pretraining, methods, (1, 2))]
    rows = judged(runs, known_score)
    expected = {("scores_fall", "geographic_test"): (pytest.approx(0.2), "supported")}
    for claim, estimate, judgement in (
        ("pretraining_helps", 0.2, "supported"),
        ("scratch_competes", -0.03, "supported"),
        ("multimodal_helps", -0.2, "contradicted"),
        ("ttt_helps", 0.04, "supported"),
        ("geographic_batches_help", 0, "undecided"),
    ):
        expected |= {(claim, split): (pytest.approx(estimate), judgement) for split in SPLITS}
    assert {name: (row.estimate, row.verdict) for name, row in rows.items()} == expected
    assert {row.seeds for row in rows.values()} == {2}
    assert all(row.ci_low < row.estimate < row.ci_high for row in rows.values())
    assert {row.verdict for row in judged(runs, known_score, spread=np.nan).values()} == {
        "undecided"
    }


def test_only_claims_with_their_runs_are_tested():
    runs = [Run("a", "new", "jt", 100, 1), Run("a", "photo", "ttt", 100, 1)]
    without_ft = ROLES._replace(fine_tuning="")
    assert list(judged(runs, known_score, roles=without_ft)) == [("scores_fall", "geographic_test")]
    assert not judged([Run("a", "none", "mean", 100, 1)], known_score)


def test_a_claim_counts_only_the_seeds_of_its_own_runs():
    runs = [Run("a", "new", method, 100, seed) for method in ("jt", "ttt") for seed in (1, 2, 3)]
    rows = judged([Run("a", "new", "ft", 100, 1), *runs], known_score)
    assert rows["scores_fall", "geographic_test"].seeds == 1
    assert rows["ttt_helps", "geographic_test"].seeds == 3


def test_seeds_that_disagree_leave_a_claim_undecided():
    gains = {1: 0.3, 2: -0.1, 3: 0.1}
    runs = [Run("a", "new", method, 100, seed) for method in ("jt", "ttt") for seed in gains]
    rows = judged(runs, lambda run, _: gains[run.seed] if run.method == "ttt" else 0)
    row = rows["ttt_helps", "random_test"]
    assert (row.estimate, row.verdict) == (pytest.approx(0.1), "undecided")


def test_the_papers_encoders_and_methods_take_their_parts():
    roles = claim_roles(load_grid({"study": "paper"}))
    assert {
        group: [name for name, kind in roles.pretraining.items() if kind == group]
        for group in roles.pretraining.values()
    } == {
        "none": ["ConvNeXtV2A", "ConvNeXtV2AMM"],
        "unimodal": ["ScaleMAE", "DINOv3Web", "DINOv3Sat", "SatlasNet"],
        "multimodal": ["MPMAE", "TerraMind", "CopernicusFM", "Galileo"],
    }
    assert roles[1:] == ("ft", ["lp", "ft", "jt"], ROLES.adapting, ROLES.geographic)
