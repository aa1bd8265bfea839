"""The job that writes scores.csv and tests.csv."""

from collections.abc import Mapping, Sequence
from functools import partial

from earthadapt.evaluation.comparisons import compare, power_warnings
from earthadapt.evaluation.results import Results
from earthadapt.runtime.job import Job
from earthadapt.study.grid import Run
from earthadapt.study.locations import scores_file, tests_file
from earthadapt.study.schema import Bootstrap, Comparison


def write_scores(
    job: Job,
    study: str,
    runs: Sequence[Run],
    comparisons: Mapping[str, Comparison],
    bootstrap: Bootstrap,
) -> None:
    results = Results.read(runs, job.inputs)
    tests = compare(results, comparisons, bootstrap, partial(job.progress, unit="test"))
    tables = {scores_file(study): results.scores(), tests_file(study): tests}
    for destination, table in tables.items():
        table.to_csv(job.staged(destination), index=False, float_format="%.9g", lineterminator="\n")
    for sentence in power_warnings(tests):
        job.say(sentence)
