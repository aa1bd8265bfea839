"""Played episodes, as trajectories beside their gold ones."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from earthadapt.agents.episodes import read_episodes
from earthadapt.agents.gym.trajectories import Trajectory


class Played(NamedTuple):
    gold: Trajectory
    rollout: int
    trajectory: Trajectory


def read_played(path: Path, gold: Iterable[Trajectory]) -> list[Played]:
    by_id, played = {each.id: each for each in gold}, []
    for episode in read_episodes(path):
        question = by_id[episode["id"]]
        own = Trajectory.model_validate(question.to_json() | {"messages": episode["messages"]})
        played.append(Played(question, episode["rollout"], own))
    return played
