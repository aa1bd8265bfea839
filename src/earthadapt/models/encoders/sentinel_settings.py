"""The settings of the paper's encoders, which expect Sentinel's bands, and their weights' sources.

Planning imports this module, so it must not import torch.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PlainSerializer,
    PositiveFloat,
    model_validator,
)

from earthadapt.models.encoders.settings import (
    EncoderSettings,
    ImageSettings,
    PretrainedSettings,
    PublishedWeights,
    RequiredInput,
)
from earthadapt.runtime.errors import FieldError
from earthadapt.runtime.settings import Names, OptionalFile, Switch
from earthadapt.tiles.modality import RGB, TWELVE_BANDS

ATTO_MILLIONS = 3.4  # of parameters
TERRAMIND_MILLIONS = {"base": 88.5, "tiny": 5.9}
DINOV3_TAGS = {"web": "lvd1689m", "satellite": "sat493m"}


class ConvNextSettings(ImageSettings):
    """ConvNeXt V2 Atto from scratch, on z-scored bands."""

    patch_size = 32
    millions = ATTO_MILLIONS
    input: str = "Sentinel2"
    bands: Names = RGB


class MultimodalConvNextSettings(EncoderSettings):
    """ConvNeXt V2 Atto from scratch, on every modality."""

    patch_size = 32
    millions = ATTO_MILLIONS + 0.6


class OpticalSettings(PretrainedSettings):
    """Settings whose `bands` may rename those that the weights expect, but not add or drop one."""

    patch_size = 16
    input: str = "Sentinel2"

    @model_validator(mode="after")
    def _check_band_count(self) -> Self:
        expected = type(self).model_fields["bands"].default
        if len(self.bands) != len(expected):
            raise FieldError("bands", f"give your names for {', '.join(expected)}, in that order.")
        return self


class RgbSettings(OpticalSettings):
    """Settings of the encoders that were pretrained on RGB images."""

    bands: Names = RGB
    """Your names for red, green and blue, in that order."""
    # Keys and checkpoints hold `tile` as None.
    full_scale: Annotated[
        PositiveFloat | Literal["training", "tile"],
        BeforeValidator(lambda scale: "tile" if scale is None else scale),
        PlainSerializer(lambda scale: None if scale == "tile" else scale),
    ] = "training"
    """The input value of white. `training` takes three deviations above the mean of the brightest
    band. `tile` stretches each tile and band from its least value to its greatest, as the paper
    does, which discards brightness."""


class ScaleMaeSettings(RgbSettings):
    """Scale-MAE: a ViT-L/16 for RGB, whose positions know the ground resolution."""

    libraries = ("torchgeo",)
    corrections_in_bfloat16 = ("Scale-MAE's positions are float32",)
    resolution: PositiveFloat = 10
    """The side of a pixel in metres, as the network is told."""

    def published(self) -> PublishedWeights:
        return PublishedWeights(
            "isaaccorley/vit_large_patch16_224_fmow_rgb_scalemae",
            "vit_large_patch16_224_fmow_rgb_scalemae-98ed9821.pth",
            "9dc7f569424baeb780698352cf6e87638c882123",
            "CC BY-NC 4.0, non-commercial use only",
            megabytes=1213,
        )


def dinov3_weights(size: str, pretraining: str, size_field: str) -> PublishedWeights:
    """Return timm's copy of the weights. `size_field` is the setting that an error names."""
    if (size, pretraining) == ("small", "satellite"):
        raise FieldError(size_field, f"the satellite weights come in no small {size_field}.")
    revisions = {
        ("large", "web"): "30c1109559f65dea34316b0d4842d35c5771fe11",
        ("large", "satellite"): "edb5320108653705f6a402434a1ce00e2cc214f3",
        ("small", "web"): "3bf4720a82ec2066db88137180ff1f83a675cef0",
    }
    return PublishedWeights(
        f"timm/vit_{size}_patch16_dinov3.{DINOV3_TAGS[pretraining]}",
        "model.safetensors",
        revisions[size, pretraining],
        "Meta's DINOv3 licence",
        megabytes={"large": 1212, "small": 86}[size],
    )


class Dinov3Settings(RgbSettings):
    """DINOv3: a ViT for RGB, with patches of 16 pixels."""

    pretraining: Literal["web", "satellite"] = "web"
    """The images that its weights were trained on."""
    size: Literal["large", "small"] = "large"
    """The size of the network. `small` has no satellite weights."""
    fixed_attention_biases: Switch = False
    """Never train the biases of query, key and value, as in Meta's network. The default is timm's
    network."""
    bfloat16_periods: Switch = False
    """Round the rotary periods to bfloat16, as Meta's files do."""

    def published(self) -> PublishedWeights:
        return dinov3_weights(self.size, self.pretraining, "size")


class SatlasSettings(OpticalSettings):
    """SatlasNet: a Swin transformer for nine bands of Sentinel-2."""

    libraries = ("torchgeo",)
    patch_size = 32
    bands: Names = (*RGB, "B5", "B6", "B7", "B8", "B11", "B12")
    """Your names for the default's bands, in that order."""
    size: Literal["base", "tiny"] = "base"
    """The size of the network."""
    rgb_full_scale: PositiveFloat = 3558
    """The stored reflectance at which red, green and blue saturate. The default is that of ESA's
    true-colour images, which the weights were trained on."""

    def published(self) -> PublishedWeights:
        file, megabytes = {
            "base": ("sentinel2_swinb_si_ms-fe22a12c.pth", 352),
            "tiny": ("sentinel2_swint_si_ms-bc68e396.pth", 114),
        }[self.size]
        revision = "081d6607431bf36bdb59c223777cbb267131b8f2"
        return PublishedWeights("torchgeo/satlas", file, revision, "ODC-BY", megabytes)


class MpmaeSettings(OpticalSettings):
    """MP-MAE: MMEarth's ConvNeXt V2 Atto, for 12 bands of Sentinel-2."""

    multimodal_pretraining = True
    millions = ATTO_MILLIONS
    bands: Names = ("B1", "B2", "B3", "B4", "B5", "B6", "B7", "B8A", "B8", "B9", "B11", "B12")
    """Your names for the default's bands, in that order. B8A comes before B8."""

    def published(self) -> PublishedWeights:
        return PublishedWeights(
            "https://sid.erda.dk/share_redirect/g23YOnaaTp/"
            "pt-all_mod_atto_1M_64_uncertainty_56-8/checkpoint-199.pth",
            licence="taken to be CC BY-NC 4.0, non-commercial use only",
            sha256="fc0bfccd249f9e6d3b846af4dfef01829f08da52c76ccf214f6528f4049c1f34",
        )


class MultisensorSettings(OpticalSettings):
    """`terramind`, `copernicus_fm` and `galileo` read radar and terrain beside Sentinel-2, and take
    these keys."""

    multimodal_pretraining = True
    bands: Names = TWELVE_BANDS
    """Your names for the default's bands, in that order."""
    sentinel2_only: bool = False
    """Read `input` and no other modality."""
    radar: str = "Sentinel1"
    """The modality that holds Sentinel-1."""
    radar_passes: Annotated[tuple[tuple[str, str], ...], Field(min_length=1)] = (
        ("ascending_VV", "ascending_VH"),
        ("descending_VV", "descending_VH"),
    )
    """The names of the VV and VH bands of each pass. A tile uses the pass with the most values, and
    the first on a tie."""
    terrain: str = "ASTER_GDEM"
    """A modality with the band `elevation`. Galileo needs the band `slope` too."""

    def needs(self) -> list[RequiredInput]:
        return super().needs() + ([] if self.sentinel2_only else self._needs_beside_sentinel2())

    def _needs_beside_sentinel2(self) -> list[RequiredInput]:
        bands = tuple(band for pair in self.radar_passes for band in pair)
        return [
            RequiredInput("radar", self.radar, "continuous per-pixel", bands, "radar_passes"),
            RequiredInput("terrain", self.terrain, "continuous per-pixel", ("elevation",)),
        ]


def terramind_weights(size: str) -> PublishedWeights:
    revision, megabytes = {
        "base": ("fb96c70d0a5f68dcc44030b89cbfd8ec3fb0c67a", 1519),
        "tiny": ("2b5ac0a3ed7dd7e922ccfd595b56607f342df343", 212),
    }[size]
    repository = f"ibm-esa-geospatial/TerraMind-1.0-{size}"
    file = f"TerraMind_v1_{size}.pt"
    return PublishedWeights(repository, file, revision, "Apache 2.0", megabytes)


class TerraMindSettings(MultisensorSettings):
    """TerraMind, on Sentinel-2, radar, elevation and RGB."""

    libraries = ("terratorch",)
    size: Literal["base", "tiny"] = "base"
    """The size of the network."""
    rgb_offset: NonNegativeFloat = 0
    """It is subtracted from the stored reflectance before the stretch to RGB."""

    def published(self) -> PublishedWeights:
        return terramind_weights(self.size)

    def millions_of_parameters(self) -> float:
        return TERRAMIND_MILLIONS[self.size]


class CopernicusSettings(MultisensorSettings):
    """Copernicus-FM, on Sentinel-2, radar, elevation, place and date."""

    libraries = ("torchgeo",)
    resolution: Annotated[float, Field(ge=2)] = 10
    """The side of a pixel in metres, as the network is told. Below 2 m, a patch would be smaller
    than any that the network knows."""
    embeddings: OptionalFile = None
    """A local copy of `varname_embed_llama3.2_1B.pt`, in place of the download."""

    def published(self) -> PublishedWeights:
        return PublishedWeights(
            "torchgeo/copernicus-fm",
            "CopernicusFM_ViT_base_varlang-085350e4.pth",
            "f395812cc990ba25a451dbb9c9e6d95c8482947e",
            "CC BY 4.0",
            megabytes=558,
        )

    def weight_files(self) -> Mapping[str, PublishedWeights | Path]:
        if self.sentinel2_only or not self.pretrained:
            return super().weight_files()
        embeddings = PublishedWeights(
            "wangyi111/Copernicus-FM",
            "varname_embed/varname_embed_llama3.2_1B.pt",
            "e1db406d517a122c8373802e1c130c5fc4789f84",
            "Llama 3.2 Community Licence",
            megabytes=1,
        )
        return {**super().weight_files(), "embeddings": self.embeddings or embeddings}


def galileo_weights(size: str) -> PublishedWeights:
    file = f"models/{size}/encoder.pt"
    revision = "f039dd5dde966a931baeda47eb680fa89b253e4e"
    megabytes = {"base": 346, "tiny": 22, "nano": 4}[size]
    return PublishedWeights("nasaharvest/galileo", file, revision, "MIT", megabytes)


class GalileoSettings(MultisensorSettings):
    """Galileo, on Sentinel-2, NDVI, radar, terrain, climate, land cover, place and month."""

    libraries = ("rslearn",)
    bands: Names = ("B2", "B3", "B4", "B5", "B6", "B7", "B8", "B8A", "B11", "B12")
    size: Literal["base", "tiny", "nano"] = "base"
    """The size of the network."""
    land_cover: str = "DynamicWorld"
    """The per-pixel modality that holds Dynamic World's classes."""
    temperature: tuple[str, str] = ("temperature", "month_mean")
    """The per-tile modality that holds the temperature, and its band."""
    precipitation: tuple[str, str] = ("precipitation", "month")
    """The per-tile modality that holds the precipitation, and its band."""
    fallback_scaling: Switch = False
    """Scale the inputs by the fixed numbers that Galileo's normaliser falls back on, as the paper's
    authors do. By default, two deviations either side of the mean become 0 and 1."""
    without_ndvi: Switch = False
    """Leave out NDVI, as the paper's authors do with Sentinel-2 alone."""
    fills_in_cover_mean: Switch = False
    """Let a tile's mean land cover include the pretraining means that fill its gaps, as the paper's
    authors do."""

    def published(self) -> PublishedWeights:
        return galileo_weights(self.size)

    def _needs_beside_sentinel2(self) -> list[RequiredInput]:
        temperature, temperature_band = self.temperature
        precipitation, rain_band = self.precipitation
        return [
            *super()._needs_beside_sentinel2(),
            RequiredInput("terrain", self.terrain, "continuous per-pixel", ("slope",)),
            RequiredInput("land_cover", self.land_cover, "categorical per-pixel"),
            RequiredInput("temperature", temperature, "continuous per-tile", (temperature_band,)),
            RequiredInput("precipitation", precipitation, "continuous per-tile", (rain_band,)),
        ]
