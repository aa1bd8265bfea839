# The made-up example's EO-Gym questions, put to a small real model before and after LoRA.
# It downloads 0.5 GB of weights (Apache 2.0). See docs/eogym.md.
extends: agents_example
description: Made-up data, and a model too small to do well on it.

eogym: {calls: 4, rollouts: 1}

fine_tuning:
  taught:
    model: &model vlm/HuggingFaceTB/SmolVLM-256M-Instruct
    revision: &revision d039ab0d4b9311b617e8ffec1d06c8464364aeb3
    trajectories: agents_example/training.jsonl
    steps: 32
    batch_size: 1
    rate: 5.0e-4

agents:
  one_sensor: null
  cross_checking: null
  guessing: null
  smolvlm: &smolvlm
    {model: *model, options: {revision: *revision}, generate: {max_tokens: 80}, benchmarks: eogym}
  smolvlm_taught: {<<: *smolvlm, adapter: taught}
