"""The settings of EarthShift's encoders and `huggingface`, which resize tiles and take any bands.

Each names its published weights. Planning imports this module, so it must not import torch.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from earthadapt.models.encoders.sentinel_settings import (
    TERRAMIND_MILLIONS,
    dinov3_weights,
    galileo_weights,
    terramind_weights,
)
from earthadapt.models.encoders.settings import PretrainedSettings, PublishedWeights, RequiredInput
from earthadapt.runtime.errors import FieldError

TORCHVISION = "https://download.pytorch.org/models/"
TORCHVISION_TERMS = "BSD 3-Clause, and ImageNet's terms"


class ResizedSettings(PretrainedSettings):
    """EarthShift's encoders run on tiles of any size, bands and units, and take these keys. The
    bands are z-scored with the training budget's statistics, gaps become 0, and the tile is resized
    bilinearly."""

    stride: ClassVar[int] = 16  # pixels of the resized tile per cell of the feature map

    input: str = "image"
    size: PositiveInt = 224
    """The side of a tile after resizing, in pixels. It is a multiple of 16, or of 8 for `croma` and
    `clay`, and of 32 for `resnet50`."""
    wavelengths: dict[str, PositiveFloat] = {}
    """By band, its wavelength in micrometres, as in `{pan: 0.59}`. Those of `red`, `green`, `blue`,
    `nir`, `VV` and `VH` are known, and so are Sentinel-2's, as `B2` or `B02`."""

    def needs(self) -> list[RequiredInput]:
        bands = tuple(self.wavelengths)
        named = RequiredInput("input", self.input, "continuous per-pixel", bands, "wavelengths")
        return [*super().needs(), named]

    @model_validator(mode="after")
    def _check_size_and_wavelengths(self) -> Self:
        if self.size % self.stride:
            raise FieldError("size", f"give a multiple of {self.stride} px.")
        for band, wavelength in self.wavelengths.items():
            if wavelength > 100:
                raise FieldError(f"wavelengths.{band}", "give micrometres, such as 0.665 for red.")
        return self


class DofaSettings(ResizedSettings):
    """DOFA, for any bands. It needs every band's wavelength."""

    multimodal_pretraining = True
    libraries = ("torchgeo",)
    millions = 111.2

    def published(self) -> PublishedWeights:
        file = "dofa_base_patch16_224-a0275954.pth"
        revision = "b8db318b64a90b9e085ec04ba8851233c5893666"
        return PublishedWeights("torchgeo/dofa", file, revision, "CC BY 4.0", megabytes=445)


class CromaSettings(ResizedSettings):
    """CROMA, whose network takes 12 bands of Sentinel-2."""

    multimodal_pretraining = True
    libraries = ("torchgeo",)
    stride = 8
    millions = 85.6
    size: PositiveInt = 120

    def published(self) -> PublishedWeights:
        file = "CROMA_base-0238d814.pt"
        revision = "387883f08af79d777167519c57cd826eda89a16f"
        return PublishedWeights("torchgeo/croma", file, revision, "CC BY 4.0", megabytes=777)


class ClaySettings(ResizedSettings):
    """Clay v1 base, for any bands. It needs every band's wavelength."""

    multimodal_pretraining = True
    libraries = ("terratorch",)
    stride = 8
    millions = 92.1
    size: PositiveInt = 256
    resolution: PositiveFloat = 10
    """The side of a pixel in metres, as the network is told."""

    def published(self) -> PublishedWeights:
        return PublishedWeights(
            "made-with-clay/Clay-legacy",
            "v1/clay-v1-base.ckpt",
            "f521faece53b6b15df4deb2fc7215a03e561fb46",
            "Apache 2.0",
            megabytes=1727,
        )


class PrithviSettings(ResizedSettings):
    """Prithvi-EO 2.0 (300M), whose network takes B2, B3, B4, B8A, B11 and B12."""

    libraries = ("terratorch",)
    millions = 303.9

    def published(self) -> PublishedWeights:
        return PublishedWeights(
            "ibm-nasa-geospatial/Prithvi-EO-2.0-300M",
            "Prithvi_EO_V2_300M.pt",
            "b2f2520ab889f42a25c5361ba18761fcb4ea44ad",
            "Apache 2.0",
            megabytes=1327,
        )


class TerraFmSettings(ResizedSettings):
    """TerraFM, whose network takes 12 bands of Sentinel-2."""

    multimodal_pretraining = True
    millions = 104.7
    level: Literal["L1C", "L2A"] = "L1C"
    """Which of its Sentinel-2 stems to use, by processing level."""

    def published(self) -> PublishedWeights:
        revision = "3631173fec2c3a445a71e15985e0f3d5aaf4ecb3"
        return PublishedWeights("MBZUAI/TerraFM", "TerraFM-B.pth", revision, "MIT", megabytes=452)


class ClipSettings(ResizedSettings):
    """OpenAI's CLIP ViT-B/16, whose network takes RGB."""

    millions = 85.8

    def published(self) -> PublishedWeights:
        return PublishedWeights(
            "timm/vit_base_patch16_clip_224.openai",
            "open_clip_model.safetensors",
            "977e3dd0ec55ab8da155f2fbeb6b5f54948b6e3d",
            "taken to be MIT, as OpenAI's CLIP is",
            megabytes=599,
        )


class ResNetSettings(ResizedSettings):
    """ResNet-50 with ImageNet weights, whose network takes RGB."""

    stride = 32
    millions = 23.5
    publisher: Literal["timm", "torchvision"] = "timm"
    """Whose weights to use. torchvision's are those that EarthShift uses. They come from a plain
    URL, under BSD 3-Clause and ImageNet's terms."""

    def published(self) -> PublishedWeights:
        if self.publisher == "torchvision":
            url = f"{TORCHVISION}resnet50-11ad3fa6.pth"
            return PublishedWeights(url, licence=TORCHVISION_TERMS, megabytes=103)
        revision = "767268603ca0cb0bfe326fa87277f19c419566ef"
        return PublishedWeights(
            "timm/resnet50.a1_in1k", "model.safetensors", revision, "Apache 2.0", megabytes=102
        )


class VitSettings(ResizedSettings):
    """ViT-B/16 with ImageNet weights, whose network takes RGB."""

    millions = 85.8
    publisher: Literal["google", "torchvision"] = "google"
    """Whose weights to use. torchvision's are those that EarthShift uses. They come from a plain
    URL, under BSD 3-Clause and ImageNet's terms."""

    def published(self) -> PublishedWeights:
        if self.publisher == "torchvision":
            url = f"{TORCHVISION}vit_b_16-c867db91.pth"
            return PublishedWeights(url, licence=TORCHVISION_TERMS, megabytes=346)
        return PublishedWeights(
            "google/vit-base-patch16-224",
            "model.safetensors",
            "3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3",
            "Apache 2.0",
            megabytes=346,
        )


class HuggingFaceSettings(ResizedSettings):
    """A vision model of the `transformers` library, by its name on Hugging Face. Its network takes
    RGB, and its last hidden state is the feature map. No code of the repository is run. A local
    `weights` file needs `config.json` and `preprocessor_config.json` beside it."""

    libraries = ("transformers",)
    stride = 1

    model: Annotated[str, Field(pattern=r"^[\w.-]+/[\w.-]+$")]
    """Its repository, such as `facebook/dinov2-small`, which must have one `model.safetensors`."""
    size: PositiveInt = 224
    """The side of a tile after resizing, in pixels. It is a multiple of the model's patch size."""
    full_scale: PositiveFloat | None = None
    """The input value of white, such as 255. With it, the model gets the pixels that its own image
    processor would give. By default the bands are z-scored, and then spread as ImageNet's are."""

    def published(self) -> PublishedWeights:
        return PublishedWeights(self.model, "model.safetensors", "main")

    def weight_files(self) -> Mapping[str, PublishedWeights | Path]:
        published = self.published()._replace(revision=self.revision or "main")
        names = {"config": "config.json", "preprocessor": "preprocessor_config.json"}
        return {**super().weight_files()} | {
            role: self.weights.with_name(name) if self.weights else published._replace(file=name)
            for role, name in names.items()
        }

    @model_validator(mode="after")
    def _check_local_files(self) -> Self:
        for file in self.weight_files().values():
            if isinstance(file, Path) and not file.is_file():
                raise FieldError("weights", f"there is no {file.name} beside it.")
        return self


# In the three `_image` kinds, `size` is the resized tile's, so the network's size is `variant`.
class Dinov3ImageSettings(ResizedSettings):
    """The network and weights of `dinov3`, on resized tiles."""

    pretraining: Literal["web", "satellite"] = "web"
    """The images that its weights were trained on."""
    variant: Literal["large", "small"] = "large"
    """The size of the network. `small` has no satellite weights."""

    def published(self) -> PublishedWeights:
        return dinov3_weights(self.variant, self.pretraining, "variant")


class TerraMindImageSettings(ResizedSettings):
    """The network and weights of `terramind`, on resized tiles. The network takes 12 bands of
    Sentinel-2."""

    multimodal_pretraining = True
    libraries = ("terratorch",)
    variant: Literal["base", "tiny"] = "base"
    """The size of the network."""

    def published(self) -> PublishedWeights:
        return terramind_weights(self.variant)

    def millions_of_parameters(self) -> float:
        return TERRAMIND_MILLIONS[self.variant]


class GalileoImageSettings(ResizedSettings):
    """The network and weights of `galileo`, on resized tiles. NDVI is masked, and so is any group
    of bands that the data lacks."""

    multimodal_pretraining = True
    libraries = ("rslearn",)
    variant: Literal["base", "tiny", "nano"] = "base"
    """The size of the network."""

    def published(self) -> PublishedWeights:
        return galileo_weights(self.variant)
