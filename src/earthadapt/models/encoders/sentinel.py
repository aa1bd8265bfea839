"""The paper's encoders that come from torchgeo: Scale-MAE, SatlasNet and Copernicus-FM.

Each gets its bands scaled as they were in pretraining.
"""

from functools import partial
from typing import Any

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from earthadapt.models.encoders.base import Encoder, ImageEncoder, Weights, tokens_to_map
from earthadapt.models.encoders.loading import load_pretrained, read_weights
from earthadapt.models.encoders.sentinel_settings import (
    CopernicusSettings,
    SatlasSettings,
    ScaleMaeSettings,
)
from earthadapt.models.inputs import Bands, Batch, RadarPass, ZScores, unit_range
from earthadapt.models.spec import ModelSpec
from earthadapt.runtime.errors import UserError
from earthadapt.tiles.geography import days_since_1970
from earthadapt.tiles.settings import COORDINATES

SATLAS_FULL_SCALE = 8160  # of the bands other than red, green and blue

# How Copernicus-FM's pretraining cut, scaled and described its inputs.
PATCH_SIZE = 16
EMBEDDING_SIZE = 2048  # of a variable's name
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
ELEVATION_NAME = "Copernicus Digital Elevation Model"
ELEVATION_SCALE = 10_000
ELEVATION_DATE = int(days_since_1970("2015-01-01"))


class _ScaleMae(ImageEncoder):
    def feature_map(self, image: Tensor) -> Tensor:
        network = self.network
        patches = network.patch_embed(image).float()
        # The position encoding takes the patches' dtype, and bfloat16 would be off by up to 0.33.
        with torch.autocast(image.device.type, enabled=False):
            tokens = network._pos_embed(patches)
        return tokens_to_map(network.norm(network.blocks(tokens))[:, 1:])


def build_scale_mae(settings: ScaleMaeSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    """Build Scale-MAE: a ViT-L/16 for RGB, whose position encoding depends on the resolution."""
    from torchgeo.models import scalemae_large_patch16

    network = scalemae_large_patch16(
        res=settings.resolution, img_size=spec.tile_size, num_classes=0
    )
    network.pos_embed = None  # stored for 224 px, and never used
    load_pretrained(network, weights, "Scale-MAE")
    normalise = nn.Sequential(
        unit_range(settings, spec), ZScores(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
    )
    bands = Bands(spec, settings.input, settings.bands)
    return _ScaleMae(bands, normalise, network, network.embed_dim)


class _Satlas(ImageEncoder):
    def feature_map(self, image: Tensor) -> Tensor:
        return self.network.permute(self.network.norm(self.network.features(image)))


def build_satlas(settings: SatlasSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    """Build SatlasNet: a Swin V2 for nine bands of Sentinel-2, scaled and clipped to [0, 1]."""
    from torchgeo.models import swin_v2_b, swin_v2_t

    count = len(settings.bands)
    network = {"base": swin_v2_b, "tiny": swin_v2_t}[settings.size]()
    network.features[0][0] = nn.Conv2d(count, network.features[0][0].out_channels, 4, stride=4)
    width = network.head.in_features
    network.head = nn.Identity()
    load_pretrained(network, weights, f"SatlasNet {settings.size}")
    full_scales = [settings.rgb_full_scale] * 3 + [SATLAS_FULL_SCALE] * (count - 3)
    normalise = nn.Sequential(ZScores([0] * count, full_scales), nn.Hardtanh(0, 1))
    return _Satlas(Bands(spec, settings.input, settings.bands), normalise, network, width)


class _CopernicusFm(Encoder):
    """Copernicus-FM: a ViT-B/16 that encodes each sensor apart. The feature maps are averaged.

    With each image, the network gets its wavelengths, location, date and patch area.
    """

    elevation_embedding: Tensor

    def __init__(self, settings: CopernicusSettings, spec: ModelSpec) -> None:
        from torchgeo.models import copernicusfm_base

        super().__init__()
        norm: Any = partial(nn.LayerNorm, eps=1e-6)  # the authors'; torchgeo's default differs
        self.network: Any = copernicusfm_base(norm_layer=norm)
        self.network.fc_norm = nn.Identity()
        self.sentinel2_only = settings.sentinel2_only
        self.width = self.network.cls_token.shape[-1]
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

    def forward(self, batch: Batch) -> Tensor:
        optical = self.optical(batch)
        unknown = optical.new_full((len(optical),), torch.nan)
        if self.sentinel2_only:
            return self._encode(optical, unknown, unknown, unknown, **S2_SPECTRUM)
        lon, lat, day = (batch[name] for name in COORDINATES)
        variable = {"input_mode": "variable", "language_embed": self.elevation_embedding}
        elevation_day = torch.full_like(day, ELEVATION_DATE)
        maps = [
            self._encode(optical, lon, lat, day, **S2_SPECTRUM),
            self._encode(self.radar(batch), lon, lat, day, **S1_SPECTRUM),
            self._encode(self.elevation(batch), lon, lat, elevation_day, **variable),
        ]
        return torch.stack(maps).mean(dim=0)

    def _encode(
        self, image: Tensor, lon: Tensor, lat: Tensor, day: Tensor, **sensor: Any
    ) -> Tensor:
        metadata = torch.stack([lon, lat, day, torch.full_like(day, self.patch_area)], dim=1)
        # The network returns only pooled vectors, so a hook takes the tokens of its last block.
        outputs: list[Tensor] = []
        with self.network.blocks[-1].register_forward_hook(lambda *call: outputs.append(call[-1])):
            self.network(image, metadata, kernel_size=PATCH_SIZE, **sensor)
        return tokens_to_map(outputs[0][:, 1:])


def build_copernicus_fm(settings: CopernicusSettings, spec: ModelSpec, weights: Weights) -> Encoder:
    """Build Copernicus-FM. `weights` may also hold the embedding of the elevation's name."""
    encoder = _CopernicusFm(settings, spec)
    load_pretrained(encoder.network, weights, "Copernicus-FM")
    if path := weights.get("embeddings"):
        embedding = read_weights(path).get(ELEVATION_NAME)
        if not isinstance(embedding, Tensor) or embedding.numel() != EMBEDDING_SIZE:
            raise UserError(
                f"{path}: embeddings: no {EMBEDDING_SIZE} values for {ELEVATION_NAME!r}. Give "
                "varname_embed_llama3.2_1B.pt."
            )
        encoder.elevation_embedding.copy_(embedding.detach().flatten())
    return encoder
