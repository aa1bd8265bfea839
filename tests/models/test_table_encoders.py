"""Presto, and the encoders that read several modalities."""

from datetime import datetime

import numpy as np
import pytest
import torch

from earthadapt.models.encoders.settings import CnnSettings, PrestoSettings
from earthadapt.models.model import TaskModel
from earthadapt.models.spec import ModelSpec
from earthadapt.runtime.errors import UserError
from earthadapt.sources.table.field_data import FUEL_MOISTURE_BANDS
from earthadapt.tiles.modality import StoredModality
from earthadapt.tiles.splits import Moments
from tests.support.adapting import assert_batching_changes_no_step
from tests.support.real_data import REAL_DATA, needs_real_data

NAMES = [f"{band}_{step}" for step in (1, 2, 3) for band in (*FUEL_MOISTURE_BANDS, "month")]
COVERS = [
    StoredModality(f"dynamic_world_{step}", 9, False, True, tuple("012345678"), tuple(range(9)))
    for step in (1, 2, 3)
]


def encoder_of(settings, modalities, weights=None):
    measured = {
        m.name: Moments(np.zeros(m.channels), np.ones(m.channels))
        for m in modalities
        if not m.categorical
    }
    label = StoredModality("label", 1, per_pixel=False)
    spec = ModelSpec(
        settings, "tile_regression", 4, {m.name: m for m in modalities}, label, measured, False, 0
    )
    return TaskModel(spec, {"weights": weights} if weights else {}).encoder.eval()


def presto(names=NAMES, covers=(), weights=None, **settings):
    series = StoredModality("series", len(names), per_pixel=False, bands=tuple(names))
    inputs = [modality.name for modality in (series, *covers)]
    return encoder_of(
        PrestoSettings(kind="presto", inputs=inputs, **settings), [series, *covers], weights
    )


def made_up_rows(count=5):
    torch.manual_seed(0)
    return {
        "series": 1 + 11 * torch.rand(count, len(NAMES)),
        "lat": torch.rand(count),
        "lon": torch.rand(count),
    }


@needs_real_data
@torch.no_grad()
def test_presto_gives_the_features_of_rslearn_on_real_rows():
    from rslearn.models.presto import Presto
    from rslearn.train.model_context import ModelContext, RasterImage

    folder, weights = REAL_DATA / "series/fuel_moisture", REAL_DATA / "weights/presto"
    series, months, covers, locations = (
        torch.tensor(np.load(folder / f"{name}.npy")[::100]).float()
        for name in ("s1_s2_era5_srtm", "month", "dynamic_world", "latlon")
    )
    # The library's wrapper takes no NDVI, land cover or position. Its network gets those below.
    series[..., -1] = torch.nan
    batch = {"series": torch.cat([series, months[..., None] + 1], dim=2).flatten(1)}
    batch |= {"lat": locations[:, 0], "lon": locations[:, 1]}
    features = presto(weights=weights / "default_model.pt", location=False)(batch)
    groups = {"s1": [0, 1], "s2": [*range(2, 10), 11, 12], "era5": [13, 14], "srtm": [15, 16]}
    inputs = []
    for row, own_months in zip(series, months, strict=True):
        days = [(datetime(2019, int(month) + 1, 15),) * 2 for month in own_months]
        images = {
            n: RasterImage(row[:, bands].T[..., None, None], days) for n, bands in groups.items()
        }
        inputs.append(images)
    library = Presto(weights).eval()
    assert torch.allclose(features, library(ModelContext(inputs, [])).feature_maps[0], atol=1e-5)

    series[..., -1] = 0.5
    batch["series"] = torch.cat([series, months[..., None] + 1], dim=2).flatten(1)
    batch |= {cover.name: covers[:, step].long() for step, cover in enumerate(COVERS)}
    from rslearn.models.presto.single_file_presto import PRESTO_ADD_BY, PRESTO_DIV_BY

    scaled = (series[..., [*range(10), *range(11, 18)]] + PRESTO_ADD_BY) / PRESTO_DIV_BY
    expected = library.model(scaled, covers.long(), locations, month=months.long())
    features = presto(covers=COVERS, weights=weights / "default_model.pt")(batch)
    assert torch.allclose(features[..., 0, 0], expected, atol=1e-5)


@pytest.mark.slow
def test_presto_takes_rows_with_different_gaps_together():
    encoder, batch = presto(), made_up_rows()
    batch["series"][0, :5], batch["series"][1], batch["lat"][2] = torch.nan, torch.nan, torch.nan
    alone = [encoder({name: values[[row]] for name, values in batch.items()}) for row in range(5)]
    assert torch.allclose(encoder(batch), torch.cat(alone), atol=1e-5)
    assert not alone[1].any()
    assert_batching_changes_no_step(encoder, {name: values[:2] for name, values in batch.items()})


@pytest.mark.slow
def test_presto_finds_its_bands_by_name_and_scales_reflectance():
    batch = made_up_rows()
    names = [name.replace("B2", "b02") for name in reversed(NAMES)]
    scale = torch.tensor([1e-4 if name.startswith("B") else 1 for name in NAMES])
    other = presto(names, full_scale=1)(batch | {"series": (batch["series"] * scale).flip(1)})
    assert torch.allclose(other, presto()(batch), atol=1e-5)
    with pytest.raises(UserError, match="no whole group of its bands in red, B2_1"):
        presto(["red", "B2_1"])


def test_the_small_cnn_reads_each_further_modality():
    modalities = [
        StoredModality("image", 1, True, bands=("grey",)),
        StoredModality("cover", 2, True, True),
        StoredModality("rain", 2, False, bands=("may", "june")),
    ]
    settings = CnnSettings(kind="cnn", input="image", further_inputs=["cover", "rain"])
    encoder = encoder_of(settings, modalities)
    batch = {
        "image": torch.randn(2, 1, 4, 4),
        "cover": torch.ones(2, 4, 4).long(),
        "rain": torch.ones(2, 2),
    }
    for name, gap in {"image": torch.nan, "cover": -1, "rain": torch.nan}.items():
        without = encoder(batch | {name: torch.full_like(batch[name], gap)})
        assert without.isfinite().all()
        assert not torch.allclose(without, encoder(batch))
