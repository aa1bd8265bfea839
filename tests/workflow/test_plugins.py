"""The user's own encoders and methods, starting from the tutorial's."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from earthadapt.evaluation.records import Record
from earthadapt.keys.revisions import clear_code_caches, plugin_files, stages_of
from earthadapt.models.model import Checkpoint
from earthadapt.runtime import importing
from earthadapt.runtime.errors import UserError
from earthadapt.tiles.splits import Splits
from earthadapt.workflow.checks import check_unfinished_runs
from tests.support.project import REPOSITORY
from tests.support.tiny import OTHER_TASKS, build, checkpoint_of, plan_of, record_of


@pytest.fixture(autouse=True)
def forget_plugins(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(importing, "_allowed_plugins", set())
    clear_code_caches()
    yield
    for name in [name for name in sys.modules if name.startswith("own")]:
        del sys.modules[name]


@pytest.mark.xdist_group("project")
def test_the_tutorial(project):
    page = (REPOSITORY / "docs/extending.md").read_text()
    (project.root / "mine").mkdir()
    for name, text in re.findall(r"```\w+\n# (\S+)\n(.*?)```", page, re.S):
        for_tiny = text.replace("extends: atlas", "extends: ../tiny.yaml").replace("rgb", "image")
        (project.root / "mine" / name).write_text(for_tiny)
    study, reporting = "study=mine/mine.yaml", {"score": 1, "report": 1}
    of_the_encoder = {"train": 2, "evaluate": 4, "reconstruct": 1} | reporting
    assert project.pending(study, "encoders=[cnn]") == {"evaluate": 1} | reporting
    project.run(study)
    assert b",patches,plain_sgd," in project.read("results/mine/scores.csv")
    assert b"\nplain_sgd,height,geographic_test,plain_sgd,jt,2," in project.read(
        "results/mine/tests.csv"
    )
    for table in ("scores", "ranks", "adaptation_ranks", "relative_gains"):
        text = project.read(f"paper/mine/tables/{table}.tex")
        assert b"patches" in text
        assert b"plain sgd" in text.replace(rb"\\", b" ")
    project.edit("mine/my_method.py", "Plain gradient descent", "Descent")
    assert project.pending(study) == {}
    project.edit("mine/my_method.py", "lr=rate", "lr=2 * rate")
    assert project.pending(study) == {"evaluate": 2} | reporting
    project.edit("mine/my_method.py", "lr=2 * rate", "lr=rate")
    project.edit("mine/my_encoder.py", "GELU", "ReLU")
    assert project.pending(study) == of_the_encoder


def method(source, **settings):
    Path("own.py").write_text(source)
    return plan_of(tasks=OTHER_TASKS, methods={"own": {"kind": "own:predict", **settings}})


def predictions(plan, name):
    record = Record.read(build(record_of(plan, name, "mean_height")))
    return record.splits["geographic_test"]["prediction"], record.provenance


def test_a_method_built_on_the_public_interface_equals_ttt_geo(tiny):
    paper = plan_of(tasks=OTHER_TASKS, methods={"ttt_geo": {"min_steps": 2, "max_steps": 2}})
    plan = method(
        "from earthadapt import adapted\n"
        "def predict(encoder, head, decoder, inputs, targets, steps=5):\n"
        "    assert 'label' not in {*inputs, *targets}\n"
        "    with adapted(encoder, decoder, inputs, targets, steps):\n"
        "        result = head(encoder(inputs)).detach()\n"
        "    for module in (encoder, head, decoder):\n"
        "        next(module.parameters()).data.zero_()\n"
        "    return result\n",
        batching="geographic",
        options={"steps": "2"},  # as --config hands it over
    )
    np.testing.assert_array_equal(predictions(plan, "own")[0], predictions(paper, "ttt_geo")[0])


def test_assimilate_needs_nothing_that_a_plug_in_lacks(tiny):
    source = "from earthadapt.methods.assimilate import Assimilate as predict"
    as_a_plug_in = predictions(method(source, batch_size=64), "own")[0]
    plan = plan_of(tasks=OTHER_TASKS, methods=["assimilate"])
    np.testing.assert_allclose(as_a_plug_in, predictions(plan, "assimilate")[0], rtol=1e-5)
    assert not np.allclose(as_a_plug_in, predictions(plan, "jt")[0], rtol=0.01)


COUNTING = """
import torch
class predict:
    def __init__(self, encoder, head, decoder, data, step: float = 1):
        assert decoder is None
        self.head, self.step, self.calls = head, step, 0
        self.tiles = [sum(len(batch.labels) for batch in part) for part in (data.train, data.val)]
        assert len({int(region) for batch in data.train for region in batch.regions}) == 6
        head.layers.linear.bias.data.zero_()
    def predict(self, inputs, targets):
        self.calls += 1
        moved = self.head.layers.linear.bias.data.add_(self.step)
        assert moved == self.calls * self.step
        return torch.full((len(targets["rain"]), 1), 100.0 * sum(self.tiles) + self.calls)
"""


def test_a_class_starts_from_ft_sees_the_labelled_tiles_and_keeps_state_within_a_split(tiny):
    plan = method(COUNTING, starts_from="ft", batch_size=2, options={"step": "0.5"})
    check_unfinished_runs(plan)
    record = record_of(plan, "own", "mean_height")
    splits = Record.read(build(record)).splits
    rows = Splits.read(record.inputs["splits"].path).rows
    for columns in splits.values():
        calls = columns["prediction"] - 100 * (len(rows["train"]) + len(rows["val"]))
        assert set(calls.flat) == set(range(1, len(calls) // 2 + 1))


OBJECTIVE = """
import torch
def loss(encoder, head, decoder, inputs, targets, labels, weight: float = 1):
    assert "label" not in inputs and "lat" in inputs
    features = encoder(inputs)
    errors = decoder.losses(features, targets).values() if decoder else [torch.zeros(1)]
    return head.loss(features, labels) + weight * torch.stack(list(errors)).nanmean()
"""


def test_an_objective_can_repeat_ft_and_jt_with_another_weight(tiny):
    Path("own.py").write_text(OBJECTIVE)
    own = {"objective": {"kind": "own:loss", "options": {"weight": "3"}}}
    methods = {
        "weighted": {"kind": "jt", "reconstruction_weight": 3},
        "own_jt": {"kind": "jt"} | own,
        "own_ft": {"kind": "ft"} | own,
    }
    plan = plan_of(tasks=OTHER_TASKS, methods=methods)
    predicted = {name: predictions(plan, name)[0] for name in (*methods, "ft", "jt")}
    np.testing.assert_allclose(predicted["own_jt"], predicted["weighted"], rtol=1e-3)
    np.testing.assert_allclose(predicted["own_ft"], predicted["ft"], rtol=1e-3)
    assert not np.allclose(predicted["weighted"], predicted["jt"], rtol=1e-3)
    Path("own.py").write_text(OBJECTIVE.replace("weight *", "2 * weight *"))
    clear_code_caches()
    edited = plan_of(tasks=OTHER_TASKS, methods=methods)
    moved = [
        name for name in predicted if not checkpoint_of(edited, name, "mean_height").path.exists()
    ]
    assert moved == ["own_jt", "own_ft"]


def test_a_public_name_counts_where_a_plug_in_uses_it_and_not_in_its_comments(tiny):
    def key(text):
        Path("own.py").write_text(f"import earthadapt{text}\ndef build(channels): ...")
        clear_code_caches()
        entry = {"kind": "own:build", "input": "image"}
        checkpoint = checkpoint_of(plan_of(encoders={"cnn": None, "own": entry}), "ft")
        return checkpoint.key, stages_of(*checkpoint.code)

    assert key("  # unlike Assimilation") == key("")
    assert "earthadapt.adaptation.assimilation" in key("; earthadapt.Assimilation")[1]


def test_a_key_follows_imports_and_not_the_folder(tiny):
    files = {
        "own_package/__init__.py": "",
        "own_package/net.py": "import torch\nfrom . import parts\ndef build(c):\n import own_help",
        "own_package/parts.py": "A = 1",
        "own_package/unused.py": "A = 1",
        "own_help.py": "from earthadapt import adapted",
    }

    def key(folder, edited=None):
        for name, text in files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_text(text + "\nB = 2" * (name == edited))
        clear_code_caches()
        entry = {"kind": "own_package.net:build", "input": "image", "folder": folder}
        return checkpoint_of(plan_of(encoders={"cnn": None, "own": entry}), "ft").key

    first = key("here")
    assert key("there") == first
    assert "own_package" not in sys.modules
    assert [name for name in files if key("here", name) == first] == ["own_package/unused.py"]


SEVERAL = """
import torch
class Net(torch.nn.Module):
    def __init__(self, channels):
        super().__init__()
        assert channels == {"image": 3, "cover": 3, "lat": 1}
        self.layer = torch.nn.Conv2d(3, 4, 2, 2)
    def forward(self, batch):
        assert batch["cover"].dtype == torch.int64
        return self.layer(batch["image"]) + batch["lat"][:, None, None, None] / 90
"""


def test_an_encoder_of_several_modalities_with_weights(tiny):
    Path("own.py").write_text(SEVERAL)
    weights = {"layer.weight": torch.rand(4, 3, 2, 2), "layer.bias": torch.rand(4)}
    save_file(weights, "w.safetensors")
    entry = {"kind": "own:Net", "inputs": ["image", "cover", "lat"], "weights": "w.safetensors"}
    plan = plan_of(tasks=OTHER_TASKS, encoders={"cnn": None, "own": entry}, methods=["lp", "ttt"])
    assert np.isfinite([predictions(plan, name)[0] for name in ("lp", "ttt")]).all()
    probe = Checkpoint.read(checkpoint_of(plan, "lp", "mean_height").path)
    encoder = probe.model({"weights": Path("w.safetensors")}).encoder
    assert torch.equal(encoder.network.layer.bias, weights["layer.bias"])
    importing._allowed_plugins.clear()
    with pytest.raises(UserError, match="asks for own:Net, which the study does not name"):
        probe.model({})


GOOD = "def predict(encoder, head, decoder, inputs, targets, steps: int = 1): ..."


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        (GOOD, {"options": {"step": 1}}, "methods.own.options: .* Did you mean 'steps'"),
        (GOOD, {"options": {"steps": "many"}}, "options.steps: Input should be a valid integer"),
        (GOOD, {"kind": "own:predit"}, "cannot load own:predit"),
        (GOOD, {"kind": "onw:predict"}, "there is no file onw.py"),
        ("def predict(encoder): ...", {}, "cannot take"),
        ("class predict: ...", {}, "needs predict"),
        ("def predict(:", {}, r"own.py: line 1"),
        ("import absent_library", {}, "No module named 'absent_library'"),
        ("1 / 0", {}, "raised ZeroDivisionError"),
    ],
)
def test_a_mistake_in_a_plugin_is_named_before_any_job(tiny, source, settings, message):
    with pytest.raises(UserError, match=message):
        check_unfinished_runs(method(source, **settings))


def test_a_helper_named_like_a_folder_of_the_project_is_keyed_and_null_is_an_option(tiny):
    Path("config.py").write_text("A = 1")
    sys.path.insert(0, str(REPOSITORY))  # as under Snakemake
    record = record_of(method("import config\n" + GOOD, options={"steps": None}), "own")
    assert plugin_files(record.plugins)["config"] == tiny / "config.py"
    assert record.settings["method"].options == {"steps": None}


def test_a_file_named_like_a_library_is_refused(tiny):
    Path("json.py").write_text(GOOD)
    with pytest.raises(UserError, match="has the name of an installed module"):
        method(GOOD, kind="json:predict")


def test_predictions_of_the_wrong_shape_are_named(tiny):
    with pytest.raises(UserError, match=r"must return a tensor of shape \(8, 1\)"):
        predictions(method(GOOD), "own")


def test_code_edited_between_hashing_and_importing_yields_no_result(tiny):
    source = GOOD.replace("...", "return head(encoder(inputs))")
    record = record_of(method(source), "own")
    assert not record.path.exists()
    Path("own.py").write_text(source + " + 1")
    with pytest.raises(UserError, match="edited as the job began"):
        build(record)
    assert not record.path.exists()
