"""What a tile's modalities, and the decoder's errors on them, say as columns of a regression.

From a tile's columns, with gaps, to a complete row of the regression that corrects it.

A ridge regression of a model's errors, as strong as regions that it has not seen allow.

Adaptation in closed form: what the decoder gets wrong about a tile corrects the head.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from math import ceil
from typing import Self

import torch
from torch import Tensor

from earthadapt.models.decoder import ModalityDecoder, check_targets
from earthadapt.runtime.errors import unknown_name
from earthadapt.tiles.modality import MISSING_CLASS, Modality

SIDE_OF_MEANS = 32  # a tile's means are taken on a grid of at most so many pixels a side
ROOT = 0.25  # of class shares, since a small share often matters most
Pair = tuple[Tensor, Tensor]  # a modality as observed, and as reconstructed
Pick = Callable[[Tensor], Tensor]  # from (B, C, H, W) to (B, C, some pixels)


def _values(modality: Modality, pair: Pair, pick: Pick) -> Pair:
    """Return both as (B, C, pixels), with classes as shares, and NaN for a missing target."""
    target, output = pair
    target = target[:, None] if modality.categorical else target.float()
    target, output = (
        pick(each) if modality.per_pixel else each[..., None] for each in (target, output)
    )
    if not modality.categorical:
        gaps = 0 * target  # NaN where the target is not finite
        return target + gaps, output + gaps
    gaps = torch.where(target == MISSING_CLASS, torch.nan, 0)
    classes = torch.arange(modality.channels, device=target.device)[:, None]
    return (target == classes) + gaps, output.softmax(dim=1).add_(gaps)


def tile_means(pairs: Mapping[Modality, Pair]) -> dict[Modality, Pair]:
    def on_a_grid(maps: Tensor) -> Tensor:
        step = ceil(maps.shape[-1] / SIDE_OF_MEANS)
        return maps[..., step // 2 :: step, step // 2 :: step].flatten(2)

    values = {modality: _values(modality, pair, on_a_grid) for modality, pair in pairs.items()}
    return {m: (seen.nanmean(dim=2), guess.nanmean(dim=2)) for m, (seen, guess) in values.items()}


def tile_columns(means: Mapping[Modality, Pair], outputs: Tensor) -> Tensor:
    """Return (B, columns): the observed means and the decoder's errors; then the head's outputs."""
    columns = []
    for modality, (seen, guess) in means.items():
        columns += [seen, seen - guess]
        if modality.categorical and modality.per_pixel:
            columns += [seen**ROOT, seen**ROOT - guess**ROOT]
    return torch.cat([*columns, outputs.reshape(*outputs.shape[:2], -1).mean(dim=2)], dim=1)


def pixel_columns(
    pairs: Mapping[Modality, Pair], means: Mapping[Modality, Pair], outputs: Tensor, pick: Pick
) -> list[Tensor]:
    """Return blocks of (B, columns, pixels): how each map there differs from its tile's mean."""
    blocks = []
    for modality, pair in pairs.items():
        if modality.per_pixel:
            if pair[1].shape[-2:] != outputs.shape[-2:]:
                raise ValueError("a map of outputs must have the decoder's tile_size")
            values = zip(_values(modality, pair, pick), means[modality], strict=True)
            blocks += [each.sub_(mean[..., None]) for each, mean in values]
    return [*blocks, pick(outputs) - outputs.mean(dim=(2, 3))[..., None]]


LEAST_SPREAD = 0.1  # keeps a column that hardly varies, such as a rare class, from being blown up
LANDMARKS, KERNEL_WEIGHT = 256, 10
SHRINKAGE = 0.01  # of the covariance that fills gaps


class TileDesign:
    """Standardises the columns, fills their gaps, and adds the tile's likeness to some others."""

    def __init__(self, columns: Tensor) -> None:
        """Learn from the labelled tiles' columns, (tiles, columns) with NaN."""
        columns = columns.double()
        self._mean = columns.nanmean(dim=0).nan_to_num(0)
        variance = (columns - self._mean).square().nanmean(dim=0).nan_to_num(0)
        self._spread = (variance + LEAST_SPREAD**2).sqrt()
        scores = ((columns - self._mean) / self._spread).nan_to_num(0)
        self._range = scores.amin(dim=0), scores.amax(dim=0)
        covariance = scores.T @ scores / len(scores) + SHRINKAGE * torch.eye(scores.shape[1])
        self._precision = torch.linalg.inv(covariance)
        chosen = torch.linspace(0, len(columns) - 1, min(LANDMARKS, len(columns))).long()
        self._landmarks = self._scores(columns[chosen])
        distances = torch.cdist(self._landmarks, self._landmarks).square()
        self._width = distances.median().clamp(min=LEAST_SPREAD**2)
        # With this, a ridge on the likenesses is a kernel ridge regression (Nyström's method).
        values, vectors = torch.linalg.eigh((-distances / self._width).exp())
        self._whitening = KERNEL_WEIGHT * vectors / values.clamp(min=1e-6).sqrt()

    def __call__(self, columns: Tensor) -> Tensor:
        scores = self._scores(columns.double())
        likeness = (-torch.cdist(scores, self._landmarks).square() / self._width).exp()
        return torch.cat([scores, likeness @ self._whitening, torch.ones(len(scores), 1)], dim=1)

    def _scores(self, columns: Tensor) -> Tensor:
        """A gap gets its expected value given the rest. No score leaves the labelled range."""
        absent = columns.isnan()
        scores = ((columns - self._mean) / self._spread).clamp(*self._range).nan_to_num(0)
        patterns, pattern_of = absent.unique(dim=0, return_inverse=True)
        for number, gaps in enumerate(patterns):
            if gaps.any():
                rows, precision = (pattern_of == number).nonzero()[:, 0], self._precision[gaps]
                expected = torch.linalg.solve(precision[:, gaps], -precision @ scores[rows].T)
                scores[rows[:, None], gaps] = expected.T
        return scores


PENALTIES = (0.01, 0.1, 1, 10)  # for each row, on columns of about unit spread
STRENGTHS = (0.25, 0.5, 0.75, 1)
LEAST_SLOPE = 0.02  # or a rare class would get a huge step
LINKS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda outputs: outputs,
    "sigmoid": torch.sigmoid,
    "softmax": lambda logits: logits.softmax(dim=-1),
}


@dataclass(frozen=True)
class RegionRidge:
    moments: Tensor  # (columns, columns), with the penalty on the diagonal
    products: Tensor  # (columns, outputs): of the columns with the errors, times the strength
    penalty: float
    strength: float

    @classmethod
    def fit(
        cls, design: Tensor, logits: Tensor, labels: Tensor, regions: Tensor, link: str
    ) -> Self:
        """Fit to logits and labels of shape (tiles, pixels, outputs).

        `design` is (tiles, pixels, columns), or (tiles, 1, columns) to correct whole tiles. The
        strength is 0 unless a correction lowers the squared error in most regions.
        """
        members = [regions == region for region in regions.unique()]
        errors = _errors_in_logits(logits, labels, link)
        errors = errors if design.shape[1] > 1 else errors.mean(dim=1, keepdim=True)
        sums = [_sums(design[each], errors[each]) for each in members]
        squares, products, count = (
            torch.stack(each).sum(dim=0) for each in zip(*sums, strict=True)
        )
        identity, choices = torch.eye(len(squares)), list(product(PENALTIES, STRENGTHS))
        ratios = torch.ones(len(choices), len(members))
        for region, own in enumerate(members if len(members) > 1 else ()):
            own_squares, own_products, own_count = sums[region]
            before = _squared_error(logits[own], labels[own], link)
            for place, (penalty, strength) in enumerate(choices):
                if strength == STRENGTHS[0]:
                    others = squares - own_squares + penalty * (count - own_count) * identity
                    step = design[own] @ torch.linalg.solve(others, products - own_products).float()
                after = _squared_error(logits[own] + strength * step, labels[own], link)
                ratios[place, region] = after / before
        helps = (ratios < 1).float().mean(dim=1) > 0.5
        means = torch.where(helps, ratios.mean(dim=1), 1).nan_to_num(1)
        penalty, strength = choices[int(means.argmin())] if means.min() < 1 else (PENALTIES[-1], 0)
        return cls(
            squares / count + penalty * identity, strength * products / count, penalty, strength
        )

    def weights(self, present: Tensor | None = None) -> Tensor:
        """Return (columns, outputs), as if fitted to the `present` columns alone."""
        kept = torch.ones(len(self.moments), dtype=torch.bool) if present is None else present
        weights = torch.zeros_like(self.products)
        weights[kept] = torch.linalg.solve(self.moments[kept][:, kept], self.products[kept])
        return weights


def _errors_in_logits(logits: Tensor, labels: Tensor, link: str) -> Tensor:
    """Divide a probability's error by its mean slope, which is one step of Newton's method."""
    predictions = LINKS[link](logits)
    errors = (labels - predictions).nan_to_num(0)
    if link == "identity":
        return errors
    slope = (predictions * (1 - predictions)).mean(dim=(0, 1)) + LEAST_SLOPE
    classes = logits.shape[-1]
    # Under a softmax, the other classes step the other way.
    return errors / slope * ((classes - 1) / classes if link == "softmax" else 1)


def _sums(design: Tensor, errors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    rows = design.flatten(0, 1).double()
    return rows.T @ rows, rows.T @ errors.flatten(0, 1).double(), torch.tensor(len(rows))


def _squared_error(logits: Tensor, labels: Tensor, link: str) -> Tensor:
    return (LINKS[link](logits) - labels).double().square().nanmean()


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
