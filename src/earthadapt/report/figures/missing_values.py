"""How much of each modality is missing."""

import pandas as pd

from earthadapt.report.content import Content
from earthadapt.report.exhibits import exhibit
from earthadapt.report.style import Plate, panels, wrapped

TITLES = ("Tiles without the modality (%)", "Missing values (%)")


@exhibit("missing_values", when=lambda settings: settings.summarised)
def draw(content: Content) -> Plate:
    import seaborn as sns

    slanted = len(content.summaries) > 2
    names = {task: content.names.task(task) for task in content.summaries}
    if not slanted:
        names = {task: wrapped(name, 20) for task, name in names.items()}
    shares = [
        pd.DataFrame(
            {
                task: {name: 100 * pair[place] for name, pair in summary.missing.items()}
                for task, summary in content.summaries.items()
            }
        ).rename(index=content.names.of, columns=names)
        for place in range(len(TITLES))
    ]
    below = 0.045 * max(map(len, names.values())) if slanted else 0.1  # inches
    figure, axes = panels(1, 2, 0.6 + below + 0.19 * len(shares[0]), sharey=True)
    for panel, table, title in zip(axes[0], shares, TITLES, strict=True):
        options = {"cmap": "Greys", "vmin": 0, "vmax": 100, "cbar": False, "linewidths": 0.4}
        sns.heatmap(table, annot=True, fmt=".1f", linecolor="#E6E6E6", ax=panel, **options)
        panel.set_title(title)
        panel.grid(False)
        panel.tick_params(length=0, labelrotation=0)
        if slanted:
            panel.tick_params(axis="x", labelrotation=50, labelrotation_mode="xtick")
    return Plate(figure, "Gaps in each modality, over all of a task's tiles and bands.")
