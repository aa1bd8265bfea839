"""`assimilate` against `jt` and against five exact TTT steps, at the paper's sizes.

Run `python -m benchmarks.assimilation_speed [--device cuda] [--model vit_base]`. It exits with 1 if
a ratio on the CPU misses its target.
"""

import argparse
import sys
from functools import partial
from time import perf_counter

import torch
from torch import Tensor

from benchmarks.adaptation_speed import MODELS, setting_with
from benchmarks.decoder_speed import BATCH, PAPER_MODALITIES, STEP_SIZE, TILE_SIZE, Setting
from earthadapt import Assimilation, adapted
from earthadapt.adaptation.assimilation import Labelled
from earthadapt.methods.networks import ReconstructionQuality
from earthadapt.models.model import Head, PixelLayers, RegressionHead, TileLayers
from earthadapt.tiles.modality import StoredModality

MAX_TIMES_JT = 1.5
MIN_TIMES_TTT = 40
STEPS = 5
# As in a study: the encoder's input, the location, and classes that amount to a location.
LEFT_OUT = ("Sentinel2", "geolocation_encoding", "ecoregion")


def labelled_batch(setting: Setting, head: Head, features: Tensor, number: int) -> Labelled:
    """Return a batch whose labels follow the radar, so that the correction is not switched off."""
    radar = setting.targets["Sentinel1"] + torch.randn(BATCH, 8, 1, 1, device=setting.device)
    outputs = head.logits(features)
    labels = outputs + (radar[:, :1] if outputs.ndim == 4 else radar[:, :1].mean(dim=(2, 3)))
    regions = torch.full((BATCH,), number % 6)
    return features, setting.targets | {"Sentinel1": radar}, outputs, labels, regions


@torch.no_grad()
def misses_a_target(setting: Setting, name: str, head: Head, tiles: int, repeats: int) -> bool:
    encoder, decoder = setting.encoder, setting.decoder
    inputs, targets = setting.inputs, setting.targets
    batches = map(partial(labelled_batch, setting, head, encoder(inputs)), range(tiles // BATCH))
    started = perf_counter()
    correct = Assimilation(decoder, batches, without=LEFT_OUT)
    fitting = perf_counter() - started
    assert correct.strength
    quality = ReconstructionQuality([StoredModality(**vars(m)) for m in PAPER_MODALITIES])

    def bare() -> None:
        head(encoder(inputs))

    def jt() -> None:  # as its record is made
        features = encoder(inputs)
        quality.add(decoder(features), targets)
        head(features)

    def assimilate() -> None:
        features = encoder(inputs)
        head.from_logits(correct(features, targets, head.logits(features)))

    def ttt() -> None:
        with adapted(encoder, decoder, inputs, targets, STEPS, STEP_SIZE):
            bare()

    bare_s, jt_s, time_s = setting.seconds((bare, jt, assimilate), repeats)
    (ttt_s,) = setting.seconds((ttt,), 1, warm_up=setting.device == "cuda")
    print(f"{name}: a batch takes {time_s:.3g} s")
    print(f"  {time_s / jt_s:.2f} times jt's {jt_s:.3g} s (target {MAX_TIMES_JT})")
    print(f"  {time_s / bare_s:.2f} times the encoder and head alone, {bare_s:.3g} s")
    print(f"  {ttt_s / time_s:.0f} times as fast as TTT's {ttt_s:.3g} s (target {MIN_TIMES_TTT})")
    passes = bare_s * tiles / BATCH
    print(f"  fitting to {tiles:,} tiles: {fitting:.3g} s, and {passes:.3g} s for their features")
    return time_s / jt_s > MAX_TIMES_JT or ttt_s / time_s < MIN_TIMES_TTT


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--model", choices=MODELS, default="atto")
    parser.add_argument("--tiles", type=int, default=2000)
    parser.add_argument("--repeats", type=int, default=9)
    options = parser.parse_args()
    torch.set_num_threads(1)
    setting = setting_with(options.model, options.device)
    setting.encoder.eval()
    width = setting.decoder.weight.shape[1]
    layers = {"a number a tile": TileLayers(width, 1), "a map": PixelLayers(width, TILE_SIZE)}
    missed = []
    for name, head_layers in layers.items():
        head = RegressionHead(head_layers, 0, 1).to(options.device)
        missed.append(misses_a_target(setting, name, head, options.tiles, options.repeats))
    return int(options.device == "cpu" and any(missed))


if __name__ == "__main__":
    sys.exit(main())
