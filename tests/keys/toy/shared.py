import numpy as np

EPSILON = 1e-6


def normalise(values: list) -> np.ndarray:
    """Return values of unit length."""
    length: float = np.linalg.norm(values)
    if not length:
        raise ValueError("all values are zero")
    return values / (length + EPSILON)


def unused():
    return 1
