"""Presto (Tseng et al., 2023): a small transformer over one pixel's series, from several sensors.

It finds its bands by name, as B2_1 for B2 at the first step. A name without a step holds for all.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from earthadapt.models.encoders.base import Encoder, Weights
from earthadapt.models.encoders.loading import load_strictly, read_weights, under
from earthadapt.models.encoders.settings import PrestoSettings
from earthadapt.models.spec import ModelSpec
from earthadapt.runtime.errors import UserError

REFLECTANCES = ("B2", "B3", "B4", "B5", "B6", "B7", "B8", "B8A", "B11", "B12")
# In the network's order, and then the two that it takes apart from them.
BANDS = ("VV", "VH", *REFLECTANCES, "temperature", "precipitation", "elevation", "slope", "NDVI")
MONTH, LAND_COVER = "month", "dynamic_world"
NAMES = [name.casefold() for name in (*BANDS, MONTH, LAND_COVER)]
NO_LAND_COVER, MOST_STEPS = 9, 24
OWN_FULL_SCALE = 10_000


class Presto(Encoder):
    places: Tensor
    shift: Tensor
    divisor: Tensor
    months: Tensor

    def __init__(self, settings: PrestoSettings, spec: ModelSpec, library: Any) -> None:
        super().__init__()
        self.network = library.Presto.construct().encoder
        self.groups = list(library.BANDS_GROUPS_IDX.values())
        self.modalities = [spec.modalities[name] for name in settings.inputs]
        self.takes_location, self.width = settings.location, self.network.embedding_size
        self.inputs = (*settings.inputs, *(("lat", "lon") if settings.location else ()))
        columns = [n for m in self.modalities for n in ((m.name,) if m.categorical else m.bands)]
        places = _places_among(columns)
        if not any((places[:, group] >= 0).all(dim=1).any() for group in self.groups):
            raise UserError(
                f"inputs: Presto finds no whole group of its bands in {', '.join(columns[:20])}. "
                f"Name them as B2_1, B3_1 and B4_1, with `names`. It knows {', '.join(BANDS)}."
            )
        if settings.months and len(settings.months) != len(places) and places[0, -2] < 0:
            raise UserError(f"months: give one for each of the {len(places)} steps.")
        scale = settings.full_scale / OWN_FULL_SCALE
        months = settings.months if len(settings.months) == len(places) else ()
        buffers = {
            "places": places,
            "shift": library.PRESTO_ADD_BY.clone(),
            "divisor": library.PRESTO_DIV_BY
            * torch.tensor([scale if band in REFLECTANCES else 1 for band in BANDS]),
            "months": torch.tensor(months or range(1, len(places) + 1)),
        }
        for name, values in buffers.items():
            self.register_buffer(name, values, persistent=False)

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        series = self._columns(batch)[:, self.places]
        values, month, cover = series[..., :-2], series[..., -2], series[..., -1]
        month = (torch.where(month.isnan(), self.months, month).long() - 1) % 12
        cover = torch.where((cover >= 0) & (cover < NO_LAND_COVER), cover, NO_LAND_COVER).long()
        absent = ~values.isfinite()
        scaled = torch.where(absent, 0, (values + self.shift) / self.divisor)
        if self.takes_location:
            positions = torch.stack([batch["lat"], batch["lon"]], dim=1)
        else:
            positions = values.new_full((len(values), 2), torch.nan)
        # The network takes only rows with equally many tokens together.
        masked = [absent[..., group].any(dim=2) for group in self.groups]
        masked[-2] = masked[-2][:, :1]  # the terrain is one token
        tokens = (~torch.cat([*masked, cover == NO_LAND_COVER], dim=1)).sum(dim=1)
        kinds = torch.stack([tokens, positions.isfinite().all(dim=1)], dim=1)
        # A row without a token has features of 0, which still depend on the weights.
        features = 0 * self.network.norm.bias.expand(len(values), -1)
        for count, is_placed in kinds.unique(dim=0).tolist():
            if count:
                rows = ((kinds[:, 0] == count) & (kinds[:, 1] == is_placed)).nonzero()[:, 0]
                own = self.network(
                    scaled[rows],
                    cover[rows],
                    positions[rows] if is_placed else None,
                    absent[rows].float(),
                    month[rows],
                )
                features = features.index_copy(0, rows, own.to(features.dtype))
        return features[..., None, None]

    def _columns(self, batch: Mapping[str, Tensor]) -> Tensor:
        """Return all bands side by side, with each class as its number, and a last one of NaN."""
        parts = []
        for modality in self.modalities:
            values = batch[modality.name]
            if modality.categorical:
                numbers = [float(n) if n.isdecimal() else torch.nan for n in modality.bands]
                values = torch.tensor([*numbers, torch.nan], device=values.device)[values, None]
            parts.append(values)
        return torch.cat([*parts, torch.full_like(parts[0][:, :1], torch.nan)], dim=1)


def _places_among(columns: list[str]) -> Tensor:
    """Return (steps, NAMES): the column that holds each, or -1."""
    found: dict[tuple[int, str], int] = {}
    for place, column in enumerate(columns):
        parts = re.fullmatch(r"(.*?)(?:_(\d+))?", column.casefold(), re.DOTALL)
        assert parts
        if (name := re.sub("^b0", "b", parts[1])) in NAMES:
            found[int(parts[2] or -1), name] = place
    steps = sorted({step for step, _ in found} - {-1}) or [-1]
    if len(steps) > MOST_STEPS:
        raise UserError(f"inputs: they have {len(steps)} steps, and Presto takes {MOST_STEPS}.")
    return torch.tensor([[found.get((s, n), found.get((-1, n), -1)) for n in NAMES] for s in steps])


def build(settings: PrestoSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    from rslearn.models.presto import single_file_presto as library

    encoder = Presto(settings, spec, library)
    if path := weights.get("weights"):
        load_strictly(encoder.network, under(read_weights(path), "encoder."), path, "Presto")
    return encoder
