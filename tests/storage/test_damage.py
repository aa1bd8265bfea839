"""A damaged file gives a message whose remedy works, and never a wrong value."""

import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from earthadapt.evaluation.records import Record
from earthadapt.keys import input_files
from earthadapt.models.model import Checkpoint
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import hash_file
from earthadapt.sources.interface import download_recipe
from earthadapt.storage import manifests
from earthadapt.storage.listing import listed_files
from earthadapt.storage.manifests import manifest_file, verify_checksum
from earthadapt.storage.tracking import snapshot
from earthadapt.tiles import store
from earthadapt.tiles.store import TileStore
from tests.support.commands import earthadapt, refusal
from tests.support.project import Project
from tests.support.released import PLOTS, finish, plan_then
from tests.support.server import serving
from tests.support.tiny import build, checkpoint_of, plan_of, record_of, splits_of, tiles_of

BLOCK = 4096


def zero(path, start=None, length=64):
    content = path.read_bytes()
    start = len(content) // 2 if start is None else start
    gap = len(content[start : start + length])
    path.write_bytes(content[:start] + bytes(gap) + content[start + gap :])


def store_values(path):
    store = TileStore(path)
    rows = np.arange(len(store))
    arrays = [store.read(name, rows) for name in store.modalities]
    arrays += [store.read_labels(rows), store.lon, store.lat, store.grids()[1]]
    return [array.tobytes() for array in arrays], [*store.grids()[0]], store.modalities, store.label


def checkpoint_values(path):
    checkpoint = Checkpoint.read(path)
    tensors = {name: tensor.numpy().tobytes() for name, tensor in checkpoint.tensors.items()}
    return tensors, checkpoint.spec.to_json(), checkpoint.notes


def record_values(path):
    record = Record.read(path)
    columns = {(s, n): v.tobytes() for s, split in record.splits.items() for n, v in split.items()}
    return columns, record.provenance, record.summaries


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["store", "middle of a large store", "checkpoint", "record"])
def test_zeroing_any_block_gives_a_message_or_the_right_values(tiny, kind, monkeypatch):
    """Each is read away from its manifest, so only the checks within the file are at work."""
    plan = plan_of(encoders={"cnn": {"widths": [24, 24]}})
    if kind.startswith("middle"):
        monkeypatch.setattr(store, "BYTES_PER_READ", BLOCK)
        monkeypatch.setattr(store, "END_BYTES", 4 * BLOCK)
    # With this many tiles, HDF5 alone would hang on some of the blocks.
    many_tiles = plan_of(sources={"local": {"grid": {"tile_size": 4}}})
    artifact, read = {
        "store": (tiles_of(many_tiles), store_values),
        "middle of a large store": (tiles_of(plan), store_values),
        "checkpoint": (checkpoint_of(plan, "ft"), checkpoint_values),
        "record": (record_of(plan, "jt"), record_values),
    }[kind]
    expected, refused = read(build(artifact)), 0
    for start in range(0, artifact.path.stat().st_size, BLOCK):
        copy = Path(shutil.copy(artifact.path, f"copy{start}{artifact.suffix}"))
        zero(copy, start, BLOCK)
        try:
            assert read(copy) == expected
        except UserError as error:
            assert str(error).startswith(f"{copy}: not a readable")
            refused += 1
    assert refused > 1


@pytest.mark.slow
@pytest.mark.parametrize("is_old", [True, False], ids=["first release", "with manifests"])
def test_damage_to_any_kind_of_artifact_is_noticed(released, is_old):
    if not is_old:
        shutil.rmtree(".dvc"), shutil.rmtree("data")
        finish("plots.yaml", methods=["jt"])
    plan = (plan_then if is_old else plan_of)(study="plots.yaml", methods=["jt"])
    files = {path.parts[1]: path for path in plan.data_files}
    assert len(files) == 8
    for path in files.values():
        verify_checksum(path)
        zero(path, 0, 1)
        with pytest.raises(UserError, match=f"{path} is damaged"):
            verify_checksum(path)


@pytest.mark.slow
def test_a_job_predict_and_inspect_refuse_an_old_file_that_dvc_knows(released):
    plan = plan_then("plots.yaml")
    checkpoint = checkpoint_of(plan, "jt").path
    zero(checkpoint, checkpoint.stat().st_size - 100)
    predict = "predict", "new.csv", "--out=a.csv", "--method=jt", PLOTS
    assert f"{checkpoint} is damaged" in refusal(*predict)
    with pytest.raises(UserError, match=f"{checkpoint} is damaged"):
        finish("plots.yaml", methods={"ttt": {"max_steps": 1}})
    # Nor is it reused, which would give it a manifest that vouches for it.
    with pytest.raises(UserError, match=f"{checkpoint} is damaged"):
        finish("plots.yaml", tasks={"plots": {"points": {"units": "other"}}})
    zero(tiles_of(plan).path, 0, 1)
    assert "is damaged" in refusal("inspect", tiles_of(plan).path)


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["copy", "hardlink"])
def test_a_damaged_file_is_not_tracked_or_pushed_and_the_remedy_restores_it(released, cache):
    project = Project(released)
    snapshot()
    project.tool("dvc", "remote", "add", "--default", "mine", "remote")
    if cache == "hardlink":
        project.tool("dvc", "config", "cache.type", "hardlink")
        project.tool("dvc", "checkout", "--relink")
    project.tool("dvc", "push")
    record = record_of(plan_then(), "ft").path
    good, listed = record.read_bytes(), listed_files()[record]
    record.chmod(0o644)
    record.write_bytes(good[:900])
    new = build(record_of(plan_of(seeds=[2]), "mean"))

    message = refusal("snapshot")
    assert f"{record} is damaged" in message
    assert listed_files()[record] == listed
    assert {new, manifest_file(new)} <= listed_files().keys()
    project.tool("dvc", "push")
    remedy = re.search("`(.*?)`", message)[1].replace("&& dvc", f"&& {sys.executable} -m dvc")
    project.call("sh", "-c", remedy)
    assert record.read_bytes() == good
    earthadapt("snapshot")


def test_a_new_file_that_is_damaged_is_never_tracked_and_is_made_anew(released):
    record = record_of(plan_of(seeds=[2]), "mean")
    zero(build(record))
    assert "Delete it and run again" in refusal("snapshot")
    assert listed_files().keys().isdisjoint([record.path, manifest_file(record.path)])
    record.path.unlink()
    build(record)
    earthadapt("snapshot")
    zero(manifest_file(record.path))
    assert "this manifest is damaged" in refusal("snapshot")
    manifest_file(record.path).unlink()
    earthadapt("snapshot")
    assert verify_checksum(record.path) is None


def test_a_repeated_run_is_no_damage_even_after_data_dvc_is_restored(upgraded, monkeypatch):
    snapshot()
    pointer, record = Path("data.dvc").read_text(), record_of(plan_of(), "mean")
    record.path.unlink()
    # Otherwise a run that takes just as long would write the same bytes.
    monkeypatch.setattr("earthadapt.runtime.provenance._commit", lambda: "a later commit")
    build(record)
    assert "2 files new or changed" in snapshot()
    Path("data.dvc").write_text(pointer)
    assert verify_checksum(record.path)
    manifest_file(record.path).unlink()  # as release 0.1.0 left it
    assert verify_checksum(record.path) is None


def test_no_job_reads_a_large_store_for_its_checksum(released, monkeypatch):
    monkeypatch.setattr(manifests, "LARGE_STORE_BYTES", 1000)
    read = []
    monkeypatch.setattr(
        input_files, "hash_file", lambda p, kind: read.append(p) or hash_file(p, kind)
    )
    plan = plan_of(seeds=[2])
    build(record_of(plan, "mean"))
    assert splits_of(plan).path in read
    assert tiles_of(plan).path not in read
    # One of release 0.1.0 has no checksums for its tiles, so all of it is read.
    zero(old := tiles_of(plan_then()).path, 0, 1)
    with pytest.raises(UserError, match="is damaged"):
        verify_checksum(old)


def test_a_damaged_download_is_noticed(tiny):
    with serving(tiny) as files:
        rain = download_recipe(
            "rain", ".tif", "fetch_url", {"url": f"{files.url}/rasters/rain.tif"}
        )
        verify_checksum(build(rain))
    zero(rain.path)
    with pytest.raises(UserError, match=f"{rain.path} is damaged.*Delete it and run again"):
        verify_checksum(rain.path)
