"""A figure that a test copies into the package, as one would add a figure."""

from earthadapt.report.items import report_item
from earthadapt.report.style import CaptionedFigure, create_panels


@report_item("run_count", when=lambda settings: "striped" in settings.tasks)
def draw(content):
    figure, axes = create_panels(1, 1, 1.5)
    axes[0, 0].barh(["runs"], [len(content.settings.runs)])
    return CaptionedFigure(figure, "How many runs there are: {{ 6 * 7 }} and *stars* stay text.")
