"""The exact update against plain encoder passes, with the paper's modalities.

Run `python -m benchmarks.adaptation_speed [--model vit_base]`. It prints the ratio of their times.
"""

import argparse

import timm
import torch
from torch import nn

from benchmarks.decoder_speed import PAPER_MODALITIES, STEP_SIZE, TILE_SIZE, Setting
from earthadapt import ModalityDecoder, adapted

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="atto")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    setting = setting_with(options.model, "cpu")
    encoder, decoder, batch = setting.encoder, setting.decoder, (setting.inputs, setting.targets)

    def adapt() -> None:
        with adapted(encoder, decoder, *batch, options.steps, STEP_SIZE):
            pass

    passes, total = setting.seconds((setting.encoder_passes, adapt), options.repeats)
    step = total / options.steps
    print(f"{options.model}: one forward and 12 plain backward passes: {passes:.3g} s")
    print(f"exact step: {step:.3g} s, {passes / step:.2f} times as fast")


if __name__ == "__main__":
    main()
