"""The job that fits a LoRA adapter of a local model to gold trajectories.

Each example is one turn of the assistant, after the messages that it would see in a rollout.
"""

from collections.abc import Iterator, Sequence
from math import ceil, cos, pi
from pathlib import Path
from time import monotonic

import numpy as np
import torch
from inspect_ai.model import ChatMessageAssistant
from inspect_ai.tool import ToolCall
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.optim import AdamW

from earthadapt.agents.gym.environment import EOGym, action_of
from earthadapt.agents.gym.rollouts import load_questions, opening_messages, tool_message
from earthadapt.agents.gym.trajectories import Trajectory, parse_json
from earthadapt.agents.gym.workspace import Site
from earthadapt.agents.models.local import Network, Turn, add_lora, to_turn, to_turns, write_adapter
from earthadapt.agents.study.gym_settings import LoraSettings, Rules
from earthadapt.models.device import device_name
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import atomic_write
from earthadapt.runtime.job import Job
from earthadapt.runtime.provenance import provenance

SECONDS_BETWEEN_SAVES = 60.0
PROBE_SIZE = 8  # examples whose loss is reported before and after training
Example = tuple[list[Turn], Turn]  # the prompt, and the assistant's turn to learn


def make_adapter(job: Job, settings: LoraSettings, rules: Rules, archive: str | None) -> None:
    """Train an adapter, and write it with its losses. `archive` is the questions' default one."""
    questions = load_questions(job, archive)
    examples = [ex for gold, site in questions for ex in make_examples(gold, site, rules)]
    if not examples:
        file = job.inputs["trajectories"]
        raise UserError(f"{file}: no assistant speaks, so none can be taught.")
    network = Network(settings.model_name, settings.revision, settings.context, settings.images)
    torch.manual_seed(settings.seed)
    network.model = add_lora(network.model, settings.rank, settings.alpha)
    probe = examples[:: ceil(len(examples) / PROBE_SIZE)]
    before = _mean_loss(network, probe)
    losses = _train(job, network, examples, settings)
    after = _mean_loss(network, probe)
    job.log.info(f"the loss on {len(probe)} training turns went from {before:.3f} to {after:.3f}")
    notes = {"loss_before": before, "loss_after": after, "losses": losses, "turns": len(examples)}
    metadata = notes | {"provenance": provenance(job, device_name(network.device))}
    write_adapter(job.output, network.model, metadata)


def make_examples(gold: Trajectory, site: Site, rules: Rules) -> Iterator[Example]:
    """Yield an example for each of the assistant's turns, up to the budget of calls.

    The tools' outputs are those of the file. The calls are run again only for their pictures.
    """
    env = EOGym([(gold, site)], rules)
    messages, tools = opening_messages(*env.reset())
    steps = iter(gold.steps[: rules.calls])
    for gold_message in (message for message in gold.messages if message.role == "assistant"):
        thought = gold_message.content or ""
        if not gold_message.tool_calls:
            yield to_turns(messages, tools), Turn("assistant", thought.strip())
            return
        # The provider reads one call per turn.
        for gold_call in gold_message.tool_calls:
            if not (step := next(steps, None)):
                return
            call = ToolCall(gold_call.id, step.name, parse_json(step.arguments))
            message = ChatMessageAssistant(content=thought, tool_calls=[call])
            yield to_turns(messages, tools), to_turn(message)
            obs = env.step(action_of(step.name, step.arguments))[0] | {"text": step.output}
            messages += [message, tool_message(call, obs)]
            thought = ""


def _train(
    job: Job, network: Network, examples: Sequence[Example], settings: LoraSettings
) -> list[float]:
    """Train the adapter, and return each step's loss.

    A step's batch and rate depend on its number alone, so a resumed run equals an unbroken one.
    """
    per_epoch = ceil(len(examples) / settings.batch_size)
    steps = settings.steps or settings.epochs * per_epoch
    weights = [weight for weight in network.model.parameters() if weight.requires_grad]
    optimiser = AdamW(weights, weight_decay=0)
    progress = job.scratch / "progress.safetensors"
    saved_at = monotonic()
    losses = _restore(progress, weights, optimiser) if progress.exists() else []
    if losses:
        job.log.info(f"resuming after step {len(losses):,}")
    for step in range(len(losses), steps):
        epoch, batch_index = divmod(step, per_epoch)
        order = np.random.default_rng([settings.seed, epoch]).permutation(len(examples))
        batch = order[batch_index * settings.batch_size :][: settings.batch_size]
        total = 0.0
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
        if monotonic() - saved_at >= SECONDS_BETWEEN_SAVES:
            _save(progress, weights, optimiser, losses)
            saved_at = monotonic()
        job.progress(step + 1, steps, "step", f"loss {total:.3f}")
    return losses


@torch.no_grad()
def _mean_loss(network: Network, examples: Sequence[Example]) -> float:
    return float(np.mean([network.loss(*example).item() for example in examples]))


def _save(path: Path, weights: list[Tensor], optimiser: AdamW, losses: list[float]) -> None:
    tensors = {"losses": torch.tensor(losses, dtype=torch.float64)}
    for index, weight in enumerate(weights):
        parts = {"weight": weight.detach(), **optimiser.state[weight]}
        tensors |= {f"{index} {name}": value for name, value in parts.items()}
    with atomic_write(path) as partial:
        save_file(tensors, partial)


def _restore(path: Path, weights: list[Tensor], optimiser: AdamW) -> list[float]:
    """Load what `_save` wrote into the weights and the optimiser, and return the losses so far."""
    tensors = load_file(path)
    losses = tensors.pop("losses").tolist()
    state: dict[int, dict[str, Tensor]] = {}
    for key, value in tensors.items():
        index, name = key.split()
        if name == "weight":
            weights[int(index)].data.copy_(value)
        else:
            state.setdefault(int(index), {})[name] = value.clone()
    optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
    return losses
