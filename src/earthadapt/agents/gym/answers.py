"""Finding the answer in a reply, and judging it without a model."""

import re
from math import isclose

MARK = re.compile(r"final answer\s*:", re.IGNORECASE)
TOLERANCE = 1e-6


def final_answer(reply: str) -> str:
    """What follows the last `Final Answer:`, or else the whole reply."""
    return MARK.split(reply)[-1].strip()


def matches(answer: str, gold: str) -> bool:
    given, wanted = _plain(answer), _plain(gold)
    try:
        return given == wanted or isclose(float(given), float(wanted), rel_tol=TOLERANCE)
    except ValueError:
        return False


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).lstrip(" *`\"'").rstrip(" *`\"'.")
