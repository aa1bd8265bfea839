"""The job that writes scores.csv, tests.csv, claims.csv, predictions.csv and robustness.csv."""

from collections.abc import Mapping, Sequence
from functools import partial

from earthadapt.evaluation.claims import judge_claims
from earthadapt.evaluation.comparisons import ResampledScores, compare, power_warnings
from earthadapt.evaluation.predictions import predictions_table
from earthadapt.evaluation.results import Results
from earthadapt.evaluation.robustness import robustness
from earthadapt.evaluation.runs import Run
from earthadapt.evaluation.settings import Bootstrap, Comparison, Gap, Roles
from earthadapt.runtime.job import Job
from earthadapt.runtime.locations import (
    claims_file,
    predictions_file,
    robustness_file,
    scores_file,
    tests_file,
)


def write_scores(
    job: Job,
    study: str,
    runs: Sequence[Run],
    comparisons: Mapping[str, Comparison],
    bootstrap: Bootstrap,
    gaps: Sequence[Gap],
    roles: Roles,
) -> None:
    results = Results.read(runs, job.inputs)
    resampled = ResampledScores(results, bootstrap)
    tests = compare(results, comparisons, resampled, partial(job.progress, unit="test"))
    tables = {scores_file(study): results.scores(), tests_file(study): tests}
    tables[claims_file(study)] = judge_claims(runs, results.test_sets, roles, resampled, bootstrap)
    if any(role.startswith("points ") for role in job.inputs):
        tables[predictions_file(study)] = predictions_table(results, job.inputs)
    else:
        predictions_file(study).unlink(missing_ok=True)
    if gaps:
        tables[robustness_file(study)] = robustness(tables[scores_file(study)], gaps)
    else:
        robustness_file(study).unlink(missing_ok=True)  # it would pass for this grid's
    for destination, table in tables.items():
        digits = "%.12g" if "lon" in table else "%.9g"
        table.to_csv(job.staged(destination), index=False, float_format=digits, lineterminator="\n")
    for sentence in power_warnings(tests):
        job.say(sentence)
