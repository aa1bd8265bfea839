"""Real samples, which a folder beside the repository may hold. Tests that need them skip."""

import pytest

from tests.support.project import REPOSITORY

REAL_DATA = REPOSITORY.parent / "shared" / "data"
needs_real_data = pytest.mark.skipif(not REAL_DATA.exists(), reason="needs the real samples")
