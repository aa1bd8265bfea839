"""Two benchmarks of agents on Earth-observation imagery: EarthRecord (`record`) and EO-Gym (`gym`).

`study` plans the jobs, `archives` builds the imagery, `models` runs the agents through Inspect AI,
and `report` presents the scores. Other packages load this one by name, only for a study of agents.
"""
