"""Keeping API keys out of everything that is written.

Playing a job's episodes with Inspect. Each is kept as it ends, and never played again.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.model import GenerateConfig, Model, get_model
from inspect_ai.scorer import Score, Scorer, Target, scorer
from inspect_ai.solver import TaskState

from earthadapt.agents.jsonl import Episode, write_episodes
from earthadapt.agents.models import scripted
from earthadapt.agents.study.agent import LOCAL_PROVIDER, Agent
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import write_text
from earthadapt.runtime.importing import load
from earthadapt.runtime.job import Job
from earthadapt.runtime.provenance import provenance

SECRET_VARIABLE = re.compile(r"(?i)key|token|secret|password|credential")
SHORTEST_SECRET = 8
HIDDEN = "[hidden]"


def redacted(text: str) -> str:
    """Remove API keys from a text. A server may quote one in its error, or a model in its reply."""
    secrets = {
        form
        for name, value in os.environ.items()
        if SECRET_VARIABLE.search(name)
        and len(value.strip()) >= SHORTEST_SECRET
        and not value.isdecimal()
        for form in (value.strip(), json.dumps(value.strip())[1:-1])
    }
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text


MOST_RETRIES = 5  # Inspect would try a dead server for ever
LONGEST_CAUSE = 300


def open_model(agent: Agent, adapter: Path | None = None, **defaults: Any) -> Model:
    """Open an agent's model. `defaults` are settings of generation, which its own replace."""
    if agent.is_local:
        load(LOCAL_PROVIDER)
    options: dict[str, Any] = agent.options | ({"adapter": adapter} if adapter else {})
    try:
        return get_model(
            agent.model or f"{scripted.PROVIDER}/{agent.script}",
            config=GenerateConfig(**{"max_retries": MOST_RETRIES, **defaults, **agent.generate}),
            base_url=agent.base_url,
            memoize=False,
            **options,
        )
    except UserError:
        raise
    except Exception as error:  # each provider has its own
        raise UserError(
            f"agents: cannot use {agent.model or agent.script}: {_brief(error)}"
        ) from None


def roll_out(
    job: Job,
    agent: Agent,
    samples: Sequence[Sample],
    outcome: Callable[[TaskState], Episode],
    generate: Mapping[str, Any] | None = None,
    earlier: Mapping[Any, Episode] | None = None,
    **task: Any,
) -> None:
    """Write the `outcome` of each sample, or its `earlier` one. `task` goes to Inspect's Task."""

    def file_of(sample_id: object) -> Path:
        return job.scratch / "episodes" / hashlib.sha256(str(sample_id).encode()).hexdigest()[:16]

    def unplayed() -> list[Sample]:
        return [sample for sample in samples if not file_of(sample.id).exists()]

    @scorer(metrics=[], name="kept")
    def keeper() -> Scorer:
        async def keep(state: TaskState, target: Target) -> Score:
            write_text(file_of(state.sample_id), redacted(json.dumps(outcome(state))))
            job.progress(len(samples) - len(unplayed()), len(samples), "episode")
            return Score(value=1)

        return keep

    for sample_id, episode in (earlier or {}).items():
        write_text(file_of(sample_id), json.dumps(episode))
    waiting, faults = unplayed(), []
    if len(waiting) < len(samples):
        job.log.info(f"resuming after {len(samples) - len(waiting):,} finished episodes")
    if waiting:
        model = open_model(agent, job.inputs.get("adapter"), **generate or {})
        faults = _evaluate(job, agent, inspect_ai.Task(waiting, scorer=keeper(), **task), model)
    if left := unplayed():
        raise UserError(
            f"{job.label}: {len(left):,} of {len(samples):,} episodes did not finish: "
            f"{_brief(next(iter(faults), 'they were interrupted.'))} Run again to play only those."
        )
    notes = provenance(job, "") | {"inspect_ai": metadata.version("inspect_ai")}
    lines = (file_of(sample.id).read_text("utf-8") for sample in samples)
    write_episodes(job.output, lines, json.loads(redacted(json.dumps(notes))))


def transcript(state: TaskState) -> list[dict[str, Any]]:
    """Return an episode's messages, without images."""
    return [
        {"role": message.role, "content": message.text}
        | ({"error": error.message} if (error := getattr(message, "error", None)) else {})
        | (
            {"calls": [[c.function, c.arguments] for c in calls]}
            if (calls := getattr(message, "tool_calls", None))
            else {}
        )
        for message in state.messages
    ]


def _evaluate(job: Job, agent: Agent, task: inspect_ai.Task, model: Model) -> list[str]:
    """Play the task. Inspect writes nothing itself, so that even a kill leaves no key in a log."""
    os.environ["INSPECT_TRACE_LEVEL"] = "CRITICAL"  # its trace, in the home folder, quotes errors
    try:
        (log,) = inspect_ai.eval(
            task,
            model,
            display="none",
            log_level="critical",
            log_dir=f"memory://{job.key}",
            log_format="json",
            log_realtime=False,
            log_images=False,
            log_model_api=False,
            ctl_server=False,
            fail_on_error=False,
            max_samples=1 if agent.is_local else agent.parallel,
        )
    except Exception as error:
        return [str(error)]
    name = f"{datetime.now():%Y-%m-%dT%H-%M-%S-%f}_{job.key}.json"  # as Inspect's viewer expects
    write_text(job.curves.with_name(name), redacted(log.model_dump_json(exclude_none=True)))
    errors = (log.error, *(sample.error for sample in log.samples or ()))
    return [error.message for error in errors if error]


def _brief(cause: object) -> str:
    return redacted(" ".join(str(cause).split()))[-LONGEST_CAUSE:]
