"""The checks of a task's shifts that open a file."""

from pathlib import Path

from earthadapt.runtime.errors import UserError
from earthadapt.study.grid import Grid
from earthadapt.study.points import TablePoints


def check_shift_files(grid: Grid, task: str) -> None:
    for name, shift in grid.study.shifts_of(task).items():
        if isinstance(shift.region, Path):
            from earthadapt.tiles.regions import read_polygons

            read_polygons(shift.region, f"shifts.{name}.region")
        if not shift.test_on:
            continue
        ours, theirs = (_class_names(grid.study.tasks[each]) for each in (task, shift.test_on))
        # Classes that come with a download are checked by a job that training waits for.
        if ours and theirs:
            from earthadapt.tiles.class_mapping import map_classes

            try:
                map_classes(ours, theirs, shift.classes, grid.study.tasks[task].kind, name)
            except UserError as error:
                raise UserError(f"{grid.file}: {error}") from error


def _class_names(task: object) -> tuple[str, ...]:
    points = getattr(task, "points", None)
    if isinstance(points, TablePoints) and points.classes:
        from earthadapt.sources.labels.reader import read_points

        return read_points(points).classes
    return getattr(task, "class_names", ())
