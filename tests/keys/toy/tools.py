def distance(metres: int):
    """An agent reads this, and the annotation."""
    return metres
