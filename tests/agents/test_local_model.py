"""The vlm/ provider and LoRA, on a tiny model with random weights."""

import asyncio
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from inspect_ai.model import ChatMessageTool, ChatMessageUser, ContentImage, GenerateConfig
from inspect_ai.tool import ToolInfo
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from earthadapt.agents.gym import fine_tuning
from earthadapt.agents.gym.environment import schema_of
from earthadapt.agents.gym.trajectories import read_gold, read_trajectories
from earthadapt.agents.gym.workspace import data_url
from earthadapt.agents.models.local import (
    Network,
    Reply,
    Turn,
    decode_image,
    merge_adapter,
    parse_reply,
    read_adapter_notes,
    to_turn,
    to_turns,
)
from earthadapt.agents.models.rollout import open_model
from earthadapt.agents.study.agent import Agent
from earthadapt.agents.study.gym_settings import Rules
from earthadapt.runtime.errors import UserError
from tests.support.gym import TRAINING, question, recipes_of, site_of, write_questions
from tests.support.project import FIRST_FORMATS
from tests.support.tiny import build

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}<end>{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)
PICTURE = data_url(np.full((8, 8, 3), 200, np.uint8))
CALCULATOR = ToolInfo.model_validate(schema_of("basic_calculator"))
TAUGHT = next(gold for gold in read_gold(TRAINING).values() if len(gold.steps) == 2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Of SmolVLM's architecture, with a token for each byte."""
    path = tmp_path_factory.mktemp("model")
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytewise = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=bytewise, eos_token="<end>", pad_token="<pad>"
    )
    side = {"longest_edge": 16}
    images = transformers.Idefics3ImageProcessor(size=side, max_image_size=side)
    processor = transformers.Idefics3Processor(images, tokenizer, 1, TEMPLATE)
    small = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    ends = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    text = {"model_type": "llama", "vocab_size": len(tokenizer), "initializer_range": 0.2, **ends}
    config = transformers.Idefics3Config(
        vision_config={**small, "num_hidden_layers": 1, "image_size": 16, "patch_size": 8},
        text_config={**small, "num_hidden_layers": 1, **text},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
    )
    torch.manual_seed(0)
    transformers.Idefics3ForConditionalGeneration(config).save_pretrained(path)
    processor.save_pretrained(path)
    return path


def test_a_call_is_read_as_it_is_written():
    text = 'Let me add.\nCall: basic_calculator {"expression": "1 + 1"}'
    message = parse_reply(f"{text}\nResult: 3", "id")
    assert message.tool_calls[0].arguments == {"expression": "1 + 1"}
    answered = ChatMessageTool(content="2", tool_call_id="id")
    turns = to_turns([ChatMessageUser(content="Add."), message, answered], [CALCULATOR])
    assert 'basic_calculator {"expression": string}: Work out' in turns[0].text
    assert turns[1:] == [Turn("assistant", text), Turn("user", "Result: 2")]
    assert not parse_reply("Final Answer: call: me", "id").tool_calls
    for faulty in ("Call:", "Call: add(1)", 'Call: add {"a": ', "Call: add " + "[" * 9999):
        message = parse_reply(faulty, "id")
        assert message.tool_calls[0].parse_error
        assert to_turn(message).text == faulty.strip()


def test_an_image_is_never_opened_by_name(tmp_path):
    decode_image(PICTURE).save(tmp_path / "image.png")
    assert decode_image(str(tmp_path / "image.png")) is None


def test_the_provider_is_seeded_and_keeps_to_its_settings(folder):
    model = open_model(Agent(model=f"vlm/{folder}"), max_tokens=6, temperature=1)
    asked = [
        ChatMessageUser(content=[ContentImage(image=PICTURE)]),
        ChatMessageUser(content="<image>"),
    ]

    def output(**config):
        return asyncio.run(model.generate(asked, [CALCULATOR], config=GenerateConfig(**config)))

    first = output(seed=1)
    assert (first.usage.output_tokens, first.stop_reason) == (6, "max_tokens")
    assert first.completion == output(seed=1).completion != output(seed=2).completion
    assert len({output(seed=seed, temperature=0).completion for seed in (1, 2)}) == 1


def test_a_long_history_keeps_its_task_and_its_end(folder):
    network = Network(str(folder), None, context=100, images=1)
    task, last = Turn("user", "Task", (PICTURE,)), Turn("user", "x" * 80, (PICTURE,))
    middle = [Turn("assistant", "a"), Turn("user", "b" * 90, (PICTURE,))] * 5
    short = [task._replace(images=()), Turn("assistant", "c"), last]
    assert network.reply([task, *middle, *short[1:]], 5, 0, 0) == network.reply(short, 5, 0, 0)
    assert network.reply([Turn("user", "x" * 5000)], 1, 0, 0).prompt_tokens < 130


def test_weights_that_are_not_safetensors_are_refused(folder, tmp_path):
    for file in folder.iterdir():
        name = "pytorch_model.bin" if file.suffix == ".safetensors" else file.name
        (tmp_path / name).write_bytes(file.read_bytes())
    with pytest.raises(UserError, match="safetensors"):
        open_model(Agent(model=f"vlm/{tmp_path}"))


def test_the_loss_is_of_the_assistants_tokens_alone(folder):
    network = Network(str(folder), None)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer("user:Why?<end>assistant:So.<end>", return_tensors="pt").input_ids
    labels = tokens.clone()
    labels[:, :-4] = -100
    expected = network.model(input_ids=tokens, labels=labels).loss
    loss = network.loss([Turn("user", "Why?")], Turn("assistant", "So."))
    assert loss.item() == pytest.approx(expected.item())


def tuned_recipes(folder, **gym):
    Path("taught.jsonl").write_text(TAUGHT.model_dump_json(exclude_unset=True))
    model = {"model": f"vlm/{folder}"}
    lora = {**model, "trajectories": "taught.jsonl", "steps": 4, "batch_size": 2, "rate": 0.01}
    agents = {"tuned": {**model, "adapter": "lora", "generate": {"max_tokens": 4}}}
    gym = {"trajectories": write_questions(question(tools=["basic_calculator"])), **gym}
    return recipes_of(agents, {"lora": lora}, **gym)


def test_an_adapter_of_the_first_format_changes_its_model(folder):
    network = Network(str(folder), None)
    before = network.model.get_decoder().layers[0].mlp.up_proj.weight.clone()
    model = merge_adapter(network.model, FIRST_FORMATS / "adapter.safetensors")
    assert not torch.equal(model.get_decoder().layers[0].mlp.up_proj.weight, before)


@pytest.mark.slow
def test_an_adapter_and_its_answers_stay_the_same_under_one_revision(folder, tiny, recording):
    recipes = tuned_recipes(folder, temperature=0)
    recording.check_artifacts("local_model", recipes.episodes("tuned")["played"])


@pytest.mark.slow
def test_lora_lowers_the_loss_resumes_exactly_and_rolls_out(folder, tiny, monkeypatch):
    recipes = tuned_recipes(folder, rollouts=2, temperature=1)
    artifact = recipes.adapter("tuned")["adapter"]
    weights, notes = load_file(build(artifact)), read_adapter_notes(artifact.path)
    assert notes["loss_after"] < notes["loss_before"] - 0.1
    assert len(weights) == 2 * 7
    assert all("text_model" in name for name in weights)
    network = Network(str(folder), None)
    network.model = merge_adapter(network.model, artifact.path)
    examples = fine_tuning.make_examples(TAUGHT, site_of(tiny), Rules())
    losses = [network.loss(*example).item() for example in examples]
    assert np.mean(losses) == pytest.approx(notes["loss_after"], rel=0.01)

    def interrupt(job, done, *_):
        if done == 3:
            raise KeyboardInterrupt

    artifact.path.unlink()
    monkeypatch.setattr(fine_tuning, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(fine_tuning.Job, "progress", interrupt)
    with pytest.raises(KeyboardInterrupt):
        build(artifact)
    resumed = load_file(build(artifact))  # which would be interrupted too, if it began again
    assert all(torch.equal(weights[name], resumed[name]) for name in weights)

    build(recipes.scores("study", ["tuned"]))
    rollouts = read_trajectories(Path("results/study/eogym_trajectories.jsonl")).values()
    assert len({rollout.reply for rollout in rollouts}) == 2


@pytest.mark.slow
def test_a_rollout_shows_the_turns_that_training_does_and_survives_a_bad_call(
    folder, tiny, monkeypatch
):
    examples = [*fine_tuning.make_examples(TAUGHT, site_of(tiny), Rules())]
    replies = [*(answer.text for _, answer in examples[:-1]), "Call: oops(", "Final Answer: 1"]
    prompts = []

    def reply(network, turns, *_):
        prompts.append(turns)
        return Reply(replies[len(prompts) - 1], 1, 1)

    monkeypatch.setattr(Network, "reply", reply)
    recipes = recipes_of(
        {"plain": {"model": f"vlm/{folder}"}}, trajectories=write_questions(TAUGHT)
    )
    build(recipes.episodes("plain")["played"])
    assert prompts[:-1] == [turns for turns, _ in examples]
    assert prompts[1][-1].images
    assert prompts[-1][-1].text.startswith('Result: {"error"')
