# Both agent benchmarks on a made-up site, played by scripts. It needs no model. See docs/agents.md.
description: >-
  Made-up data and scripted agents, which show how the controls work. In the valley, the western
  third greens, the middle one stays as it is, and the eastern one is cleared in 2021.

archives:
  valley:
    made_up: true
    readme: A made-up valley of 24 x 24 pixels, seen by two optical sensors and a radar.

views:
  alpha_drifts: {of: valley, sensor: alpha, dates: [2018, 2023], rescale: {nir: 0.6}, pushes: -1}
  fewer_scenes: {of: valley, placebo: 0.05}

earthrecord:
  questions: agents_example/questions.jsonl
  references: agents_example/references.jsonl

eogym:
  trajectories: agents_example/trajectories.jsonl
  archive: valley

agents:
  one_sensor:
    script: earthadapt.agents.record.example_scripts:one_sensor
    description: It trusts the sensor alpha.
    benchmarks: earthrecord
  cross_checking:
    script: earthadapt.agents.record.example_scripts:cross_checking
    description: Where the sensors part, it trusts the one that does not jump.
    benchmarks: earthrecord
  guessing:
    script: earthadapt.agents.record.example_scripts:closed_book
    description: It never opens the record, and says that nothing changed.
    benchmarks: earthrecord
  tool_user:
    script: earthadapt.agents.gym.example_script:solve
    description: It knows seven kinds of question, and solves them with the tools.
    benchmarks: eogym
