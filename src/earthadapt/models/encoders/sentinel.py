"""Scale-MAE: a ViT-L/16 for RGB, whose positions know the ground resolution.

SatlasNet: a Swin V2 for nine Sentinel-2 bands.

Copernicus-FM: one ViT-B/16 pass for each sensor, told its wavelengths, place and date.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from earthadapt.models.encoders.base import Encoder, ImageEncoder, Weights
from earthadapt.models.encoders.loading import load_strictly, read_weights
from earthadapt.models.encoders.sentinel_settings import (
    CopernicusSettings,
    SatlasSettings,
    ScaleMaeSettings,
)
from earthadapt.models.inputs import Bands, RadarPass, ZScores, as_map, unit_range
from earthadapt.models.spec import ModelSpec
from earthadapt.runtime.errors import UserError
from earthadapt.tiles.geography import days_since_1970
from earthadapt.tiles.settings import COORDINATES


class ScaleMae(ImageEncoder):
    network: Any

    def feature_map(self, image: Tensor) -> Tensor:
        network = self.network
        patches = network.patch_embed(image).float()
        # Positions are worked out in the patches' type, and bfloat16 would be off by up to 0.33.
        with torch.autocast(image.device.type, enabled=False):
            tokens = network._pos_embed(patches)
        return as_map(network.norm(network.blocks(tokens))[:, 1:])


def build_scale_mae(settings: ScaleMaeSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    from torchgeo.models import scalemae_large_patch16

    network = scalemae_large_patch16(
        res=settings.resolution, img_size=spec.tile_size, num_classes=0
    )
    network.pos_embed = None  # stored for 224 px, and never used
    if path := weights.get("weights"):
        load_strictly(network, read_weights(path), path, "Scale-MAE")
    normalise = nn.Sequential(
        unit_range(settings, spec), ZScores(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
    )
    return ScaleMae(
        Bands(spec, settings.input, settings.bands), normalise, network, network.embed_dim
    )


OTHER_BANDS_FULL_SCALE = 8160


class Satlas(ImageEncoder):
    network: Any

    def feature_map(self, image: Tensor) -> Tensor:
        return self.network.permute(self.network.norm(self.network.features(image)))


def build_satlas(settings: SatlasSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    from torchgeo.models import swin_v2_b, swin_v2_t

    count = len(settings.bands)
    network = {"base": swin_v2_b, "tiny": swin_v2_t}[settings.size]()
    network.features[0][0] = nn.Conv2d(count, network.features[0][0].out_channels, 4, stride=4)
    width, network.head = network.head.in_features, nn.Identity()
    if path := weights.get("weights"):
        load_strictly(network, read_weights(path), path, f"SatlasNet {settings.size}")
    full_scales = [settings.rgb_full_scale] * 3 + [OTHER_BANDS_FULL_SCALE] * (count - 3)
    normalise = nn.Sequential(ZScores([0] * count, full_scales), nn.Hardtanh(0, 1))
    return Satlas(Bands(spec, settings.input, settings.bands), normalise, network, width)


PATCH_SIZE, WIDTH, EMBEDDING_SIZE = 16, 768, 2048
S2_MEAN = (
    1612.9, 1397.6, 1322.3, 1373.1, 1561.0, 2108.4,
    2390.7, 2318.7, 2581.0, 837.7, 2195.2, 1537.4,
)  # fmt: skip
S2_STD = (
    791.0, 854.3, 878.7, 1144.9, 1127.5, 1164.2,
    1276.0, 1249.5, 1345.9, 577.5, 1340.0, 1142.9,
)  # fmt: skip
S2_SPECTRUM = {  # nm
    "wavelengths": (440, 490, 560, 665, 705, 740, 783, 842, 860, 940, 1610, 2190),
    "bandwidths": (20, 65, 35, 30, 15, 15, 20, 115, 20, 20, 90, 180),
}
S1_MEAN, S1_STD = (-12.59, -20.26), (5.26, 5.91)
S1_SPECTRUM = {"wavelengths": (5e7, 5e7), "bandwidths": (1e9, 1e9)}
ELEVATION_NAME, ELEVATION_SCALE = "Copernicus Digital Elevation Model", 10_000
ELEVATION_DATE = int(days_since_1970("2015-01-01"))


class CopernicusFm(Encoder):
    elevation_embedding: Tensor

    def __init__(self, settings: CopernicusSettings, spec: ModelSpec) -> None:
        from torchgeo.models import copernicusfm_base

        super().__init__()
        norm: Any = partial(nn.LayerNorm, eps=1e-6)  # the authors'; torchgeo's default differs
        self.network: Any = copernicusfm_base(norm_layer=norm)
        self.network.fc_norm = nn.Identity()
        self.sentinel2_only, self.width = settings.sentinel2_only, WIDTH
        self.patch_area = (PATCH_SIZE * settings.resolution / 1000) ** 2  # km²
        self.inputs = (settings.input,)
        self.optical = nn.Sequential(
            Bands(spec, settings.input, settings.bands), ZScores(S2_MEAN, S2_STD)
        )
        if not self.sentinel2_only:
            self.inputs += (settings.radar, settings.terrain, *COORDINATES)
            self.radar = nn.Sequential(RadarPass(spec, settings), ZScores(S1_MEAN, S1_STD))
            self.elevation = nn.Sequential(
                Bands(spec, settings.terrain, ["elevation"]), ZScores([0], [ELEVATION_SCALE])
            )
            self.register_buffer("elevation_embedding", torch.randn(EMBEDDING_SIZE))

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        optical = self.optical(batch)
        unknown = optical.new_full((len(optical),), torch.nan)
        if self.sentinel2_only:
            return self._pass(optical, unknown, unknown, unknown, **S2_SPECTRUM)
        lon, lat, day = (batch[name] for name in COORDINATES)
        variable = {"input_mode": "variable", "language_embed": self.elevation_embedding}
        maps = [
            self._pass(optical, lon, lat, day, **S2_SPECTRUM),
            self._pass(self.radar(batch), lon, lat, day, **S1_SPECTRUM),
            self._pass(
                self.elevation(batch), lon, lat, torch.full_like(day, ELEVATION_DATE), **variable
            ),
        ]
        return torch.stack(maps).mean(dim=0)

    def _pass(self, image: Tensor, lon: Tensor, lat: Tensor, day: Tensor, **sensor: Any) -> Tensor:
        metadata = torch.stack([lon, lat, day, torch.full_like(day, self.patch_area)], dim=1)
        # The model returns pooled vectors only, so its last block is overheard.
        heard: list[Tensor] = []
        with self.network.blocks[-1].register_forward_hook(lambda *call: heard.append(call[-1])):
            self.network(image, metadata, kernel_size=PATCH_SIZE, **sensor)
        return as_map(heard[0][:, 1:])


def build_copernicus_fm(settings: CopernicusSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    encoder = CopernicusFm(settings, spec)
    if path := weights.get("weights"):
        load_strictly(encoder.network, read_weights(path), path, "Copernicus-FM")
    if path := weights.get("embeddings"):
        embedding = read_weights(path).get(ELEVATION_NAME)
        if not isinstance(embedding, Tensor) or embedding.numel() != EMBEDDING_SIZE:
            raise UserError(
                f"{path}: embeddings: no {EMBEDDING_SIZE} values for {ELEVATION_NAME!r}. Give "
                "varname_embed_llama3.2_1B.pt."
            )
        encoder.elevation_embedding.copy_(embedding.detach().flatten())
    return encoder
