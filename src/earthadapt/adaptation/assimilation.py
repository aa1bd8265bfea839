"""Adaptation in closed form: what the decoder gets wrong about a tile corrects the head."""

from collections.abc import Collection, Iterable, Mapping

import torch
from torch import Tensor

from earthadapt.adaptation.region_ridge import LINKS, RegionRidge
from earthadapt.adaptation.residuals import Pair, pixel_columns, tile_columns, tile_means
from earthadapt.adaptation.tile_design import LEAST_SPREAD, TileDesign
from earthadapt.models.decoder import ModalityDecoder, check_targets
from earthadapt.runtime.errors import unknown_name
from earthadapt.tiles.modality import MISSING_CLASS, Modality

PIXELS_OF_A_MAP = 64  # that are learnt from
# Features, targets, the head's outputs, labels, and each tile's region.
Labelled = tuple[Tensor, Mapping[str, Tensor], Tensor, Tensor, Tensor]


class Assimilation:
    """Learns from labelled tiles how the decoder's errors foretell the head's, and corrects it.

    Outputs and labels are (B, outputs) or (B, outputs, H, W). With a `link` of "sigmoid" or
    "softmax", outputs are logits and labels are 0 or 1. A missing label is NaN.
    """

    @torch.no_grad()
    def __init__(
        self,
        decoder: ModalityDecoder,
        batches: Iterable[Labelled],
        link: str = "identity",
        without: Collection[str] = (),
    ) -> None:
        names = [modality.name for modality in decoder.modalities]
        if link not in LINKS:
            raise ValueError(unknown_name("link", link, LINKS))
        if unknown := sorted(set(without) - set(names)):
            raise ValueError(unknown_name("modality", unknown[0], names))
        self._decoder = decoder
        self._modalities = [each for each in decoder.modalities if each.name not in without]
        generator = torch.Generator().manual_seed(0)
        parts = [self._sample(*batch, generator) for batch in batches]
        if not any(len(part[0]) for part in parts):
            raise ValueError("no tile of the batches has a label")
        columns, pixels, logits, labels, regions = map(torch.cat, zip(*parts, strict=True))
        with torch.autocast("cpu", enabled=False):
            self._of_pixels = None
            if pixels.shape[2]:
                self._spread = (
                    pixels.square().nanmean((0, 1)).nan_to_num(0) + LEAST_SPREAD**2
                ).sqrt()
                pixels = pixels.nan_to_num_(0).div_(self._spread)
                within = pixels - pixels.mean(dim=1, keepdim=True)
                self._of_pixels = RegionRidge.fit(within, logits, labels, regions, link)
                logits = logits + pixels @ self._of_pixels.weights().float()
            self._design = TileDesign(columns)
            design = self._design(columns).float()[:, None]
            self._of_tiles = RegionRidge.fit(design, logits, labels, regions, link)
        self._weights = self._of_tiles.weights()

    @property
    def strength(self) -> float:
        """From 0, where regions that were left out spoke against any correction, to 1."""
        return max(each.strength for each in (self._of_tiles, self._of_pixels) if each)

    @torch.no_grad()
    def __call__(self, features: Tensor, targets: Mapping[str, Tensor], outputs: Tensor) -> Tensor:
        """Return the corrected outputs. A tile without any of the modalities keeps its own."""
        pairs = self._pairs(features, targets)
        with torch.autocast(outputs.device.type, enabled=False):
            means, own = tile_means(pairs), outputs.float()
            columns = tile_columns(means, own).cpu()
            correction = (self._design(columns) @ self._weights).to(own)
            if own.ndim == 4:
                correction = correction[..., None, None] + self._by_pixel(pairs, means, own)
        is_observed = ~columns[:, : -own.shape[1]].isnan().all(dim=1).to(own.device)
        return own + torch.where(is_observed.view(-1, *[1] * (own.ndim - 1)), correction, 0)

    def _by_pixel(
        self, pairs: Mapping[Modality, Pair], means: Mapping[Modality, Pair], outputs: Tensor
    ) -> Tensor | float:
        if not (self._of_pixels and self._of_pixels.strength):
            return 0.0
        blocks = pixel_columns(pairs, means, outputs, lambda maps: maps.flatten(2))
        present = [each.isfinite() for m in means if m.per_pixel for each in means[m]]
        present.append(torch.ones_like(outputs[:, :, 0, 0], dtype=torch.bool))
        by_tile = [self._of_pixels.weights(each) for each in torch.cat(present, dim=1).cpu()]
        weights = (torch.stack(by_tile).mT / self._spread).to(outputs)
        parts = zip(weights.split([each.shape[1] for each in blocks], dim=2), blocks, strict=True)
        return (
            torch.stack([own @ block.nan_to_num_(0) for own, block in parts])
            .sum(0)
            .view_as(outputs)
        )

    def _pairs(self, features: Tensor, targets: Mapping[str, Tensor]) -> dict[Modality, Pair]:
        """Return each modality's target and the decoder's output."""
        outputs, pairs = self._decoder(features), {}
        check_targets(self._decoder.modalities, outputs, targets)
        for modality in self._modalities:
            output = outputs[modality.name].float()
            if modality.name in targets:
                pairs[modality] = targets[modality.name], output
            elif modality.categorical:
                pairs[modality] = torch.full_like(output[:, 0], MISSING_CLASS).long(), output
            else:
                pairs[modality] = torch.full_like(output, torch.nan), output
        return pairs

    def _sample(
        self,
        features: Tensor,
        targets: Mapping[str, Tensor],
        outputs: Tensor,
        labels: Tensor,
        regions: Tensor,
        generator: torch.Generator,
    ) -> list[Tensor]:
        """For the labelled tiles: their columns, some pixels' columns, outputs, labels, regions."""
        regions = torch.as_tensor(regions)
        if (
            labels.shape != outputs.shape
            or outputs.ndim not in (2, 4)
            or regions.shape != (len(labels),)
        ):
            found = ", ".join(str(tuple(each.shape)) for each in (outputs, labels, regions))
            raise ValueError(
                "outputs and labels must both be (B, outputs) or (B, outputs, H, W), and regions "
                f"(B,); got {found}"
            )
        pairs, outputs, labels = self._pairs(features, targets), outputs.float(), labels.float()
        means, labelled = (
            tile_means(pairs),
            labels.isfinite().any(dim=1).reshape(len(labels), -1).cpu(),
        )
        columns = tile_columns(means, outputs)
        if outputs.ndim == 2:
            pixels, outputs, labels = outputs[:, :0, None], outputs[..., None], labels[..., None]
        else:
            # Each tile draws alike, so that the size of the batches changes nothing.
            chances = labelled.double() + 1e-300
            drawn = torch.stack(
                [each.multinomial(PIXELS_OF_A_MAP, True, generator=generator) for each in chances]
            )
            places = drawn[:, None].to(outputs.device)

            def pick(maps: Tensor) -> Tensor:
                return maps.flatten(2).take_along_dim(places, dim=2)

            pixels = torch.cat(pixel_columns(pairs, means, outputs, pick), dim=1)
            outputs, labels = pick(outputs), pick(labels)
        parts = columns, pixels.mT, outputs.mT, labels.mT, regions
        return [each.cpu()[labelled.any(dim=1)] for each in parts]
