"""Time to remove overlaps among ten times the points: scattered alike, and all in one field.

Run `python -m benchmarks.overlaps`. It exits with 1 if either takes over 20 times as long.
"""

import sys
from time import perf_counter

import numpy as np

from earthadapt.labels.point_set import resolve_overlaps

FEW, MANY = 30_000, 300_000
MAX_RATIO = 20
# The side of the square that the points lie in. Scattered ones have about five neighbours each.
DEGREES = {"scattered": lambda count: 0.01 * count**0.5, "in one field": lambda count: 0.05}


def seconds(count: int, degrees: float) -> float:
    lon, lat = np.random.default_rng(0).uniform(0, degrees, (2, count))
    times = []
    for _ in range(3):
        started = perf_counter()
        resolve_overlaps(lon, lat, 1300)
        times.append(perf_counter() - started)
    return min(times)


def main() -> int:
    ratios = []
    for name, side in DEGREES.items():
        few, many = (seconds(count, side(count)) for count in (FEW, MANY))
        ratios.append(many / few)
        print(f"{name}: {FEW:,} points {few:.2f} s, {MANY:,} {many:.2f} s: {ratios[-1]:.1f} times")
    return int(max(ratios) > MAX_RATIO)


if __name__ == "__main__":
    sys.exit(main())
