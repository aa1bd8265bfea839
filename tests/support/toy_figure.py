"""A figure that a test copies into the package, as one would add a figure."""

from earthadapt.report.exhibits import exhibit
from earthadapt.report.style import Plate, panels


@exhibit("run_count", when=lambda settings: "striped" in settings.tasks)
def draw(content):
    figure, axes = panels(1, 1, 1.5)
    axes[0, 0].barh(["runs"], [len(content.settings.runs)])
    return Plate(figure, "How many runs there are: {{ 6 * 7 }} and *stars* stay text.")
