"""Mean rank of each method."""

import numpy as np

from earthadapt.report.content import Content, summarise
from earthadapt.report.exhibits import exhibit
from earthadapt.report.figures.facets import encoder_keys, name_rows
from earthadapt.report.style import Plate, add_legend, dodge, look, mark_size, panels, wrapped


@exhibit("ranks", when=lambda settings: settings.ranks_methods, title="Mean ranks")
def draw(content: Content) -> Plate:
    ranks = summarise(content.ranks, ["split", "encoder", "method"])
    # Third of three and third of ten must not share an axis.
    ranked = ranks.groupby("encoder")["method"].transform("nunique")
    ranks, is_partial = ranks[ranked == ranked.max()], ranked.nunique() > 1
    encoders = [each for each in content.encoders if each in set(ranks["encoder"])]
    methods = list(
        ranks.groupby("method", sort=False)["mean"].mean().sort_values(kind="stable").index
    )
    height = 0.8 + max(0.3, 0.18 + 0.04 * len(encoders)) * len(methods)
    figure, axes = panels(1, len(content.splits), height, sharex=True, sharey=True)
    for panel, split in zip(axes[0], content.splits, strict=True):
        groups = ranks[ranks["split"] == split].groupby("encoder", sort=False)
        for offset, (encoder, group) in zip(dodge(groups.ngroups, 0.8), groups, strict=True):
            y = np.array([methods.index(method) for method in group["method"]]) + offset
            style = look(str(encoder), content.settings.encoders) | mark_size(groups.ngroups)
            panel.errorbar(group["mean"], y, xerr=group["sem"].fillna(0), linestyle="none", **style)
        panel.set(title=content.split_title(split), xlabel="Mean rank (1 is best)")
        panel.set(xticks=range(1, len(methods) + 1), xlim=(0.6, len(methods) + 0.4))
        name_rows(panel, [wrapped(content.names.method(method)) for method in methods])
    add_legend(figure, encoder_keys(content, encoders))
    left_out = " Encoders with fewer methods are in the table only." if is_partial else ""
    return Plate(figure, describe(content) + left_out)


def describe(content: Content) -> str:
    return (
        f"Mean rank of each method with {content.budgets[-1]}% of the labels. An encoder's methods "
        "and the baselines are ranked for each task and seed; ties share the better rank. The "
        "spread is the standard error over those ranks."
    )
