"""What a few labels of the held-out region give: a figure, a table and the findings' sentences."""

import numpy as np
import pandas as pd

from earthadapt.evaluation.few_shot_scores import (
    ALL_REGIONS,
    ALONE,
    CORRECTED,
    DEVELOPMENT,
    FAR_SUFFIX,
    OTHERS,
    REFITTED,
)
from earthadapt.evaluation.settings import Run
from earthadapt.report import style
from earthadapt.report.content import Content, select
from earthadapt.report.items import Table, arrange_cells, format_number, report_item
from earthadapt.report.names import join_words
from earthadapt.report.settings import ReportSettings
from earthadapt.report.style import CaptionedFigure
from earthadapt.tiles.splits import GEOGRAPHIC_TEST

MIN_GAP = 0.01  # a share of a smaller one would be noise
VARIANT_NAMES = {CORRECTED: "Corrected", REFITTED: "Refitted", ALONE: "Labels alone"}
CONTROLS = (
    "A refitted baseline also learns from the new labels, and a network's head is retrained on "
    "them. Labels alone are extremely randomised trees on the same features and positions."
)


def _tasks(settings: ReportSettings) -> list[tuple[str, ...]]:
    return [(task,) for task in dict.fromkeys(run.task for run in settings.few_shot_runs)]


def _runs_by_model(content: Content, task: str) -> dict[tuple[str, str], list[Run]]:
    runs: dict[tuple[str, str], list[Run]] = {}
    for run in content.settings.few_shot_runs:
        if run.task == task:
            runs.setdefault((run.encoder, run.method), []).append(run)
    return runs


def _means(content: Content, run: Run, is_far: bool = False, **values: str) -> pd.DataFrame:
    """Return a model's scores by the number of labels, as means over its seeds."""
    wanted = {"region": ALL_REGIONS, "variant": CORRECTED} | values
    rows = select(content.few_shot, task=run.task, encoder=run.encoder, method=run.method, **wanted)
    rows = rows[rows["split"].str.endswith(FAR_SUFFIX) == is_far]
    return rows.groupby("labels")[["before", "after", "ci_low", "ci_high", "least_km"]].mean()


def _home_score(content: Content, runs: list[Run]) -> float:
    """Return the score in the training regions, or NaN if every tile is tested as held out."""
    task = runs[0].task
    is_known = content.target_split(task) == GEOGRAPHIC_TEST
    return content.mean_score(runs, content.home_split(task)) if is_known else np.nan


def _describe_draws(content: Content, task: str) -> str:
    regions = "the mean of the regions'" if task in content.results.regions else "the region's"
    return (
        f"A score is {regions} {content.metric_phrase(task)}, averaged over draws of the labels "
        "and the seeds. No scored tile overlaps a labelled one, or shares its group."
    )


@report_item("few_shot", for_each=_tasks, title="With a few local labels")
def draw_few_shot(content: Content, task: str) -> CaptionedFigure:
    """Draw the score against the number of labels, on all scored tiles and on the far ones."""
    models = _runs_by_model(content, task)
    first = next(iter(models.values()))[0]
    far = _means(content, first, is_far=True)
    titles = ["All scored tiles", "The quarter furthest from any label"][: 1 + bool(len(far))]
    figure, axes = style.create_panels(1, len(titles), 2.8, sharey=True)
    looks, legend = style.line_styles(content), []
    for offset, runs in zip(style.dodge(len(models), 0.2), models.values(), strict=True):
        run = runs[0]
        look = looks[content.line_of(run.method, run.encoder)] | {"linewidth": 1.1}
        if sum(other == run.method for _, other in models) > 1:
            look["marker"] = style.encoder_style(content, run.encoder)["marker"]
        legend.append(style.legend_entry(content.names.run(run, False), linestyle="-", **look))
        for is_far, panel in enumerate(axes[0]):
            means = _means(content, run, bool(is_far))
            x = np.arange(len(means) + 1) + offset
            panel.plot(x, [means["before"].mean(), *means["after"]], **look)
            panel.vlines(x[1:], means["ci_low"], means["ci_high"], look["color"], linewidth=0.9)
            panel.axhline(_home_score(content, runs), color=look["color"], linestyle=":", lw=0.9)
    counts = _means(content, first).index
    for panel, title in zip(axes[0], titles, strict=True):
        panel.set_xticks(range(len(counts) + 1), ["0", *(f"{count:,}" for count in counts)])
        panel.set(title=title, xlabel="Labels in each held-out region")
    axes[0, 0].set_ylabel(content.metric_name(task))
    if np.isfinite(_home_score(content, [first])):
        legend.append(
            style.legend_entry(content.names.split(content.home_split(task)), linestyle=":")
        )
    style.add_legend(figure, legend)
    caption = (
        f"{content.names.task(task)}, after each model is corrected by a few labels of the new "
        f"region. {_describe_draws(content, task)} Bars are one seed's 95% interval over the draws."
    )
    if len(far):
        least = join_words([f"{km:.3g} km from {count:,}" for count, km in far["least_km"].items()])
        caption += f" On average, the far tiles lie at least {least} labels."
    return CaptionedFigure(figure, caption)


@report_item("few_shot", for_each=_tasks, title="Local labels and their controls")
def few_shot(content: Content, task: str) -> Table:
    """Tabulate the correction beside its controls, and apart for the development regions."""
    present = set(select(content.few_shot, task=task)["region"])
    parts = {"All regions": (ALL_REGIONS, False), "Far tiles": (ALL_REGIONS, True)}
    parts |= {name.capitalize(): (name, False) for name in (DEVELOPMENT, OTHERS)}
    cells = []
    for title, (region, is_far) in parts.items():
        for run, *_ in _runs_by_model(content, task).values() if region in present else ():
            row = title, content.names.run(run, False)
            for variant, name in VARIANT_NAMES.items():
                means = _means(content, run, is_far, region=region, variant=variant)
                if len(means):
                    cells.append((*row, "", "No labels", format_number(means["before"].mean())))
                for count, value in means["after"].items():
                    cells.append((*row, name, f"{count:,}", format_number(value)))
    table = pd.DataFrame(cells, columns=["tiles", "model", "group", "column", "text"])
    caption = f"{content.names.task(task)}, by the number of labels of the held-out region."
    caption = f"{caption} {_describe_draws(content, task)} {CONTROLS}"
    return arrange_cells(table, ["tiles", "model"], caption)


def few_shot_sentences(content: Content, task: str) -> list[str]:
    """Return a sentence for each model: its scores, and how many labels recover half its gap."""
    sentences = []
    for runs in _runs_by_model(content, task).values():
        means = _means(content, runs[0])
        if not len(means):
            continue
        before = means["before"].mean()
        steps = [f"{format_number(after, 2)} with {n:,}" for n, after in means["after"].items()]
        sentence = (
            f"Correcting {content.names.run(runs[0])} takes it from {format_number(before, 2)} to "
            f"{join_words(steps)} labels."
        )
        if (gap := _home_score(content, runs) - before) >= MIN_GAP:
            enough = means.index[means["after"] - before >= gap / 2]
            subject = f"{enough[0]:,} labels recover" if len(enough) else "None of these recovers"
            home = content.names.on_split(content.home_split(task))
            sentence += (
                f" {subject} half of the gap to its {format_number(before + gap, 2)} {home}."
            )
        sentences.append(sentence)
    return [*sentences, _describe_draws(content, task)] if sentences else []
