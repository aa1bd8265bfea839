"""`load_study`, `load_model` and `export`: a finished study's parts, and models without it."""

import copy
import json
import pickle
import shutil
import subprocess
import sys
import zipfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

from earthadapt import UserError, adapted, load_model, load_study
from earthadapt.runtime import importing
from earthadapt.tiles.store import TileStore
from tests.support.chips import write_chip_study, write_chips
from tests.support.commands import earthadapt, refusal
from tests.support.plots import write_plots, write_study
from tests.support.project import FIRST_FORMATS, REPOSITORY, Project, first_block
from tests.support.released import PLOTS, unpack
from tests.support.tables import write_rows, write_table_study
from tests.support.tiny import OTHER_TASKS, build, plan_of, read_raster, tiles_of, write_tiny_study

pytestmark = [pytest.mark.xdist_group("workbench"), pytest.mark.slow]
PLUGINS = """
import torch

def centred(encoder, head, decoder, inputs, targets):
    predictions = head(encoder(inputs))
    return predictions - predictions.mean() + 1

class Debiased:
    def __init__(self, encoder, head, decoder, data):
        self.model = lambda inputs: head(encoder(inputs)).detach()
        self.bias = torch.cat([self.model(b.inputs) - b.labels for b in data.val]).nanmean()

    def predict(self, inputs, targets):
        return self.model(inputs) - self.bias
"""
OWN = {"own": "shared_methods:centred", "debiased": "shared_methods:Debiased"}
METHODS = ["mean", "trees", "forest", "ridge", "lp", "jt", "ttt_geo", "assimilate", "fused", *OWN]
LAYERS = {name: f"{name}.tif" for name in ("image", "cover", "rain")}
LAYER_OPTIONS = [f"--layer={name}={file}" for name, file in LAYERS.items()]


def finish(plan):
    for artifact in plan.report_inputs:
        build(artifact)
    return plan


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workbench")
    write_tiny_study(folder)
    write_plots(folder, count=80)
    (folder / "shared_methods.py").write_text(PLUGINS)
    methods = {name: {} for name in ("lp", "ridge", "assimilate")}
    methods |= {name: {"kind": kind} for name, kind in OWN.items()}
    methods |= {"ft": None, "forest": {"trees": 10}, "trees": {"iterations": 10}}
    methods |= {"unplaced": {"kind": "forest", "trees": 10, "position": False}}
    methods |= {"fused": {"iterations": 10}, "ttt_geo": {"min_steps": 2, "max_steps": 2}}
    write_study(
        folder,
        {"value": "SOC", "log": True, "units": "g/kg"},
        splits={"folds": 2, "hold_out": "Africa"},
        methods=methods,
        encoders={"cnn": {"further_inputs": ["cover"]}},
    )
    (folder / "new.csv").write_text("lon,lat\n5,45\n7.3,41.2\n20,30\n-7.5,55.5\n")
    with chdir(folder):
        finish(plan_of(study="plots.yaml"))
    return folder


@pytest.fixture
def study(project):
    return load_study(project / "plots.yaml", folder=project)


@pytest.fixture
def elsewhere(project, tmp_path, monkeypatch):
    """An empty current folder, but for what a colleague has: rasters, points and a boundary."""
    for name in ("new.csv", "region.gpkg", *(f"rasters/{file}" for file in LAYERS.values())):
        shutil.copy(project / name, tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def exported(project, method, folder):
    with chdir(project):
        _, said = earthadapt("export", f"--out={folder}/m.model", f"--method={method}", PLOTS)
    return said


def first_batch(dataset, size=64):
    return next(iter(DataLoader(dataset, size)))


def test_scores_and_predictions_are_those_of_the_tables(project, study, blank_figures):
    with chdir(project):
        build(plan_of(study="plots.yaml").scores)
    written = pd.read_csv(project / "results/plots/scores.csv")
    pd.testing.assert_frame_equal(study.scores(), written)
    rows = pd.read_csv(project / "results/plots/predictions.csv").query("method == 'jt'")
    columns = ["lon", "lat", "observed", "predicted"]
    np.testing.assert_allclose(study.predictions("plots", "jt")[columns], rows[columns], 1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_a_model_gives_its_records_predictions_on_its_dataset(study, method):
    batch = first_batch(study.dataset("plots", "geographic_test"))
    tested = study.predictions("plots", method, split="geographic_test")
    model = study.model("plots", method)
    assert isinstance(model, torch.nn.Module) == (method in ("lp", "jt"))
    np.testing.assert_allclose(batch["label"][:, 0], tested["observed"], 1e-5)
    assert batch["tile"].tolist() == tested["tile"].tolist()
    if method != "forest":  # which reads the pixel under each point, and not a tile's middle
        np.testing.assert_allclose(model.predict(batch)[:, 0], tested["predicted"], 1e-4)
    if isinstance(model, torch.nn.Module):
        np.testing.assert_allclose(model(batch).detach()[:, 0], tested["predicted"], 1e-4)


def test_a_network_embeds_adapts_and_trains(study):
    seed = torch.get_rng_state()
    model = study.model("plots", "jt")
    assert torch.equal(seed, torch.get_rng_state())
    batch = first_batch(study.dataset("plots", "geographic_test"), 8)
    assert set(batch["cover"].unique().tolist()) <= {10, 20, 300}
    assert model.embed(batch).shape == (8, 8)
    before = model(batch)
    with adapted(model.encoder, model.decoder, batch, model.targets(batch), 3, 0.1):
        assert not torch.allclose(model(batch), before)
    assert torch.equal(model(batch), before)
    twin = copy.deepcopy(model)
    twin(batch).sum().backward()
    torch.optim.SGD(twin.head.parameters(), 0.1).step()
    assert not torch.allclose(twin(batch), before)
    assert torch.equal(model(batch), before)
    assert torch.equal(study.model("plots", "assimilate").network(batch), before)


def test_mistakes_are_exceptions(study, tmp_path):
    batch = first_batch(study.dataset("plots", "train"), 8)
    trees = study.model("plots", "trees")
    mistakes = {
        "Did you mean 'atlas'": lambda: load_study("atlass"),
        "no run has finished": lambda: load_study("atlas", folder=tmp_path),
        "^method: unknown method 'tress'": lambda: study.predictions("plots", "tress"),
        "^split: unknown split": lambda: study.dataset("plots", "test"),
        "lacks image, cover": lambda: study.model("plots", "jt")({}),
        r"takes \(tiles, 3, 4, 4\)": lambda: trees(batch | {"image": batch["image"][:, :2]}),
        "seems to be in other units": lambda: trees(batch | {"rain": 1000 * batch["rain"]}),
        "Did you mean 'resolution'": lambda: trees.predict_map("a.tif", resolutoin=1),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(UserError, match=message):
            mistake()


def test_scores_need_no_torch(project):
    code = (
        "import sys, earthadapt; study = earthadapt.load_study('plots.yaml');"
        "print(len(study.scores()), len(study.predictions('plots', 'jt')), 'torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=project, text=True)
    scores, tiles, has_torch = printed.split()
    assert (int(scores) > 0, int(tiles) > 0, has_torch) == (True, True, "False")


@pytest.mark.parametrize("method", METHODS)
def test_an_exported_model_predicts_the_same_with_no_study(project, elsewhere, method):
    requests = {"a.csv": ["new.csv"], "a.tif": ["region.gpkg", "--resolution=2"]}
    with chdir(project):
        for out, options in requests.items():
            earthadapt("predict", *options, f"--out={out}", f"--method={method}", PLOTS)
    said = exported(project, method, elsewhere)
    assert ("with their positions" in said) == (method == "debiased")
    assert ("gives away the plots' positions" in said) == (method == "forest")
    plugin = [f"--plugin={OWN[method]}"] if method in OWN else []
    shutil.copy(project / "shared_methods.py", elsewhere)
    for out, options in requests.items():
        earthadapt("predict", *options, f"--out={out}", "--model=m.model", *LAYER_OPTIONS, *plugin)
    pd.testing.assert_frame_equal(pd.read_csv("a.csv"), pd.read_csv(project / "a.csv"))
    np.testing.assert_array_equal(read_raster("a.tif"), read_raster(project / "a.tif"))


@pytest.mark.parametrize("method", ["trees", "unplaced", "ridge", "jt", "assimilate", "fused"])
def test_a_file_holds_no_position_and_no_path(project, elsewhere, method):
    exported(project, method, elsewhere)
    with chdir(project):
        store = TileStore(tiles_of(plan_of(study="plots.yaml")).path)
        location = store.read("location", np.arange(len(store)))
    with np.load("m.model", allow_pickle=False) as archive:
        arrays = dict(archive)
    texts = arrays.pop("header").item() + arrays.pop("checkpoint", np.empty(0)).tobytes()
    assert not any(text in texts for text in (b"plots.csv", b".tif", str(project).encode()))
    numbers = np.concatenate([a.ravel() for a in arrays.values() if a.dtype.kind == "f"])
    for secret in (store.lon, store.lat, location[:, 1]):
        assert np.isin(secret.astype("f4"), numbers.astype("f4")).mean() < 0.1


def test_points_and_maps_from_python(project, study, elsewhere):
    trees = study.model("plots", "trees")
    points = pd.read_csv("new.csv").assign(name=list("abcd"))
    expected = trees.predict_points(points)
    assert expected["name"].tolist() == list("abcd")
    model = load_model(trees.export("m.model"))
    pd.testing.assert_frame_equal(model.predict_points(points, LAYERS), expected)
    trees.predict_map("a.tif", "region.gpkg", resolution=2)
    model.predict_map("b.tif", "region.gpkg", LAYERS, resolution=2)
    np.testing.assert_array_equal(read_raster("a.tif"), read_raster("b.tif"))
    with pytest.raises(UserError, match="Give --layer rain=FILE"):
        model.predict_points(points, {"image": "image.tif"}, without="cover")
    with pytest.raises(UserError, match="seems to be in other units"):
        model.predict_points(pd.concat([points] * 3), LAYERS | {"rain": "cover.tif"})


def test_a_plug_in_runs_only_if_it_is_named(project, elsewhere, monkeypatch):
    assert "--plugin shared_methods:centred" in exported(project, "own", elsewhere)
    monkeypatch.setattr(importing, "_allowed_plugins", set())
    monkeypatch.delitem(sys.modules, "shared_methods", raising=False)
    said = refusal("predict", "new.csv", "--out=a.csv", "--model=m.model", *LAYER_OPTIONS)
    assert "needs the plug-in shared_methods:centred" in said
    with pytest.raises(UserError, match="needs the plug-in"):
        load_model("m.model", plugins="other:centred")
    assert "shared_methods" not in sys.modules


def test_a_damaged_or_foreign_file_gets_one_error(project, elsewhere):
    exported(project, "assimilate", elsewhere)
    whole = Path("m.model").read_bytes()
    with np.load("m.model") as archive:
        arrays = dict(archive)
    header = json.loads(arrays["header"].item())
    np.savez("lacking.npz", **{name: a for name, a in arrays.items() if "design" not in name})
    np.savez(
        "later.npz", **arrays | {"header": np.bytes_(json.dumps(header | {"format_version": 2}))}
    )
    np.save("array.npy", np.arange(3))
    torch.save({"weights": torch.ones(1)}, "torch.pt")
    flipped = bytearray(whole)
    flipped[len(whole) // 2] ^= 0xFF
    contents = [b"", whole[:-100], bytes(flipped), pickle.dumps(print), b"lon,lat\n"]
    for number, content in enumerate(contents):
        Path(f"bad{number}").write_bytes(content)
    foreign = ["lacking.npz", "array.npy", "torch.pt", FIRST_FORMATS / "tile_record.npz"]
    for file in [*foreign, *Path().glob("bad*"), FIRST_FORMATS / "jt.safetensors"]:
        said = refusal("predict", "new.csv", "--out=a.csv", f"--model={file}")
        assert said.endswith("or a damaged copy of one. Export or copy it again."), file
    assert "Upgrade earthadapt" in refusal("predict", "new.csv", "--out=a.csv", "--model=later.npz")
    with chdir(project):
        assert "none of the inputs" in refusal("export", "--out=plots.csv", PLOTS)


def test_models_of_every_kind_of_task(tiny):
    label = {"raster": "rasters/cover.tif", "classes": {"10": "low", "20": "mid", "300": "high"}}
    tasks = OTHER_TASKS | {"zones": {"source": "local", "kind": "segmentation", "label": label}}
    changes = {"tasks": tasks, "methods": {"ft": None, "ttt_geo": None, "assimilate": {}}}
    changes["methods"]["trees"] = {"iterations": 3}
    Path("all.yaml").write_text(json.dumps({"extends": "tiny.yaml"} | changes))
    finish(plan_of(study="all.yaml"))
    Path("new.csv").write_text("lon,lat\n5,45\n7.3,41.2\n20,30\n")
    study, layers = load_study("all.yaml"), {n: f"rasters/{f}" for n, f in LAYERS.items()}
    for task in study.tasks:
        batch = first_batch(study.dataset(task, "random_test"))
        assert len(study.predictions(task, "jt", split="random_test")) == len(batch["label"])
        for method in ("trees", "assimilate"):
            own = study.model(task, method)
            model = load_model(own.export("m.model"))
            np.testing.assert_array_equal(model(batch), own(batch))
        expected = own.predict_points("new.csv")
        pd.testing.assert_frame_equal(model.predict_points("new.csv", layers), expected)


def test_models_of_a_table_and_of_chips(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = write_rows()
    write_chips()[0].to_csv("index.csv", index=False)
    points = {"file": "index.csv", "chips": "path", "value": "label", "classes": True}
    plans = {
        "rows.csv": write_table_study(splits={"folds": 2}),
        "index.csv": write_chip_study(points, {"modalities": {"rain": {"columns": "rain"}}}),
    }
    rows.to_csv("rows.csv", index=False)
    for file, plan in plans.items():
        own = load_study(finish(plan).grid.file).model(method="trees")
        expected = own.predict_points(file)
        pd.testing.assert_frame_equal(load_model(own.export("m")).predict_points(file), expected)


@pytest.mark.parametrize("method", ["trees", "jt", "ttt", "assimilate"])
def test_models_of_release_0_2_0_are_exported(tmp_path, monkeypatch, method):
    unpack(old := tmp_path / "old", "0.2.0")
    monkeypatch.chdir(tmp_path)
    exported(old, method, tmp_path)
    layers = {name: old / "rasters" / file for name, file in LAYERS.items()}
    now = load_model("m.model").predict_points(old / "new.csv", layers)
    then = pd.read_csv(old / f"predicted_{method}.csv")
    np.testing.assert_allclose(now[then.columns].astype(float), then, 1e-4)


def test_model_files_of_format_1_predict_as_they_did(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tiny_study(tmp_path)
    zipfile.ZipFile(FIRST_FORMATS / "models.zip").extractall()
    layers = {name: f"rasters/{file}" for name, file in LAYERS.items()}
    files = sorted(Path().glob("*.model"))
    assert len(files) == 7
    for file in files:
        then = pd.read_csv(file.with_suffix(".csv"))
        now = load_model(file).predict_points("new.csv", layers)
        np.testing.assert_allclose(now[then.columns].astype(float), then, 1e-4)


def test_the_manuals_example(project, monkeypatch):
    monkeypatch.chdir(project)
    code, names = first_block("docs/loading.md", "python"), {}
    exec(code.replace("atlas_quick", "plots.yaml").replace("population", "plots"), names)
    assert not torch.allclose(names["density"], names["adapted_density"])
    assert load_model("plots.model").run.method == "jt"


def test_the_example_plots_the_published_default_study(tmp_path):
    clone = Project.create(tmp_path)
    shutil.copytree(REPOSITORY / "published", tmp_path / "published")
    shutil.copytree(REPOSITORY / "results/atlas", tmp_path / "results/atlas")
    shutil.copy(REPOSITORY / "data.dvc", tmp_path)
    clone.tool("dvc", "pull", "--quiet")
    printed = clone.call(sys.executable, REPOSITORY / "examples/errors_by_latitude.py")
    assert "ttt_geo" in printed
    assert (tmp_path / "errors_by_latitude.png").stat().st_size > 10_000
