"""`load_model`, and the `FittedModel` that it and a study return: any method, ready to predict."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, chdir, nullcontext
from dataclasses import replace
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

from earthadapt.cli.point_options import CHIP_OPTIONS, POSITION_OPTIONS
from earthadapt.cli.request import MAP_SUFFIXES, Request
from earthadapt.evaluation.scoring import to_label_units
from earthadapt.methods.settings import TrainedSettings
from earthadapt.prediction.model import Model
from earthadapt.prediction.runs import describe_run
from earthadapt.runtime.errors import UserError, unknown_name_message
from earthadapt.runtime.logs import logger
from earthadapt.runtime.settings import as_list
from earthadapt.tiles.geography import encode_location
from earthadapt.tiles.settings import COORDINATES, LOCATION
from earthadapt.tiles.store import decode_values
from earthadapt.tiles.subset import Tiles

File = str | PathLike[str]
Layers = Mapping[str, File | Sequence[File]] | None


def _absolute(file: File) -> str:
    return str(Path(file).expanduser().absolute())


# The options of `earthadapt predict`, each with what turns a Python value into the command's.
OPTIONS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("without", "water", "as_given"), as_list),
    **dict.fromkeys(("sample", "zones", "folder", "local_labels"), _absolute),
    **dict.fromkeys(("resolution", "date", "sample_value", "zone_name", "local_value"), str),
    "draw_sample": int,
    "yes": bool,
}


def load_model(file: File, plugins: str | Collection[str] = ()) -> "FittedModel":
    """Open a file that `earthadapt export` wrote. No study is needed.

    A model with a plug-in opens only if `plugins` names it, as `module:function`.
    """
    names = [plugins] if isinstance(plugins, str) else list(plugins)
    return open_model(Request(model_file=_absolute(file), plugins=names), None)


def open_model(request: Request, folder: Path | None) -> "FittedModel":
    """Return the request's model. `folder` is its study's, if it has one."""
    with chdir(folder) if folder else nullcontext():
        model = request.load_model(reads_layers=False)
        if not request.model_file:  # later requests must not choose again
            request = replace(request, wanted=model.run._asdict())
        if not isinstance(model.method, TrainedSettings):
            return FittedModel(model, request, folder)
        from earthadapt.api.network import Network

        return Network(model, request, folder)


class FittedModel:
    """A fitted method. Calling it is the same as `predict`.

    `run` says which it is. `modalities` and `label` describe its inputs and its output, with their
    `bands`, `units` and class `codes`, and `tile_size` is in pixels.
    """

    def __init__(self, model: Model, request: Request | None, folder: Path | None) -> None:
        self._model, self._request, self._folder = model, request, folder
        self.run, self.label, self.tile_size = model.run, model.label, model.store.tile_size
        self.modalities = model.store.modalities

    def __repr__(self) -> str:
        return f"<model of {self.run.task}: {describe_run(self.run)}>"

    def __call__(self, batch: Mapping[str, Any]) -> Any:
        return self.predict(batch)

    @property
    def inputs(self) -> list[str]:
        """The modalities that `predict` needs."""
        return list(self.modalities)

    @property
    def network(self) -> Any:
        """The `Network` that an adapting method starts from, or None for a baseline."""
        if self._model.is_baseline:
            return None
        from earthadapt.api.network import Network

        with self._in_folder():
            return Network(self._model, None, self._folder)

    def predict(
        self,
        batch: Mapping[str, Any],
        without: Collection[str] = (),
        as_given: Collection[str] = (),
    ) -> np.ndarray:
        """Return predictions in the label's units, or probabilities, for arrays of whole tiles.

        `batch` is as a DataLoader gives it from a study's `dataset`. The modalities in `without`
        count as missing, and those in `as_given` are not checked against their training range.
        """
        for name in (*without, *as_given):
            if name not in self.modalities:
                raise UserError(unknown_name_message("modality", name, self.modalities))
        names = [*self.modalities, *COORDINATES]
        arrays = {n: _as_array(batch[n]) for n in names if n in batch and n not in without}
        if (
            LOCATION in self.modalities
            and {"lon", "lat"} <= arrays.keys()
            and LOCATION not in without
        ):
            arrays.setdefault(LOCATION, encode_location(arrays["lon"], arrays["lat"]))
        count = self._check_shapes(arrays, [name for name in self.inputs if name not in without])
        for name in arrays.keys() & self.modalities.keys():
            arrays[name] = decode_values(self.modalities[name], arrays[name])
        tiles = Tiles(replace(self._model.empty_store, arrays=arrays), np.arange(count))
        with self._in_folder():
            self._model.schema.check_ranges(tiles, arrays.keys() - set(as_given))
            return to_label_units(self._predict_tiles(tiles), self.label)

    def _predict_tiles(self, tiles: Tiles) -> np.ndarray:
        self._model.warn_without_positions(tiles)
        return self._model.predict(tiles)

    def _check_shapes(self, batch: Mapping[str, Any], required: Collection[str]) -> int:
        """Refuse a batch that lacks a modality, or has one of another shape. Return its size."""
        if absent := [name for name in required if name not in batch]:
            raise UserError(f"the batch lacks {', '.join(absent)}, which the model reads.")
        if not batch:
            raise UserError("the batch holds none of the model's modalities.")
        count = len(next(iter(batch.values())))
        for name, values in batch.items():
            expected = count, *self._model.empty_store.shape_of(name)
            if tuple(values.shape) != expected or not count:
                wanted = ", ".join(map(str, ("tiles", *expected[1:])))
                raise UserError(
                    f"{name}: its shape is {tuple(values.shape)}, and the model takes ({wanted}), "
                    "with as many tiles in each modality."
                )
        return count

    def predict_points(
        self, points: File | pd.DataFrame, layers: Layers = None, **options: Any
    ) -> pd.DataFrame:
        """Return the table that `earthadapt predict` writes, for a file of points or a DataFrame.

        `layers` gives rasters by name. `options` are the command's, such as `without` or `crs`.
        """
        with TemporaryDirectory() as folder:
            file = _absolute(_as_file(points, Path(folder, "points.parquet")))
            request = self._with_options(file, layers, options, Path(folder))
            with self._in_folder():
                table = request.predict_points(None)
        assert table is not None  # it is no dry run
        return table

    def predict_map(
        self, out: File, area: File | None = None, layers: Layers = None, **options: Any
    ) -> Path:
        """Write the map that `earthadapt predict` does, and return its path.

        `area` is a boundary file, a continent or a country. `options` are as for `predict_points`.
        """
        path = Path(out).absolute()
        if path.suffix.lower() not in MAP_SUFFIXES:
            raise UserError(f"{out}: end a map's name in .tif.")
        if area and Path(area).exists():
            area = Path(area).absolute()
        with TemporaryDirectory() as folder:
            request = self._with_options(str(area) if area else None, layers, options, Path(folder))
            with self._in_folder():
                request.write_map(path)
        return path

    def export(self, out: File) -> Path:
        """Write the model as one file, as `earthadapt export` does, and return its path."""
        request, path = self._with_options(None, {}, {}, Path()), Path(out).absolute()
        with self._in_folder():
            for remark in request.export(path):
                logger.warning(remark)
        return path

    def _with_options(
        self, places: str | None, layers: Layers, options: dict[str, Any], scratch: Path
    ) -> Request:
        if self._request is None:
            raise UserError("this is only the network of a method. Use the method's own model.")
        entries = [
            f"{name}={_absolute(file)}"
            for name, files in (layers or {}).items()
            for file in ([files] if isinstance(files, str | PathLike) else files)
        ]
        options = {
            name: _as_file(value, scratch / f"{name}.parquet")
            for name, value in options.items()
            if value is not None
        }
        reading = POSITION_OPTIONS | CHIP_OPTIONS
        for name in options.keys() - OPTIONS.keys() - reading.keys():
            raise UserError(unknown_name_message("option", name, [*OPTIONS, *reading]))
        given = {
            name: OPTIONS[name](value) if name in OPTIONS else value
            for name, value in options.items()
        }
        fields = {name: value for name, value in given.items() if name not in reading}
        fields["reading"] = {name: value for name, value in given.items() if name in reading}
        return replace(self._request, places=places, layers=entries, **fields)

    def _in_folder(self) -> AbstractContextManager[None]:
        """A study's artifacts are named relative to the folder in which it ran."""
        return chdir(self._folder) if self._folder else nullcontext()


def _as_file(value: Any, file: Path) -> Any:
    """Return a DataFrame as this file, which commands can read, and any other value as it is."""
    if not isinstance(value, pd.DataFrame):
        return value
    value.rename(columns=str).to_parquet(file)
    return file


def _as_array(values: Any) -> np.ndarray:
    is_tensor = hasattr(values, "detach")
    return np.atleast_1d(values.detach().cpu().double().numpy() if is_tensor else values)
