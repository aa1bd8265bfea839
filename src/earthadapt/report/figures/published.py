"""The study's scores against published ones."""

import pandas as pd

from earthadapt.report.content import Content
from earthadapt.report.exhibits import exhibit
from earthadapt.report.figures.facets import encoder_keys, label_scale, task_by_split
from earthadapt.report.published_scores import PublishedScore, read_published_scores
from earthadapt.report.style import GREY, Plate, add_legend, look

MATCHED_BY = ["task", "encoder", "method", "budget", "split"]


@exhibit("published_scores", when=lambda settings: settings.has_published_scores)
def draw(content: Content) -> Plate:
    scores, unmatched = read_published_scores(
        content.inputs["published scores"], content.settings.runs
    )
    published = pd.DataFrame(scores, columns=PublishedScore._fields)
    unmatched += (~published["split"].isin(content.splits)).sum()
    theirs, ours = (t.groupby(MATCHED_BY)["value"].mean() for t in (published, content.all_scores))
    both = pd.DataFrame({"ours": ours, "theirs": theirs.reindex(ours.index)}).dropna().reset_index()
    figure, facets = task_by_split(content, row_height=1.4)
    for (task, split), panel in facets.items():
        here = both[(both["task"] == task) & (both["split"] == split)]
        for encoder, marks in here.groupby("encoder"):
            style = look(str(encoder), content.settings.encoders)
            panel.plot(marks["theirs"], marks["ours"], linestyle="none", markersize=3, **style)
        middle = here["ours"].mean() if len(here) else 0
        panel.axline((middle, middle), slope=1, color=GREY, linewidth=0.7, zorder=1)
        label_scale(content, panel, task, f"{content.metric_title(task)} here")
        if split == content.splits[-1]:
            panel.set_xlabel("Published")
    shown = [name for name in content.encoders if name in set(both["encoder"])]
    add_legend(figure, encoder_keys(content, shown))
    differences = (both["ours"] - both["theirs"]).astype(float)
    summary = (
        f"Over {len(both):,} scores, ours are {differences.mean():+.3f} from them on average, "
        f"{differences.abs().mean():.3f} in absolute terms, "
        f"and {differences.abs().max():.3f} at most."
    )
    return Plate(
        figure,
        "Scores against the published ones that the study was given, as means over seeds: a point "
        f"for each encoder, method and budget. {summary if len(both) else 'None matches a run.'} "
        f"Rows that match no run: {unmatched:,}.",
    )
