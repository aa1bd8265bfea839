"""Which class of another task is which of the trained one."""

import re
from collections.abc import Mapping, Sequence

from earthadapt.runtime.errors import UserError, unknown_name
from earthadapt.tiles.modality import MISSING_CLASS
from earthadapt.tiles.shift_settings import NOTHING
from earthadapt.tiles.task_kinds import TASK_KINDS


def map_classes(
    ours: Sequence[str],
    theirs: Sequence[str],
    mapping: Mapping[str, str] | None,
    task_kind: str,
    shift: str,
) -> list[int]:
    """For each of their classes, its position among ours, or -1 to leave it out."""
    field = f"shifts.{shift}.classes"
    targets = [_position(name, ours) for name in theirs]
    for source, target in (mapping or {}).items():
        if (place := _position(source, theirs)) == MISSING_CLASS:
            raise UserError(f"{field}: {unknown_name('class of the test set', source, theirs)}")
        targets[place] = _position(target, ours)
        if targets[place] == MISSING_CLASS and target != NOTHING:
            raise UserError(f"{field}: {unknown_name('trained class', target, ours)}")
    if mapping is None and MISSING_CLASS in targets:
        stranger = theirs[targets.index(MISSING_CLASS)]
        raise UserError(
            f"{field}: the test set's class {stranger!r} was not trained. Map it to a class that "
            f"was, or leave it out, as in classes: {{{stranger}: {NOTHING}}}."
        )
    unmatched = [name for place, name in enumerate(ours) if place not in targets]
    # A tile's silence on a class that its source never labels is no absence.
    if len(unmatched) == len(ours) or (unmatched and TASK_KINDS[task_kind].has_several_classes):
        raise UserError(f"{field}: no class of the test set maps to {', '.join(unmatched)}.")
    return targets


def _position(name: str, classes: Sequence[str]) -> int:
    """Find a class by its exact name, or else whatever the case, spaces and underscores."""
    if name in classes:
        return classes.index(name)
    wanted, *plain = (re.sub(r"[\s_]", "", each).casefold() for each in (name, *classes))
    return plain.index(wanted) if plain.count(wanted) == 1 else MISSING_CLASS
