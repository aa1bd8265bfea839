"""Assimilation: correct a head's outputs in closed form, from the decoder's errors on the tile.

A tile that the decoder reconstructs badly is likely to be predicted badly too. From labelled tiles:

1. Describe each tile by its covariates: each modality's observed mean, the decoder's error in that
   mean, and the head's output (`_tile_covariates`).
2. Standardise them, impute the missing ones, and add Gaussian kernel features (`_TileDesign`).
3. Fit a ridge regression of the head's errors on those. Its penalty, and a strength from 0 to 1
   that scales it, are chosen by leave-one-region-out cross-validation (`_RegionRidge`).

A test tile's output then gets the regression's prediction added. For a map of outputs, another
ridge regression is fitted first, on how each pixel differs from its tile's means.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import product
from math import ceil
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from earthadapt.models.decoder import ModalityDecoder, check_targets
from earthadapt.runtime.errors import unknown_name_message
from earthadapt.tiles.modality import MISSING_CLASS, Modality

MAX_GRID_SIDE = 32  # a tile's means are taken on a grid of at most so many pixels a side
PIXELS_PER_TILE = 64  # sampled from each map of labels
SHARE_EXPONENT = 0.25  # class shares also enter as this power, since a small one often matters most
MIN_STD = 0.1  # keeps a covariate that hardly varies, such as a rare class, from being blown up
MAX_LANDMARKS = 256
KERNEL_WEIGHT = 10
COVARIANCE_SHRINKAGE = 0.01
RIDGE_ALPHAS = (0.01, 0.1, 1, 10)  # per sample
STRENGTHS = (0.25, 0.5, 0.75, 1)
MIN_LINK_SLOPE = 0.02  # or a rare class would get a huge correction
LINKS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda outputs: outputs,
    "sigmoid": torch.sigmoid,
    "softmax": lambda logits: logits.softmax(dim=-1),
}

# Features, targets, the head's outputs, labels, and each tile's region.
Labelled = tuple[Tensor, Mapping[str, Tensor], Tensor, Tensor, Tensor]
Pairs = dict[Modality, tuple[Tensor, Tensor]]  # each modality as observed, and as reconstructed
SelectPixels = Callable[[Tensor], Tensor]  # from (B, C, H, W) to (B, C, pixels)


class Assimilation:
    """A correction of the head's outputs, fitted to labelled tiles. Call it on new ones.

    Each of the `batches` is a tuple of:

    - the encoder's features, (B, width, h, w);
    - the modalities' targets, as for `ModalityDecoder.losses`;
    - the head's outputs, (B, outputs) or (B, outputs, H, W);
    - labels of the same shape, with NaN where they are missing;
    - each tile's region, (B,).

    With a `link` of "sigmoid" or "softmax", outputs are logits and labels are 0 or 1. `without`
    names modalities to ignore, such as the encoder's input or a location.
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
            raise ValueError(unknown_name_message("link", link, LINKS))
        if unknown := sorted(set(without) - set(names)):
            raise ValueError(unknown_name_message("modality", unknown[0], names))
        self._decoder = decoder
        self._modalities = [m for m in decoder.modalities if m.name not in without]
        generator = torch.Generator().manual_seed(0)
        samples = [self._sample(batch, generator) for batch in batches]
        if not any(len(sample[0]) for sample in samples):
            raise ValueError("no tile of the batches has a label")
        covariates, pixels, logits, labels, regions = map(torch.cat, zip(*samples, strict=True))
        with torch.autocast("cpu", enabled=False):
            self._pixel_ridge, self._pixel_std = None, torch.ones(0)
            if pixels.shape[2]:
                variance = pixels.square().nanmean((0, 1)).nan_to_num(0)
                self._pixel_std = (variance + MIN_STD**2).sqrt()
                pixels = pixels.nan_to_num_(0).div_(self._pixel_std)
                centred = pixels - pixels.mean(dim=1, keepdim=True)
                self._pixel_ridge = _RegionRidge.fit(centred, logits, labels, regions, link)
                logits = logits + pixels @ self._pixel_ridge.weights().float()
            self._design = _TileDesign.fit(covariates)
            design = self._design(covariates).float()[:, None]
            self._tile_ridge = _RegionRidge.fit(design, logits, labels, regions, link)
        self._tile_weights = self._tile_ridge.weights()

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return all that has been fitted, as arrays by name."""
        parts = {"design": self._design, "tile": self._tile_ridge, "pixel": self._pixel_ridge}
        arrays = {
            f"{name}.{field}": np.asarray(value)
            for name, part in parts.items()
            for field, value in (part._asdict() if part else {}).items()
        }
        names = np.array([modality.name for modality in self._modalities], dtype=str)
        return arrays | {"modalities": names, "pixel_std": self._pixel_std.numpy()}

    @classmethod
    def from_arrays(cls, decoder: ModalityDecoder, arrays: Mapping[str, np.ndarray]) -> Self:
        """Return the correction that gave these arrays, for the same decoder."""

        def tensors(name: str, fields: Iterable[str]) -> list[Tensor]:
            return [torch.from_numpy(arrays[f"{name}.{field}"]) for field in fields]

        self = cls.__new__(cls)
        self._decoder = decoder
        self._modalities = [m for m in decoder.modalities if m.name in arrays["modalities"]]
        self._design = _TileDesign(*tensors("design", _TileDesign._fields))
        self._tile_ridge = _RegionRidge(*tensors("tile", _RegionRidge._fields))
        self._tile_weights = self._tile_ridge.weights()
        self._pixel_std, self._pixel_ridge = torch.from_numpy(arrays["pixel_std"]), None
        if "pixel.xtx" in arrays:
            self._pixel_ridge = _RegionRidge(*tensors("pixel", _RegionRidge._fields))
        return self

    @property
    def strength(self) -> float:
        """The factor on the correction, up to 1. It is 0 if none helped across the regions."""
        return max(
            float(ridge.strength) for ridge in (self._tile_ridge, self._pixel_ridge) if ridge
        )

    @torch.no_grad()
    def __call__(self, features: Tensor, targets: Mapping[str, Tensor], outputs: Tensor) -> Tensor:
        """Return the corrected `outputs`. A tile without any of the modalities keeps its own."""
        pairs = self._reconstruct(features, targets)
        outputs = outputs.float()
        with torch.autocast(outputs.device.type, enabled=False):
            means = _tile_means(pairs)
            covariates = _tile_covariates(means, outputs).cpu()
            correction = (self._design(covariates) @ self._tile_weights).to(outputs)
            if outputs.ndim == 4:
                by_pixel = self._pixel_correction(pairs, means, outputs)
                correction = correction[..., None, None] + by_pixel
        is_observed = ~covariates[:, : -outputs.shape[1]].isnan().all(dim=1).to(outputs.device)
        return outputs + torch.where(is_observed.view(-1, *[1] * (outputs.ndim - 1)), correction, 0)

    def _pixel_correction(self, pairs: Pairs, means: Pairs, outputs: Tensor) -> Tensor | float:
        """Return (B, outputs, H, W). Each tile gets weights for the modalities that it has."""
        if not (self._pixel_ridge and self._pixel_ridge.strength):
            return 0.0
        blocks = _pixel_covariates(pairs, means, outputs, lambda maps: maps.flatten(2))
        present = [mean.isfinite() for m in means if m.per_pixel for mean in means[m]]
        present.append(torch.ones_like(outputs[:, :, 0, 0], dtype=torch.bool))
        by_tile = [self._pixel_ridge.weights(mask) for mask in torch.cat(present, dim=1).cpu()]
        weights = (torch.stack(by_tile).mT / self._pixel_std).to(outputs)
        by_block = weights.split([block.shape[1] for block in blocks], dim=2)
        terms = [w @ block.nan_to_num_(0) for w, block in zip(by_block, blocks, strict=True)]
        return torch.stack(terms).sum(0).view_as(outputs)

    def _reconstruct(self, features: Tensor, targets: Mapping[str, Tensor]) -> Pairs:
        """Pair each target with its reconstruction. One that is left out is missing everywhere."""
        outputs = self._decoder(features)
        check_targets(self._decoder.modalities, outputs, targets)
        pairs = {}
        for modality in self._modalities:
            output = outputs[modality.name].float()
            if modality.name in targets:
                pairs[modality] = targets[modality.name], output
            elif modality.categorical:
                pairs[modality] = torch.full_like(output[:, 0], MISSING_CLASS).long(), output
            else:
                pairs[modality] = torch.full_like(output, torch.nan), output
        return pairs

    def _sample(self, batch: Labelled, generator: torch.Generator) -> list[Tensor]:
        """Return what the regressions need of a batch's labelled tiles, on the CPU.

        There are five tensors: the tiles' covariates, (tiles, covariates); the covariates, outputs
        and labels of some labelled pixels, each (tiles, pixels, ...); and the tiles' regions. A
        tile with one label counts as one pixel without covariates.
        """
        features, targets, outputs, labels, regions = batch
        regions = torch.as_tensor(regions)
        shapes_agree = labels.shape == outputs.shape and regions.shape == labels.shape[:1]
        if not shapes_agree or outputs.ndim not in (2, 4):
            shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (outputs, labels, regions))
            raise ValueError(
                "outputs and labels must both be (B, outputs) or (B, outputs, H, W), and regions "
                f"(B,); got {shapes}"
            )
        outputs, labels = outputs.float(), labels.float()
        is_labelled = labels.isfinite().any(dim=1).reshape(len(labels), -1).cpu()
        pairs = self._reconstruct(features, targets)
        means = _tile_means(pairs)
        covariates = _tile_covariates(means, outputs)
        if outputs.ndim == 2:
            pixels = outputs[:, :0, None]
            outputs, labels = outputs[..., None], labels[..., None]
        else:
            # Every tile draws, labelled or not, so that the size of the batches changes nothing.
            chances = is_labelled.double() + 1e-300
            draws = [row.multinomial(PIXELS_PER_TILE, True, generator=generator) for row in chances]
            indices = torch.stack(draws)[:, None].to(outputs.device)

            def select(maps: Tensor) -> Tensor:
                return maps.flatten(2).take_along_dim(indices, dim=2)

            pixels = torch.cat(_pixel_covariates(pairs, means, outputs, select), dim=1)
            outputs, labels = select(outputs), select(labels)
        tensors = covariates, pixels.mT, outputs.mT, labels.mT, regions
        return [tensor.cpu()[is_labelled.any(dim=1)] for tensor in tensors]


def _tile_covariates(means: Pairs, outputs: Tensor) -> Tensor:
    """Return (B, covariates): the observed means, the decoder's errors, and last the outputs."""
    columns = []
    for modality, (observed, decoded) in means.items():
        columns += [observed, observed - decoded]
        if modality.categorical and modality.per_pixel:
            root = observed**SHARE_EXPONENT
            columns += [root, root - decoded**SHARE_EXPONENT]
    return torch.cat([*columns, outputs.reshape(*outputs.shape[:2], -1).mean(dim=2)], dim=1)


def _pixel_covariates(
    pairs: Pairs, means: Pairs, outputs: Tensor, select: SelectPixels
) -> list[Tensor]:
    """Return blocks of (B, covariates, pixels): each map, and the outputs, minus the tile mean."""
    blocks = []
    for modality, (target, output) in pairs.items():
        if modality.per_pixel:
            if output.shape[-2:] != outputs.shape[-2:]:
                raise ValueError("a map of outputs must have the decoder's tile_size")
            maps = _comparable_values(modality, target, output, select)
            for values, mean in zip(maps, means[modality], strict=True):
                blocks.append(values.sub_(mean[..., None]))
    return [*blocks, select(outputs) - outputs.mean(dim=(2, 3))[..., None]]


def _tile_means(pairs: Pairs) -> Pairs:
    """Return the means, each (B, C), over the pixels where the modality is observed."""

    def select_grid(maps: Tensor) -> Tensor:
        step = ceil(maps.shape[-1] / MAX_GRID_SIDE)
        return maps[..., step // 2 :: step, step // 2 :: step].flatten(2)

    means = {}
    for modality, (target, output) in pairs.items():
        observed, decoded = _comparable_values(modality, target, output, select_grid)
        means[modality] = observed.nanmean(dim=2), decoded.nanmean(dim=2)
    return means


def _comparable_values(
    modality: Modality, target: Tensor, output: Tensor, select: SelectPixels
) -> tuple[Tensor, Tensor]:
    """Return the target and the output as (B, C, pixels), with NaN where the target is missing.

    Classes become one-hot vectors, and logits become probabilities.
    """
    target = target[:, None] if modality.categorical else target.float()
    target, output = (select(x) if modality.per_pixel else x[..., None] for x in (target, output))
    if not modality.categorical:
        gaps = 0 * target  # NaN where the target is not finite
        return target + gaps, output + gaps
    gaps = torch.where(target == MISSING_CLASS, torch.nan, 0)
    classes = torch.arange(modality.channels, device=target.device)[:, None]
    return (target == classes) + gaps, output.softmax(dim=1).add_(gaps)


class _TileDesign(NamedTuple):
    """Turns (tiles, covariates), with NaN, into the design matrix of the tiles' regression.

    Its columns are the covariates' z-scores, a Gaussian kernel's features on some of the labelled
    tiles (the landmarks), and an intercept. It is fitted to the labelled tiles' covariates.
    """

    mean: Tensor
    std: Tensor
    low: Tensor  # of the labelled tiles' z-scores
    high: Tensor
    precision: Tensor
    landmarks: Tensor = torch.empty(0)
    bandwidth: Tensor = torch.empty(0)
    whitening: Tensor = torch.empty(0)

    @classmethod
    def fit(cls, covariates: Tensor) -> Self:
        covariates = covariates.double()
        count, width = covariates.shape
        mean = covariates.nanmean(dim=0).nan_to_num(0)
        std = ((covariates - mean).square().nanmean(dim=0).nan_to_num(0) + MIN_STD**2).sqrt()
        z = ((covariates - mean) / std).nan_to_num(0)
        covariance = z.T @ z / count + COVARIANCE_SHRINKAGE * torch.eye(width)
        design = cls(mean, std, z.amin(dim=0), z.amax(dim=0), torch.linalg.inv(covariance))
        indices = torch.linspace(0, count - 1, min(MAX_LANDMARKS, count)).long()
        landmarks = design._standardise(covariates[indices])
        distances = torch.cdist(landmarks, landmarks).square()
        bandwidth = distances.median().clamp(min=MIN_STD**2)
        # With this, a ridge on the kernel's values is a kernel ridge regression (Nyström's method).
        values, vectors = torch.linalg.eigh((-distances / bandwidth).exp())
        whitening = KERNEL_WEIGHT * vectors / values.clamp(min=1e-6).sqrt()
        return design._replace(landmarks=landmarks, bandwidth=bandwidth, whitening=whitening)

    def __call__(self, covariates: Tensor) -> Tensor:
        z = self._standardise(covariates.double())
        kernel = (-torch.cdist(z, self.landmarks).square() / self.bandwidth).exp()
        return torch.cat([z, kernel @ self.whitening, torch.ones(len(z), 1)], dim=1)

    def _standardise(self, covariates: Tensor) -> Tensor:
        """Return z-scores, clipped to the labelled range. NaN becomes its mean given the others."""
        z = ((covariates - self.mean) / self.std).clamp(self.low, self.high).nan_to_num(0)
        patterns, pattern_of_row = covariates.isnan().unique(dim=0, return_inverse=True)
        for number, missing in enumerate(patterns):
            if missing.any():
                rows = (pattern_of_row == number).nonzero()[:, 0]
                precision = self.precision[missing]
                expected = torch.linalg.solve(precision[:, missing], -precision @ z[rows].T)
                z[rows[:, None], missing] = expected.T
        return z


class _RegionRidge(NamedTuple):
    """A ridge regression of the errors in `logits`, tuned by leaving out one region at a time.

    `logits` and `labels` are (tiles, pixels, outputs), and `regions` is (tiles,). `design` is
    (tiles, pixels, features), or (tiles, 1, features) to correct whole tiles. `strength` scales the
    weights, and is 0 unless some choice lowers the squared error in most regions.
    """

    xtx: Tensor  # with the penalty
    xty: Tensor  # times the strength
    strength: Tensor

    @classmethod
    def fit(
        cls, design: Tensor, logits: Tensor, labels: Tensor, regions: Tensor, link: str
    ) -> Self:
        errors = _errors_in_logits(logits, labels, link)
        if design.shape[1] == 1:
            errors = errors.mean(dim=1, keepdim=True)
        masks = [regions == region for region in regions.unique()]
        by_region = [_normal_equations(design[mask], errors[mask]) for mask in masks]
        xtx, xty, count = (torch.stack(terms).sum(dim=0) for terms in zip(*by_region, strict=True))
        identity = torch.eye(len(xtx))
        choices = list(product(RIDGE_ALPHAS, STRENGTHS))
        # Each region's squared error when the others correct it, relative to no correction.
        ratios = torch.ones(len(choices), len(masks))
        for region, mask in enumerate(masks if len(masks) > 1 else ()):
            own_xtx, own_xty, own_count = by_region[region]
            before = _squared_error(logits[mask], labels[mask], link)
            for alpha in RIDGE_ALPHAS:
                penalised = xtx - own_xtx + alpha * (count - own_count) * identity
                correction = design[mask] @ torch.linalg.solve(penalised, xty - own_xty).float()
                for strength in STRENGTHS:
                    after = _squared_error(logits[mask] + strength * correction, labels[mask], link)
                    ratios[choices.index((alpha, strength)), region] = after / before
        helps_most = (ratios < 1).float().mean(dim=1) > 0.5
        means = torch.where(helps_most, ratios.mean(dim=1), 1).nan_to_num(1)
        best = choices[int(means.argmin())]
        alpha, strength = best if means.min() < 1 else (RIDGE_ALPHAS[-1], 0)
        return cls(xtx / count + alpha * identity, strength * xty / count, torch.tensor(strength))

    def weights(self, present: Tensor | None = None) -> Tensor:
        """Return the weights, (features, outputs), fitted to the features in the mask `present`."""
        mask = torch.ones(len(self.xtx), dtype=torch.bool) if present is None else present
        weights = torch.zeros_like(self.xty)
        weights[mask] = torch.linalg.solve(self.xtx[mask][:, mask], self.xty[mask])
        return weights


def _errors_in_logits(logits: Tensor, labels: Tensor, link: str) -> Tensor:
    """Return label minus prediction, divided by the link's mean slope: one Newton step."""
    predictions = LINKS[link](logits)
    errors = (labels - predictions).nan_to_num(0)
    if link == "identity":
        return errors
    slope = (predictions * (1 - predictions)).mean(dim=(0, 1)) + MIN_LINK_SLOPE
    classes = logits.shape[-1]
    # Under a softmax, the other classes step the other way.
    return errors / slope * ((classes - 1) / classes if link == "softmax" else 1)


def _normal_equations(design: Tensor, errors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return X'X, X'y and the number of rows, with a row for each tile and pixel."""
    x = design.flatten(0, 1).double()
    return x.T @ x, x.T @ errors.flatten(0, 1).double(), torch.tensor(len(x))


def _squared_error(logits: Tensor, labels: Tensor, link: str) -> Tensor:
    return (LINKS[link](logits) - labels).double().square().nanmean()
