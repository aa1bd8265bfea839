"""Adaptation in closed form, on a model whose errors are known."""

from typing import NamedTuple

import pytest
import torch

from earthadapt import Assimilation, Modality, ModalityDecoder

SIZE, WIDTH = 4, 3
MODALITIES = [
    Modality("height", 1, per_pixel=True),
    Modality("cover", 3, per_pixel=True, categorical=True),
    Modality("rain", 2, per_pixel=False),
    Modality("biome", 2, per_pixel=False, categorical=True),
]
KINDS = [
    ("identity", False),
    ("identity", True),
    ("sigmoid", False),
    ("softmax", False),
    ("softmax", True),
]


class Tiles(NamedTuple):
    features: torch.Tensor
    targets: dict
    outputs: torch.Tensor
    labels: torch.Tensor
    regions: torch.Tensor

    def part(self, rows):
        targets = {name: target[rows] for name, target in self.targets.items()}
        return Tiles(self.features[rows], targets, *(tensor[rows] for tensor in self[2:]))


@pytest.fixture
def decoder():
    torch.manual_seed(0)
    return ModalityDecoder(WIDTH, MODALITIES, SIZE)


def tiles(link="identity", per_pixel=False, count=120, effect=None):
    """The head misses a part of the label that rain and height both show."""
    regions, hidden = torch.arange(count) % 6, torch.randn(count, 1, 1, 1)
    height = hidden + torch.randn(count, 1, SIZE, SIZE)
    targets = {
        "height": height,
        "cover": torch.randint(3, (count, SIZE, SIZE)),
        "rain": hidden[:, 0, 0] + 0.2 * torch.randn(count, 2),
        "biome": torch.randint(2, (count,)),
    }
    missed = height if per_pixel else hidden[:, 0, 0]
    missed = missed * (1 if effect is None else effect[regions, None])
    outputs = 0.1 * torch.randn_like(missed)
    labels = outputs + missed
    if link != "identity":
        outputs, labels = torch.cat([outputs, -outputs], 1), torch.cat([labels > 0, labels <= 0], 1)
    return Tiles(torch.randn(count, WIDTH, 2, 2), targets, outputs, labels.float(), regions)


def error(outputs, labels, link="identity"):
    predictions = {"identity": outputs, "sigmoid": outputs.sigmoid(), "softmax": outputs.softmax(1)}
    return (predictions[link] - labels).square().mean()


@pytest.mark.parametrize(("link", "per_pixel"), KINDS)
def test_it_corrects_every_kind_of_task_for_each_tile_on_its_own(decoder, link, per_pixel):
    known, new = tiles(link, per_pixel), tiles(link, per_pixel)
    known.labels[::7, ..., :1] = torch.nan
    correct = Assimilation(decoder, [known], link)
    new.targets["rain"][::3], new.targets["height"][::4] = torch.nan, torch.nan
    new.targets["height"][1::4, :, 0], new.targets["cover"][::5] = torch.nan, -1
    corrected = correct(*new[:3])
    assert error(corrected, new.labels, link) < 0.65 * error(new.outputs, new.labels, link)
    for rows in torch.randperm(len(corrected)).split([1, 2, 117]):
        assert torch.allclose(correct(*new.part(rows)[:3]), corrected[rows], atol=1e-5)
    assert torch.equal(correct(new.features, {}, new.outputs), new.outputs)


def test_the_size_of_the_labelled_batches_changes_nothing(decoder):
    known, new = tiles(per_pixel=True), tiles(per_pixel=True)
    at_once = Assimilation(decoder, [known])
    in_parts = Assimilation(decoder, map(known.part, torch.arange(120).split(50)))
    assert torch.allclose(at_once(*new[:3]), in_parts(*new[:3]), atol=1e-4)


def test_a_modality_stands_in_for_a_missing_one_that_it_resembles(decoder):
    correct, new = Assimilation(decoder, [tiles(count=600)]), tiles(count=600)
    by_height = correct(new.features, {"height": new.targets["height"]}, new.outputs)
    # Rain is the better witness, so with its errors set to 0 most of the correction would be lost.
    assert error(by_height, new.labels) < 0.15 * error(new.outputs, new.labels)


def test_it_does_not_correct_where_the_regions_disagree(decoder):
    known = tiles(count=600, effect=torch.tensor([5.0, 5, -1, -1, -1, -1]))
    correct = Assimilation(decoder, [known])
    assert correct.strength == 0
    assert torch.equal(correct(*known[:3]), known.outputs)
    assert Assimilation(decoder, [known._replace(regions=torch.randint(6, (600,)))]).strength > 0


def test_one_region_gives_no_ground_to_correct(decoder):
    assert Assimilation(decoder, [tiles()._replace(regions=torch.zeros(120))]).strength == 0


def test_a_value_far_out_of_range_has_a_bounded_effect(decoder):
    correct, new = Assimilation(decoder, [tiles()]), tiles()
    new.targets["rain"][0], new.targets["rain"][1] = 1e9, torch.inf
    assert correct(*new[:3]).abs().max() < 10


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"link": "logit"}, "unknown link"),
        ({}, {"without": ["rian"]}, "Did you mean 'rain'"),
        ({"labels": torch.zeros(120)}, {}, "outputs and labels must"),
        ({"labels": torch.full((120, 1), torch.nan)}, {}, "no tile"),
        ({"targets": {"biome": torch.full((120,), 2)}}, {}, "must hold classes"),
    ],
)
def test_a_mistake_is_named(decoder, changes, options, message):
    with pytest.raises(ValueError, match=message):
        Assimilation(decoder, [tiles()._replace(**changes)], **options)
