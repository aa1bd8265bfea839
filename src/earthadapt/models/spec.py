"""The description of a model. A checkpoint stores it as JSON, beside the weights."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from earthadapt.models.encoders.settings import EncoderSettings
from earthadapt.models.registry import encoder_kind
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.splits import Moments


@dataclass(frozen=True)
class ModelSpec:
    """Everything but the weights that it takes to build a model.

    `statistics` holds the moments of each measured modality, and of a regression's label, over the
    training tiles. `seed` decides the initial weights.
    """

    encoder: EncoderSettings
    task_kind: str
    tile_size: int
    modalities: dict[str, StoredModality]
    label: StoredModality
    statistics: dict[str, Moments]
    standardise_labels: bool
    seed: int
    head_norm: bool = True
    configs: dict[str, Any] = field(default_factory=dict)  # the encoder's published JSON files

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {
            "encoder": self.encoder.model_dump(mode="json"),
            "modalities": [modality.to_json() for modality in self.modalities.values()],
            "label": self.label.to_json(),
            "statistics": {
                name: [moments.mean.tolist(), moments.std.tolist()]
                for name, moments in self.statistics.items()
            },
        }

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        encoder = fields["encoder"]
        parsed: dict[str, Any] = {
            "encoder": encoder_kind(encoder["kind"]).settings.model_validate(encoder),
            "modalities": {m["name"]: StoredModality.from_json(m) for m in fields["modalities"]},
            "label": StoredModality.from_json(fields["label"]),
            "statistics": {
                name: Moments(*np.array(pair)) for name, pair in fields["statistics"].items()
            },
        }
        return cls(**fields | parsed)
