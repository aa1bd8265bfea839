"""Galileo: a ViT over groups of bands from many sensors, here at one time step.

Galileo on any image. Groups of bands that the image lacks are masked, as in pretraining.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from earthadapt.models.encoders.any_image_settings import GalileoImageSettings
from earthadapt.models.encoders.band_matching import distances
from earthadapt.models.encoders.base import Encoder, Weights
from earthadapt.models.encoders.loading import load_strictly, read_weights
from earthadapt.models.encoders.resized import (
    FixedBandEncoder,
    band_wavelengths,
    two_deviations,
)
from earthadapt.models.encoders.sentinel_settings import GalileoSettings
from earthadapt.models.inputs import Bands, RadarPass, as_map
from earthadapt.models.spec import ModelSpec
from earthadapt.runtime.errors import UserError
from earthadapt.tiles.modality import RGB, TWELVE_BANDS
from earthadapt.tiles.settings import COORDINATES

PATCH_SIZE = 16
SIZES = {"base": (768, 12, 12), "tiny": (192, 12, 3), "nano": (128, 4, 8)}  # width, depth, heads
# What Galileo's code subtracts and divides by when it finds no statistics. The signs are its own.
FALLBACK_SCALING = {
    **dict.fromkeys(("VV", "VH"), (25, 25)),
    **dict.fromkeys(TWELVE_BANDS, (0, 10_000)),
    "elevation": (0, 2000),
    "slope": (0, 50),
    "temperature_2m": (-272.15, 35),
    "total_precipitation_sum": (0, 0.03),
}


class Input(nn.Module):
    """One of Galileo's four inputs, with its mask. A group without a given band is masked."""

    mean: Tensor
    shift: Tensor
    divisor: Tensor

    def __init__(self, library: Any, bands: list[str], groups: Mapping[str, list[int]]) -> None:
        super().__init__()
        self.bands, self.groups = bands, list(groups.values())
        # The library tells its inputs apart by their number of bands.
        scaling = library.Normalizer().shift_div_dict[len(bands)]
        mean = library.NORMALIZING_DICT[str(len(bands))]["mean"]
        for name, values in (
            ("mean", mean),
            ("shift", scaling["shift"]),
            ("divisor", scaling["div"]),
        ):
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32), persistent=False)

    def use_fallback_scaling(self) -> None:
        pairs = torch.tensor([FALLBACK_SCALING.get(band, (0, 1)) for band in self.bands])
        self.shift, self.divisor = pairs.float().unbind(1)

    def forward(self, given: Mapping[str, Tensor], shape: Sequence[int]) -> tuple[Tensor, Tensor]:
        absent = self.mean.new_full(tuple(shape), torch.nan)
        values = torch.stack([given.get(band, absent).reshape(shape) for band in self.bands], -1)
        filled = torch.where(values.isfinite(), values, self.mean)
        masked = [not any(self.bands[band] in given for band in group) for group in self.groups]
        return (filled - self.shift) / self.divisor, values.new_tensor(masked).expand(*shape, -1)


class Backbone(Encoder):
    """The network with its four inputs."""

    def __init__(self, size: str, weights: Weights) -> None:
        from rslearn.models.galileo import single_file_galileo as library

        super().__init__()
        self.width, depth, heads = SIZES[size]
        self.network = library.Encoder(
            embedding_size=self.width, depth=depth, num_heads=heads, mlp_ratio=4, drop_path=0.1
        )
        self.space_time = Input(
            library, library.SPACE_TIME_BANDS, library.SPACE_TIME_BANDS_GROUPS_IDX
        )
        self.space = Input(library, library.SPACE_BANDS, library.SPACE_BAND_GROUPS_IDX)
        self.time = Input(library, library.TIME_BANDS, library.TIME_BAND_GROUPS_IDX)
        self.static = Input(library, library.STATIC_BANDS, library.STATIC_BAND_GROUPS_IDX)
        self.default_month, self.cover_names = library.DEFAULT_MONTH, library.DW_BANDS
        if path := weights.get("weights"):
            found = {n.replace(".backbone", ""): each for n, each in read_weights(path).items()}
            load_strictly(self.network, found, path, f"Galileo {size}")


class Galileo(Backbone):
    def __init__(self, settings: GalileoSettings, spec: ModelSpec, weights: Weights) -> None:
        from rslearn.models.galileo import single_file_galileo as library

        super().__init__(settings.size, weights)
        self.settings = settings
        if settings.fallback_scaling:
            for each in (self.space_time, self.space, self.time, self.static):
                each.use_fallback_scaling()
        self.names = [*library.S2_BANDS]
        self.readers = nn.ModuleList([Bands(spec, settings.input, settings.bands)])
        self.inputs = tuple(dict.fromkeys(need.modality for need in settings.needs()))
        self.land_cover = None if settings.sentinel2_only else settings.land_cover
        if self.land_cover:
            if spec.modalities[self.land_cover].channels != len(self.cover_names):
                raise UserError(
                    f"land_cover: {self.land_cover} lacks Dynamic World's nine classes."
                )
            self.inputs += COORDINATES
            self.names += [*library.S1_BANDS, *library.SRTM_BANDS, *library.ERA5_BANDS]
            self.readers += [
                RadarPass(spec, settings),
                Bands(spec, settings.terrain, ["elevation", "slope"]),
                *(
                    Bands(spec, m, [band])
                    for m, band in (settings.temperature, settings.precipitation)
                ),
            ]

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        inputs, masks, months = self.prepare(batch)
        tokens = self.network(*inputs, *masks, months, patch_size=PATCH_SIZE)
        return as_map(self.network.apply_mask_and_average_tokens_per_patch(*tokens[:8]))

    def prepare(self, batch: Mapping[str, Tensor]) -> tuple[list[Tensor], list[Tensor], Tensor]:
        bands = [band for read in self.readers for band in read(batch).unbind(1)]
        given = dict(zip(self.names, bands, strict=True))
        total = given["B8"] + given["B4"]
        if not self.settings.without_ndvi:
            given["NDVI"] = torch.where(total <= 0, 0, (given["B8"] - given["B4"]) / total)
        count, height, width = total.shape
        months = np.full(count, self.default_month)
        if self.land_cover:
            given |= self._cover(batch[self.land_cover]) | _unit_vector(batch["lon"], batch["lat"])
            dates = batch["date"].cpu().numpy().astype("f8").astype("datetime64[D]")
            months = np.where(
                np.isnat(dates), months, dates.astype("datetime64[M]").astype(int) % 12
            )
        pairs = [
            self.space_time(given, (count, height, width, 1)),
            self.space(given, (count, height, width)),
            self.time(given, (count, 1)),
            self.static(given, (count,)),
        ]
        month_column = torch.from_numpy(months)[:, None].to(total.device)
        return [values for values, _ in pairs], [mask for _, mask in pairs], month_column

    def _cover(self, classes: Tensor) -> dict[str, Tensor]:
        one_hot = functional.one_hot(classes.clamp(min=0), len(self.cover_names))
        maps = torch.where(classes[..., None] < 0, torch.nan, one_hot).unbind(-1)
        named = dict(zip(self.cover_names, maps, strict=True))
        if self.settings.fills_in_cover_mean:
            fills = dict(zip(self.space.bands, self.space.mean, strict=True))
            named = {
                name: torch.where(each.isnan(), fills[name], each) for name, each in named.items()
            }
        return named | {f"{name}_static": each.nanmean(dim=(1, 2)) for name, each in named.items()}


def _unit_vector(lon: Tensor, lat: Tensor) -> dict[str, Tensor]:
    lon, lat = lon.deg2rad(), lat.deg2rad()
    return {"x": lat.cos() * lon.cos(), "y": lat.cos() * lon.sin(), "z": lat.sin()}


def build_galileo(settings: GalileoSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    return Galileo(settings, spec, weights)


class GalileoImage(FixedBandEncoder):
    def __init__(self, settings: GalileoImageSettings, spec: ModelSpec, backbone: Backbone) -> None:
        wavelengths = band_wavelengths(settings, spec, required=False)
        self.names = _bands_to_fill(backbone.space_time, wavelengths)
        super().__init__(settings, spec, backbone.network, backbone.width, self.names)
        self.space_time, self.space = backbone.space_time, backbone.space
        self.time, self.static, self.month = backbone.time, backbone.static, backbone.default_month

    def feature_map(self, z_scores: Tensor) -> Tensor:
        inputs, masks = zip(*self.prepare(z_scores), strict=True)
        months = torch.full((len(z_scores), 1), self.month, device=z_scores.device)
        tokens = self.network(*inputs, *masks, months, patch_size=PATCH_SIZE)
        return as_map(self.network.apply_mask_and_average_tokens_per_patch(*tokens[:8]))

    def prepare(self, z_scores: Tensor) -> list[tuple[Tensor, Tensor]]:
        count, _, height, width = z_scores.shape
        scale, given = self.space_time, {}
        for name, band in zip(self.names, two_deviations(z_scores.float()).unbind(1), strict=True):
            position = scale.bands.index(name)
            given[name] = band * scale.divisor[position] + scale.shift[position]  # in its own units
        return [
            self.space_time(given, (count, height, width, 1)),
            self.space({}, (count, height, width)),
            self.time({}, (count, 1)),
            self.static({}, (count,)),
        ]


def _bands_to_fill(space_time: Input, wavelengths: np.ndarray) -> list[str]:
    """Return the bands of each group that holds the nearest to one of the image's bands."""
    if np.isnan(wavelengths).all():
        return list(RGB)
    measured = [band for band in space_time.bands if band != "NDVI"]
    nearest = {measured[each] for each in distances(wavelengths, measured).argmin(axis=0)}
    groups = [[space_time.bands[each] for each in group] for group in space_time.groups]
    return [band for group in groups if nearest.intersection(group) for band in group]


def build_galileo_image(
    settings: GalileoImageSettings, spec: ModelSpec, weights: Weights
) -> Encoder:
    return GalileoImage(settings, spec, Backbone(settings.variant, weights))
