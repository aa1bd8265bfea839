"""The job that scores each of a study's benchmarks."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from earthadapt.runtime.importing import load
from earthadapt.runtime.job import Job


def write_scores(job: Job, parts: Mapping[str, tuple[str, Mapping[str, Any]]]) -> None:
    """Score each part: a function with its settings. Its inputs' roles begin with its name."""
    for name, (function, settings) in parts.items():
        roles = (role for role in job.inputs if role.startswith(f"{name} "))
        inputs = {role.removeprefix(f"{name} "): job.inputs[role] for role in roles}
        load(function)(replace(job, inputs=inputs), **settings)
