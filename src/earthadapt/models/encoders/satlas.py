"""SatlasNet: a Swin V2 for nine Sentinel-2 bands."""

from typing import Any

from torch import Tensor, nn

from earthadapt.models.encoders.base import Encoder, ImageEncoder, Weights
from earthadapt.models.encoders.inputs import Bands, ZScores
from earthadapt.models.encoders.loading import load_strictly, read_weights
from earthadapt.models.encoders.sentinel_settings import SatlasSettings
from earthadapt.models.spec import ModelSpec

OTHER_BANDS_FULL_SCALE = 8160


class Satlas(ImageEncoder):
    network: Any

    def feature_map(self, image: Tensor) -> Tensor:
        return self.network.permute(self.network.norm(self.network.features(image)))


def build(settings: SatlasSettings, spec: ModelSpec, weights: Weights) -> Encoder:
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
