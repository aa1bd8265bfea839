"""Galileo: a vision transformer over groups of bands from many sensors, here at one time step.

`galileo` is the paper's encoder, and `galileo_image` gives the network any resized image. Groups
of bands that the data lacks are masked, as in pretraining. The network comes from rslearn.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from earthadapt.models.encoders import base
from earthadapt.models.encoders.any_image_settings import GalileoImageSettings
from earthadapt.models.encoders.band_matching import wavelength_distances
from earthadapt.models.encoders.base import Encoder, FixedBandEncoder, Weights
from earthadapt.models.encoders.loading import load_pretrained, rename_tensors
from earthadapt.models.encoders.sentinel_settings import GalileoSettings
from earthadapt.models.inputs import Bands, Batch, RadarPass, register_constants
from earthadapt.models.spec import ModelSpec
from earthadapt.runtime.errors import UserError
from earthadapt.tiles.modality import RGB, TWELVE_BANDS
from earthadapt.tiles.settings import COORDINATES

PATCH_SIZE = 16
SIZES = {"base": (768, 12, 12), "tiny": (192, 12, 3), "nano": (128, 4, 8)}  # width, depth, heads
# What Galileo's code subtracts and divides by when it finds no statistics, with its signs.
FALLBACK_SCALING = {
    **dict.fromkeys(("VV", "VH"), (25, 25)),
    **dict.fromkeys(TWELVE_BANDS, (0, 10_000)),
    "elevation": (0, 2000),
    "slope": (0, 50),
    "temperature_2m": (-272.15, 35),
    "total_precipitation_sum": (0, 0.03),
}


def build_galileo(settings: GalileoSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    return _Galileo(settings, spec, weights)


def build_galileo_image(
    settings: GalileoImageSettings, spec: ModelSpec, weights: Weights
) -> Encoder:
    return _GalileoImage(settings, spec, weights)


class _Input(nn.Module):
    """Assembles one of the network's four inputs from named bands, scaled, and with its mask."""

    mean: Tensor
    shift: Tensor
    divisor: Tensor

    def __init__(self, bands: list[str], groups: Mapping[str, list[int]]) -> None:
        super().__init__()
        self.bands, self.groups = bands, list(groups.values())
        # The library tells the four inputs apart by their number of bands.
        scaling = _library().Normalizer().shift_div_dict[len(bands)]
        mean = _library().NORMALIZING_DICT[str(len(bands))]["mean"]
        register_constants(self, mean=mean, shift=scaling["shift"], divisor=scaling["div"])

    def use_fallback_scaling(self) -> None:
        pairs = torch.tensor([FALLBACK_SCALING.get(band, (0, 1)) for band in self.bands])
        self.shift, self.divisor = pairs.float().unbind(1)

    def forward(self, bands: Mapping[str, Tensor], shape: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Return values (*shape, bands), with means in the gaps, and a mask (*shape, groups)."""
        absent = self.mean.new_full(tuple(shape), torch.nan)
        values = torch.stack([bands.get(name, absent).reshape(shape) for name in self.bands], -1)
        filled = torch.where(values.isfinite(), values, self.mean)
        masked = [not any(self.bands[index] in bands for index in group) for group in self.groups]
        return (filled - self.shift) / self.divisor, values.new_tensor(masked).expand(*shape, -1)


class _Inputs(nn.Module):
    """The network's four inputs, which vary in space and time, in space, in time, or not at all."""

    def __init__(self, fallback_scaling: bool) -> None:
        super().__init__()
        library = _library()
        self.space_time = _Input(library.SPACE_TIME_BANDS, library.SPACE_TIME_BANDS_GROUPS_IDX)
        self.space = _Input(library.SPACE_BANDS, library.SPACE_BAND_GROUPS_IDX)
        self.time = _Input(library.TIME_BANDS, library.TIME_BAND_GROUPS_IDX)
        self.static = _Input(library.STATIC_BANDS, library.STATIC_BAND_GROUPS_IDX)
        if fallback_scaling:
            for network_input in (self.space_time, self.space, self.time, self.static):
                network_input.use_fallback_scaling()

    def forward(self, bands: Mapping[str, Tensor], shape: Sequence[int]) -> tuple[Any, ...]:
        """Return the four inputs, and their four masks, for images of the shape (B, H, W)."""
        pairs = [
            self.space_time(bands, (*shape, 1)),
            self.space(bands, shape),
            self.time(bands, (shape[0], 1)),
            self.static(bands, (shape[0],)),
        ]
        return tuple(zip(*pairs, strict=True))


class _Galileo(Encoder):
    """The paper's Galileo. `readers` select the bands, which the network knows as `band_names`."""

    def __init__(self, settings: GalileoSettings, spec: ModelSpec, weights: Weights) -> None:
        super().__init__()
        library = _library()
        self.settings = settings
        self.network = _build_network(settings.size, weights)
        self.width = self.network.embedding_size
        self.assemble = _Inputs(settings.fallback_scaling)
        self.band_names = [*library.S2_BANDS]
        self.readers = nn.ModuleList([Bands(spec, settings.input, settings.bands)])
        self.inputs = tuple(dict.fromkeys(need.modality for need in settings.needs()))
        if settings.sentinel2_only:
            return
        if spec.modalities[settings.land_cover].channels != len(library.DW_BANDS):
            raise UserError(
                f"land_cover: {settings.land_cover} lacks Dynamic World's nine classes."
            )
        self.inputs += COORDINATES
        self.band_names += [*library.S1_BANDS, *library.SRTM_BANDS, *library.ERA5_BANDS]
        self.readers.append(RadarPass(spec, settings))
        self.readers.append(Bands(spec, settings.terrain, ["elevation", "slope"]))
        for modality, band in (settings.temperature, settings.precipitation):
            self.readers.append(Bands(spec, modality, [band]))

    def forward(self, batch: Batch) -> Tensor:
        return _encode(self.network, *self.prepare(batch))

    def prepare(self, batch: Batch) -> tuple[Sequence[Tensor], Sequence[Tensor], Tensor]:
        """Return the network's four inputs, their masks, and each tile's month from 0, (B, 1)."""
        values = [band for read in self.readers for band in read(batch).unbind(1)]
        bands = dict(zip(self.band_names, values, strict=True))
        total = bands["B8"] + bands["B4"]
        if not self.settings.without_ndvi:
            bands["NDVI"] = torch.where(total <= 0, 0, (bands["B8"] - bands["B4"]) / total)
        months = np.full(len(total), _library().DEFAULT_MONTH)
        if not self.settings.sentinel2_only:
            bands |= self._land_cover(batch[self.settings.land_cover])
            lon, lat = batch["lon"].deg2rad(), batch["lat"].deg2rad()
            bands |= {"x": lat.cos() * lon.cos(), "y": lat.cos() * lon.sin(), "z": lat.sin()}
            dates = batch["date"].cpu().numpy().astype("f8").astype("datetime64[D]")
            months_since_1970 = dates.astype("datetime64[M]").astype(int)
            months = np.where(np.isnat(dates), months, months_since_1970 % 12)
        inputs, masks = self.assemble(bands, total.shape)
        return inputs, masks, torch.from_numpy(months)[:, None].to(total.device)

    def _land_cover(self, classes: Tensor) -> dict[str, Tensor]:
        """Return a one-hot map of each class, and under NAME_static its fraction of the tile."""
        names = _library().DW_BANDS
        space = self.assemble.space
        one_hot = functional.one_hot(classes.clamp(min=0), len(names))
        one_hot = torch.where(classes[..., None] < 0, torch.nan, one_hot)
        maps = dict(zip(names, one_hot.unbind(-1), strict=True))
        if self.settings.fills_in_cover_mean:
            means = dict(zip(space.bands, space.mean, strict=True))
            maps = {n: torch.where(cover.isnan(), means[n], cover) for n, cover in maps.items()}
        return maps | {f"{name}_static": cover.nanmean(dim=(1, 2)) for name, cover in maps.items()}


class _GalileoImage(FixedBandEncoder):
    """Galileo on any image, which fills those groups of bands that are nearest to its own."""

    def __init__(self, settings: GalileoImageSettings, spec: ModelSpec, weights: Weights) -> None:
        network = _build_network(settings.variant, weights)
        assemble = _Inputs(fallback_scaling=False)
        wavelengths = base.band_wavelengths(settings, spec, required=False)
        self.band_names = _bands_to_fill(assemble.space_time, wavelengths)
        super().__init__(settings, spec, network, network.embedding_size, self.band_names)
        self.assemble = assemble

    def feature_map(self, z_scores: Tensor) -> Tensor:
        months = torch.full((len(z_scores), 1), _library().DEFAULT_MONTH, device=z_scores.device)
        inputs, masks = self.prepare(z_scores)
        return _encode(self.network, inputs, masks, months)

    def prepare(self, z_scores: Tensor) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Return the network's four inputs and their masks."""
        scaling = self.assemble.space_time
        bands = {}
        scaled = base.two_sigma_range(z_scores.float())
        for name, band in zip(self.band_names, scaled.unbind(1), strict=True):
            index = scaling.bands.index(name)
            bands[name] = band * scaling.divisor[index] + scaling.shift[index]  # in source units
        return self.assemble(bands, scaled[:, 0].shape)


def _bands_to_fill(space_time: _Input, wavelengths: np.ndarray) -> list[str]:
    """Return all bands of the groups that hold the nearest match of one of the image's bands."""
    if np.isnan(wavelengths).all():
        return list(RGB)
    measured = [band for band in space_time.bands if band != "NDVI"]
    nearest = {measured[i] for i in wavelength_distances(wavelengths, measured).argmin(axis=0)}
    groups = [[space_time.bands[index] for index in group] for group in space_time.groups]
    return [band for group in groups if nearest.intersection(group) for band in group]


def _build_network(size: str, weights: Weights) -> Any:
    width, depth, heads = SIZES[size]
    network = _library().Encoder(
        embedding_size=width, depth=depth, num_heads=heads, mlp_ratio=4, drop_path=0.1
    )
    convert = partial(rename_tensors, patterns={r"\.backbone": ""})
    load_pretrained(network, weights, f"Galileo {size}", convert)
    return network


def _encode(
    network: Any, inputs: Sequence[Tensor], masks: Sequence[Tensor], months: Tensor
) -> Tensor:
    """Run the network, and average the unmasked tokens of each patch."""
    tokens_and_masks = network(*inputs, *masks, months, patch_size=PATCH_SIZE)[:8]
    return base.tokens_to_map(network.apply_mask_and_average_tokens_per_patch(*tokens_and_masks))


def _library() -> Any:
    from rslearn.models.galileo import single_file_galileo

    return single_file_galileo
