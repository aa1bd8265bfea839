"""Recipes of downloads. Each is keyed by its request."""

import re
from typing import Any

from earthadapt.keys import stages
from earthadapt.keys.artifact import Artifact

DOWNLOAD_RECIPE = 1


def download(
    name: str, suffix: str, function: str, request: dict[str, Any], **unkeyed: Any
) -> Artifact:
    return Artifact(
        stages.DOWNLOAD,
        re.sub(r"[^\w-]", "_", name) or "file",
        f"earthadapt.sources.downloads:{function}",
        request,
        recipe_number=DOWNLOAD_RECIPE,
        extension=suffix if suffix[1:].isalnum() else ".bin",
        **unkeyed,
    )
