"""A few numbers that stand for each stage's output, kept with the revisions that gave them."""

import gzip
import json
import re
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import netCDF4
import numpy as np
import pytest
import rasterio
from safetensors import safe_open

from earthadapt.keys import revisions
from earthadapt.keys.artifact import missing_artifacts
from earthadapt.keys.revisions import stages_of
from earthadapt.runtime.locations import DATA
from tests.support.tiny import build

FOLDER = Path(__file__).parent / "recorded"
NUMBER = re.compile(r"-?\d+(?:\.\d+)?(?:e[-+]?\d+)?")
# Processors round differently, and training amplifies that.
TOLERANCE, TOLERANCE_OF_NETWORKS = 1e-5, 2e-3


@dataclass(frozen=True)
class Recording:
    may_write: bool

    def check_artifacts(self, scenario, *last):
        """Make these artifacts and all behind them, and check each one that holds a result."""
        made = sorted(missing_artifacts(last), key=lambda artifact: artifact.slot)
        for artifact in last:
            build(artifact)
        for artifact in (
            artifact for artifact in made if artifact.exports or DATA in artifact.path.parents
        ):
            upstream = _with_upstream(artifact)
            stages = {stage for source in upstream for stage in stages_of(*source.code)}
            values = [
                value for path in artifact.exports or [artifact.path] for value in _read(path)
            ]
            corrections = {text for source in upstream for text in source.corrections}
            self.check(scenario, artifact.slot, stages, values, corrections)

    def check(self, scenario, name, stages, values, corrections=()):
        """`values` are arrays and texts."""
        file = FOLDER / f"{scenario}.json"
        table = json.loads(file.read_text()) if file.exists() else {}
        known = revisions.stages()
        built_in = sorted(stage for stage in stages if stage.startswith("earthadapt."))
        built_in = [
            stage for stage in built_in if not stage.startswith("earthadapt.sources.downloads")
        ]
        assert not set(built_in) - known.keys(), "Add new stages with `earthadapt revise PATH`."
        now = {revisions.path_in_keys(stage): known[stage].revision for stage in built_in}
        # The first revision is left unsaid, which keeps the files small.
        raised = {
            stage: number for stage, number in now.items() if number != revisions.FIRST_REVISION
        }
        raised |= dict.fromkeys(sorted(corrections), "corrected")
        numbers = [number for value in values for number in _summary(value)]
        recorded = table.get("results", {}).get(name)
        if recorded and recorded["raised"] == raised:
            trained = any(
                ".encoders." in stage or ".gym.fine_tuning" in stage for stage in built_in
            )
            tolerance = TOLERANCE_OF_NETWORKS if trained else TOLERANCE
            expected = [
                number
                if isinstance(number, str)
                else pytest.approx(number, rel=tolerance, abs=tolerance)
                for number in recorded["numbers"]
            ]
            assert numbers == expected, (
                f"{name} has changed. If that is meant, run `earthadapt revise STAGE` for the one "
                f"that changed it, of: {', '.join(built_in)}"
            )
            return
        assert self.may_write, f"{name} has a new revision. Run this test with --record-results."
        results = table.get("results", {}) | {name: {"raised": raised, "numbers": numbers}}
        lines = ",\n".join(f"{json.dumps(n)}: {json.dumps(results[n])}" for n in sorted(results))
        covered = json.dumps(sorted({*table.get("stages", ()), *now}), indent=0)
        file.write_text(f'{{"stages": {covered},\n"results": {{\n{lines}\n}}}}\n')


def _with_upstream(artifact):
    return {artifact}.union(*map(_with_upstream, artifact.upstream))


def _summary(value):
    """A text's words are hashed. Numbers give their size, and a sum that depends on their order."""
    if isinstance(value, str):
        words = zlib.crc32(NUMBER.sub("#", value).encode())
        return [f"{words:08x}", *_summary(np.array(NUMBER.findall(value), dtype=float))]
    values = np.asarray(value, dtype=float).ravel()
    filled = np.where(np.isfinite(values), values, -1)
    size = np.sqrt(np.mean(filled**2)) if len(filled) else 0
    weights = np.cos(np.arange(len(filled)))
    pattern = weights @ filled / (size * np.sqrt(len(filled))) if size else 0
    return [float(f"{number:.7g}") for number in (size, pattern)]


def _read(path):
    if path.suffix == ".npz":
        return _of_archive(path)
    if path.suffix == ".nc":
        with netCDF4.Dataset(path) as file:
            file.set_auto_mask(False)
            arrays = [file[name][:] for name in sorted(file.variables)]
        return [" ".join(array) if array.dtype.kind == "O" else array for array in arrays]
    if path.suffix == ".safetensors":
        # Not the weights: those that no loss depends on drift with every rounding.
        with safe_open(path, "np") as file:
            notes = json.loads(file.metadata()["notes"])
        return [json.dumps([notes.get(name) for name in ("curve", "best_epoch", "loss_after")])]
    if path.suffix == ".gz":
        episodes = map(json.loads, gzip.decompress(path.read_bytes()).splitlines()[1:])
        return [json.dumps([_without_times(episode) for episode in episodes])]
    if path.suffix == ".zip":
        names = sorted(name for name in zipfile.ZipFile(path).namelist() if name.endswith(".tif"))
        rasters = [_of_raster(f"/vsizip/{path}/{name}")[0].ravel() for name in names]
        return [" ".join(names), np.concatenate(rasters)]
    if path.suffix == ".jsonl":
        return [json.dumps([_without_times(json.loads(x)) for x in path.read_text().splitlines()])]
    return _of_raster(path) if path.suffix == ".tif" else [path.read_text()]


def _of_archive(path):
    with np.load(path) as archive:
        arrays = dict(archive)
    header = json.loads(arrays.pop("header").item())
    header["provenance"] = header.get("provenance", {}).get("steps")
    arrays = [arrays[name] for name in sorted(arrays)]
    return [
        json.dumps(header),
        *(str(array.tolist()) if array.dtype.kind in "VU" else array for array in arrays),
    ]


def _of_raster(path):
    with rasterio.open(path) as raster:
        return [raster.read(), np.array(raster.transform)]


def _without_times(episode):
    return {name: value for name, value in episode.items() if name != "seconds"}
