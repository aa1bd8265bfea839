"""Says whether timm can build a model for some tiles. The workflow runs it."""

import json
import sys

import timm
import torch

from earthadapt.models.encoders.timm_model import cut_off, size_options
from earthadapt.runtime.errors import USER_ERROR_STATUS, unknown_name


def fault(model: str, stage: int, tile_size: int, needs_download: bool) -> str | None:
    known = timm.list_pretrained() + ([] if needs_download else timm.list_models())
    if model not in known:
        what = "pretrained timm model (name.tag)" if needs_download else "timm model"
        tagged = [name for name in known if name.startswith(f"{model}.")]
        return f"model: {unknown_name(what, model, tagged or known)}"
    try:
        network = cut_off(model, stage, in_chans=3, **size_options(model, tile_size))
        with torch.no_grad():
            network.eval()(torch.zeros(1, 3, tile_size, tile_size))
    except Exception as error:  # each family of models refuses in its own way
        return (
            f"stage: {model} gives no feature map at stage {stage} for {tile_size} px tiles "
            f"({' '.join(str(error).split())}). Choose an earlier stage, or another model."
        )
    return None


if __name__ == "__main__":
    if message := fault(**json.loads(sys.argv[1])):
        print(message)
        sys.exit(USER_ERROR_STATUS)
