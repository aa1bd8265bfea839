"""The manifest beside each artifact: how it was made, its digest, and the hash of its bytes."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import write_text
from earthadapt.runtime.formats import require_known_format

FORMAT, FORMAT_VERSION = "manifest", 1
SUFFIX = ".json"


def manifest_file(artifact: Path) -> Path:
    return artifact.with_name(artifact.name + SUFFIX)


def described_by(file: Path) -> Path:
    """Return the artifact that a manifest describes. Any other file stands for itself."""
    return file.with_suffix("") if file.suffix == SUFFIX else file


@dataclass(frozen=True)
class Manifest:
    """How an artifact was made. For one of the first release, its provenance stands in."""

    recipe: dict[str, Any]
    digest: str = ""
    md5: str = ""
    input_digests: dict[str, str] = field(default_factory=dict)  # by role, where they were known
    code: dict[str, int | str] = field(default_factory=dict)  # revisions, and plug-ins' hashes

    @classmethod
    def of_provenance(cls, provenance: dict[str, Any]) -> Self:
        weights = provenance.get("checkpoint", {}).get("digest")
        return cls(
            provenance.get("recipe", {}),
            provenance.get("digest", ""),
            input_digests={"checkpoint": weights} if weights else {},
        )

    def write(self, artifact: Path) -> None:
        content = {"format": FORMAT, "format_version": FORMAT_VERSION, **asdict(self)}
        write_text(manifest_file(artifact), json.dumps(content, sort_keys=True) + "\n")

    @classmethod
    def read(cls, artifact: Path) -> Self | None:
        file = manifest_file(artifact)
        try:
            content = json.loads(file.read_bytes())
            del content["format"]
            require_known_format(file, FORMAT, content.pop("format_version"), FORMAT_VERSION)
            return cls(**content)
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"{file}: this manifest is damaged ({error}). Delete it. The artifact beside it "
                "stays usable."
            ) from error
