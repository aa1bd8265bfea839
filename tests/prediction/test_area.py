"""The pixels of a map."""

from concurrent.futures import ThreadPoolExecutor
from threading import Lock
from time import sleep

import numpy as np
import shapely
from rasterio.transform import Affine

from earthadapt.prediction.area import Area


def test_threads_take_turns_with_the_outline(monkeypatch):
    """Two threads in one prepared outline corrupt the heap, but too rarely to test for that."""
    in_use = Lock()

    def alone(predicate):
        def checked(*arguments):
            assert in_use.acquire(blocking=False), "another thread is using the outline"
            sleep(0.005)
            answer = predicate(*arguments)
            in_use.release()
            return answer

        return checked

    for name in ("intersects", "contains", "contains_xy"):
        monkeypatch.setattr(shapely, name, alone(getattr(shapely, name)))
    outline = shapely.box(3, 1, 22, 21)
    area = Area("EPSG:4326", Affine(1, 0, 0, 0, -1, 24), 24, 24, outline, coarseness=1, span=1)
    with ThreadPoolExecutor(4) as pool:
        rows = [
            [pool.submit(area.inside, top, left, 8) for left in (0, 8, 16)] for top in (0, 8, 16)
        ]
    expected = np.zeros((24, 24), bool)
    expected[3:23, 3:22] = True
    assert (np.block([[chunk.result() for chunk in row] for row in rows]) == expected).all()
