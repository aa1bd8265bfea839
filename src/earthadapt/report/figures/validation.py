"""Figures on a task from the user's file: its map, its errors, and which layers matter."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import CenteredNorm
from matplotlib.image import imread
from matplotlib.ticker import SymmetricalLogLocator

from earthadapt.evaluation.evaluate import error_increases_by_fold
from earthadapt.report import style
from earthadapt.report.answer import Answer
from earthadapt.report.content import Content
from earthadapt.report.figures.data import draw_locations
from earthadapt.report.items import report_item
from earthadapt.report.settings import ReportSettings
from earthadapt.report.style import COLOURS, GREY, INK, CaptionedFigure
from earthadapt.tiles.splits import SPATIAL_CV

MAX_SHOWN_CLASSES = 20
MAX_SHOWN_BANDS = 15
MAX_CLASS_NAME_LENGTH = 22
MAX_LAYER_NAME_LENGTH = 32


@report_item("map", for_each=lambda settings: [(task,) for task in settings.mapped])
def draw_map(content: Content, task: str) -> CaptionedFigure:
    """Show the preview that `predict` drew beside its map."""
    preview = imread(content.inputs[f"map {task}"])
    height = style.PAGE_WIDTH * preview.shape[0] / preview.shape[1]
    figure, ((panel,),) = style.create_panels(1, 1, height)
    panel.imshow(preview)
    panel.set_axis_off()
    name = content.names.task(task)
    return CaptionedFigure(figure, f"The latest map of {name} that earthadapt predict has made.")


@report_item(
    "observed",
    for_each=lambda settings: settings.own_tasks_with(classes=False),
    title="Observed against predicted",
)
def draw_observed(content: Content, task: str) -> CaptionedFigure:
    """Draw observed against predicted values, in a panel for each test split."""
    answer, name = Answer(content, task), content.names.task(task)
    tested = [split for split in answer.splits.test_splits if split not in content.settings.shifts]
    tested.sort(key=lambda split: split != answer.split)
    figure, axes = style.create_panels(1, len(tested), 3.3, sharex=True, sharey=True)
    pairs = [answer.pairs(answer.best, split).reshape(2, -1) for split in tested]
    low, high = np.min(np.hstack(pairs)), np.max(np.hstack(pairs))
    units = f" ({answer.label.units})" if answer.label.units else ""
    for panel, split, (observed, predicted) in zip(axes.flat, tested, pairs, strict=True):
        is_crowded = len(observed) > 1000
        marks = {"linewidths": 0, "alpha": 0.25 if is_crowded else 0.7, "rasterized": is_crowded}
        panel.scatter(predicted, observed, 5 if is_crowded else 12, COLOURS[0], **marks)
        panel.plot([low, high], [low, high], color=INK, linewidth=0.7)
        if answer.label.encodes:
            _use_log_axes(panel, low, high)
        panel.set_box_aspect(1)
        panel.set(title=content.names.split(split), xlabel=f"Predicted {name}{units}")
    axes[0, 0].set_ylabel(f"Observed {name}{units}")
    return CaptionedFigure(
        figure,
        f"Observed against predicted {name}, by {answer.best_name}. Each point is drawn once for "
        "each seed, as predicted by a model that did not learn from it. Above the line, the "
        "prediction is too low.",
    )


def _use_log_axes(panel: Axes, low: float, high: float) -> None:
    """Scale both axes by log(1 + x), as the label was. A wide range gets ticks by decade."""
    functions = (lambda x: np.log1p(np.maximum(x, -0.999)), np.expm1)
    panel.set_xscale("function", functions=functions)
    panel.set_yscale("function", functions=functions)
    if high + 1 > 8 * (low + 1):
        steps = (1, 2, 5) if high + 1 < 100 * (low + 1) else (1,)
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_locator(SymmetricalLogLocator(subs=steps, linthresh=1, base=10))
            axis.set_major_formatter("{x:,g}")


@report_item(
    "confusion",
    for_each=lambda settings: settings.own_tasks_with(classes=True),
    title="Confusion matrix",
)
def draw_confusion(content: Content, task: str) -> CaptionedFigure:
    """Draw the confusion matrix of the commonest classes, with their accuracies at its edges."""
    answer = Answer(content, task)
    classes = answer.accuracy_by_class()
    observed = classes["observed"].to_numpy()
    shown = np.sort(np.argsort(-observed, kind="stable")[:MAX_SHOWN_CLASSES])
    counts = answer.confusion().to_numpy()[np.ix_(shown, shown)]
    names = [name[:MAX_CLASS_NAME_LENGTH] for name in classes.index[shown]]
    figure, ((panel,),) = style.create_panels(1, 1, 1.7 + 0.3 * len(shown))
    shares = counts / observed[shown, None].clip(min=1)
    panel.imshow(shares, "Blues", vmin=0, vmax=1, aspect=0.65)
    for (row, column), count in np.ndenumerate(counts):
        colour = "white" if shares[row, column] > 0.55 else INK if count else GREY
        panel.text(column, row, f"{count:,.0f}", color=colour, ha="center", va="center", fontsize=7)
    ticks = range(len(shown))
    panel.set_xticks(ticks, names, rotation=40, rotation_mode="xtick")
    panel.set_yticks(ticks, names)
    panel.set(xlabel="Predicted", ylabel="Observed")
    panel.grid(False)
    for axis, accuracies, title in (
        (panel.secondary_xaxis("top").xaxis, classes["users"], "User's accuracy"),
        (panel.secondary_yaxis("right").yaxis, classes["producers"], "Producer's accuracy"),
    ):
        axis.set_ticks(ticks, ["" if np.isnan(a) else f"{a:.0f}%" for a in accuracies.iloc[shown]])
        axis.set_label_text(title)
    note = f" Only the {len(shown)} commonest classes are shown."
    return CaptionedFigure(
        figure,
        f"The confusion matrix of {content.names.task(task)}, by {answer.describe_best()}. A "
        "cell has the mean count of a seed, and its shade is its share of the observed class."
        + (note if len(shown) < len(classes) else ""),
    )


@report_item(
    "residual_map",
    for_each=lambda settings: [(t,) for t in settings.own_tasks if t not in settings.unplaced],
    title="Map of the errors",
)
def draw_residual_map(content: Content, task: str) -> CaptionedFigure:
    """Draw each point on a map, coloured by its residual or by whether its class is right."""
    answer = Answer(content, task)
    columns, label = answer.columns(answer.best), answer.label
    rows = columns[0]["row"]
    figure, ((panel,),) = style.create_panels(1, 1, 3.4)
    groups: dict[str, tuple[np.ndarray, Any]]
    if label.categorical:
        is_right = np.equal(*answer.pairs(answer.best)).mean(axis=0) > 0.5
        right, wrong = rows[is_right], rows[~is_right]
        groups = {"Right class": (right, "#BBBBBB"), "Wrong": (wrong, COLOURS[1])}
        legend = [style.legend_entry(name, marker="s", color=c) for name, (_, c) in groups.items()]
        style.add_legend(figure, legend)
    else:
        residuals = np.mean([seed["label"] - seed["prediction"] for seed in columns], axis=0)[:, 0]
        norm = CenteredNorm(halfrange=np.percentile(np.abs(residuals), 98) or 1)
        scale = ScalarMappable(norm, "coolwarm")
        order = np.argsort(np.abs(residuals), kind="stable")  # the large ones lie on top
        groups = {"": (rows[order], scale.to_rgba(residuals[order]))}
        units = label.encodes or label.units
        title = "Observed minus predicted" + (f"\n{units}" if units else "")
        figure.colorbar(scale, panel.inset_axes((1.03, 0.1, 0.03, 0.8)), label=title, extend="both")
    is_tested = np.isin(range(len(answer.splits.lon)), rows)  # the map spans only these
    lon, lat = np.where(is_tested, [answer.splits.lon, answer.splits.lat], np.nan)
    draw_locations(panel, lon, lat, groups, content.inputs["continents"])
    return CaptionedFigure(
        figure,
        f"The errors on {content.names.task(task)} of {answer.describe_best()}: the mean of the "
        "seeds, or for classes the majority. Patches of one colour point to something that the "
        "layers do not show.",
    )


def _tasks_with_importance(settings: ReportSettings) -> list[tuple[str]]:
    tasks = {run.task for run in settings.of_kind("forest")} & set(settings.with_folds)
    return [(task,) for task in settings.own_tasks if task in tasks]


@report_item("importance", for_each=_tasks_with_importance, title="Importance of the layers")
def draw_importance(content: Content, task: str) -> CaptionedFigure:
    """Draw the permutation importance of each layer, and of the most important single bands."""
    forests = (run for run in content.settings.of_kind("forest") if run.task == task)
    run = max(forests, key=lambda run: run.budget)
    records = [content.results.records[seed] for seed in Answer(content, task).seeds(run)]
    folds = [fold for record in records for fold in record.summaries[SPATIAL_CV]["importance"]]
    sizes = [fold["tiles"] for fold in folds]
    label = content.summaries[task].label
    error = 1 if label.categorical else np.average([fold["error"] for fold in folds], weights=sizes)
    increases = error_increases_by_fold(folds)  # by (layer, band); a whole layer has no band
    rises = {name: 100 * np.array(by_fold) / (error or 1) for name, by_fold in increases.items()}
    means = {name: np.average(by_fold, weights=sizes) for name, by_fold in rises.items()}
    ordered = sorted(means, key=lambda name: -means[name])
    groups: dict[str, list[tuple[str, str]]] = {
        "Layers": [(layer, band) for layer, band in ordered if not band],
        "Single bands": [(layer, band) for layer, band in ordered if band][:MAX_SHOWN_BANDS],
    }
    groups = {title: names for title, names in groups.items() if names}
    lines = max(map(len, groups.values()))
    figure, axes = style.create_panels(1, len(groups), 0.9 + 0.2 * lines)
    for panel, (title, names) in zip(axes.flat, groups.items(), strict=True):
        panel.barh(range(len(names)), [means[name] for name in names], 0.7, color=COLOURS[5])
        for row, name in enumerate(names):
            panel.plot(rises[name], np.full(len(folds), row), "o", color=INK, markersize=2)
        panel.axvline(0, color=INK, linewidth=0.7)
        rows = (
            ": ".join(filter(None, [content.names.readable(layer), band])) for layer, band in names
        )
        style.label_rows(panel, [row[-MAX_LAYER_NAME_LENGTH:] for row in rows])
        panel.set_ylim(lines - 0.4, -0.6)
        loss = "Fall in accuracy (points)" if label.categorical else "Rise in squared error (%)"
        panel.set(title=title, xlabel=loss)
    return CaptionedFigure(
        figure,
        f"How much worse {content.names.phrase(run.method)} predicts {content.names.task(task)} "
        "when a layer or a band, with its surroundings, is shuffled among the points of a test "
        "fold. Bars are means, and dots are each seed's folds. Layers that repeat each other share "
        "their importance, and one that varies little within a fold shows little.",
    )
