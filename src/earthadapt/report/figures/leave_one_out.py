"""What each modality adds to adaptation."""

import pandas as pd

from earthadapt.report.content import Content, summarise
from earthadapt.report.exhibits import exhibit
from earthadapt.report.figures.facets import encoder_keys, name_rows, task_by_split
from earthadapt.report.style import INK, Plate, add_legend, dodge, look, mark_size, wrapped


@exhibit(
    "leave_one_out", when=lambda settings: settings.ablated_pairs, title="Leaving a modality out"
)
def draw(content: Content) -> Plate:
    pairs, ablations = content.settings.ablated_pairs, content.settings.ablations
    names = content.names
    wholes = list(dict.fromkeys(names.phrase(whole.method) for _, whole in pairs))
    changes = pd.DataFrame(
        {
            **run._asdict(),
            "split": split,
            "row": ", ".join(map(names.of, ablations[run.method].without.split(", ")))
            + (f" ({names.method(whole.method)})" if len(wholes) > 1 else ""),
            "value": content.score(run, split) - content.score(whole, split),
        }
        for run, whole in pairs
        for split in content.results.records[run].splits
    )
    rows, encoders = list(changes["row"].unique()), list(changes["encoder"].unique())
    means = summarise(changes, ["task", "split", "encoder", "row"])
    offsets = dict(zip(encoders, dodge(len(encoders)), strict=True))
    labels = [wrapped(row, 32) for row in rows]
    lines = max(label.count("\n") + 1 for label in labels)
    figure, facets = task_by_split(content, max(1.1, 0.17 * len(rows) * lines), sharey=True)
    for (task, split), panel in facets.items():
        panel.axvline(0, color=INK, linewidth=0.7)
        here = means[(means["task"] == task) & (means["split"] == split)]
        for encoder, marks in here.groupby("encoder", sort=False):
            y = marks["row"].map(rows.index) + offsets[str(encoder)]
            style = look(str(encoder), content.settings.encoders) | mark_size(len(rows))
            panel.errorbar(marks["mean"], y, xerr=marks["sem"].fillna(0), linestyle="none", **style)
        name_rows(panel, labels)
        panel.ticklabel_format(axis="x", scilimits=(-3, 3))
        if split == content.splits[-1]:
            panel.set_xlabel(f"Change in {content.metric_title(task)}", labelpad=11)
    add_legend(figure, encoder_keys(content, encoders))
    return Plate(
        figure,
        f"Change in the score of {', '.join(wholes)} when a modality is left out of the "
        "reconstruction loss; the encoder's input stays as it is. Below zero, the modality helped. "
        "Each panel has its own scale. " + content.seeds_note("with its standard error"),
    )
