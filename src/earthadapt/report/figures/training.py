"""Figures on training and tuning: the learning curves, and each sweep's scores by setting."""

from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from earthadapt.evaluation.settings import NO_ENCODER, Run
from earthadapt.evaluation.sweeps import best_candidate, validation_scores
from earthadapt.report import style
from earthadapt.report.content import Content, select
from earthadapt.report.items import report_item
from earthadapt.report.names import join_words
from earthadapt.report.settings import ReportSettings
from earthadapt.report.style import INK, CaptionedFigure

LINE_STYLES = ("-", "--", ":", "-.")
LOG_SCALE_RATIO = 9  # values that span more are drawn on a logarithmic axis


def _trained_runs(settings: ReportSettings) -> list[Run]:
    top = max(run.budget for run in settings.runs)
    return [run for run in settings.runs if run.method in settings.trained and run.budget == top]


@report_item("learning_curves", when=_trained_runs)
def draw_learning_curves(content: Content) -> CaptionedFigure:
    """Draw the task loss, the reconstruction loss and the validation score against the epoch."""
    runs = _trained_runs(content.settings)
    curves = defaultdict(list)
    for run in runs:
        if curve := content.results.records[run].provenance.get("checkpoint", {}).get("curve"):
            curves[run.task, run.encoder, run.method].append(pd.DataFrame(curve).set_index("epoch"))
    has_decoder = any("reconstruction_loss" in seeds[0] for seeds in curves.values())
    losses = {"task_loss": "Task loss"}
    losses |= {"reconstruction_loss": "Reconstruction loss"} if has_decoder else {}
    figure, axes = style.panels_by_task(content, len(losses) + 1, 1.45 * len(losses) + 1.9)
    methods = list(dict.fromkeys(method for _, _, method in curves))
    dashes = {name: LINE_STYLES[index % len(LINE_STYLES)] for index, name in enumerate(methods)}
    for task, panels in zip(content.tasks, axes.T, strict=True):
        rows = losses | {
            f"val_{content.metrics[task]}": f"Validation {content.metric_phrase(task)}"
        }
        for panel, (column, title) in zip(panels, rows.items(), strict=True):
            for (own_task, encoder, method), seeds in curves.items():
                if own_task == task and column in seeds[0]:
                    mean = pd.concat([curve[column] for curve in seeds], axis=1).mean(axis=1)
                    colour = style.encoder_style(content, encoder)["color"]
                    marker = "." if len(mean) == 1 else ""
                    panel.plot(mean, color=colour, linestyle=dashes[method], marker=marker)
            panel.set_ylabel(title)
            panel.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        panels[-1].set_xlabel("Epoch")
    encoders = dict.fromkeys(encoder for _, encoder, _ in curves)
    legend = [
        style.legend_entry(content.names.encoder(name), color=look["color"], linestyle="-")
        for name in encoders
        if (look := style.encoder_style(content, name))
    ]
    legend += [style.legend_entry(content.names.method(m), linestyle=dashes[m]) for m in methods]
    style.add_legend(figure, legend)
    caption = "Losses on the training tiles, and the score on the validation tiles, at the largest "
    caption += "budget. Each line is a mean over the seeds."
    if content.settings.with_folds:
        caption += (
            " Under cross-validation this is the refit on all tiles, whose validation tiles are "
            "among those that it trains on."
        )
    if absent := {run.method: 0 for run in runs if run[:3] not in curves}:
        names = join_words([content.names.phrase(method) for method in absent])
        caption += f" Some runs of {names} were scored before records kept their curves."
    return CaptionedFigure(figure, caption)


@report_item("sweep", for_each=lambda settings: [(method,) for method in settings.sweeps])
def draw_sweep(content: Content, method: str) -> CaptionedFigure:
    """Draw the validation score against each swept setting, with the chosen value ringed."""
    candidates = content.settings.sweeps[method]
    scores = validation_scores(content.inputs)
    scores = scores[scores["method"].isin(candidates)]
    scores = scores[scores["budget"] == scores["budget"].max()]
    keys = list(next(iter(candidates.values())))
    figure, axes = style.panels_by_task(content, len(keys), 1.8 * len(keys) + 0.4)
    for key, panels in zip(keys, axes, strict=True):
        values = {name: settings[key] for name, settings in candidates.items()}
        for task, panel in zip(content.tasks, panels, strict=True):
            x_of = _lay_out_axis(panel, values)
            of_task = select(scores, task=task, metric=content.metrics[task])
            for encoder, rows in of_task.groupby("encoder", sort=False):
                means = rows.groupby("method")["value"].mean()
                panel.plot(means.groupby(x_of).max(), **style.encoder_style(content, str(encoder)))
                best = best_candidate(rows)
                panel.plot(x_of[best], means[best], "o", ms=10, mfc="none", color=INK)
            panel.margins(0.06, 0.15)
            panel.set(xlabel=key, ylabel=f"Validation {content.metric_phrase(task)}")
    encoders = [name for name in scores["encoder"].unique() if name != NO_ENCODER]
    ring = style.legend_entry("Chosen", marker="o", markersize=8, markerfacecolor="none")
    style.add_legend(figure, [*style.encoder_entries(content, encoders), ring])
    caption = (
        f"The sweep of {content.names.phrase(method)} at the largest budget: scores on the "
        "validation tiles, as means over the seeds. No test tile has a part in the choice."
    )
    if len(keys) > 1:
        caption += " Each point is the best over the other settings."
    if content.settings.with_folds or content.settings.with_regions:
        caption += " The ring is the final model's. Each fold chooses on its own validation tiles."
    return CaptionedFigure(figure, caption)


def _lay_out_axis(panel: Axes, values: dict[str, Any]) -> dict[str, float]:
    """Give the x axis a tick for each value, and return each candidate's place on it."""
    texts = pd.Series({name: str(value) for name, value in values.items()})
    places = pd.to_numeric(texts, errors="coerce").astype(float)
    if not np.isfinite(places).all():
        places = pd.Series(pd.factorize(texts)[0], texts.index, dtype=float)
    elif places.max() > LOG_SCALE_RATIO * places.min() > 0:
        panel.set_xscale("log")
    ticks = places.drop_duplicates()
    panel.set_xticks(ticks, [style.wrap_name(texts[name], 12) for name in ticks.index])
    panel.minorticks_off()
    return dict(zip(values, places, strict=True))
