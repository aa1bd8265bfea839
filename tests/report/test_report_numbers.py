"""The report's derived numbers, on records whose scores the tests choose."""

import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score, r2_score

from earthadapt.evaluation.records import Record, ResidualBins
from earthadapt.evaluation.settings import Run
from earthadapt.models.model import Checkpoint, Reconstruction
from earthadapt.report.figures import residuals, scores
from earthadapt.report.figures.adaptation import draw_gains, draw_leave_one_out
from earthadapt.report.published_scores import read_published_scores
from earthadapt.report.tables import adaptation, paper
from earthadapt.report.tables.scores import mean_ranks
from earthadapt.runtime.errors import UserError
from earthadapt.tiles.splits import Splits
from earthadapt.tiles.store import TileStore
from tests.support.chosen_scores import content_of, write_records
from tests.support.tiny import OTHER_TASKS, build, plan_of, record_of, splits_of, tiles_of

CNN = {"kind": "cnn", "input": "image"}
STUDY = f"""
extends: tiny.yaml
tasks: {{height: null, mean_height: {OTHER_TASKS["mean_height"]}}}
encoders: {{cnn: null, a: {CNN}, b: {CNN | {"twin_of": "a"}}, c: {CNN}}}
methods: {{no_rain: {{kind: ttt_geo, without: rain, encoders: a}}}}
budgets: [50, 100]
seeds: [1, 2]
report:
  label_bins: {{mean_height: {{random_test: [100]}}}}
  published_ranking: {{random_test: {{mean_height: [c, absent, a, b]}}}}
"""
BY_ENCODER = {"none": 0.1, "a": 0.5, "b": 0.2, "c": 0.4}
BY_METHOD = {"ttt_geo": 0.1, "no_rain": 0.07}


def plan_with_chosen_scores(**changes):
    Path("chosen.yaml").write_text(STUDY)
    plan = plan_of(study="chosen.yaml", **changes)
    return write_records(
        plan, lambda run, _: BY_ENCODER[run.encoder] + BY_METHOD.get(run.method, 0)
    )


def rows(table):
    return {row[0]: row[1:] for row in table.rows}


@pytest.mark.slow
def test_tables_figures_and_the_manuscripts_numbers(tiny, without_figures_of_tiles):
    Path("p.csv").write_text(
        "task,encoder,method,split,value\nmean_height,a,ft,random,0.4\nmean_height,z,ft,random,0.4"
    )
    content = content_of(plan_with_chosen_scores(report={"published_scores": "p.csv"}), draw=True)
    assert rows(adaptation.relative_gains(content))["a"] == ["20.0 ± 0.0"] * 2  # 0.1 of 0.5
    assert rows(adaptation.relative_gains(content))["b"] == ["12.5 ± 0.0"] * 2
    assert rows(adaptation.adaptation_ranks(content))["c"] == ["2.0 ± 0.0", "1.0 ± 0.0"] * 2
    assert rows(adaptation.steps(content))["a"] == ["3, 4"]
    ranks = rows(paper.encoder_ranking(content))
    assert [ranks[name][1] for name in "abc"] == ["1", "3", "2"]
    assert (ranks["Kendall's tau"][1], ranks["Encoders compared"][1]) == ("0.33", "3")

    (change,) = draw_leave_one_out(content).figure.axes[0].containers
    assert change[0].get_xdata() == pytest.approx([-0.03])
    assert "no_rain" not in set(content.scores["method"])
    assert "no rain" not in {title for _, title in mean_ranks(content).columns}
    assert re.search(r"study's are \+0\.100 .* no run: 1\.", scores.draw_published(content).caption)
    panel = residuals.draw_residuals(content).figure.axes[0]
    labels = content.results.records[Run("mean_height", "a", "jt", 100, 1)].splits["random_test"]
    expected = labels["label"].std() * np.mean(np.sqrt([0.5, 0.8, 0.6]))
    assert panel.containers[0][0].get_ydata() == pytest.approx([expected] * 2)
    assert [text.get_text() for text in panel.get_xticklabels()] == ["< 100", "≥ 100"]

    numbers = dict(
        re.findall(r"defineresult{(.*?)}{(.*)}", Path("paper/chosen/results.tex").read_text())
    )
    assert (numbers["score/ft/random"], numbers["gain/ttt_geo/jt/geographic"]) == ("0.37", "0.100")
    assert (
        r"Fine-tuning & b & 0.200 & 0.200"
        in Path("paper/chosen/tables/seeds_ft_mean_height.tex").read_text()
    )


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.05, 0.4, 0.7])
def test_any_part_of_a_grid_can_be_reported(tiny, without_figures_of_tiles, share):
    plan = plan_with_chosen_scores()
    finished = random.Random(1).sample(plan.grid.runs, round(share * len(plan.records)))
    for run in plan.records.keys() - finished:
        plan.records[run].path.unlink()
    content_of(plan, draw=True)
    named = re.findall("<li>(mean_height/.*)</li>", Path("results/chosen/report.html").read_text())
    assert named == [run.slot for run in plan.grid.runs if run not in finished]


def test_binned_residuals_add_up_to_the_pixels():
    generator, bins = np.random.default_rng(0), ResidualBins(10)
    labels, predictions = generator.uniform(-50, 500, (2, 6, 1, 9, 9))
    labels[labels % 3 < 1] = labels[0] = np.nan
    for tiles in ([0], [1, 2], [3, 4, 5]):
        bins.add(labels[tiles], predictions[tiles])
    table, errors = np.array(bins.rows()), (predictions - labels)[labels >= 200]
    expected = [len(errors), errors.sum(), (errors**2).sum()]
    assert table[table[:, 0] >= 200, 1:].sum(axis=0) == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_reconstruction_scores_equal_scikit_learns_and_follow_what_is_left_out(tiny):
    only = {"kind": "ttt", "min_steps": 5, "step_size": 0.03}
    methods = {
        "image_only": only | {"without": ["cover", "rain", "location"]},
        "no_image": only | {"without": "image"},
    }
    plan = plan_of(methods=methods)
    scores = {
        name: Record.read(build(record_of(plan, name))).summaries["geographic_test"][
            "reconstruction"
        ]
        for name in ("jt", *methods)
    }
    assert scores["image_only"]["image"] > max(scores[m]["image"] for m in ("no_image", "jt"))
    store, splits = TileStore(tiles_of(plan).path), Splits.read(splits_of(plan).path)
    checkpoint = Checkpoint.read(record_of(plan, "jt").inputs["checkpoint"].path)
    model, tiles = checkpoint.model({}), splits.rows["geographic_test"]
    batch = {name: torch.from_numpy(store.read(name, tiles)) for name in store.modalities}
    restored = Reconstruction.from_checkpoint(checkpoint, model)
    with torch.no_grad():
        outputs, targets = restored.decoder(model.encoder(batch)), restored.targets(batch)
    guessed = outputs["cover"].argmax(dim=1).flatten()
    assert scores["jt"]["cover"] == pytest.approx(
        balanced_accuracy_score(targets["cover"].flatten(), guessed)
    )
    expected = r2_score(targets["image"].flatten(), outputs["image"].flatten())
    assert scores["jt"]["image"] == pytest.approx(expected, abs=1e-5)


RUNS = [Run("soil_pH", "MPMAE", "ft", budget, 41) for budget in (5, 100)]
CLEAN = "task,encoder,method,budget,split,value\nsoil_pH,MPMAE,ft,5,random_test,-0.25\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r").encode("utf-16"),
        ("\n" + CLEAN.upper() + ",,,,,\n").encode("utf-8-sig"),
        CLEAN.replace(",", "; ").replace(".", ",").replace("\n", ";é\r\n").encode("cp1252"),
        CLEAN.replace(",5,random_test,-", ",5%,Random,\N{MINUS SIGN}").replace(",", "\t").encode(),
        (CLEAN + "soil_pH,MPMAE,ft,100,random_test,NA").encode(),
    ],
)
def test_a_messy_file_of_published_scores_reads_as_the_clean_one(tmp_path, content):
    (tmp_path / "p.csv").write_bytes(content)
    expected = ("soil_pH", "MPMAE", "ft", 5, "random_test", -0.25)
    assert read_published_scores(tmp_path / "p.csv", RUNS) == ([expected], 0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it is empty"),
        (CLEAN.replace("value", "score"), "no column value"),
        (CLEAN.replace("-0.25", "high"), "line 2: .* must be numbers"),
        (CLEAN.replace("-0.25", "45.2"), "not percentages"),
        (CLEAN.replace(".", ","), "row 2 has 7 cells"),
    ],
)
def test_an_invalid_file_of_published_scores_is_named(tmp_path, text, message):
    (tmp_path / "p.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        read_published_scores(tmp_path / "p.csv", RUNS)


@pytest.mark.slow
def test_many_methods_on_many_tasks_give_each_method_a_row(tiny):
    tasks = {f"task_{number}": OTHER_TASKS["mean_height"] for number in range(3)}
    methods = {name: {} for name in ("ttt", "assimilate", "ttt_input", "fused")}
    methods["long_steps"] = {"kind": "ttt", "step_size": 1}  # a fourth that chooses its steps
    content = content_of(plan_with_chosen_scores(tasks=tasks, methods=methods, budgets=[100]))
    panels = draw_gains(content).figure.axes
    titles = [panel.get_title() for panel in panels[:4]]
    assert titles == ["mean height", "task 0", "task 1", "task 2"]
    names = [label.get_text().replace("\n", " ") for label in panels[0].get_yticklabels()]
    assert len(names) == 5
    assert content.names.method("ttt_input") in names
    assert adaptation.steps(content).rows[0][:3] == ["mean height", "a", "3, 4"]


def test_five_encoders_get_a_box_of_their_gains(tiny):
    gains = {"cnn": 0.1, "b": 0.2, "c": 0.3, "d": 0.4, "e": 0.5}
    plan = plan_of(
        tasks={"height": None, "mean_height": OTHER_TASKS["mean_height"]},
        encoders=dict.fromkeys("bcde", CNN),
    )
    write_records(plan, lambda run, _: gains[run.encoder] if run.method == "ttt_geo" else 0)
    (box,) = draw_gains(content_of(plan)).figure.axes[0].patches
    assert box.get_path().get_extents().intervalx == pytest.approx([0.2, 0.4])
