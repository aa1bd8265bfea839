"""Tool calls as plain text, which any chat template can carry and a small model can learn.

A vision-language model of transformers. Playing and fine-tuning share its prompts.

LoRA adapters: one safetensors file, which names its own rank and scale.

The `vlm/` provider. Inspect's own, `hf/`, shows a model no images.
"""

import base64
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from io import BytesIO
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

import torch
import transformers
from anyio import to_thread
from huggingface_hub import hf_hub_download
from inspect_ai.model import (
    ChatCompletionChoice,
    ChatMessage,
    ChatMessageAssistant,
    ContentImage,
    GenerateConfig,
    ModelAPI,
    ModelOutput,
    ModelUsage,
    modelapi,
)
from inspect_ai.solver._task_state import sample_state
from inspect_ai.tool import ToolCall, ToolChoice, ToolInfo
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from PIL import Image
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import AutoModelForImageTextToText, AutoProcessor

from earthadapt.models.device import prepare_device
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.formats import require_known_format, unreadable
from earthadapt.sources.downloads import pinned_commit

FORM = 'Call: name {"argument": value}'
INSTRUCTION = f"To use a tool, end your reply with one line:\n{FORM}\nTools:"
CALL = re.compile(r"^[ \t]*Call:[ \t]*([\w.-]*)\s*", re.MULTILINE | re.IGNORECASE)
LONGEST_RESULT = 2000
DEEPEST_ARGUMENTS = 30
UNNAMED = "unnamed"


class Turn(NamedTuple):
    role: str  # user or assistant, by turns, as some templates demand
    text: str
    images: tuple[str, ...] = ()  # data URLs


def turns_of(messages: Sequence[ChatMessage], tools: Sequence[ToolInfo]) -> list[Turn]:
    listing = "\n".join([INSTRUCTION, *map(_signature, tools)])
    turns = [Turn("user", listing)] if tools else []
    for turn in map(turn_of, messages):
        if turns and turns[-1].role == turn.role:
            last = turns.pop()
            turn = Turn(turn.role, f"{last.text}\n\n{turn.text}", last.images + turn.images)
        turns.append(turn)
    return turns


def turn_of(message: ChatMessage) -> Turn:
    if message.role == "assistant":
        calls = [
            f"Call: {call.function} {json.dumps(call.arguments)}"
            for call in message.tool_calls or ()
            if not call.parse_error  # its text is still in the message
        ]
        return Turn("assistant", "\n".join([message.text, *calls]).strip())
    parts = [] if isinstance(message.content, str) else message.content
    images = tuple(part.image for part in parts if isinstance(part, ContentImage))
    if message.role == "tool":
        result = f"Error: {message.error.message}" if message.error else message.text
        return Turn("user", f"Result: {clipped(result, LONGEST_RESULT)}", images)
    return Turn("user", message.text, images)


def parsed(reply: str, call_id: str) -> ChatMessageAssistant:
    """Parse a reply's first call. What follows it is a result that the model made up."""
    if not (found := CALL.search(reply)):
        return ChatMessageAssistant(content=reply.strip())
    name, thought = found[1] or UNNAMED, reply[: found.start()].strip()
    try:
        arguments, _ = json.JSONDecoder(strict=False).raw_decode(reply, found.end())
        usable = isinstance(arguments, dict) and _depth(arguments) <= DEEPEST_ARGUMENTS
    except (ValueError, RecursionError):
        usable = False
    if usable:
        return ChatMessageAssistant(
            content=thought, tool_calls=[ToolCall(call_id, name, arguments)]
        )
    faulty = ToolCall(call_id, name, {}, parse_error=f"the call is not of the form {FORM}")
    return ChatMessageAssistant(content=reply.strip(), tool_calls=[faulty])


def clipped(text: str, length: int) -> str:
    half = max(1, length // 2)
    return text if len(text) <= length else f"{text[:half]} [...] {text[-half:]}"


def picture_of(url: str) -> Image.Image | None:
    """Decode the image that a URL holds in itself. Nothing is fetched or opened by name."""
    try:
        content = base64.b64decode(url.partition(";base64,")[2])
        return Image.open(BytesIO(content), formats=("PNG", "JPEG", "GIF", "WEBP")).convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return None


def _depth(value: Any) -> int:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + max(map(_depth, inner), default=0)


def _signature(tool: ToolInfo) -> str:
    schema = tool.parameters.model_dump(exclude_none=True)
    purpose = " ".join(tool.description.strip().split("\n\n")[0].split())
    return f"{tool.name} {_shape(schema)}: {purpose}"


def _shape(schema: dict[str, Any]) -> str:
    if "enum" in schema:
        return "|".join(map(json.dumps, schema["enum"]))
    if "anyOf" in schema:
        return "|".join(map(_shape, schema["anyOf"]))
    if "properties" in schema:
        fields = (f'"{name}": {_shape(each)}' for name, each in schema["properties"].items())
        return "{" + ", ".join(fields) + "}"
    if "items" in schema:
        return f"[{_shape(schema['items'])}]"
    kind = schema.get("type", "any")
    return kind if isinstance(kind, str) else "|".join(kind)


CONTEXT, IMAGES = 4096, 4
SHORTEST_TURN = 16


class Reply(NamedTuple):
    text: str
    prompt_tokens: int
    tokens: int


def _commit_of(name: str, revision: str) -> str:
    def resolve() -> str:
        # The cache files it under its commit, and so also answers on a machine with no network.
        return Path(hf_hub_download(name, "config.json", revision=revision)).parent.name

    return pinned_commit(name, revision, resolve)


class Network:
    """A model that is shown at most `context` tokens of text, and the latest `images` images."""

    def __init__(
        self, name: str, revision: str | None, context: int = CONTEXT, images: int = IMAGES
    ) -> None:
        self.device, self._context, self._images = prepare_device(), context, images
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        halved = self.device.type == "cuda" and torch.cuda.is_bf16_supported()
        try:
            commit = None if Path(name).is_dir() else _commit_of(name, revision or "main")
            origin: dict[str, Any] = {"revision": commit, "trust_remote_code": False}
            self._processor = AutoProcessor.from_pretrained(name, **origin)
            self.model: Any = AutoModelForImageTextToText.from_pretrained(
                name,
                use_safetensors=True,
                dtype=torch.bfloat16 if halved else torch.float32,
                **origin,
            )
        except (OSError, ValueError) as error:
            raise UserError(
                f"vlm/{name}: not a vision-language model with safetensors weights, on the "
                f"Hugging Face hub or in a folder ({str(error).strip().splitlines()[0]})"
            ) from error
        self.model.to(self.device).eval()
        self._tokenizer = self._processor.tokenizer
        if hasattr(self._processor.image_processor, "do_image_splitting"):
            self._processor.image_processor.do_image_splitting = False  # 17 times less work
        reserved = [str(t) for t in self._tokenizer.added_tokens_decoder.values() if t.special]
        self._reserved = re.compile("|".join(map(re.escape, reserved)) or "$^")

    def count(self, text: str) -> int:
        return len(self._tokenizer(text, add_special_tokens=False)["input_ids"])

    @torch.no_grad()
    def reply(
        self, turns: Sequence[Turn], most_tokens: int, temperature: float, seed: int
    ) -> Reply:
        batch = self._encoded(*self._prompt(self._fitted(turns)))
        sampling = {"temperature": temperature} if temperature else {}
        torch.manual_seed(seed)
        tokens = self.model.generate(
            **batch, max_new_tokens=most_tokens, do_sample=bool(temperature), **sampling
        )[0]
        length = batch["input_ids"].shape[1]
        text = self._tokenizer.decode(tokens[length:], skip_special_tokens=True)
        return Reply(text, length, len(tokens) - length)

    def loss(self, turns: Sequence[Turn], answer: Turn) -> Tensor:
        """The mean over the tokens of `answer`, after the prompt that `reply` would see."""
        fitted = self._fitted(turns)
        whole, pictures = self._prompt([*fitted, answer])
        length = self.count(whole) - self.count(self._prompt(fitted)[0])
        batch = self._encoded(whole, pictures)
        logits = self.model(**batch, logits_to_keep=length + 1, use_cache=False).logits
        return cross_entropy(logits[0, -length - 1 : -1].float(), batch["input_ids"][0, -length:])

    def _fitted(self, turns: Sequence[Turn]) -> list[Turn]:
        """Drop the earliest exchanges until the prompt fits. The first turn, the task, stays."""
        kept, sizes = list(turns), [self.count(turn.text) for turn in turns]
        while sum(sizes) > self._context and len(kept) > 3:
            del kept[1:3], sizes[1:3]
        while sum(sizes) > self._context:
            longest = sizes.index(max(sizes))
            text = kept[longest].text
            if len(text) <= 4 * SHORTEST_TURN:
                break
            kept[longest] = kept[longest]._replace(text=clipped(text, len(text) * 3 // 4))
            sizes[longest] = self.count(kept[longest].text)
        return kept

    def _prompt(self, turns: Sequence[Turn]) -> tuple[str, list[Any]]:
        hidden = sum(len(turn.images) for turn in turns) - self._images
        messages, pictures = [], []
        for turn in turns:
            shown = [*filter(None, map(picture_of, turn.images[max(0, hidden) :]))]
            hidden -= len(turn.images)
            # A literal <image> would be taken for a missing picture.
            text = self._reserved.sub(lambda token: f"{token[0][0]} {token[0][1:]}", turn.text)
            parts = [*({"type": "image"} for _ in shown), {"type": "text", "text": text}]
            messages.append({"role": turn.role, "content": parts})
            pictures += shown
        open_ended = turns[-1].role == "user"
        prompt = self._processor.apply_chat_template(messages, add_generation_prompt=open_ended)
        return prompt, pictures

    def _encoded(self, prompt: str, pictures: list[Any]) -> Any:
        batch = self._processor(
            text=[prompt],
            images=[pictures] if pictures else None,
            add_special_tokens=False,
            return_tensors="pt",
        )
        return batch.to(self.device, self.model.dtype)


FORMAT_VERSION = 1


def with_lora(model: Any, rank: int, alpha: float) -> Any:
    """Add LoRA to the language model's linear layers. The vision tower and head stay frozen."""
    language = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    layers = [n for n, m in model.named_modules() if isinstance(m, nn.Linear) and m in language]
    settings: dict[str, Any] = {"r": rank, "lora_alpha": alpha, "target_modules": layers}
    return get_peft_model(model, LoraConfig(**settings))


def write_adapter(path: Path, model: Any, notes: Mapping[str, Any]) -> None:
    settings = model.peft_config["default"]
    described = {"rank": settings.r, "alpha": settings.lora_alpha, **notes}
    tensors = get_peft_model_state_dict(model, save_embedding_layers=False)
    metadata = {"format_version": str(FORMAT_VERSION), "notes": json.dumps(described)}
    path.write_bytes(save({name: t.contiguous() for name, t in tensors.items()}, metadata))


def adapter_notes(path: Path) -> dict[str, Any]:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        require_known_format(path, "adapter", int(metadata["format_version"]), FORMAT_VERSION)
        return json.loads(metadata["notes"])
    except (OSError, KeyError, ValueError, SafetensorError) as error:
        raise unreadable(path, "adapter", error) from error


def adapted(model: Any, path: Path) -> Any:
    notes, tensors = adapter_notes(path), load_file(path)
    model = with_lora(model, notes["rank"], notes["alpha"])
    wanted = get_peft_model_state_dict(model, save_embedding_layers=False)
    if {n: t.shape for n, t in wanted.items()} != {n: t.shape for n, t in tensors.items()}:
        raise UserError(f"{path}: this adapter was trained on another model.")
    set_peft_model_state_dict(model, tensors)
    return model.merge_and_unload().eval()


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
