"""How much is lost in the held-out region."""

from collections.abc import Mapping

import pandas as pd
from matplotlib.figure import Figure

from earthadapt.evaluation.runs import NO_ENCODER
from earthadapt.report.content import Content, summarise
from earthadapt.report.exhibits import exhibit
from earthadapt.report.figures.facets import by_task, encoder_keys, name_rows
from earthadapt.report.style import Plate, add_legend, dodge, key, look, mark_size, wrapped
from earthadapt.tiles.splits import GEOGRAPHIC_TEST


@exhibit(
    "random_vs_geographic",
    when=lambda settings: settings.hold_out or (settings.is_a_benchmark and not settings.shifts),
    title="Scores of every method",
)
def draw(content: Content) -> Plate:
    """Draw a row for each method."""
    scores, encoders = content.at_top_budget, content.encoders
    offsets = dict(zip(encoders, dodge(len(encoders), 0.8), strict=True))
    row_height = max(0.3, 0.2 + 0.05 * len(encoders))
    figure = _gaps(
        content, scores.assign(row=scores["method"].map(content.names.method)), offsets, row_height
    )
    return Plate(figure, _caption(content, "Every method"))


@exhibit(
    "gap",
    for_each=lambda settings: [(each,) for each in settings.swept_methods],
    title="Scores of every encoder",
)
def draw_encoders(content: Content, method: str) -> Plate:
    """Draw a row for each encoder."""
    scores = content.at_top_budget
    is_baseline = scores["encoder"] == NO_ENCODER
    named = content.names.within(scores)
    rows = scores.assign(row=named["encoder"].where(~is_baseline, named["method"]))
    figure = _gaps(content, rows[is_baseline | (rows["method"] == method)], {}, row_height=0.18)
    return Plate(figure, _caption(content, content.names.opening(method)))


def _gaps(
    content: Content, scores: pd.DataFrame, offsets: Mapping[str, float], row_height: float
) -> Figure:
    means = summarise(scores, ["task", "row", "encoder", "split"])
    rows = list(means["row"].unique())
    figure, axes = by_task(content, 1, 0.8 + row_height * len(rows), sharey=True)
    for panel, task in zip(axes[0], content.tasks, strict=True):
        here = means[means["task"] == task]
        for (row, encoder), pair in here.groupby(["row", "encoder"], sort=False):
            score = pair.set_index("split")["mean"]
            y = rows.index(row) + offsets.get(str(encoder), 0)
            style = look(str(encoder), content.settings.encoders) | mark_size(len(offsets))
            panel.plot(score, [y] * len(score), color=style["color"], alpha=0.5)
            for split in (each for each in content.splits if each in score):
                panel.plot(score[split], y, **style | _fill(split))
        panel.set(xlabel=content.metric_title(task))
        name_rows(panel, [wrapped(row) for row in rows])
    split_keys = [key(content.split_title(s), marker="o", **_fill(s)) for s in content.splits]
    add_legend(figure, split_keys + encoder_keys(content, list(offsets)), 4)
    return figure


def _fill(split: str) -> dict[str, str]:
    return {} if split == GEOGRAPHIC_TEST else {"markerfacecolor": "white"}


def _caption(content: Content, subject: str) -> str:
    has_gap = GEOGRAPHIC_TEST in content.splits
    gap = " The line between them is the generalisation gap." if has_gap else ""
    return (
        f"{subject} on {content.splits_in_words()}, with {content.budgets[-1]}% of the labels."
        f"{gap} Baselines are black. " + content.seeds_note("without error bars")
    )
