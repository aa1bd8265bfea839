"""A study's tiles as a torch `Dataset`, and its trained networks as an `nn.Module`.

Both use the sources' own units. So a class map holds its raster's codes, which the encoders inside
get as indices.
"""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from earthadapt.api.model import FittedModel
from earthadapt.cli.request import Request
from earthadapt.evaluation.scoring import to_label_units
from earthadapt.methods.networks import BATCH_SIZE
from earthadapt.models.inputs import ReconstructionTargets, as_tensors
from earthadapt.prediction.model import Model
from earthadapt.tiles.modality import LOGARITHM, MISSING_CLASS, STAND_IN_SUFFIX
from earthadapt.tiles.settings import COORDINATES
from earthadapt.tiles.store import LABEL, TileStore
from earthadapt.tiles.subset import Tiles

Batch = Mapping[str, Any]  # by modality: tensors, or arrays


class TileDataset(Dataset):
    """Some tiles of a store. A sample has each modality, `label`, `tile`, `lon`, `lat` and `date`.

    Numbers are float32 with NaN for no data. A class map holds int64 codes, with -1 for no data
    or, if that is a code, one less than the lowest. A label of one class is its index in
    `label.bands`, or -1.
    """

    def __init__(self, store: TileStore, rows: np.ndarray) -> None:
        self._store, self._rows = store, rows
        self.modalities, self.label = store.modalities, store.label

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        store, row = self._store, self._rows[[index]]
        sample = {name: store.read(name, row) for name in self.modalities}
        for name, modality in self.modalities.items():
            if codes := modality.codes:
                no_data = codes[0] - 1 if MISSING_CLASS in codes else MISSING_CLASS
                sample[name] = np.array([*codes, no_data])[sample[name]]
        labels = store.read_labels(row)
        if self.label.categorical:
            sample[LABEL] = np.where(np.isnan(labels[:, 0]), MISSING_CLASS, labels.argmax(axis=1))
        else:
            sample[LABEL] = to_label_units(labels, self.label).astype(np.float32)
        sample |= {name: getattr(store, name)[row] for name in COORDINATES} | {"tile": row}
        return {name: torch.from_numpy(values)[0] for name, values in sample.items()}


class Network(nn.Module, FittedModel):
    """A trained network, in eval mode. It maps a batch in source units to the label's.

    `encoder` maps the same batch to features, and `head` maps those to predictions on the modelled
    scale. `decoder` is None unless the network was trained jointly.
    """

    def __init__(self, model: Model, request: Request | None, folder: Path | None) -> None:
        nn.Module.__init__(self)
        FittedModel.__init__(self, model, request, folder)
        with torch.random.fork_rng():  # building a network sets the seed
            trained = model.predictor.network
            assert trained
            self.decoder = trained.decoder if trained.checkpoint.part("decoder") else None
        self._inputs = trained.encoder.inputs
        self.encoder = _InSourceUnits(trained.encoder, self._prepare)
        self.head = trained.head
        self._spec = trained.model.spec
        self.eval()

    @property
    def inputs(self) -> list[str]:
        """The modalities that the encoder reads."""
        return [name for name in self._inputs if not name.endswith(STAND_IN_SUFFIX)]

    def forward(self, batch: Batch) -> Tensor:
        """Return (B, outputs) or (B, outputs, H, W): the label in its units, or probabilities."""
        predictions = self.head(self.encoder(batch))
        return 10**predictions - 1 if self.label.encodes == LOGARITHM else predictions

    def embed(self, batch: Batch, pool: bool = True) -> Tensor:
        """Return the encoder's features: their mean over each tile, (B, width), or their map."""
        features = self.encoder(batch)
        return features.mean(dim=(2, 3)) if pool else features

    def targets(self, batch: Batch) -> dict[str, Tensor]:
        """Return the batch's modalities as the decoder reconstructs them, for `adapted`."""
        given = self._as_tensors(batch, [name for name in self.modalities if name in batch])
        return ReconstructionTargets(self._spec, given).to(self._device)(given)

    @torch.no_grad()
    def _predict_tiles(self, tiles: Tiles) -> np.ndarray:
        batches = (tiles.read(self._inputs, indices) for indices in tiles.batches(BATCH_SIZE))
        features = (self.encoder.network(as_tensors(batch, self._device)) for batch in batches)
        return torch.cat([self.head(maps).cpu() for maps in features]).numpy()

    @property
    def _device(self) -> torch.device:
        return next(self.head.parameters()).device

    def _prepare(self, batch: Batch) -> dict[str, Tensor]:
        tensors = self._as_tensors(batch, self.inputs)
        for name in set(self._inputs) - tensors.keys():  # no band is replaced by a stand-in
            bands = tensors[name.removesuffix(STAND_IN_SUFFIX)]
            tensors[name] = bands.new_full(bands.shape[:2], torch.nan)
        return tensors

    def _as_tensors(self, batch: Batch, names: Collection[str]) -> dict[str, Tensor]:
        """Return these modalities on the device, as floats or as the indices of classes."""
        tensors = {n: torch.as_tensor(batch[n], device=self._device) for n in names if n in batch}
        self._check_shapes(tensors, names)
        for name, values in tensors.items():
            if name in self.modalities and (codes := self.modalities[name].codes):
                known = torch.tensor(codes, device=self._device)
                indices = torch.searchsorted(known, values.long().contiguous()).clamp(
                    max=len(codes) - 1
                )
                tensors[name] = torch.where(known[indices] == values, indices, MISSING_CLASS)
            else:
                tensors[name] = values.float()
        return tensors


class _InSourceUnits(nn.Module):
    """An encoder that takes the batches of a `Network`."""

    def __init__(self, encoder: Any, prepare: Callable[[Batch], dict[str, Tensor]]) -> None:
        super().__init__()
        self.network, self.width, self._prepare = encoder, encoder.width, prepare

    def forward(self, batch: Batch) -> Tensor:
        return self.network(self._prepare(batch))
