"""The job that has a model judge the answers. Another judge replays no episode."""

import re

from inspect_ai.dataset import Sample
from inspect_ai.solver import Generate, Solver, TaskState, solver

from earthadapt.agents.episodes import Episode
from earthadapt.agents.gym.answers import final_answer, matches
from earthadapt.agents.gym.played import read_played
from earthadapt.agents.gym.trajectories import read_trajectories
from earthadapt.agents.models.playing import play
from earthadapt.agents.study.agent import Agent
from earthadapt.runtime.job import Job

PROMPT = """\
Does the candidate mean the same as the reference? Reply with yes or no alone.
Question: {question}
Reference: {reference}
Candidate: {candidate}"""
YES = re.compile(r"\W*yes\b", re.IGNORECASE)


def judge_answers(job: Job, agent: Agent) -> None:
    gold, samples = read_trajectories(job.inputs["trajectories"]).values(), []
    for question, rollout, played in read_played(job.inputs["played"], gold):
        answer, wanted = final_answer(played.reply), question.gt_answer
        prompt = PROMPT.format(question=question.question, reference=wanted, candidate=answer)
        plain = True if matches(answer, wanted) else None if answer else False
        notes = {"id": question.id, "rollout": rollout, "right": plain}
        samples.append(Sample(prompt, id=f"{question.id}/{rollout}", metadata=notes))
    play(job, agent, samples, _verdict, {"temperature": 0}, solver=_asking_if_in_doubt())


@solver
def _asking_if_in_doubt() -> Solver:
    async def solve(state: TaskState, generate: Generate) -> TaskState:
        return await generate(state) if state.metadata["right"] is None else state

    return solve


def _verdict(state: TaskState) -> Episode:
    if state.metadata["right"] is not None:
        return dict(state.metadata)
    said = state.output.completion
    return {**state.metadata, "right": bool(YES.match(said)), "said": said}
