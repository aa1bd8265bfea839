"""Inspect's provider `script/`: a script in place of a model, with the same prompts and tools.

A script is a generator function of the question's text and the tools' schemas, by name. It yields
a tool's name and arguments, and is sent the output. It may return a last message.
"""

from collections.abc import Callable, Generator
from pkgutil import resolve_name
from typing import Any

from inspect_ai.model import ChatMessage, GenerateConfig, ModelAPI, ModelOutput, modelapi
from inspect_ai.tool import ToolChoice, ToolInfo

Turns = Generator[tuple[str, dict[str, Any]], str, str | None]
Script = Callable[[str, dict[str, dict[str, Any]]], Turns]
PROVIDER = "script"


class ScriptedModel(ModelAPI):
    """Runs the script whose import path is the model's name."""

    def __init__(self, model_name: str, **settings: Any) -> None:
        super().__init__(model_name, **settings)
        self._script: Script = resolve_name(model_name)

    async def generate(
        self,
        input: list[ChatMessage],
        tools: list[ToolInfo],
        tool_choice: ToolChoice,
        config: GenerateConfig,
    ) -> ModelOutput:
        """Return the script's next turn. It reruns from its start, so episodes share no state."""
        question = next(message.text for message in input if message.role == "user")
        schemas = {tool.name: tool.parameters.model_dump(exclude_none=True) for tool in tools}
        outputs = [m.error.message if m.error else m.text for m in input if m.role == "tool"]
        turns = self._script(question, schemas)
        try:
            name, arguments = next(turns)
            for output in outputs:
                name, arguments = turns.send(output)
        except StopIteration as end:
            return ModelOutput.from_content(self.model_name, end.value or "")
        return ModelOutput.for_tool_call(
            self.model_name, name, arguments, tool_call_id=f"call_{len(outputs)}", content=""
        )


@modelapi(name=PROVIDER)
def scripted() -> type[ModelAPI]:
    return ScriptedModel
