"""The figure of a task whose regions are each held out in turn: scores and gains by region."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from earthadapt.evaluation.bootstrap import Estimate
from earthadapt.evaluation.settings import NO_ENCODER
from earthadapt.report import style
from earthadapt.report.content import Content
from earthadapt.report.figures.scores import compared_lines, draw_scores, scores_height
from earthadapt.report.items import report_item
from earthadapt.report.names import Line, join_words
from earthadapt.report.style import INK, PAGE_WIDTH, CaptionedFigure

DEVELOPMENT_SHADE = "#FBF1DC"
PANEL_HEIGHT = 2.15  # inches
MIN_COLUMN_WIDTH = 0.62


@report_item("regions", for_each=lambda settings: settings.region_subjects, title="By region")
def draw_regions(content: Content, task: str = "") -> CaptionedFigure:
    """Draw every method's pooled scores, and below them the main encoders' region by region."""
    task = task or content.tasks[0]
    names, resampled = content.names, content.resampled
    split, sets = content.region_split(task), content.region_sets(task)
    lines = compared_lines(content, [task])
    main = next((line.encoder for line in lines if line.encoder != NO_ENCODER), NO_ENCODER)
    lines = {line: runs for line, runs in lines.items() if line.encoder in (main, NO_ENCODER)}
    adapted = {line: pairs for line in lines if (pairs := content.adapted_pairs(lines[line]))}

    panel_count = 2 if adapted else 1
    heights = [scores_height(content, [task]), PANEL_HEIGHT * panel_count + 0.8]
    width = max(PAGE_WIDTH, MIN_COLUMN_WIDTH * (len(sets) + 1))
    figure = Figure((width, sum(heights)), layout="constrained")
    upper, lower = figure.subfigures(2, squeeze=False, height_ratios=heights)[:, 0]
    draw_scores(content, upper.subplots(), [task])
    panels = lower.subplots(panel_count, sharex=True, squeeze=False)[:, 0]
    scores = {line: [resampled.mean(lines[line], split, *part) for part in sets] for line in lines}
    _draw_columns(content, panels[0], task, scores)
    encoders = "" if main == NO_ENCODER else f" ({names.group(main)})"
    title = f"Each region held out in turn{encoders}"
    if any(map(resampled.has_interval, content.region_tests(task))):
        title += ", with 95% intervals"
    panels[0].set_title(style.wrap_name(title, 80), loc="left")
    panels[0].set_ylabel(content.metric_name(task))
    if adapted:
        gains = {line: [resampled.gain(adapted[line], split, *p) for p in sets] for line in adapted}
        _draw_columns(content, panels[1], task, gains)
        starts = dict.fromkeys(names.phrase(pairs[0][1].method) for pairs in adapted.values())
        panels[1].set_title(f"Paired gain over {join_words(list(starts), 'or')}", loc="left")
        panels[1].set_ylabel(f"Gain in {content.metric_phrase(task)}")
        panels[1].axhline(0, color=INK, linewidth=0.7)

    looks = style.line_styles(content)
    legend: list = [style.legend_entry(names.method(line.method), **looks[line]) for line in lines]
    if any(content.is_development(task, regions) for regions in sets):
        legend.append(Patch(color=DEVELOPMENT_SHADE, label="Development regions"))
    style.add_legend(figure, legend)
    return CaptionedFigure(
        figure,
        f"Top: every method but the mean label. Below: {content.describe_regions(task)} "
        + content.describe_intervals(content.region_tests(task)),
    )


def _draw_columns(
    content: Content, panel: Axes, task: str, estimates: Mapping[Line, list[Estimate]]
) -> None:
    """Draw a column for each region and each pool of regions, with the lines side by side."""
    sets, looks = content.region_sets(task), style.line_styles(content)
    for offset, line in zip(style.dodge(len(estimates), 0.8), estimates, strict=True):
        x = np.arange(len(sets)) + offset
        value, low, high, _ = np.transpose(estimates[line])
        panel.vlines(x, low, high, looks[line]["color"], linewidth=0.9)
        panel.plot(x, value, linestyle="none", **looks[line])
    titles = [style.wrap_name(title, 10) for title in sets.values()]
    panel.set_xticks(range(len(sets)), titles, size=7)
    panel.set_xlim(-0.5, len(sets) - 0.5)
    panel.tick_params(axis="x", length=0)
    panel.grid(False, axis="x")
    for x, regions in enumerate(sets):
        is_last_region = x == len(content.results.regions[task]) - 1
        panel.axvline(x + 0.5, color=INK if is_last_region else "#DDDDDD", linewidth=0.7)
        if content.is_development(task, regions):
            panel.axvspan(x - 0.5, x + 0.5, color=DEVELOPMENT_SHADE, linewidth=0, zorder=0)
