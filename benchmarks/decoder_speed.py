"""The reordered decoder against the literal one, at the paper's sizes.

Run `python -m benchmarks.decoder_speed`. It exits with 1 if a CPU ratio misses its target.
"""

import argparse
import copy
import sys
from collections.abc import Callable
from statistics import median
from time import perf_counter

import timm
import torch
from torch import Tensor, nn

from benchmarks.literal import literal_reconstruction_loss, literal_ttt_step
from earthadapt import Modality, ModalityDecoder, adapted
from earthadapt.models.model import RegressionHead, TileLayers
from earthadapt.training.fit import mean_reconstruction_loss

TILE_SIZE = 128
WIDTH = 320
BATCH = 8
STEP_SIZE = 0.01
TARGETS = {"TTT step": 14, "joint-training step": 18}
PAPER_MODALITIES = [
    Modality("Sentinel2", 12, per_pixel=True),
    Modality("Sentinel1", 8, per_pixel=True),
    Modality("ASTER_GDEM", 2, per_pixel=True),
    Modality("ETH_GCH", 2, per_pixel=True),
    Modality("DynamicWorld", 9, per_pixel=True, categorical=True),
    Modality("ESA_WorldCover", 11, per_pixel=True, categorical=True),
    Modality("precipitation", 3, per_pixel=False),
    Modality("temperature", 9, per_pixel=False),
    Modality("geolocation_encoding", 4, per_pixel=False),
    Modality("month_encoding", 2, per_pixel=False),
    Modality("biome", 14, per_pixel=False, categorical=True),
    Modality("ecoregion", 846, per_pixel=False, categorical=True),
]
Step = Callable[[], None]


class Setting:
    """ConvNeXtV2-Atto with random weights, and one random batch."""

    def __init__(self, device: str) -> None:
        torch.manual_seed(0)
        self.device = device
        self.encoder = timm.create_model("convnextv2_atto", num_classes=0, global_pool="")
        self.encoder.to(device)
        self.decoder = ModalityDecoder(WIDTH, PAPER_MODALITIES, TILE_SIZE).to(device)
        self.head = RegressionHead(TileLayers(WIDTH, 1), mean=0, std=1).to(device)
        self.inputs = torch.randn(BATCH, 3, TILE_SIZE, TILE_SIZE, device=device)
        self.labels = torch.randn(BATCH, 1, device=device)
        self.targets = {m.name: _random_target(m).to(device) for m in PAPER_MODALITIES}

    def ttt_steps(self) -> tuple[Step, Step]:
        encoder_copy = copy.deepcopy(self.encoder).eval()

        def literal() -> None:
            literal_ttt_step(encoder_copy, self.decoder, self.inputs, self.targets, STEP_SIZE)

        def reordered() -> None:  # with the saving and restoring of the weights
            with adapted(self.encoder, self.decoder, self.inputs, self.targets, 1, STEP_SIZE):
                pass

        return literal, reordered

    def joint_steps(self) -> tuple[Step, Step]:
        modules = nn.ModuleList([self.encoder, self.decoder, self.head])
        optimizer = torch.optim.AdamW(modules.parameters(), lr=1e-4)

        def step(reconstruction_loss: Callable[[Tensor], Tensor]) -> None:
            optimizer.zero_grad()
            features = self.encoder(self.inputs)
            (self.head.loss(features, self.labels) + reconstruction_loss(features)).backward()
            optimizer.step()

        return (
            lambda: step(lambda x: literal_reconstruction_loss(self.decoder, x, self.targets)),
            lambda: step(lambda x: mean_reconstruction_loss(self.decoder.losses(x, self.targets))),
        )

    def encoder_passes(self) -> None:
        """The floor of a TTT step: one forward pass, and a backward pass for each modality."""
        loss = self.encoder(self.inputs).square().mean()
        for _ in PAPER_MODALITIES:
            torch.autograd.grad(loss, list(self.encoder.parameters()), retain_graph=True)

    def seconds(self, steps: tuple[Step, ...], repeats: int, warm_up: bool = True) -> list[float]:
        """Medians, after a warm-up. The steps take turns, so a busy machine slows all alike."""
        rounds = [[self._time(step) for step in steps] for _ in range(repeats + warm_up)]
        return [median(times) for times in zip(*rounds[warm_up:], strict=True)]

    def _time(self, step: Step) -> float:
        started = perf_counter()
        step()
        if self.device == "cuda":
            torch.cuda.synchronize()
        return perf_counter() - started


def _random_target(modality: Modality) -> Tensor:
    pixels = (TILE_SIZE, TILE_SIZE) if modality.per_pixel else ()
    if modality.categorical:
        return torch.randint(modality.channels, (BATCH, *pixels))
    return torch.randn(BATCH, modality.channels, *pixels)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    setting = Setting(options.device)
    *ttt, floor = setting.seconds((*setting.ttt_steps(), setting.encoder_passes), options.repeats)
    joint = setting.seconds(setting.joint_steps(), options.repeats)
    missed = False
    for (name, target), (literal, reordered) in zip(TARGETS.items(), (ttt, joint), strict=True):
        ratio = literal / reordered
        print(f"{name}: literal {literal:.3g} s, reordered {reordered:.3g} s: {ratio:.1f} times")
        if options.device == "cpu" and ratio < target:
            print(f"  below the target of {target}")
            missed = True
    print(f"encoder passes of a TTT step alone: {floor:.3g} s")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
