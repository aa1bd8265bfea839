"""What the figures and tables about shifts share."""

import pandas as pd

from earthadapt.report.content import Content
from earthadapt.study.registry import NO_ENCODER

SMALLEST_GAP = 0.01  # a share of less would be mostly noise


def of_encoders(content: Content) -> pd.DataFrame:
    """Without baselines, unless there is nothing else."""
    table = content.robustness
    own = table[table["encoder"] != NO_ENCODER]
    return own if len(own) else table


def mean_robustness(content: Content) -> pd.DataFrame:
    """In points, by method and encoder, best first: each kind of shift, and their `mean`."""
    table = of_encoders(content)
    by_kind = table.groupby(["method", "encoder", "shift"], sort=False)["effective_robustness"]
    means = 100 * by_kind.mean().unstack("shift")[table["shift"].unique()]
    means["mean"] = means.mean(axis=1)
    ordered = means.sort_values("mean", ascending=False, kind="stable")
    return pd.concat(ordered.loc[[method]] for method in table["method"].unique())


def recovery(content: Content) -> pd.DataFrame:
    """By shift, task and adapting method, over the encoders that have both runs."""
    table = content.robustness
    adapted = table.assign(start=table["method"].map(content.settings.starting_points))
    starts = table.rename(columns={"method": "start"})
    pairs = adapted.dropna(subset="start").merge(
        starts, on=["shift", "task", "encoder", "start"], suffixes=("_adapted", "")
    )
    pairs["gain"] = pairs["ood_adapted"] - pairs["ood"]
    groups = pairs.dropna(subset=["gap", "gain"]).groupby(["shift", "task", "method"], sort=False)
    means = groups[["gap", "gain"]].mean()
    share = 100 * means["gain"] / means["gap"].where(means["gap"] >= SMALLEST_GAP)
    return means.assign(share=share).reset_index()


def describe_robustness(content: Content) -> str:
    return (
        "Effective robustness in points: the score under a shift, minus what the line of that kind "
        "of shift and that method expects from the score in distribution. Mean over tasks, and "
        "then over kinds. Each fit's values sum to zero and change with the encoders in the study, "
        "so compare within a method only. " + content.seeds_note("without errors")
    )


def describe_recovery(content: Content) -> str:
    return (
        "The share of each gap that adaptation recovers: its gain under the shift, over the gap of "
        "the joint training that it starts from. Both are means over encoders. A gap below "
        f"{SMALLEST_GAP} has no share. " + content.seeds_note("without errors")
    )
