"""Where the bars of a chart and the boxes of a group's graph go."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tasc.admin.replies import Reply
from tasc.engine.activity import SLOT_SECONDS, SLOTS, Sample
from tasc.settings.durations import format_duration

BARS, BAR_HEIGHT = 60, 60
BOX_WIDTH, BOX_HEIGHT, COLUMN, ROW = 170, 50, 220, 66


class Bar(NamedTuple):
    minutes_ago: int
    height: float
    label: str


class Chart(NamedTuple):
    title: str
    headline: str
    peak: str
    bars: list[Bar]


def charts(samples: Sequence[Sample], now: float) -> list[Chart]:
    """Of the last hour, with a bar for each minute."""
    minutes: dict[int, list[Sample]] = defaultdict(list)
    for each in samples:
        ago = int(now // 60) - (each.slot * SLOT_SECONDS - 1) // 60
        if ago < SLOTS * SLOT_SECONDS // 60:
            minutes[max(ago, 0)].append(each)

    def chart(
        title: str, measure: Callable[[Sequence[Sample]], float], show: Callable[[float], str]
    ) -> Chart:
        values = {ago: measure(found) for ago, found in minutes.items()}
        peak = max(values.values(), default=0)
        bars = [
            Bar(ago, round(max(value / peak * BAR_HEIGHT, 1.5), 1), show(value))
            for ago, value in values.items()
            if value > 0
        ]
        return Chart(title, show(measure(samples)), show(peak), bars)

    count = "{:,.0f}".format
    latest = [each for each in samples if each.slot >= now / SLOT_SECONDS - 2][-1:]
    backlog = chart("Backlog", _backlog, count)
    return [
        chart("Runs", lambda found: sum(each.runs for each in found), count),
        chart("Failures", lambda found: sum(each.failures for each in found), count),
        chart("Lateness", _mean_lateness, duration),
        backlog._replace(headline=count(_backlog(latest))),
    ]


def _mean_lateness(samples: Sequence[Sample]) -> float:
    return sum(each.lateness for each in samples) / (sum(each.timed for each in samples) or 1)


def _backlog(samples: Sequence[Sample]) -> float:
    return max((each.waiting + each.stored_waiting for each in samples), default=0)


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.1f}ms" if seconds < 1 else format_duration(round(seconds, 1))


class Graph(NamedTuple):
    width: int
    height: int
    boxes: list[tuple[int, int, Reply]]
    arrows: list[str]
    """As SVG paths."""


def graph(members: Sequence[Reply], edges: Sequence[Sequence[str]]) -> Graph:
    """Each member stands to the right of all that it waits for, which were queued before it."""
    rows, places = Counter[int](), dict[str, tuple[int, int]]()
    for member in members:
        before = (places[a][0] for a, b in edges if b == member["id"] and a in places)
        x = max(before, default=-COLUMN) + COLUMN
        places[member["id"]] = x, rows[x] * ROW
        rows[x] += 1
    return Graph(
        max(rows, default=0) + BOX_WIDTH,
        max(rows.values(), default=1) * ROW,
        [(*places[member["id"]], member) for member in members],
        [_arrow(places[a], places[b]) for a, b in edges],
    )


def _arrow(start: tuple[int, int], end: tuple[int, int]) -> str:
    x, y, to_y = start[0] + BOX_WIDTH, start[1] + BOX_HEIGHT // 2, end[1] + BOX_HEIGHT // 2
    if end[0] - start[0] > COLUMN:  # It passes below the boxes in between.
        below, gap = start[1] + (BOX_HEIGHT + ROW) // 2, COLUMN - BOX_WIDTH
        bend = end[0] - gap // 2
        down = f"M{x} {y}C{x + gap // 2} {y} {x + gap // 4} {below} {x + gap} {below}"
        return f"{down}H{end[0] - gap}C{bend} {below} {bend} {to_y} {end[0] - 3} {to_y}"
    bend = (x + end[0]) // 2
    return f"M{x} {y}C{bend} {y} {bend} {to_y} {end[0] - 3} {to_y}"
