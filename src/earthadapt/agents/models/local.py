"""Inspect's provider `vlm/`, which runs a vision-language model of transformers on this machine.

Inspect's own `hf/` shows a model no images. Here, messages become plain-text turns, in which a tool
call is one line that any chat template can carry and a small model can learn. `Network` samples a
reply to such turns, and gives the loss of one for fine-tuning. A LoRA adapter is one safetensors
file, whose metadata holds its rank and scale.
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
from earthadapt.runtime.formats import require_known_format, unreadable_error
from earthadapt.sources.downloads import pinned_commit

CALL_FORMAT = 'Call: name {"argument": value}'
INSTRUCTION = f"To use a tool, end your reply with one line:\n{CALL_FORMAT}\nTools:"
CALL_PATTERN = re.compile(r"^[ \t]*Call:[ \t]*([\w.-]*)\s*", re.MULTILINE | re.IGNORECASE)
MAX_RESULT_LENGTH = 2000  # characters of a tool's output
MAX_ARGUMENT_DEPTH = 30
MIN_CLIPPED_LENGTH = 64  # characters; a turn this short is never clipped
CONTEXT = 4096  # tokens, by default
IMAGES = 4  # shown by default
DEFAULT_MAX_TOKENS = 512
FORMAT_VERSION = 1  # of adapters
_GENERATION_LOCK = Lock()  # torch's random generator is shared


class Turn(NamedTuple):
    """One turn of a conversation, as plain text with its images."""

    role: str  # user and assistant alternate, as some templates demand
    text: str
    images: tuple[str, ...] = ()  # data URLs


def to_turns(messages: Sequence[ChatMessage], tools: Sequence[ToolInfo]) -> list[Turn]:
    """Convert Inspect's messages into alternating turns. The first one also lists the tools."""
    listing = "\n".join([INSTRUCTION, *map(_signature, tools)])
    turns = [Turn("user", listing)] if tools else []
    for turn in map(to_turn, messages):
        if turns and turns[-1].role == turn.role:
            last = turns.pop()
            turn = Turn(turn.role, f"{last.text}\n\n{turn.text}", last.images + turn.images)
        turns.append(turn)
    return turns


def to_turn(message: ChatMessage) -> Turn:
    """Convert one message. A tool's output becomes a turn of the user."""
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
        return Turn("user", f"Result: {_clip(result, MAX_RESULT_LENGTH)}", images)
    return Turn("user", message.text, images)


def parse_reply(reply: str, call_id: str) -> ChatMessageAssistant:
    """Parse a reply up to its first call. What follows that is a result that the model made up."""
    if not (match := CALL_PATTERN.search(reply)):
        return ChatMessageAssistant(content=reply.strip())
    name = match[1] or "unnamed"
    try:
        arguments, _ = json.JSONDecoder(strict=False).raw_decode(reply, match.end())
        usable = isinstance(arguments, dict) and _depth(arguments) <= MAX_ARGUMENT_DEPTH
    except (ValueError, RecursionError):
        usable = False
    if usable:
        call = ToolCall(call_id, name, arguments)
        return ChatMessageAssistant(content=reply[: match.start()].strip(), tool_calls=[call])
    faulty = ToolCall(call_id, name, {}, parse_error=f"the call is not of the form {CALL_FORMAT}")
    return ChatMessageAssistant(content=reply.strip(), tool_calls=[faulty])


def _clip(text: str, length: int) -> str:
    half = max(1, length // 2)
    return text if len(text) <= length else f"{text[:half]} [...] {text[-half:]}"


def decode_image(url: str) -> Image.Image | None:
    """Decode the image in a data URL, or return None. Nothing is fetched or opened by name."""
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
    return f"{tool.name} {_type_text(schema)}: {purpose}"


def _type_text(schema: dict[str, Any]) -> str:
    """Write a JSON schema briefly, as in `{"aoi": [number]}`."""
    if "enum" in schema:
        return "|".join(map(json.dumps, schema["enum"]))
    if "anyOf" in schema:
        return "|".join(map(_type_text, schema["anyOf"]))
    if "properties" in schema:
        fields = (f'"{name}": {_type_text(field)}' for name, field in schema["properties"].items())
        return "{" + ", ".join(fields) + "}"
    if "items" in schema:
        return f"[{_type_text(schema['items'])}]"
    kind = schema.get("type", "any")
    return kind if isinstance(kind, str) else "|".join(kind)


class Reply(NamedTuple):
    """A sampled text, with the numbers of tokens that were read and written."""

    text: str
    prompt_tokens: int
    tokens: int


def _resolve_commit(name: str, revision: str) -> str:
    def resolve() -> str:
        # The hub's cache names the file's folder after its commit, so this also works offline.
        return Path(hf_hub_download(name, "config.json", revision=revision)).parent.name

    return pinned_commit(name, revision, resolve)


class Network:
    """A model that is shown at most `context` tokens of text, and the latest `images` images."""

    def __init__(
        self, name: str, revision: str | None, context: int = CONTEXT, images: int = IMAGES
    ) -> None:
        self.device = prepare_device()
        self._context, self._images = context, images
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        has_bf16 = self.device.type == "cuda" and torch.cuda.is_bf16_supported()
        dtype = torch.bfloat16 if has_bf16 else torch.float32
        try:
            commit = None if Path(name).is_dir() else _resolve_commit(name, revision or "main")
            origin: dict[str, Any] = {"revision": commit, "trust_remote_code": False}
            self._processor = AutoProcessor.from_pretrained(name, **origin)
            self.model: Any = AutoModelForImageTextToText.from_pretrained(
                name, use_safetensors=True, dtype=dtype, **origin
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
        special = [str(t) for t in self._tokenizer.added_tokens_decoder.values() if t.special]
        self._special = re.compile("|".join(map(re.escape, special)) or "$^")

    def count_tokens(self, text: str) -> int:
        return len(self._tokenizer(text, add_special_tokens=False)["input_ids"])

    @torch.no_grad()
    def reply(self, turns: Sequence[Turn], max_tokens: int, temperature: float, seed: int) -> Reply:
        """Sample the assistant's next turn. A temperature of 0 decodes greedily."""
        batch = self._encode(*self._prompt(self._fit_context(turns)))
        sampling = {"temperature": temperature} if temperature else {}
        torch.manual_seed(seed)
        tokens = self.model.generate(
            **batch, max_new_tokens=max_tokens, do_sample=bool(temperature), **sampling
        )[0]
        length = batch["input_ids"].shape[1]
        text = self._tokenizer.decode(tokens[length:], skip_special_tokens=True)
        return Reply(text, length, len(tokens) - length)

    def loss(self, turns: Sequence[Turn], answer: Turn) -> Tensor:
        """Return the mean cross-entropy of `answer`, after the prompt that `reply` would see."""
        fitted = self._fit_context(turns)
        prompt, pictures = self._prompt([*fitted, answer])
        length = self.count_tokens(prompt) - self.count_tokens(self._prompt(fitted)[0])
        batch = self._encode(prompt, pictures)
        logits = self.model(**batch, logits_to_keep=length + 1, use_cache=False).logits
        return cross_entropy(logits[0, -length - 1 : -1].float(), batch["input_ids"][0, -length:])

    def _fit_context(self, turns: Sequence[Turn]) -> list[Turn]:
        """Drop the earliest exchanges after the task, then clip long turns, until all fit."""
        turns = list(turns)
        sizes = [self.count_tokens(turn.text) for turn in turns]
        while sum(sizes) > self._context and len(turns) > 3:
            del turns[1:3], sizes[1:3]
        while sum(sizes) > self._context:
            longest = sizes.index(max(sizes))
            text = turns[longest].text
            if len(text) <= MIN_CLIPPED_LENGTH:
                break
            turns[longest] = turns[longest]._replace(text=_clip(text, len(text) * 3 // 4))
            sizes[longest] = self.count_tokens(turns[longest].text)
        return turns

    def _prompt(self, turns: Sequence[Turn]) -> tuple[str, list[Any]]:
        """Apply the chat template. Return its text, and the images that it refers to."""
        hidden = sum(len(turn.images) for turn in turns) - self._images  # the earliest ones
        messages, pictures = [], []
        for turn in turns:
            shown = list(filter(None, map(decode_image, turn.images[max(0, hidden) :])))
            hidden -= len(turn.images)
            # Break up special tokens, or a literal <image> would be taken for a missing picture.
            text = self._special.sub(lambda token: f"{token[0][0]} {token[0][1:]}", turn.text)
            parts = [*({"type": "image"} for _ in shown), {"type": "text", "text": text}]
            messages.append({"role": turn.role, "content": parts})
            pictures += shown
        open_ended = turns[-1].role == "user"
        prompt = self._processor.apply_chat_template(messages, add_generation_prompt=open_ended)
        return prompt, pictures

    def _encode(self, prompt: str, pictures: list[Any]) -> Any:
        batch = self._processor(
            text=[prompt],
            images=[pictures] if pictures else None,
            add_special_tokens=False,
            return_tensors="pt",
        )
        return batch.to(self.device, self.model.dtype)


def add_lora(model: Any, rank: int, alpha: float) -> Any:
    """Add LoRA to the language model's linear layers. The vision tower and head stay frozen."""
    language = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    layers = [n for n, m in model.named_modules() if isinstance(m, nn.Linear) and m in language]
    settings: dict[str, Any] = {"r": rank, "lora_alpha": alpha, "target_modules": layers}
    return get_peft_model(model, LoraConfig(**settings))


def write_adapter(path: Path, model: Any, notes: Mapping[str, Any]) -> None:
    """Write the LoRA weights of `model`, with their rank, their scale and `notes` as metadata."""
    settings = model.peft_config["default"]
    header = {"rank": settings.r, "alpha": settings.lora_alpha, **notes}
    tensors = get_peft_model_state_dict(model, save_embedding_layers=False)
    metadata = {"format_version": str(FORMAT_VERSION), "notes": json.dumps(header)}
    path.write_bytes(save({name: t.contiguous() for name, t in tensors.items()}, metadata))


def read_adapter_notes(path: Path) -> dict[str, Any]:
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        require_known_format(path, "adapter", int(metadata["format_version"]), FORMAT_VERSION)
        return json.loads(metadata["notes"])
    except (OSError, KeyError, ValueError, SafetensorError) as error:
        raise unreadable_error(path, "adapter", error) from error


def merge_adapter(model: Any, path: Path) -> Any:
    """Return the model with the adapter at `path` merged into its weights."""
    notes = read_adapter_notes(path)
    tensors = load_file(path)
    model = add_lora(model, notes["rank"], notes["alpha"])
    expected = get_peft_model_state_dict(model, save_embedding_layers=False)
    if {n: t.shape for n, t in expected.items()} != {n: t.shape for n, t in tensors.items()}:
        raise UserError(f"{path}: this adapter was trained on another model.")
    set_peft_model_state_dict(model, tensors)
    return model.merge_and_unload().eval()


class LocalModel(ModelAPI):
    """The provider. The arguments after `config` are an agent's `options` and its adapter."""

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
            self.network.model = merge_adapter(self.network.model, Path(adapter))

    async def generate(
        self,
        input: list[ChatMessage],
        tools: list[ToolInfo],
        tool_choice: ToolChoice,
        config: GenerateConfig,
    ) -> ModelOutput:
        offered = [] if tool_choice == "none" else tools
        max_tokens = config.max_tokens or DEFAULT_MAX_TOKENS
        seed = _turn_seed(config, len(input))

        def sample() -> Reply:
            with _GENERATION_LOCK:
                turns = to_turns(input, offered)
                return self.network.reply(turns, max_tokens, config.temperature or 0, seed)

        text, n_in, n_out = await to_thread.run_sync(sample)
        plain = ChatMessageAssistant(content=text.strip())
        message = parse_reply(text, f"call_{len(input)}") if offered else plain
        choice = ChatCompletionChoice(message=message, stop_reason="stop")
        if message.tool_calls or n_out == max_tokens:
            choice.stop_reason = "tool_calls" if message.tool_calls else "max_tokens"
        usage = ModelUsage(input_tokens=n_in, output_tokens=n_out, total_tokens=n_in + n_out)
        return ModelOutput(model=self.model_name, choices=[choice], usage=usage)

    async def count_text_tokens(self, text: str) -> int:
        return self.network.count_tokens(text)  # Inspect's own would download a vocabulary

    def tool_result_images(self) -> bool:
        return True


def _turn_seed(config: GenerateConfig, turn: int) -> int:
    """Derive a seed from the episode and the turn, so that the order of episodes has no effect."""
    state = sample_state()
    identity = (config.seed or 0, turn, state and (state.sample_id, state.epoch))
    return int.from_bytes(hashlib.sha256(repr(identity).encode()).digest()[:4])


@modelapi(name="vlm")
def vlm() -> type[ModelAPI]:
    return LocalModel
