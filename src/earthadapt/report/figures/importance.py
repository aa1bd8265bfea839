"""Which layers a model relies on."""

import numpy as np

from earthadapt.evaluation.importance import rises_by_fold
from earthadapt.report.content import Content
from earthadapt.report.exhibits import exhibit
from earthadapt.report.figures.facets import name_rows
from earthadapt.report.style import COLOURS, INK, Plate, panels
from earthadapt.tiles.splits import SPATIAL_CV

MOST_BANDS, LONGEST_NAME = 15, 32


@exhibit(
    "importance",
    for_each=lambda settings: [(run.task,) for run in settings.shuffling_runs],
    title="Importance of the layers",
)
def draw(content: Content, task: str) -> Plate:
    run = next(run for run in content.settings.shuffling_runs if run.task == task)
    folds = content.results.records[run].summaries[SPATIAL_CV]["importance"]
    sizes, label = [fold["tiles"] for fold in folds], content.summaries[task].label
    whole = 1 if label.categorical else np.average([fold["error"] for fold in folds], weights=sizes)
    rises = {
        name: 100 * np.array(each) / (whole or 1) for name, each in rises_by_fold(folds).items()
    }
    means = {name: np.average(each, weights=sizes) for name, each in rises.items()}
    ordered = sorted(means, key=lambda name: -means[name])
    groups = {
        "Layers": [name for name in ordered if not name[1]],
        "Single bands": [name for name in ordered if name[1]][:MOST_BANDS],
    }
    groups = {title: names for title, names in groups.items() if names}
    lines = max(map(len, groups.values()))
    figure, axes = panels(1, len(groups), 0.9 + 0.2 * lines)
    for panel, (title, names) in zip(axes.flat, groups.items(), strict=True):
        panel.barh(range(len(names)), [means[name] for name in names], 0.7, color=COLOURS[5])
        for row, name in enumerate(names):
            panel.plot(rises[name], np.full(len(folds), row), "o", color=INK, markersize=2)
        panel.axvline(0, color=INK, linewidth=0.7)
        rows = (": ".join(filter(None, [content.names.of(layer), band])) for layer, band in names)
        name_rows(panel, [row[-LONGEST_NAME:] for row in rows])
        panel.set_ylim(lines - 0.4, -0.6)
        loss = "Fall in accuracy (points)" if label.categorical else "Rise in squared error (%)"
        panel.set(title=title, xlabel=loss)
    return Plate(
        figure,
        f"How much worse {content.names.phrase(run.method)} predicts {content.names.task(task)} "
        "when a layer or a band, with its surroundings, is shuffled among the points of a test "
        "fold. Bars are means, and dots are folds. Layers that repeat each other share their "
        "importance, and one that varies little within a fold shows little.",
    )
