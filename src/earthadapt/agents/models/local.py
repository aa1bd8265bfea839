"""The `vlm/` provider. Inspect's own, `hf/`, shows a model no images."""

import hashlib
from pathlib import Path
from threading import Lock

from anyio import to_thread
from inspect_ai.model import (
    ChatCompletionChoice,
    ChatMessage,
    ChatMessageAssistant,
    GenerateConfig,
    ModelAPI,
    ModelOutput,
    ModelUsage,
    modelapi,
)
from inspect_ai.solver._task_state import sample_state
from inspect_ai.tool import ToolChoice, ToolInfo

from earthadapt.agents.models.local_adapter import adapted
from earthadapt.agents.models.local_network import CONTEXT, IMAGES, Network, Reply
from earthadapt.agents.models.local_protocol import parsed, turns_of

MOST_TOKENS = 512
_ONE_AT_A_TIME = Lock()  # torch's random generator is shared


class LocalModel(ModelAPI):
    def __init__(
        self,
        model_name: str,
        base_url: str | None = None,
        api_key: str | None = None,
        config: GenerateConfig | None = None,
        revision: str | None = None,
        adapter: Path | None = None,
        context: int = CONTEXT,
        images: int = IMAGES,
    ) -> None:
        super().__init__(model_name, base_url, api_key, [], config or GenerateConfig())
        self.network = Network(model_name, revision, int(context), int(images))
        if adapter:
            self.network.model = adapted(self.network.model, Path(adapter))

    async def generate(
        self,
        input: list[ChatMessage],
        tools: list[ToolInfo],
        tool_choice: ToolChoice,
        config: GenerateConfig,
    ) -> ModelOutput:
        offered = [] if tool_choice == "none" else tools
        most, seed = config.max_tokens or MOST_TOKENS, _seed(config, len(input))

        def sampled() -> Reply:
            with _ONE_AT_A_TIME:
                turns = turns_of(input, offered)
                return self.network.reply(turns, most, config.temperature or 0, seed)

        text, read, written = await to_thread.run_sync(sampled)
        plain = ChatMessageAssistant(content=text.strip())
        message = parsed(text, f"call_{len(input)}") if offered else plain
        choice = ChatCompletionChoice(message=message, stop_reason="stop")
        if message.tool_calls or written == most:
            choice.stop_reason = "tool_calls" if message.tool_calls else "max_tokens"
        usage = ModelUsage(input_tokens=read, output_tokens=written, total_tokens=read + written)
        return ModelOutput(model=self.model_name, choices=[choice], usage=usage)

    async def count_text_tokens(self, text: str) -> int:
        return self.network.count(text)  # Inspect's own would download a vocabulary

    def tool_result_images(self) -> bool:
        return True


def _seed(config: GenerateConfig, turn: int) -> int:
    """Return an episode's own seed, whatever was played before it."""
    state = sample_state()
    place = (config.seed or 0, turn, state and (state.sample_id, state.epoch))
    return int.from_bytes(hashlib.sha256(repr(place).encode()).digest()[:4])


@modelapi(name="vlm")
def vlm() -> type[ModelAPI]:
    return LocalModel
