"""The job that fits a LoRA adapter to gold trajectories, one assistant turn an example."""

from collections.abc import Iterator, Sequence
from math import ceil, cos, pi
from pathlib import Path
from time import monotonic

import numpy as np
import torch
from inspect_ai.model import ChatMessageAssistant
from inspect_ai.tool import ToolCall
from safetensors.torch import load_file, save_file

from earthadapt.agents.gym.environment import EOGym, action_of
from earthadapt.agents.gym.rollouts import opening, questions_of, result
from earthadapt.agents.gym.trajectories import Trajectory, decoded
from earthadapt.agents.gym.workspace import Site
from earthadapt.agents.models.local import (
    Network,
    Turn,
    turn_of,
    turns_of,
    with_lora,
    write_adapter,
)
from earthadapt.agents.study.gym_settings import LoraSettings, Rules
from earthadapt.models.device import device_name
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import atomic_write
from earthadapt.runtime.job import Job
from earthadapt.runtime.provenance import provenance

SECONDS_BETWEEN_SAVES = 60.0
PROBED_TURNS = 8
Example = tuple[list[Turn], Turn]


def make_adapter(job: Job, settings: LoraSettings, rules: Rules, archive: str | None) -> None:
    questions = questions_of(job, archive)
    examples = [each for question in questions for each in examples_of(*question, rules)]
    if not examples:
        raise UserError(
            f"{job.inputs['trajectories']}: no assistant speaks, so none can be taught."
        )
    network = Network(settings.model_name, settings.revision, settings.context, settings.images)
    torch.manual_seed(settings.seed)
    network.model = with_lora(network.model, settings.rank, settings.alpha)
    probe = examples[:: ceil(len(examples) / PROBED_TURNS)]
    before = _mean_loss(network, probe)
    losses = _train(job, network, examples, settings)
    after = _mean_loss(network, probe)
    job.log.info(f"the loss on {len(probe)} training turns went from {before:.3f} to {after:.3f}")
    notes = {"loss_before": before, "loss_after": after, "losses": losses, "turns": len(examples)}
    origin = provenance(job, device_name(network.device))
    write_adapter(job.output, network.model, notes | {"provenance": origin})


def examples_of(gold: Trajectory, site: Site, rules: Rules) -> Iterator[Example]:
    """Yield an example a turn, with the file's outputs. Calls are replayed for their pictures."""
    gym = EOGym([(gold, site)], rules)
    messages, tools = opening(*gym.reset())
    steps, left = iter(gold.steps), rules.calls
    for spoken in (each for each in gold.messages if each.role == "assistant"):
        thought = spoken.content or ""
        if not spoken.tool_calls:
            yield turns_of(messages, tools), Turn("assistant", thought.strip())
            return
        # The provider reads one call a turn.
        for made in spoken.tool_calls:
            if (left := left - 1) < 0:
                return
            name, arguments, output = next(steps)
            call = ToolCall(made.id, name, decoded(arguments))
            message = ChatMessageAssistant(content=thought, tool_calls=[call])
            yield turns_of(messages, tools), turn_of(message)
            seen = gym.step(action_of(name, arguments))[0] | {"text": output}
            messages, thought = [*messages, message, result(call, seen)], ""


def _train(
    job: Job, network: Network, examples: Sequence[Example], settings: LoraSettings
) -> list[float]:
    """Train. A step depends on its number alone, so a resumed run equals an uninterrupted one."""
    per_epoch = ceil(len(examples) / settings.batch_size)
    steps = settings.steps or settings.epochs * per_epoch
    weights = [each for each in network.model.parameters() if each.requires_grad]
    optimiser = torch.optim.AdamW(weights, weight_decay=0)
    progress, saved = job.scratch / "progress.safetensors", monotonic()
    losses = _restore(progress, weights, optimiser) if progress.exists() else []
    if losses:
        job.log.info(f"resuming after step {len(losses):,}")
    for step in range(len(losses), steps):
        epoch, place = divmod(step, per_epoch)
        order = np.random.default_rng([settings.seed, epoch]).permutation(len(examples))
        batch, total = order[place * settings.batch_size :][: settings.batch_size], 0.0
        optimiser.zero_grad()
        for index in batch:
            loss = network.loss(*examples[index]) / len(batch)
            loss.backward()
            total += loss.item()
        if not torch.nn.utils.clip_grad_norm_(weights, 1.0).isfinite():
            raise UserError(f"{job.label}: training diverged at step {step + 1}. Lower `rate`.")
        optimiser.param_groups[0]["lr"] = settings.rate * (1 + cos(pi * step / steps)) / 2
        optimiser.step()
        losses.append(total)
        if monotonic() - saved >= SECONDS_BETWEEN_SAVES:
            _save(progress, weights, optimiser, losses)
            saved = monotonic()
        job.progress(step + 1, steps, "step", f"loss {total:.3f}")
    return losses


@torch.no_grad()
def _mean_loss(network: Network, examples: Sequence[Example]) -> float:
    return float(np.mean([network.loss(*each).item() for each in examples]))


def _save(
    path: Path, weights: list[torch.Tensor], optimiser: torch.optim.Optimizer, losses: list[float]
) -> None:
    tensors = {"losses": torch.tensor(losses, dtype=torch.float64)}
    for place, weight in enumerate(weights):
        parts = {"weight": weight.detach(), **optimiser.state[weight]}
        tensors |= {f"{place} {name}": value for name, value in parts.items()}
    with atomic_write(path) as partial:
        save_file(tensors, partial)


def _restore(
    path: Path, weights: list[torch.Tensor], optimiser: torch.optim.Optimizer
) -> list[float]:
    tensors = load_file(path)
    losses = tensors.pop("losses").tolist()
    state: dict[int, dict[str, torch.Tensor]] = {}
    for key, value in tensors.items():
        place, name = key.split()
        if name == "weight":
            weights[int(place)].data.copy_(value)
        else:
            state.setdefault(int(place), {})[name] = value.clone()
    optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
    return losses
