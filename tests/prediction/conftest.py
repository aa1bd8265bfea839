import pytest

from earthadapt.prediction import maps


@pytest.fixture
def with_preview():
    """Let this test's maps draw their PNG, which takes longer than a small map does."""


@pytest.fixture(autouse=True)
def skip_preview(request, monkeypatch):
    if "with_preview" not in request.fixturenames:
        monkeypatch.setattr(maps.MapJob, "_write_preview", lambda *_: None)
