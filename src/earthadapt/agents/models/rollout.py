"""Running a job's episodes with Inspect AI, for both benchmarks.

Each episode is saved to scratch as it ends, so an interrupted job resumes with the missing ones.
API keys are removed from everything that is written.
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
MIN_SECRET_LENGTH = 8
HIDDEN = "[hidden]"
MAX_RETRIES = 5  # Inspect would try a dead server for ever
MAX_CAUSE_LENGTH = 300


def open_model(agent: Agent, adapter: Path | None = None, **defaults: Any) -> Model:
    """Return an agent's model. The agent's `generate` settings override `defaults`."""
    if agent.is_local:
        load(LOCAL_PROVIDER)
    options: dict[str, Any] = agent.options | ({"adapter": adapter} if adapter else {})
    try:
        return get_model(
            agent.model or f"{scripted.PROVIDER}/{agent.script}",
            config=GenerateConfig(**{"max_retries": MAX_RETRIES, **defaults, **agent.generate}),
            base_url=agent.base_url,
            memoize=False,
            **options,
        )
    except UserError:
        raise
    except Exception as error:  # each provider has its own
        name = agent.model or agent.script
        raise UserError(f"agents: cannot use {name}: {_brief(error)}") from None


def roll_out(
    job: Job,
    agent: Agent,
    samples: Sequence[Sample],
    to_episode: Callable[[TaskState], Episode],
    generate: Mapping[str, Any] | None = None,
    reused: Mapping[Any, Episode] | None = None,
    **task: Any,
) -> None:
    """Run an episode for each sample, and write them all to the job's output.

    `to_episode` turns a finished sample into what is stored. `generate` holds default settings of
    generation. `reused` has finished episodes by sample id. `task` goes to Inspect's `Task`.
    """

    def file_of(sample_id: object) -> Path:
        return job.scratch / "episodes" / hashlib.sha256(str(sample_id).encode()).hexdigest()[:16]

    def unfinished() -> list[Sample]:
        return [sample for sample in samples if not file_of(sample.id).exists()]

    @scorer(metrics=[], name="kept")  # Inspect calls a scorer as each sample ends
    def saver() -> Scorer:
        async def save(state: TaskState, target: Target) -> Score:
            write_text(file_of(state.sample_id), _redact(json.dumps(to_episode(state))))
            job.progress(len(samples) - len(unfinished()), len(samples), "episode")
            return Score(value=1)

        return save

    for sample_id, episode in (reused or {}).items():
        write_text(file_of(sample_id), json.dumps(episode))
    pending = unfinished()
    if len(pending) < len(samples):
        job.log.info(f"resuming after {len(samples) - len(pending):,} finished episodes")
    errors = []
    if pending:
        model = open_model(agent, job.inputs.get("adapter"), **generate or {})
        errors = _evaluate(job, agent, inspect_ai.Task(pending, scorer=saver(), **task), model)
    if left := unfinished():
        raise UserError(
            f"{job.label}: {len(left):,} of {len(samples):,} episodes did not finish: "
            f"{_brief(next(iter(errors), 'they were interrupted.'))} Run again to play only those."
        )
    notes = provenance(job, "") | {"inspect_ai": metadata.version("inspect_ai")}
    lines = (file_of(sample.id).read_text("utf-8") for sample in samples)
    write_episodes(job.output, lines, json.loads(_redact(json.dumps(notes))))


def _evaluate(job: Job, agent: Agent, task: inspect_ai.Task, model: Model) -> list[str]:
    """Run the task, and return the messages of its errors.

    Inspect logs to memory, so that even a kill leaves no API key on disk.
    """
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
    write_text(job.curves.with_name(name), _redact(log.model_dump_json(exclude_none=True)))
    errors = (log.error, *(sample.error for sample in log.samples or ()))
    return [error.message for error in errors if error]


def _brief(cause: object) -> str:
    return _redact(" ".join(str(cause).split()))[-MAX_CAUSE_LENGTH:]


def _redact(text: str) -> str:
    """Remove API keys from a text. A server may quote one in its error, or a model in its reply."""
    secrets = set()
    for name, value in os.environ.items():
        key = value.strip()
        if SECRET_VARIABLE.search(name) and len(key) >= MIN_SECRET_LENGTH and not value.isdecimal():
            secrets |= {key, json.dumps(key)[1:-1]}  # also as JSON would escape it
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text
