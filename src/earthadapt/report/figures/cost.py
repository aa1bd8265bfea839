"""What each method gains over joint training, and how long it takes."""

from math import nan

import pandas as pd

from earthadapt.report.content import Content
from earthadapt.report.exhibits import exhibit
from earthadapt.report.style import INK, Plate, add_legend, key, method_look, panels


@exhibit("cost", when=lambda settings: settings.adapted_pairs, title="Gain against time")
def draw(content: Content) -> Plate:
    records, methods = content.results.records, content.adaptation_methods
    pairs = pd.DataFrame(
        [
            (
                split,
                run.method,
                records[run].provenance.get("seconds", nan),
                content.score(run, split) - content.score(start, split),
            )
            for run, start in content.settings.adapted_pairs
            for split in records[run].splits
        ],
        columns=["split", "method", "seconds", "gain"],
    )
    looks = {m: method_look(methods.index(m)) | {"markersize": 5} for m in pairs["method"].unique()}
    figure, axes = panels(1, len(content.splits), 2.4, sharex=True, sharey=True)
    for panel, split in zip(axes[0], content.splits, strict=True):
        panel.axhline(0, color=INK, linewidth=0.7)
        for method, own in pairs[pairs["split"] == split].groupby("method", sort=False):
            seconds, gain = own["seconds"].median(), own["gain"]
            panel.errorbar(
                seconds, gain.mean(), gain.sem() if len(gain) > 1 else 0, **looks[method]
            )
        panel.set(title=content.split_title(split), xlabel="Seconds a run")
    longest = pairs.groupby("method")["seconds"].median().max()
    axes[0, 0].set(ylabel="Gain in the main metric", xlim=(0, 1.1 * longest if longest > 0 else 1))
    add_legend(
        figure, [key(content.names.method(method), **look) for method, look in looks.items()], 7
    )
    return Plate(
        figure,
        "Gain over the joint training that each method starts from, against the median wall time "
        "of its choices and of all its test splits. Mean and standard error over tasks, encoders "
        "and seeds. Times are those of the machines that made the records.",
    )
