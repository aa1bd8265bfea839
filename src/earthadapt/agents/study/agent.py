"""Settings of an agent, and the recipe of its episodes."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from earthadapt.keys import stages
from earthadapt.keys.artifact import Artifact
from earthadapt.keys.revisions import module_file
from earthadapt.runtime.errors import FieldError
from earthadapt.runtime.importing import Plugin
from earthadapt.runtime.settings import Caption, Settings, as_list

LOCAL = "vlm/"  # our provider, for vision-language models that transformers runs
LOCAL_PROVIDER = "earthadapt.agents.models.local"
SECRET_NAME = re.compile(r"(?i)(api.?|access.?|secret.?)key|secret|password|authorization|token$")
Benchmarks = Annotated[tuple[Literal["earthrecord", "eogym"], ...], BeforeValidator(as_list)]


class Agent(Settings):
    """An agent: either a `model` or a `script`. API keys go in environment variables, and a study
    that holds one is refused."""

    model: Annotated[str, Field(pattern=r"^[\w-]+/.")] | None = None
    """Any model of Inspect AI, as `provider/name`, or a local vision-language model, as
    `vlm/<name or folder>`. OpenAI's client is installed; another provider names the package that it
    needs."""
    script: Annotated[str, Field(pattern=r"^[^\W\d]\w*(\.\w+)*:[^\W\d]\w*$")] | None = None
    """`module:function` beside the study, in place of a model. It is a generator that takes the
    question and the tools' schemas, yields `(tool, arguments)` and is sent each output. It runs
    outside the sandbox."""
    base_url: str | None = None
    """The provider's address."""
    options: dict[str, Any] = {}
    """The provider's arguments. A `vlm/` model takes three. `revision` is a commit. Without it,
    `results/weight_commits.txt` keeps the one that was first used. `context` (4096) is the most
    tokens of text, beyond which the oldest exchanges after the question are left out. `images` (4)
    is how many of the latest images are shown."""
    generate: dict[str, Any] = {}
    """Inspect's settings of generation, such as `temperature`. For a `vlm/` model, `max_tokens` is
    512 by default, `temperature` is the benchmark's or else 0, and `seed` is 0. Each of its
    episodes derives its own seed from that."""
    adapter: Annotated[str | None, Field(exclude=True)] = None
    """An entry of `fine_tuning`, for a `vlm/` model."""
    benchmarks: Annotated[Benchmarks, Field(exclude=True)] = ("earthrecord", "eogym")
    """The benchmarks that it takes part in. Give `[]` to an agent that only judges or describes."""
    parallel: Annotated[int, Field(ge=1, le=256, exclude=True)] = 4
    """How many episodes each job runs at once."""
    description: Caption = ""
    """Text about the agent, for the report."""
    folder: Annotated[Path, Field(exclude=True)] = Path()
    """Where the `script` is looked for; by default the study file's folder."""

    @property
    def is_local(self) -> bool:
        return bool(self.model and self.model.startswith(LOCAL))

    @property
    def is_hosted(self) -> bool:
        return bool(self.model and not self.is_local)

    @property
    def plugins(self) -> tuple[Plugin, ...]:
        """The user's script, whose source goes into keys."""
        if self.script and not self.script.startswith("earthadapt."):
            return (Plugin(self.script, self.folder),)
        return ()

    @property
    def loaded_by_name(self) -> tuple[str, ...]:
        """The import paths of earthadapt's own code that running this agent loads by name."""
        shipped = [self.script] if self.script and not self.plugins else []
        return (*shipped, *([LOCAL_PROVIDER] if self.is_local else []))

    @model_validator(mode="after")
    def _is_one_kind_and_holds_no_key(self) -> Self:
        if bool(self.model) == bool(self.script):
            raise FieldError("model", "give either a model, as provider/name, or a script.")
        if self.adapter and not self.is_local:
            raise FieldError("adapter", f"only a {LOCAL} model takes one.")
        settings = {"options": self.options, "generate": self.generate}
        secret = [field for field, values in settings.items() if _names_a_secret(values)]
        secret += ["base_url"] if re.search(r"//[^/]*@|\?", self.base_url or "") else []
        if secret:
            raise FieldError(secret[0], "settings are stored. Give keys in environment variables.")
        for plugin in self.plugins:
            try:
                module_file(plugin)
            except ValueError as error:
                raise FieldError("script", str(error)) from error
        return self


def _names_a_secret(value: Any) -> bool:
    items = value.items() if isinstance(value, Mapping) else ()
    return any(SECRET_NAME.search(str(key)) or _names_a_secret(item) for key, item in items)


def episodes_artifact(
    name: str,
    function: str,
    agent: Agent,
    settings: Mapping[str, Any],
    inputs: Mapping[str, Artifact | Path],
    also_uses: tuple[str, ...] = (),
    plugins: tuple[Plugin, ...] = (),
    **options: Any,
) -> Artifact:
    """Return the recipe of an agent's episodes. `inputs` holds its `adapter`, if it has one."""
    return Artifact(
        stages.EPISODES,
        name,
        function,
        {"agent": agent, **settings},
        inputs,
        also_uses=(*agent.loaded_by_name, *also_uses),
        plugins=(*agent.plugins, *plugins),
        options=options,
        reuse_from=f"agents/episodes/{name}",
    )
