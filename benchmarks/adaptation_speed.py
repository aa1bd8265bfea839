"""The exact and the fast update against plain encoder passes, with the paper's modalities.

Run `python -m benchmarks.adaptation_speed [--model vit_base]`. It exits with 1 if `ttt_fast`
misses its target. The exact step's is shown, and not enforced: docs/results.md says why.
"""

import argparse
import sys

import timm
import torch
from torch import nn

from benchmarks.decoder_speed import PAPER_MODALITIES, STEP_SIZE, TILE_SIZE, Setting, Step
from earthadapt import ModalityDecoder
from earthadapt.adaptation.fast import FastUpdate
from earthadapt.adaptation.ttt import Update, adapted_by, exact_update

EXACT_TARGET, FAST_TARGET = 1.3, 3
MODELS = ("atto", "vit_base", "vit_large")


class Patches(nn.Module):
    """A vision transformer's last feature map."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.network = timm.create_model(f"{name}_patch16_224", img_size=TILE_SIZE, num_classes=0)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.network.forward_intermediates(image, 1, norm=True, intermediates_only=True)[0]


def setting_with(model: str, device: str) -> Setting:
    setting = Setting(device)
    if model != "atto":
        setting.encoder = Patches(model).to(device)
        width = setting.encoder.network.embed_dim
        setting.decoder = ModalityDecoder(width, PAPER_MODALITIES, TILE_SIZE).to(device)
    return setting


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="atto")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    setting = setting_with(options.model, "cpu")
    encoder, decoder, batch = setting.encoder, setting.decoder, (setting.inputs, setting.targets)

    def adapting(update: Update) -> Step:
        def run() -> None:
            with adapted_by(update, encoder, decoder, *batch, options.steps, STEP_SIZE):
                pass

        return run

    # Once a run, at the cost of an exact step for each batch. Here it is the warm-up too.
    fast = FastUpdate.calibrated(encoder, decoder, [batch])
    timed = setting.encoder_passes, adapting(exact_update), adapting(fast)
    passes, *totals = setting.seconds(timed, options.repeats, warm_up=False)
    exact, quick = (total / options.steps for total in totals)
    print(f"{options.model}: one forward and 12 plain backward passes: {passes:.3g} s")
    print(f"exact step: {exact:.3g} s, {passes / exact:.2f} times as fast (target {EXACT_TARGET})")
    print(f"fast step: {quick:.3g} s, {exact / quick:.1f} times the exact (target {FAST_TARGET})")
    return int(exact / quick < FAST_TARGET)


if __name__ == "__main__":
    sys.exit(main())
