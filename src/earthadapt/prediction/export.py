"""A fitted model in one file, which predicts without its study.

The file is a NumPy archive with a JSON header, and holds no pickle. The header describes the run,
its inputs and how they are read. The arrays are the model's `Context.fitted`, named `part/array`,
with the bytes of its checkpoint if it has a network. Nothing in the file chooses code, a path or
an address: a plug-in is imported only if the user names it.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from pydantic_core import to_jsonable_python

from earthadapt.evaluation.conformal import Calibration, Interval
from earthadapt.evaluation.settings import Run
from earthadapt.keys.artifact import Artifact
from earthadapt.keys.input_files import checksum
from earthadapt.labels.settings import TablePoints
from earthadapt.methods.interface import Arrays, Context
from earthadapt.methods.registry import method_kind
from earthadapt.prediction.model import Model
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.formats import UnreadableFile, read_archive, write_archive
from earthadapt.runtime.importing import Plugin, is_import_path
from earthadapt.runtime.job import Job
from earthadapt.runtime.provenance import redacted
from earthadapt.runtime.settings import Settings
from earthadapt.sources.earth_engine.connection import Connection
from earthadapt.sources.extraction import Replacements
from earthadapt.sources.interface import Source
from earthadapt.sources.rasters.atlas_catalogue import ATLAS
from earthadapt.sources.rasters.settings import ATLAS_PREFIX, RasterLayer
from earthadapt.sources.rasters.source import raster_inputs
from earthadapt.sources.registry import SOURCE_KINDS
from earthadapt.tiles.memory import ArrayStore
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.settings import LOCATION
from earthadapt.tiles.splits import TRAIN, VAL, Moments
from earthadapt.tiles.store import LABEL, NO_ROWS
from earthadapt.tiles.subset import LabelledTiles, TrainingData

FORMAT, FORMAT_VERSION = "model", 1
CHECKPOINT = "checkpoint"
TILES = "tiles"  # the part with the labelled tiles, which only a class plug-in needs
MAX_TILE_BYTES = 2_000_000_000
OWN_FILE = "<file>"  # stands in the settings for a file that stays with the study


def write_model(model: Model, path: Path) -> list[str]:
    """Write a model as one file. Return a sentence for each thing that the receiver should know."""
    model.finish_fitting()
    parts = dict(model.context.fitted)
    if names := model.predictor.reads_training:
        parts[TILES] = _labelled_tiles(model.context.data, names)
    arrays = {f"{part}/{name}": a for part, own in parts.items() for name, a in own.items()}
    if network := model.predictor.network:
        with TemporaryDirectory() as folder:
            network.save(file := Path(folder, CHECKPOINT))
            arrays[CHECKPOINT] = np.fromfile(file, np.uint8)
    store, statistics = model.store, model.context.data.statistics
    provenance = {name: value for name, value in model.context.notes.items() if name != "recipe"}
    if "checkpoint" in provenance:
        provenance["checkpoint"] = provenance["checkpoint"] | {"recipe": {}}
    header = {
        "exported_by": version("earthadapt"),
        "study": model.study,
        "run": model.run._asdict(),
        "method": _describe(model.method),
        "plugins": [plugin.import_path for plugin in model.plugins],
        "task_kind": store.task_kind,
        "tile_size": store.tile_size,
        "modalities": [modality.to_json() for modality in store.modalities.values()],
        "label": store.label.to_json(),
        "source_bands": store.source_bands,
        "statistics": {name: [m.mean.tolist(), m.std.tolist()] for name, m in statistics.items()},
        "source": _describe(model.source.settings),
        "task": _describe(model.source.task),
        "interval": model.interval and _as_lists(model.interval),
        "held_out": model.held_out,
        "provenance": provenance,
        "arrays": sorted(arrays),
    }
    write_archive(path, FORMAT, FORMAT_VERSION, header, arrays)
    return _remarks(model, parts)


def _labelled_tiles(data: TrainingData, names: Sequence[str]) -> Arrays:
    tile_bytes = sum(values.nbytes for values in data.train.read(names, np.arange(1)).values())
    if (size := tile_bytes * (len(data.train) + len(data.val))) > MAX_TILE_BYTES:
        raise UserError(
            f"a class plug-in is built from the labelled tiles, which take {size / 1e9:,.1f} GB. "
            f"The limit is {MAX_TILE_BYTES / 1e9:g} GB. Export the method that it starts from."
        )
    parts = []
    for tiles in (data.train, data.val):
        indices = np.arange(len(tiles))
        parts.append(tiles.read(names, indices) | {LABEL: tiles.labels(indices)})
    arrays = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return arrays | {"split of tile": np.repeat([TRAIN, VAL], [len(data.train), len(data.val)])}


def _remarks(model: Model, parts: Mapping[str, Arrays]) -> list[str]:
    remarks = []
    if tiles := parts.get(TILES):
        encoded = {name for name, m in model.store.modalities.items() if m.encodes == LOCATION}
        positions = ", with their positions" if tiles.keys() & {"lon", "lat", *encoded} else ""
        remarks.append(
            f"the file holds every training tile and its label{positions}, because "
            f"{model.run.method} is built from them."
        )
    if model.predictor.reads_positions:
        remarks.append(
            f"the file gives away the plots' positions and labels, because {model.run.method} "
            "learns from nearby plots. With `position: false`, it holds no positions."
        )
    if model.plugins:
        options = " ".join(f"--plugin {plugin.import_path}" for plugin in model.plugins)
        remarks.append(f"the file holds no code. Send your plug-in too, to be named with {options}")
    return remarks


def _describe(value: Any) -> Any:
    """Return settings as JSON, with the fields that were set, but without paths and addresses."""
    if isinstance(value, Mapping):
        return {name: _describe(item) for name, item in value.items()}
    if not isinstance(value, Settings):
        return to_jsonable_python(value)
    fields = {
        name: getattr(value, name) for name in value.model_fields_set | {"kind"} & {*dict(value)}
    }
    described = {
        name: _describe(item)
        for name, item in fields.items()
        if not isinstance(item, Path) and name not in ("raster", "sweep", "url", "where")
    }
    if isinstance(value, RasterLayer):
        in_atlas = (ATLAS_PREFIX + name for name, layer in ATLAS.items() if layer == value.raster)
        described["raster"] = next(in_atlas, OWN_FILE)
    elif "file" in fields and type(value).model_fields["file"].is_required():
        described["file"] = OWN_FILE
    return redacted(described)


def _as_lists(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_as_lists(item) for item in value]
    return np.asarray(value).tolist()


class ExportedModel(Model):
    """The model of a file. `plugins` are the import paths of the code that the user trusts."""

    def __init__(
        self,
        file: Path,
        plugins: Collection[str] = (),
        layers: Replacements | None = None,
        as_given: Sequence[str] = (),
    ) -> None:
        if not file.is_file():
            raise UserError(f"there is no file {file}. Check the path.")
        self._file = file
        self._folder = TemporaryDirectory()  # for the checkpoint, as long as the model lives
        try:
            self._header, arrays = read_archive(file, FORMAT, FORMAT_VERSION)
            self._restore(arrays)
        except (UnreadableFile, KeyError, TypeError, ValueError, AttributeError) as error:
            raise self._damage_error() from error
        if unnamed := [p.import_path for p in self.plugins if p.import_path not in plugins]:
            raise UserError(
                f"{file}: this model needs the plug-in {unnamed[0]}, and a file may not choose "
                "code to run. If you trust that module, put it in this folder and name it: "
                f"--plugin {unnamed[0]}, or in Python plugins=[{unnamed[0]!r}]."
            )
        super().__init__(layers, as_given, trained_files=())

    def _damage_error(self) -> UserError:
        return UserError(
            f"{self._file}: not a model that `earthadapt export` wrote, or a damaged copy of one. "
            "Export or copy it again."
        )

    def _restore(self, arrays: Arrays) -> None:
        header = self._header
        if sorted(arrays) != header["arrays"]:
            raise KeyError("arrays")
        self.study, self.run = header["study"], Run(**header["run"])
        self.held_out = header["held_out"]
        kind = header["method"]["kind"]
        self.method = method_kind(kind).settings.model_validate(header["method"])
        paths = {*header["plugins"], *filter(is_import_path, [kind])}
        self.plugins = tuple(Plugin(path, Path()) for path in sorted(paths))
        self.interval = None
        if header["interval"]:
            width, inside, outside, (centres, widths, offset, bounds), *rest = header["interval"]
            calibration = Calibration(np.array(centres), np.array(widths), offset, tuple(bounds))
            self.interval = Interval(width, inside, outside, calibration, *rest)
        inputs = {}
        if CHECKPOINT in arrays:
            inputs[CHECKPOINT] = Path(self._folder.name, CHECKPOINT)
            arrays.pop(CHECKPOINT).tofile(inputs[CHECKPOINT])
        parts: dict[str, Arrays] = defaultdict(dict)
        for name, values in arrays.items():
            part, _, own_name = name.partition("/")
            parts[part][own_name] = values
        tiles = parts.pop(TILES, {})
        splits = tiles.pop("split of tile", NO_ROWS.astype(str))
        self.store = store = ArrayStore(
            header["task_kind"],
            header["tile_size"],
            {m["name"]: StoredModality.from_json(m) for m in header["modalities"]},
            StoredModality.from_json(header["label"]),
            header["source_bands"],
            tiles,
        )
        train, val = (LabelledTiles(store, np.flatnonzero(splits == name)) for name in (TRAIN, VAL))
        statistics = {name: Moments(*np.array(m)) for name, m in header["statistics"].items()}
        self.context = Context(
            Job.of_command("predict", inputs),
            TrainingData(store.task_kind, store.label, train, val, statistics),
            self.run.seed,
            is_scored=False,
            notes=header["provenance"],
            fitted=dict(parts),
        )

    @cached_property
    def source(self) -> Source[Any, Any]:
        def with_files(value: Any) -> Any:
            """Settings must name a file that exists, so the model's own stands in."""
            if not isinstance(value, dict):
                return value
            filled = {name: with_files(item) for name, item in value.items()}
            for name in filled.keys() & {"file", "raster"}:
                if isinstance(text := filled[name], str) and not text.startswith(ATLAS_PREFIX):
                    filled[name] = self._file
            return filled

        try:
            kind = SOURCE_KINDS[self._header["source"]["kind"]]
            settings = kind.settings_class.model_validate(with_files(self._header["source"]))
            task = kind.read_task(with_files(self._header["task"]), settings)
        except (KeyError, TypeError, ValueError) as error:
            raise self._damage_error() from error
        if isinstance(points := getattr(task, "points", None), TablePoints):  # it is never read
            task = task.model_copy(update={"points": points.model_copy(update={"file": Path()})})
        return kind.for_task(task)(self.run.task, task, settings, Connection())

    @cached_property
    def downloads(self) -> dict[str, Artifact]:
        """The layers of the atlas that the model reads, and that no option replaces."""
        layers = {
            name: layer
            for name, layer in self.source.modalities.items()
            if isinstance(layer, RasterLayer) and name not in self.replacements
        }
        if absent := [name for name, layer in layers.items() if layer.raster not in ATLAS.values()]:
            options = " ".join(f"--layer {name}=FILE" for name in absent)
            raise UserError(
                f"{self._file}: the file holds no rasters, and the model reads "
                f"{', '.join(absent)}. Give {options}, or do --without some."
            )
        return {n: a for n, a in raster_inputs(layers).items() if isinstance(a, Artifact)}

    @property
    def layer_files(self) -> Mapping[str, Path]:
        return {name: artifact.path for name, artifact in self.downloads.items()}

    @property
    def input_paths(self) -> set[Path]:
        return {self._file}

    @property
    def identity(self) -> list[str]:
        return [checksum(self._file), self.code_digest]
