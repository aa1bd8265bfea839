"""A quicker report, for tests that look at none of its pictures."""

from matplotlib.figure import Figure
from PIL import Image


def skip_rendering(monkeypatch):
    """Build every figure, but save a blank in its place. Rendering is most of a report's time."""
    blank = Image.new("RGB", (8, 8))
    monkeypatch.setattr(Figure, "savefig", lambda _, path, **options: blank.save(path, "PNG"))
