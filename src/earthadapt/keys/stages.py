"""The stages of the workflow: each kind of artifact, with the pattern of its paths.

The Snakemake rules take their outputs and logs from these patterns.
"""

from pathlib import Path
from typing import NamedTuple

from earthadapt.runtime.locations import DATA, DOWNLOADS, LOGS, SCRATCH


class Stage(NamedTuple):
    """A kind of artifact, whose files are `folder/wildcards/KEY` with a suffix."""

    folder: Path
    wildcards: str  # the folders below `folder`, as the rules name them
    suffix: str

    @property
    def pattern(self) -> str:
        return f"{self.folder}/{self.wildcards}/{{key}}{self.suffix}"

    @property
    def log(self) -> str:
        return str(self.log_of(Path(self.pattern)))

    @property
    def is_tracked(self) -> bool:
        """Whether its artifacts lie under data/, with a manifest each, for DVC to keep."""
        return self.folder.is_relative_to(DATA)

    def log_of(self, output: Path) -> Path:
        if self is SENTINEL:
            return LOGS / "reports" / f"{output.parent.relative_to(self.folder)}.log"
        if self.is_tracked:
            return LOGS / output.relative_to(DATA).with_suffix(".log")
        return LOGS / f"{output}.log"


_RUN = "{task}/{encoder}/{method}/budget{budget}-seed{seed}"

DOWNLOAD = Stage(DOWNLOADS, "{origin}", ".{extension}")
DATA_SET = Stage(DOWNLOADS / "datasets", "{part}", ".json")
SHARD = Stage(DOWNLOADS / "earth_engine" / "shards", "{task}/{shard}", ".json")
LAYER = Stage(DATA / "layers", "{layer}", ".tif")
POINTS = Stage(DATA / "points", "{task}", ".npz")
LEDGER = Stage(DATA / "ledgers", "{task}", ".csv")
TILES = Stage(DATA / "tiles", "{task}", ".nc")
SPLITS = Stage(DATA / "splits", "{task}", ".npz")
SHIFTS = Stage(DATA / "shifts", "{task}", ".npz")
SUMMARY = Stage(DATA / "summaries", "{task}", ".npz")
CHECKPOINT = Stage(DATA / "checkpoints", _RUN, ".safetensors")
RECORD = Stage(DATA / "records", _RUN, ".npz")
FEW_SHOT = Stage(DATA / "few_shot", _RUN, ".npz")
EXAMPLES = Stage(DATA / "examples", _RUN, ".npz")
ARCHIVE = Stage(DATA / "agents" / "archives", "{archive}", ".zip")
ADAPTER = Stage(DATA / "agents" / "adapters", "{adapter}", ".safetensors")
EPISODES = Stage(DATA / "agents" / "episodes", "{players}", ".gz")
# An empty file, which says that an encoder's weights have been loaded once.
LOADED = Stage(SCRATCH / "loaded", "{encoder}", ".ok")
# A sentinel file holds the checksums of outputs with fixed names, such as scores.csv or figures.
SENTINEL = Stage(SCRATCH / "stamps", "{study}/{part}", ".stamp")

TRACKED = (
    LAYER, POINTS, LEDGER, TILES, SPLITS, SHIFTS, SUMMARY, CHECKPOINT, RECORD, FEW_SHOT,
    EXAMPLES, ARCHIVE, ADAPTER, EPISODES,
)  # fmt: skip
