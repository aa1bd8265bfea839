"""A vision-language model of transformers. Playing and fine-tuning share its prompts."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from huggingface_hub import hf_hub_download
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import AutoModelForImageTextToText, AutoProcessor

from earthadapt.agents.models.local_protocol import Turn, clipped, picture_of
from earthadapt.models.device import prepare_device
from earthadapt.runtime.errors import UserError
from earthadapt.sources.downloads import pinned_commit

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
