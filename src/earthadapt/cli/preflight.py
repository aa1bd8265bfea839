"""Checks that need timm. They run in a process of their own, and a pass is remembered."""

import hashlib
import subprocess
import sys
from importlib import metadata

from earthadapt.runtime.errors import USER_ERROR_STATUS, UserError
from earthadapt.runtime.files import write_text
from earthadapt.study.locations import SCRATCH
from earthadapt.study.plan import Plan
from earthadapt.study.run_settings import TimmSettings


def check_timm_encoders(plan: Plan) -> None:
    study = plan.grid.study
    unfinished = {run.encoder for run, record in plan.records.items() if not record.path.exists()}
    for name in plan.grid.encoders:
        settings = study.encoders[name]
        if name not in unfinished or not isinstance(settings, TimmSettings):
            continue
        downloads = settings.pretrained and not settings.weights
        question = [settings.model, str(settings.stage), "download" if downloads else "local"]
        digest = hashlib.sha256(ascii([metadata.version("timm"), *question]).encode()).hexdigest()
        passed = SCRATCH / "checked" / digest
        if passed.exists():
            continue
        command = [sys.executable, "-m", "earthadapt.models.encoders.timm_check", *question]
        answer = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
        if answer.returncode == USER_ERROR_STATUS:
            raise UserError(f"study {study.name}: encoders.{name}.{answer.stdout.strip()}")
        answer.check_returncode()
        write_text(passed, "")
