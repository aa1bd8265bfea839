"""Settings of EarthShift's encoders, which take tiles of any size and with any bands."""

from typing import ClassVar, Literal, Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from earthadapt.study.base import FieldError
from earthadapt.study.encoder_settings import Need, PretrainedSettings, Published
from earthadapt.study.paper_encoders import Dinov3Settings, GalileoSettings, TerraMindSettings

TORCHVISION = "https://download.pytorch.org/models/"
TORCHVISION_TERMS = "BSD 3-Clause, and ImageNet's terms"


class ResizedSettings(PretrainedSettings):
    stride: ClassVar[int] = 16  # resized pixels to a cell of the feature map
    millions: ClassVar[float]

    input: str = "image"
    size: PositiveInt = 224
    wavelengths: dict[str, PositiveFloat] = {}  # micrometres, by band

    def needs(self) -> list[Need]:
        named = tuple(self.wavelengths)
        told = Need("input", self.input, "continuous per-pixel", named, "wavelengths")
        return [*super().needs(), told]

    def millions_of_parameters(self) -> float | None:
        return self.millions

    @model_validator(mode="after")
    def _size_and_wavelengths_are_usable(self) -> Self:
        if self.size % self.stride:
            raise FieldError("size", f"give a multiple of {self.stride} px.")
        for band, wavelength in self.wavelengths.items():
            if wavelength > 100:
                raise FieldError(f"wavelengths.{band}", "give micrometres, such as 0.665 for red.")
        return self


class DofaSettings(ResizedSettings):
    libraries = ("torchgeo",)
    millions = 111.2

    def published(self) -> Published:
        file = "dofa_base_patch16_224-a0275954.pth"
        revision = "b8db318b64a90b9e085ec04ba8851233c5893666"
        return Published("torchgeo/dofa", file, revision, "CC BY 4.0", megabytes=445)


class CromaSettings(ResizedSettings):
    libraries = ("torchgeo",)
    stride = 8
    millions = 85.6
    size: PositiveInt = 120

    def published(self) -> Published:
        revision = "387883f08af79d777167519c57cd826eda89a16f"
        return Published(
            "torchgeo/croma", "CROMA_base-0238d814.pt", revision, "CC BY 4.0", megabytes=777
        )


class ClaySettings(ResizedSettings):
    libraries = ("terratorch",)
    stride = 8
    millions = 92.1
    size: PositiveInt = 256
    resolution: PositiveFloat = 10

    def published(self) -> Published:
        return Published("made-with-clay/Clay-legacy", "v1/clay-v1-base.ckpt", "main", "Apache 2.0")


class PrithviSettings(ResizedSettings):
    libraries = ("terratorch",)
    millions = 303.9

    def published(self) -> Published:
        return Published(
            "ibm-nasa-geospatial/Prithvi-EO-2.0-300M",
            "Prithvi_EO_V2_300M.pt",
            "b2f2520ab889f42a25c5361ba18761fcb4ea44ad",
            "Apache 2.0",
            megabytes=1327,
        )


class TerraFmSettings(ResizedSettings):
    millions = 104.7
    level: Literal["L1C", "L2A"] = "L1C"

    def published(self) -> Published:
        revision = "3631173fec2c3a445a71e15985e0f3d5aaf4ecb3"
        return Published("MBZUAI/TerraFM", "TerraFM-B.pth", revision, "MIT", megabytes=452)


class ClipSettings(ResizedSettings):
    millions = 85.8

    def published(self) -> Published:
        return Published(
            "timm/vit_base_patch16_clip_224.openai",
            "open_clip_model.safetensors",
            "977e3dd0ec55ab8da155f2fbeb6b5f54948b6e3d",
            "taken to be MIT, as OpenAI's CLIP is",
            megabytes=599,
        )


class ResNetSettings(ResizedSettings):
    stride = 32
    millions = 23.5
    publisher: Literal["timm", "torchvision"] = "timm"

    def published(self) -> Published:
        if self.publisher == "torchvision":
            url = f"{TORCHVISION}resnet50-11ad3fa6.pth"
            return Published(url, licence=TORCHVISION_TERMS, megabytes=103)
        revision = "767268603ca0cb0bfe326fa87277f19c419566ef"
        return Published(
            "timm/resnet50.a1_in1k", "model.safetensors", revision, "Apache 2.0", megabytes=102
        )


class VitSettings(ResizedSettings):
    millions = 85.8
    publisher: Literal["google", "torchvision"] = "google"

    def published(self) -> Published:
        if self.publisher == "torchvision":
            url = f"{TORCHVISION}vit_b_16-c867db91.pth"
            return Published(url, licence=TORCHVISION_TERMS, megabytes=346)
        return Published(
            "google/vit-base-patch16-224",
            "model.safetensors",
            "3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3",
            "Apache 2.0",
            megabytes=346,
        )


class BorrowedSettings(ResizedSettings):
    """The network and weights of one of the paper's kinds, whose `size` is `variant` here."""

    def lender(self) -> Dinov3Settings | GalileoSettings | TerraMindSettings:
        """Unvalidated, because it names no bands: only its network is used."""
        raise NotImplementedError

    def published(self) -> Published:
        return self.lender().published()

    def millions_of_parameters(self) -> float | None:
        return self.lender().millions_of_parameters()


class Dinov3ImageSettings(BorrowedSettings):
    pretraining: Literal["web", "satellite"] = "web"
    variant: Literal["large", "small"] = "large"

    def lender(self) -> Dinov3Settings:
        if (self.variant, self.pretraining) == ("small", "satellite"):
            raise FieldError("variant", "the satellite weights come in no small variant.")
        return Dinov3Settings.model_construct(
            kind="dinov3",
            input=self.input,
            bands=(),
            size=self.variant,
            pretraining=self.pretraining,
        )


class TerraMindImageSettings(BorrowedSettings):
    libraries = ("terratorch",)
    variant: Literal["base", "tiny"] = "base"

    def lender(self) -> TerraMindSettings:
        return TerraMindSettings.model_construct(
            kind="terramind", input=self.input, bands=(), size=self.variant, sentinel2_only=True
        )


class GalileoImageSettings(BorrowedSettings):
    libraries = ("rslearn",)
    variant: Literal["base", "tiny", "nano"] = "base"

    def lender(self) -> GalileoSettings:
        return GalileoSettings.model_construct(
            kind="galileo", input=self.input, bands=(), size=self.variant, sentinel2_only=True
        )
