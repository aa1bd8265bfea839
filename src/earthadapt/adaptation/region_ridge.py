"""A ridge regression of a model's errors, as strong as regions that it has not seen allow."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Self

import torch
from torch import Tensor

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
