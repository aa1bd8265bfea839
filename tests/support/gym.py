"""What the tests of EO-Gym share."""

import csv
import json
from pathlib import Path

from earthadapt.agents.archives.archive import Archive, write_archive
from earthadapt.agents.archives.building import example_labels, example_rasters
from earthadapt.agents.gym.trajectories import Trajectory
from earthadapt.agents.gym.workspace import Site
from earthadapt.agents.study.archives import archive_artifact
from earthadapt.agents.study.gym_recipes import GymRecipes
from earthadapt.agents.study.schema import AgentStudy
from earthadapt.runtime.locations import SHIPPED_STUDIES

GOLD = SHIPPED_STUDIES / "agents_example" / "trajectories.jsonl"
TRAINING = GOLD.with_name("training.jsonl")
SCENE = "alpha_2020-06-15"
SOLVER = {"script": "earthadapt.agents.gym.example_script:solve"}


def site_of(folder, rasters=None, labels=None):
    """Return a `Site` of the rasters, or by default of the made-up valley."""
    content = (rasters, labels) if rasters else (example_rasters(), example_labels())
    write_archive(folder / "site.zip", "Made up.", *content)
    return Site(Archive.unpack(folder / "site.zip", folder / "site", with_labels=True))


def question(text="What is here?", answer="the secret", **more):
    messages = [{"role": "user", "content": text}]
    return Trajectory(**{"id": "q", "messages": messages, "gt_answer": answer, **more})


def write_questions(*questions):
    Path("questions.jsonl").write_text("".join(json.dumps(q.to_json()) + "\n" for q in questions))
    return "questions.jsonl"


def recipes_of(agents, fine_tuning=None, archives=None, **gym):
    study = AgentStudy(
        name="study",
        agents=agents,
        archives=archives or {"valley": {"made_up": True}},
        eogym={"trajectories": GOLD, "archive": "valley", "rollouts": 1, **gym},
        fine_tuning=fine_tuning or {},
    )
    artifacts = {name: archive_artifact(name, site) for name, site in study.archives.items()}
    return GymRecipes(study.eogym, study.fine_tuning, study.agents, artifacts)


def rows_of(name):
    return list(csv.DictReader(Path("results/study", name).read_text().splitlines()))
