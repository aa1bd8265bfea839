"""Date windows. As in Earth Engine, each leaves out its end."""

from collections.abc import Iterable
from datetime import UTC, date, datetime, timedelta

Window = tuple[date, date]
NORTHERN_SEASON, SOUTHERN_SEASON = (5, 6, 7, 8, 9), (1, 2, 3, 11, 12)


def month_start(day: date, months_later: int = 0) -> date:
    year, month = divmod(12 * day.year + day.month - 1 + months_later, 12)
    return date(year, month + 1, 1)


def months_up_to(day: date, count: int) -> Window:
    """Return the window of `count` months that ends with the month of `day`."""
    return month_start(day, 1 - count), month_start(day, 1)


def whole_year(year: int) -> Window:
    return date(year, 1, 1), date(year + 1, 1, 1)


def growing_season(year: int, lat: float) -> tuple[Window, ...]:
    return in_months(year, NORTHERN_SEASON if lat >= 0 else SOUTHERN_SEASON)


def in_months(year: int, months: Iterable[int]) -> tuple[Window, ...]:
    return _joined(months_up_to(date(year, month, 1), 1) for month in months)


def in_leaf(year: int, seasons: Iterable[tuple[int, int]]) -> tuple[Window, ...]:
    """Return windows from each season's first and last day of the year, where 1 is 1 January."""
    start, end = whole_year(year)
    return _joined(
        (start + timedelta(max(int(first), 1) - 1), min(start + timedelta(int(last)), end))
        for first, last in seasons
    )


def day_of(milliseconds: float) -> date:
    return datetime.fromtimestamp(milliseconds / 1000, UTC).date()


def _joined(windows: Iterable[Window]) -> tuple[Window, ...]:
    joined: list[Window] = []
    for start, end in sorted(windows):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        elif start < end:
            joined.append((start, end))
    return tuple(joined)
