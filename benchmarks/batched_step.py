"""The batched exact step: what it dispatches and, on a GPU, its time against the literal step.

Run `python -m benchmarks.batched_step [--device cuda] [--model vit_base]`. With ConvNeXtV2-Atto, it
exits with 1 if a step dispatches too many operations or reads a scalar back.
"""

import argparse
import copy
import sys
from collections import Counter
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.adaptation_speed import MODELS, setting_with
from benchmarks.decoder_speed import STEP_SIZE, Setting, Step
from benchmarks.literal import literal_ttt_step
from earthadapt import adapted
from earthadapt.adaptation.fast_backward import fast_layers
from earthadapt.adaptation.ttt import take_step
from earthadapt.models.device import prepare_device

MAX_OPERATIONS = 2000
MIN_GPU_RATIO = 5
STEPS = 5


class OperationCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: Counter[str] = Counter()

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not function.is_view and "_unsafe_view" not in str(function):
            self.calls[str(function)] += 1
        return function(*args, **kwargs or {})


def adapt(setting: Setting, batched: bool, steps: int = STEPS) -> None:
    batch = setting.inputs, setting.targets
    with adapted(setting.encoder, setting.decoder, *batch, steps, STEP_SIZE, batched):
        pass


def count_step_operations(setting: Setting, batched: bool) -> Counter[str]:
    """Return what a second step adds to a block, which leaves out saving and restoring."""
    adapt(setting, batched, steps=1)
    counted = []
    for steps in (1, 2):
        with OperationCounter() as counter:
            adapt(setting, batched, steps)
        counted.append(counter.calls)
    return counted[1] - counted[0]


def capture_graph(setting: Setting) -> Step:
    """Capture a batched step as a CUDA graph, and return what replays it."""
    encoder, decoder = copy.deepcopy(setting.encoder).eval(), setting.decoder

    def step() -> None:
        features = encoder(setting.inputs)
        take_step(encoder, features, decoder.losses(features, setting.targets), STEP_SIZE)

    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with fast_layers(encoder), decoder.check_classes_once(setting.targets):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            step()
        with torch.cuda.graph(graph, stream=side):
            step()

    def replay(_encoder: object = encoder) -> None:  # keeps the graph's weights alive
        for _ in range(STEPS):
            graph.replay()

    return replay


def time_on_a_gpu(setting: Setting, repeats: int) -> None:
    reference = copy.deepcopy(setting.encoder).eval()

    def literal() -> None:
        for _ in range(STEPS):
            literal_ttt_step(reference, setting.decoder, setting.inputs, setting.targets, STEP_SIZE)

    timed = (
        literal,
        partial(adapt, setting, False),
        partial(adapt, setting, True),
        capture_graph(setting),
    )
    literal_s, *times = (total / STEPS for total in setting.seconds(timed, repeats))
    print(f"on {torch.cuda.get_device_name()}: literal step {literal_s:.3g} s")
    for name, seconds in zip(("looped", "batched", "replayed"), times, strict=True):
        print(f"{name} step: {seconds:.3g} s, {literal_s / seconds:.1f} times as fast")
    print(f"the target with Atto is {MIN_GPU_RATIO} times")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--model", choices=MODELS, default="atto")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    if options.device == "cuda":
        prepare_device()  # as in a job
    setting = setting_with(options.model, options.device)
    for batched in (False, True):
        calls = count_step_operations(setting, batched)
        scalars = calls["aten._local_scalar_dense.default"]
        print(f"batched={batched}: {calls.total():,} operations, {scalars} scalars read back")
    if options.device == "cuda":
        time_on_a_gpu(setting, options.repeats)
    return int(options.model == "atto" and (calls.total() > MAX_OPERATIONS or scalars > 0))


if __name__ == "__main__":
    sys.exit(main())
