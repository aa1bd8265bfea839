"""Keeping API keys out of everything that is written."""

import json
import os
import re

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
