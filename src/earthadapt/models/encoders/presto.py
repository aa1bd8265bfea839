"""Presto (Tseng et al., 2023): a small transformer over one pixel's time series, from rslearn.

It finds its bands among a table's columns by name: B2_1 is B2 at the first step, and a name
without a step holds for all steps.
"""

import re
from functools import partial

import torch
from torch import Tensor

from earthadapt.models.encoders.base import Encoder, Weights
from earthadapt.models.encoders.loading import load_pretrained, strip_prefix
from earthadapt.models.encoders.settings import PrestoSettings
from earthadapt.models.inputs import Batch
from earthadapt.models.spec import ModelSpec
from earthadapt.runtime.errors import UserError

REFLECTANCES = ("B2", "B3", "B4", "B5", "B6", "B7", "B8", "B8A", "B11", "B12")
# In the network's order. It takes the month and the land cover as separate arguments.
BANDS = ("VV", "VH", *REFLECTANCES, "temperature", "precipitation", "elevation", "slope", "NDVI")
VARIABLES = [name.casefold() for name in (*BANDS, "month", "dynamic_world")]
NO_LAND_COVER = 9
MAX_STEPS = 24
PRETRAINING_FULL_SCALE = 10_000


def build(settings: PrestoSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    """Build Presto for the columns of a table, and load its weights."""
    encoder = _Presto(settings, spec)
    load_pretrained(encoder.network, weights, "Presto", partial(strip_prefix, prefix="encoder."))
    return encoder


class _Presto(Encoder):
    """Encodes each row of a table, as (B, width, 1, 1). Missing bands are masked."""

    column_indices: Tensor
    shift: Tensor
    divisor: Tensor
    months: Tensor

    def __init__(self, settings: PrestoSettings, spec: ModelSpec) -> None:
        from rslearn.models.presto import single_file_presto as library

        super().__init__()
        self.network = library.Presto.construct().encoder
        self.groups = list(library.BANDS_GROUPS_IDX.values())
        self.modalities = [spec.modalities[name] for name in settings.inputs]
        self.takes_location = settings.location
        self.width = self.network.embedding_size
        self.inputs = (*settings.inputs, *(("lat", "lon") if settings.location else ()))
        columns = [n for m in self.modalities for n in ((m.name,) if m.categorical else m.bands)]
        indices = _find_columns(columns)
        if not any((indices[:, group] >= 0).all(dim=1).any() for group in self.groups):
            raise UserError(
                f"inputs: Presto finds no whole group of its bands in {', '.join(columns[:20])}. "
                f"Name them as B2_1, B3_1 and B4_1, with `names`. It knows {', '.join(BANDS)}."
            )
        steps = len(indices)
        has_month_column = indices[0, VARIABLES.index("month")] >= 0
        if settings.months and len(settings.months) != steps and not has_month_column:
            raise UserError(f"months: give one for each of the {steps} steps.")
        scale = settings.full_scale / PRETRAINING_FULL_SCALE
        scales = torch.tensor([scale if band in REFLECTANCES else 1 for band in BANDS])
        months = settings.months if len(settings.months) == steps else range(1, steps + 1)
        self.register_buffer("column_indices", indices, persistent=False)
        self.register_buffer("shift", library.PRESTO_ADD_BY.clone(), persistent=False)
        self.register_buffer("divisor", library.PRESTO_DIV_BY * scales, persistent=False)
        self.register_buffer("months", torch.tensor(months), persistent=False)

    def forward(self, batch: Batch) -> Tensor:
        series = self._columns(batch)[:, self.column_indices]
        values, month, cover = series[..., :-2], series[..., -2], series[..., -1]
        month = (torch.where(month.isnan(), self.months, month).long() - 1) % 12
        cover = torch.where((cover >= 0) & (cover < NO_LAND_COVER), cover, NO_LAND_COVER).long()
        missing = ~values.isfinite()
        scaled = torch.where(missing, 0, (values + self.shift) / self.divisor)
        if self.takes_location:
            locations = torch.stack([batch["lat"], batch["lon"]], dim=1)
        else:
            locations = values.new_full((len(values), 2), torch.nan)
        # The network can batch only rows with equally many tokens, so the rows are grouped.
        masked = [missing[..., group].any(dim=2) for group in self.groups]
        masked[-2] = masked[-2][:, :1]  # the terrain is one token
        tokens = (~torch.cat([*masked, cover == NO_LAND_COVER], dim=1)).sum(dim=1)
        is_located = locations.isfinite().all(dim=1)
        # A row without tokens gets zeros, built from a weight so that they have a gradient.
        features = 0 * self.network.norm.bias.expand(len(values), -1)
        for count, has_location in torch.stack([tokens, is_located], dim=1).unique(dim=0).tolist():
            if count:
                rows = ((tokens == count) & (is_located == has_location)).nonzero()[:, 0]
                output = self.network(
                    scaled[rows],
                    cover[rows],
                    locations[rows] if has_location else None,
                    missing[rows].float(),
                    month[rows],
                )
                features = features.index_copy(0, rows, output.to(features.dtype))
        return features[..., None, None]

    def _columns(self, batch: Batch) -> Tensor:
        """Return (B, columns + 1): all bands, with classes as their numbers, and then NaN."""
        parts = []
        for modality in self.modalities:
            values = batch[modality.name]
            if modality.categorical:
                numbers = [float(n) if n.isdecimal() else torch.nan for n in modality.bands]
                values = torch.tensor([*numbers, torch.nan], device=values.device)[values, None]
            parts.append(values)
        return torch.cat([*parts, torch.full_like(parts[0][:, :1], torch.nan)], dim=1)


def _find_columns(columns: list[str]) -> Tensor:
    """Return the index of each variable's column, or -1, in the shape (steps, variables)."""
    indices: dict[tuple[int, str], int] = {}  # by step and variable; step -1 stands for all
    for index, column in enumerate(columns):
        match = re.fullmatch(r"(.*?)(?:_(\d+))?", column.casefold(), re.DOTALL)
        assert match
        if (name := re.sub("^b0", "b", match[1])) in VARIABLES:
            indices[int(match[2] or -1), name] = index
    steps = sorted({step for step, _ in indices} - {-1}) or [-1]
    if len(steps) > MAX_STEPS:
        raise UserError(f"inputs: they have {len(steps)} steps, and Presto takes {MAX_STEPS}.")
    default = {name: indices.get((-1, name), -1) for name in VARIABLES}
    return torch.tensor([[indices.get((s, n), default[n]) for n in VARIABLES] for s in steps])
