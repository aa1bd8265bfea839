"""Says whether timm knows a model and its stage. Run by earthadapt.study.preflight."""

import sys
from typing import Any

import timm
import torch

from earthadapt.runtime.errors import USER_ERROR_STATUS, unknown_name


def fault(model: str, stage: int, needs_download: bool) -> str | None:
    known = timm.list_pretrained() + ([] if needs_download else timm.list_models())
    if model not in known:
        what = "pretrained timm model (name.tag)" if needs_download else "timm model"
        tagged = [name for name in known if name.startswith(f"{model}.")]
        return f"model: {unknown_name(what, model, tagged or known)}"
    try:
        with torch.device("meta"):
            network: Any = timm.create_model(model, features_only=True, out_indices=(stage,))
        network.feature_info.channels()
    except (IndexError, AssertionError):
        return f"stage: {model} has no stage {stage}. Stages count from 0, and -1 is the last."
    except RuntimeError:
        pass  # some models cannot be built without memory; their job will say if more is wrong
    return None


if __name__ == "__main__":
    name, stage_text, origin = sys.argv[1:]
    if message := fault(name, int(stage_text), origin == "download"):
        print(message)
        sys.exit(USER_ERROR_STATUS)
