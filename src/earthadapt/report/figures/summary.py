"""The main result in one picture: a few methods, at home and in the held-out region."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from earthadapt.report.content import Content
from earthadapt.report.exhibits import exhibit
from earthadapt.report.means import (
    extent,
    labels_in_words,
    mean_score,
    metrics_in_words,
    shared_runs,
    side_by_side,
)
from earthadapt.report.settings import ReportSettings
from earthadapt.report.style import INK, SPLIT_COLOURS, Plate, panels, wrapped
from earthadapt.report.tables.base import number
from earthadapt.tiles.splits import GEOGRAPHIC_TEST, RANDOM_TEST

UNADAPTED = "jt"
TEST_TIME_TRAINING = (
    "Test-time training",
    "the published method: the network\nadapts to the unlabelled test tiles",
)
ROWS = {
    UNADAPTED: ("No adaptation", "the neural network as it was trained"),
    "ttt": TEST_TIME_TRAINING,
    "ttt_geo": TEST_TIME_TRAINING,
    "assimilate": (
        "Assimilation (ours)",
        "corrects the network's predictions\nwith the other data layers",
    ),
    "trees": ("Boosted trees", "no network; they read all\ndata layers as inputs"),
}
COLOURS = "#B9C0C9", SPLIT_COLOURS[GEOGRAPHIC_TEST]
SOFT_INK = "#555555"
BAR = 0.34  # of a row's height
FOOTNOTE_WIDTH = 115  # letters


def _tasks_with_a_gap(settings: ReportSettings) -> list[str]:
    """Return the tasks with a held-out region, if any of them has a run to adapt."""
    tasks = [gap.task for gap in settings.gaps if gap.outside == GEOGRAPHIC_TEST]
    is_trained = any(run.method == UNADAPTED and run.task in tasks for run in settings.runs)
    return tasks if is_trained else []


@exhibit("summary", when=_tasks_with_a_gap, title="The main result")
def draw(content: Content) -> Plate:
    names = content.names
    held_out = _tasks_with_a_gap(content.settings)
    home = content.home_split(held_out[0])
    runs = side_by_side(content, held_out, (home, GEOGRAPHIC_TEST))
    # Of the paper's two ways of batching, show the one with more runs.
    counts = runs["method"].value_counts()
    papers = max(("ttt_geo", "ttt"), key=lambda method: counts.get(method, 0))
    shown = shared_runs(runs, (UNADAPTED, papers, "assimilate", "trees"))
    methods = list(shown["method"].unique())
    figure, ((panel,),) = panels(1, 1, 1.2 + 0.6 * len(methods))
    if not methods:
        panel.set_axis_off()
        panel.text(0.5, 0.5, "No run has a score on both test sets.", ha="center", va="center")
        return Plate(figure, f"No run of {names.phrase(UNADAPTED)} has a score on both test sets.")

    _draw_bars(panel, shown, methods)
    for row, method in enumerate(methods):
        title, gloss = ROWS[method] if names.is_built_in(method) else (names.method(method), "")
        _label_row(panel, row, title, gloss)
    at_home = "Random test tiles" if home == RANDOM_TEST else "Cross-validation"
    labels = f"{at_home} in the training regions", f"{names.region}, held out from training"
    keys = [Patch(color=c, label=wrapped(t, 42)) for c, t in zip(COLOURS, labels, strict=True)]
    figure.legend(handles=keys, loc="outside upper center", ncols=2, frameon=False, fontsize=9.5)
    score = f"The score is {metrics_in_words(content, shown['task'].unique())}, and 1 is perfect."
    scope = f"Mean over {extent(shown)}, with {labels_in_words(content)}."
    plainly = scope.replace(" encoder", " network").replace(" seed", " random seed")
    footnote = f"{wrapped(score, FOOTNOTE_WIDTH)}\n{plainly}"
    figure.supxlabel(footnote, fontsize=7.5, color=SOFT_INK)
    panel.set_title(" Score (higher is better)", loc="left", fontsize=9, fontweight="normal")

    sentences = [
        f"Scores {names.place(home)} and {names.place(GEOGRAPHIC_TEST)}. {score} {scope}",
        f"No adaptation is {names.phrase(UNADAPTED)}." if names.is_built_in(UNADAPTED) else "",
        f"The paper's method is shown as {names.phrase(papers)}." if papers in methods else "",
    ]
    if len(shown) < runs["method"].isin(methods).sum():
        sentences.append(
            "Some of these methods have more runs. Only the tasks, encoders and seeds that all of "
            "them share are counted."
        )
    return Plate(figure, " ".join(filter(None, sentences)))


def _draw_bars(panel: Axes, runs: pd.DataFrame, methods: list[str]) -> None:
    ends = [0.0]
    for place, colour in enumerate(COLOURS):
        scores = [mean_score(runs[runs["method"] == method], place) for method in methods]
        rows = [row + (place - 0.5) * BAR for row in range(len(methods))]
        panel.barh(rows, scores, 0.94 * BAR, color=colour, linewidth=0)
        for row, score in zip(rows, scores, strict=True):
            panel.annotate(
                number(score, 2),
                (max(score, 0), row),
                (4, 0),
                textcoords="offset points",
                va="center_baseline",
                fontsize=10,
                fontweight="bold" if place else "normal",
                color=colour if place else SOFT_INK,
            )
        ends += scores
    span = max(ends) - min(ends) or 1
    panel.set(xlim=(min(ends), max(ends) + 0.15 * span), ylim=(len(methods) - 0.5, -0.5))
    panel.set(xticks=[], yticks=[], frame_on=False)
    panel.axvline(0, color=INK, linewidth=0.7, clip_on=False)


def _label_row(panel: Axes, row: int, title: str, gloss: str) -> None:
    """Write a row's title left of the panel, with what it means below it."""
    rise = 1 + 4.5 * gloss.count("\n")  # points, so that the two are centred on the row
    for text, style in (
        (wrapped(title, 24), {"va": "bottom" if gloss else "center", "size": 10, "weight": "bold"}),
        (gloss, {"va": "top", "size": 8, "color": SOFT_INK}),
    ):
        panel.annotate(
            text,
            (0, row),
            (-8, rise - 1.5),
            xycoords=("axes fraction", "data"),
            textcoords="offset points",
            ha="right",
            **style,
        )
