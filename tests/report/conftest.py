import pytest

from earthadapt.report import build, writing
from earthadapt.report.figures import data


@pytest.fixture(autouse=True)
def small_pictures(monkeypatch):
    monkeypatch.setattr(writing, "PRINT_DPI", 40)


@pytest.fixture
def without_figures_of_tiles(monkeypatch):
    """Skip the figures that are the same whichever runs there are. Other tests draw them."""
    figures = [f for f in build.FIGURES if f not in (data.draw_split_map, data.draw_labels)]
    monkeypatch.setattr(build, "FIGURES", figures)
