"""What a study found, in sentences: the opening of its page, and summary.txt.

A task from the user's file gets an `Answer`. A benchmark's tasks get an `_Overview` together: how
far the score falls, what adaptation gains, and which method is best. The limits come last.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import isnan
from operator import attrgetter
from typing import NamedTuple

from earthadapt.evaluation.bootstrap import Estimate
from earthadapt.evaluation.settings import NO_ENCODER, Run
from earthadapt.report.answer import Answer
from earthadapt.report.content import Content
from earthadapt.report.few_shot import few_shot_sentences
from earthadapt.report.items import format_number, format_signed
from earthadapt.report.names import METHOD_NAMES, Line, join_words

METRICS_IN_WORDS = {
    "r2": "the share of variance explained (R²)",
    "map": "mean average precision",
    "accuracy": "accuracy",
    "miou": "mean intersection over union",
}
MAIN_ADAPTATIONS = ("ttt", "ttt_geo", "ttt_smooth", "tent", "assimilate")
MAX_ADAPTATIONS = 6
MAX_SHIFTS = 3


class Finding(NamedTuple):
    """A paragraph about one task from the user's file, or about several of a benchmark's."""

    title: str  # its tasks; empty if they are all of the study's
    sentences: list[str]
    own_task: str = ""  # the task from the user's file that it answers


def compute_findings(content: Content) -> list[Finding]:
    """Return the answer for each of the user's own tasks, overviews of the others, and limits."""
    names, own_tasks = content.names, content.settings.own_tasks
    findings = [Finding(names.task(t), Answer(content, t).sentences(), t) for t in own_tasks]
    for tasks in group_tasks(content, [task for task in content.tasks if task not in own_tasks]):
        title = "" if tasks == content.tasks else names.tasks(tasks)
        splits = content.home_split(tasks[0]), content.target_split(tasks[0])
        findings.append(Finding(title, _Overview(content, tasks, *splits).sentences()))
    for task in content.tasks:
        if sentences := few_shot_sentences(content, task):
            subject = f" of {names.task(task)}" if len(content.tasks) > 1 else ""
            findings.append(Finding(f"With a few local labels{subject}", sentences))
    limits = list(filter(None, _describe_limits(content)))
    return [*findings, Finding("Limits", limits)] if limits else findings


def group_tasks(content: Content, tasks: Iterable[str]) -> list[list[str]]:
    """Group the tasks that have one metric and the same test splits. One with regions is alone."""
    groups: dict[tuple, list[str]] = {}
    for task in tasks:
        shared = content.metrics[task], content.home_split(task), content.target_split(task)
        groups.setdefault((task,) if task in content.results.regions else shared, []).append(task)
    return list(groups.values())


def _describe_limits(content: Content) -> Iterator[str]:
    settings, seeds = content.settings, content.seed_counts
    if seeds.min() == 1:
        scope = "The study has" if seeds.max() == 1 else "Some methods have"
        yield f"{scope} one seed, so another may give other scores, intervals and verdicts."
    by_region = [case for task in content.results.regions for case in content.region_tests(task)]
    yield content.describe_absent_intervals([*content.test_sets, *by_region])
    if content.encoders and settings.of_kind("trees", "forest", "ridge", "assimilate"):
        yield f"{content.describe_fitting()} The table of label counts has the numbers."
    if settings.of_kind("assimilate") and not settings.of_kind("ridge"):
        yield (
            "Assimilation reads layers that the encoder does not, and the study lacks its control, "
            "the method ridge. So its gain may come from those layers alone."
        )
    yield from settings.left_out


def format_findings(findings: Iterable[Finding], missing_runs: int = 0) -> str:
    """Return plain text with one sentence on each line, and an empty line between findings."""
    paragraphs = [
        "\n".join([f"{title}:", *sentences] if title else sentences)
        for title, sentences, _ in findings
    ]
    if missing_runs:
        paragraphs.append(f"The study is incomplete: it lacks {_plural(missing_runs, 'run')}.")
    return "\n\n".join(paragraphs) + "\n"


@dataclass(frozen=True)
class _Overview:
    """The sentences on tasks that have the same metric and test splits.

    `home` is the split in the training regions. `target` is the held-out region, or else `home`.
    """

    content: Content
    tasks: list[str]
    home: str
    target: str

    def sentences(self) -> list[str]:
        if not self.lines:
            return [f"No run has a score {self.content.names.on_split(self.target)}."]
        sentences = []
        for reference in self.references:
            sentences.append(self._describe_fall(reference))
            sentences += map(self._describe_gain, self._adaptations(reference.encoder))
        sentences += [self._describe_best(), self._describe_baselines(), *self._describe_shifts()]
        sentences.append(self._describe_score())
        if unscored := [task for task in self.tasks if task not in self.scored_tasks]:
            sentences.append(f"Left out for want of a score: {self.content.names.tasks(unscored)}.")
        return [sentence for sentence in sentences if sentence]

    @cached_property
    def lines(self) -> dict[Line, list[Run]]:
        return self.content.lines(self.tasks, self.home, self.target)

    @cached_property
    def scored_tasks(self) -> set[str]:
        return {run.task for runs in self.lines.values() for run in runs}

    @cached_property
    def references(self) -> list[Line]:
        """For each group of encoders, the line whose fall is described: where adaptation starts."""
        settings = self.content.settings
        methods = [*settings.starting_points.values(), "jt", "ft", *settings.trained, "trees"]
        methods += [line.method for line in self.lines]
        groups = [line.encoder for line in self.lines if line.encoder != NO_ENCODER] or [NO_ENCODER]
        return [
            next(Line(method, group) for method in methods if (method, group) in self.lines)
            for group in dict.fromkeys(groups)
        ]

    @cached_property
    def ranking(self) -> list[Line]:
        """The lines that have every task, best first."""
        lines = self.lines.items()
        complete = [line for line, runs in lines if {r.task for r in runs} == self.scored_tasks]
        return sorted(complete, key=self._score, reverse=True)

    def _adaptations(self, encoder: str) -> list[Line]:
        """Return a group's main adaptation methods and the user's own, or else any others."""
        paired = [line for line in self.lines if line.encoder == encoder and self._pairs(line)]
        minor = METHOD_NAMES.keys() - MAIN_ADAPTATIONS
        return ([line for line in paired if line.method not in minor] or paired)[:MAX_ADAPTATIONS]

    def _pairs(self, line: Line) -> list[tuple[Run, Run]]:
        return self.content.adapted_pairs(self.lines[line])

    def _describe_fall(self, line: Line) -> str:
        content, names, runs = self.content, self.content.names, self.lines[line]
        home, target = (round(content.mean_score(runs, s), 2) for s in (self.home, self.target))
        scope = self._scope_if_unusual(runs)
        note = f" ({scope})" if scope else ""
        opening = f"With {names.line(line, True)}{note}, the score"
        at_home = f"{format_number(home, 2)} {names.on_split(self.home)}"
        if self.home == self.target:
            return f"{opening} is {at_home}."
        at_target = f"{format_number(target, 2)} {names.on_split(self.target)}"
        at_target += ", where it was not trained"
        if home == target:
            return f"{opening} is {at_home}, and also {at_target}."
        return f"{opening} {'falls' if target < home else 'rises'} from {at_home} to {at_target}."

    def _describe_gain(self, line: Line) -> str:
        content, names, pairs = self.content, self.content.names, self._pairs(line)
        gain = content.resampled.gain(pairs, self.target)
        if round(gain.value, 3) == 0:
            change = "scores the same as"
        elif gain.value > 0:
            change = f"gains {format_number(gain.value)} over"
        else:
            change = f"loses {format_number(-gain.value)} against"
        start = names.line(line._replace(method=pairs[0][1].method), True)
        sentence = f"{names.capitalised_phrase(line.method)} {change} {start}"
        scope = self._scope_if_unusual([run for run, _ in pairs])
        sentences = [f"{sentence} {names.on_split(self.target)}{_qualify(gain, scope)}."]
        if self.home != self.target:
            at_home = format_signed(content.resampled.gain(pairs, self.home).value)
            sentences.append(f"The change {names.on_split(self.home)} is {at_home}.")
        if self.tasks[0] in content.results.regions:
            sentences += self._describe_regions(pairs)
        if content.settings.kinds[line.method] == "assimilate":
            sentences += [
                f"It scores {format_number(self._score(line), 2)} {names.on_split(self.target)}, "
                f"beside its control with no network, {self._name_with_score(control)}."
                for control in self.lines
                if content.settings.kinds[control.method] == "ridge"
            ]
        return " ".join(sentences)

    def _describe_regions(self, pairs: list[tuple[Run, Run]]) -> Iterator[str]:
        content, task = self.content, self.tasks[0]
        split, regions = content.region_split(task), content.results.regions[task]
        gains = [content.resampled.gain(pairs, split, name).value for name in regions]
        if defined := [gain for gain in gains if not isnan(gain)]:
            yield (
                "With each region held out in turn, the change runs from "
                f"{format_signed(min(defined))} to {format_signed(max(defined))}, and is a gain in "
                f"{sum(round(gain, 3) > 0 for gain in defined)} of {len(defined)}."
            )
        others = [name for name in regions if not content.is_development(task, (name,))]
        if 0 < len(others) < len(regions):
            gain = content.resampled.gain(pairs, split, *others)
            change = f"{format_signed(gain.value)}{_qualify(gain)}"
            yield f"Outside the development regions, it is {change}."

    def _describe_best(self) -> str:
        if len(self.ranking) < 2:
            return ""
        best, second = self.ranking[:2]
        among = "" if len(self.ranking) == len(self.lines) else ", of those with every task,"
        is_level = round(self._score(best), 2) == round(self._score(second), 2)
        rivals = product(self.lines[best], self.lines[second])
        pairs = [(a, b) for a, b in rivals if (a.task, a.seed) == (b.task, b.seed)]
        may_be_chance = self.content.resampled.gain(pairs, self.target).low <= 0 and not is_level
        sentence = (
            f"The best method {self.content.names.on_split(self.target)}{among} is "
            f"{self._name_with_score(best)}, {'level with' if is_level else 'followed by'} "
            f"{self._name_with_score(second)}."
        )
        return f"{sentence} That order may be chance." if may_be_chance else sentence

    def _describe_baselines(self) -> str:
        """Give the scores of the baselines that are not the reference or among the best two."""
        mentioned = [*self.references, *(self.ranking[:2] if len(self.ranking) > 1 else [])]
        baselines = [line for line in self.lines if line.encoder == NO_ENCODER]
        rest = sorted((b for b in baselines if b not in mentioned), key=self._score, reverse=True)
        if not rest:
            return ""
        other = "other " if len(rest) < len(baselines) else ""
        subject = "baselines there are" if len(rest) > 1 else "baseline there is"
        return f"The {other}{subject} {join_words(list(map(self._name_with_score, rest)))}."

    def _describe_shifts(self) -> list[str]:
        """Describe the named shifts under which the first reference's score falls most."""
        content, names, reference = self.content, self.content.names, self.references[0]
        changes = []
        for shift in content.settings.shifts:
            if not (runs := content.lines(self.tasks, self.home, shift).get(reference)):
                continue
            home, shifted = content.mean_score(runs, self.home), content.mean_score(runs, shift)
            tasks = dict.fromkeys(run.task for run in runs)
            has_every_task = len(tasks) == len(self.scored_tasks)
            note = self._scope_if_unusual(runs) if has_every_task else f"on {names.tasks(tasks)}"
            sentence = (
                f"The score of {names.line(reference, True)} goes from "
                f"{format_number(home, 2)} to {format_number(shifted, 2)} {names.on_split(shift)}"
            )
            changes.append((shifted - home, f"{sentence} ({note})." if note else f"{sentence}."))
        sentences = [sentence for _, sentence in sorted(changes)[:MAX_SHIFTS]]
        closing = f"None of the {len(changes)} named shifts costs more than these."
        return [*sentences, closing] if len(changes) > MAX_SHIFTS else sentences

    def _describe_score(self) -> str:
        metric = METRICS_IN_WORDS[self.content.metrics[self.tasks[0]]]
        scope = _describe_scope(self.lines[self.references[0]])
        sentence = f"It is a mean over {scope}, with {describe_budget(self.content)}."
        if len(self.references) > 1:
            group = self.content.names.group(self.references[0].encoder)
            sentence += f" A method whose encoder is not named uses {group}."
        return f"The score is {metric}, and 1 is perfect. {sentence}"

    def _score(self, line: Line) -> float:
        return self.content.mean_score(self.lines[line], self.target)

    def _name_with_score(self, line: Line) -> str:
        details = format_number(self._score(line), 2), self._scope_if_unusual(self.lines[line])
        return f"{self.content.names.line(line, True)} ({', '.join(filter(None, details))})"

    def _scope_if_unusual(self, runs: Sequence[Run]) -> str:
        """Say what a mean of `runs` is over, unless they match those of the first reference."""
        usual = self.lines[self.references[0]]
        same_group = runs[0].encoder in {run.encoder for run in usual}
        cell = attrgetter("task", "seed", "encoder") if same_group else attrgetter("task", "seed")
        if set(map(cell, runs)) == set(map(cell, usual)):
            return ""
        scope, seeds = _describe_scope(runs), {run.seed for run in runs}
        if set(map(cell, runs)) == {cell(run) for run in usual if run.seed in seeds}:
            return _plural(len(seeds), "seed")
        return f"over {scope}" if scope != _describe_scope(usual) else "over other runs"


def _qualify(gain: Estimate, scope: str = "") -> str:
    """Return the words that follow a gain: its interval, its scope, and if it may be chance."""
    interval = f"95% interval {format_signed(gain.low)} to {format_signed(gain.high)}"
    notes = "; ".join(filter(None, ["no interval" if isnan(gain.low) else interval, scope]))
    may_be_chance = gain.low <= 0 <= gain.high and round(gain.value, 3) != 0
    return f" ({notes}), which may be chance" if may_be_chance else f" ({notes})"


def _describe_scope(runs: Sequence[Run]) -> str:
    """Say what a mean is over, such as "4 tasks, 2 encoders and 1 seed"."""
    counts = {
        "task": len({run.task for run in runs}),
        "encoder": len({run.encoder for run in runs} - {NO_ENCODER}),
        "seed": len({run.seed for run in runs}),
    }
    words = join_words([_plural(count, noun) for noun, count in counts.items() if count])
    is_full_grid = len(runs) == counts["task"] * max(1, counts["encoder"]) * counts["seed"]
    return words if is_full_grid else f"{_plural(len(runs), 'run')} on {words}"


def describe_budget(content: Content) -> str:
    budget = content.budgets[-1]
    return "all labels" if budget == 100 else f"{budget}% of the labels"


def _plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
