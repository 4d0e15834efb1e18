import functools
import itertools
from collections import Counter
from datetime import UTC, datetime, time, timedelta
from zoneinfo import ZoneInfo, available_timezones

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tasc.schedules import Cron, CronTimes, read_line, read_zone

DAY = 86400
ALL_ZONES = sorted(available_timezones())
# Changes at midnight, at odd minutes, by half an hour, by two hours, and in winter.
ODD_ZONES = [
    "Africa/Cairo",
    "America/Havana",
    "America/Nuuk",
    "America/Sao_Paulo",
    "America/St_Johns",
    "Antarctica/Troll",
    "Australia/Lord_Howe",
    "Europe/Berlin",
    "Europe/Dublin",
    "Pacific/Chatham",
]


def seconds(text):
    return datetime.fromisoformat(f"{text}Z").timestamp()


def next_times(line, zone, after, count):
    times = CronTimes(read_line(line), read_zone(zone)).times_after(after)
    return list(itertools.islice(times, count))


@pytest.mark.parametrize(
    ("line", "zone", "after", "expected"),
    [
        ("0 0 * * 0", "UTC", "2020-08-31T12:00", "09-06T00:00 09-13T00:00"),
        ("15 10,12 * * 1,7", "UTC", "2018-12-08T00:00", "12-09T10:15 12-09T12:15 12-10T10:15"),
        ("0 0 13 * 5", "UTC", "2025-01-01T00:00", "01-03T00:00 01-10T00:00 01-13T00:00"),
        ("30 2 * * *", "America/Los_Angeles", "2025-03-08T12:00", "03-09T10:00 03-10T09:30"),
        ("*/30 * * * *", "America/New_York", "2018-03-11T06:15", "03-11T06:30 03-11T07:00"),
        ("*/30 * * * *", "America/New_York", "2018-03-11T07:00", "03-11T07:30"),
        ("30 * * * *", "Europe/Helsinki", "2017-10-28T23:45", "10-29T00:30 10-29T01:30"),
        ("30 * * * *", "Europe/Helsinki", "2017-10-29T01:30", "10-29T02:30"),
        ("30 2 * * *", "Europe/Berlin", "2015-10-24T12:00", "10-25T00:30 10-26T01:30"),
        ("30 2 * * *", "Europe/Berlin", "2015-10-25T01:10", "10-26T01:30"),
        ("5 30 2 * * *", "Europe/Berlin", "2015-10-24T12:00", "10-25T00:30:05 10-26T01:30:05"),
        ("5 30 2 * * *", "Europe/Berlin", "2025-03-29T12:00", "03-30T01:00 03-31T00:30:05"),
        ("*/20 0 * * *", "America/St_Johns", "2009-11-01T01:53", "11-01T02:30 11-01T03:30"),
        ("* 3 * * *", "Australia/Lord_Howe", "2025-10-04T15:19", "10-04T16:00"),
        ("0 6 * * *", "Pacific/Apia", "2011-12-29T17:00", "12-30T16:00 12-31T16:00"),
        ("*/20 * * * * *", "UTC", "2025-01-01T00:00:19.5", "01-01T00:00:20 01-01T00:00:40"),
        ("@daily", "UTC", "2025-01-01T00:00", "01-02T00:00"),
        (" @HOURLY ", "UTC", "2025-01-01T00:00", "01-01T01:00"),
        ("  0  6 *\t* Mon-FRI ", "UTC", "2025-01-03T06:00", "01-06T06:00"),
        ("0 0 L feb *", "UTC", "2024-01-01T00:00", "02-29T00:00"),
        ("0 0 * * 1#2,5L", "UTC", "2025-01-01T00:00", "01-13T00:00 01-31T00:00"),
    ],
)
def test_a_line_falls_due_at_the_known_times(line, zone, after, expected):
    times = [seconds(f"{after[:4]}-{each}") for each in expected.split()]
    assert next_times(line, zone, seconds(after), len(times)) == times


def test_the_times_end_before_the_calendar_does():
    assert 0 < len(next_times("@yearly", "Asia/Tokyo", seconds("8999-01-01T00:00"), 2000)) < 1000


@functools.cache
def clock_changes(zone):
    def offset(instant):
        return datetime.fromtimestamp(instant, zone).utcoffset()

    days = range(int(seconds("2008-01-01T00:00")), int(seconds("2026-01-01T00:00")), DAY)
    return [
        next(
            instant for instant in range(day, day + DAY + 1, 900) if offset(instant) != offset(day)
        )
        for day in days
        if offset(day) != offset(day + DAY)
    ]


@st.composite
def places(draw):
    """A zone and an instant: anywhere at all, or close to a change of the clocks."""
    if draw(st.integers(0, 3)) == 0:
        zone = ZoneInfo(draw(st.sampled_from(ALL_ZONES)))
        return zone, draw(st.floats(seconds("2012-06-01T00:00"), seconds("2060-01-01T00:00")))
    zone = ZoneInfo(draw(st.sampled_from(ODD_ZONES)))
    return zone, draw(st.sampled_from(clock_changes(zone))) + draw(st.floats(-9000, 9000))


MINUTES = {"*": range(60), "*/20": [0, 20, 40], "0": [0], "15,45": [15, 45]}
HOURS = {"*": range(24), "*/2": range(0, 24, 2), "0": [0], "2": [2], "1-3": [1, 2, 3], "23": [23]}
minutes, hours = st.sampled_from(list(MINUTES)), st.sampled_from(list(HOURS))
lines = st.builds(
    "{}{} {} * * {}".format,
    st.sampled_from(["", "0,30 "]),
    minutes,
    hours,
    st.sampled_from(["*", "sun", "mon-fri"]),
)


@given(lines, places())
def test_the_next_due_time_is_strictly_later_wherever_it_is_asked_from(line, place):
    zone, instant = place
    times = [instant, *next_times(line, zone, instant, 5)]
    assert len(times) == 6
    for earlier, later in itertools.pairwise(times):
        assert earlier < later == CronTimes(line, zone).after(earlier)


@given(st.sampled_from(["", "0 "]), st.integers(0, 59), st.integers(0, 23), places())
@example("0 ", 30, 2, (ZoneInfo("Europe/Berlin"), seconds("2015-10-25T01:00")))
@example("", 30, 23, (ZoneInfo("America/Nuuk"), seconds("2025-03-30T01:00")))
def test_a_daily_line_fires_once_each_local_day(second, minute, hour, place):
    zone, instant = place
    days = []
    for due in next_times(f"{second}{minute} {hour} * * *", zone, instant - 3 * DAY, 6):
        shown, before = (datetime.fromtimestamp(due - back, zone) for back in (0, 1))
        # The clocks passed the line's time just now, be it by a leap.
        [day] = [
            day
            for day in {before.date(), shown.date()}
            if before < datetime.combine(day, time(hour, minute), zone) <= shown
        ] or [shown.date()]
        assert shown.time() == time(hour, minute) or shown - before > timedelta(seconds=1)
        days.append(day)
    assert Counter(b - a for a, b in itertools.pairwise(days)) == {timedelta(days=1): 5}


@given(minutes, hours, places())
def test_a_line_with_a_star_fires_whenever_the_clocks_show_a_match(minute, hour, place):
    zone, instant = place
    hour = hour if minute.startswith("*") else "*"
    marks = itertools.count(int(instant) // 60 * 60 + 60, 60)
    readings = (datetime.fromtimestamp(mark, zone) for mark in marks)
    matches = (
        r.timestamp() for r in readings if r.minute in MINUTES[minute] and r.hour in HOURS[hour]
    )
    expected = list(itertools.islice(matches, 4))
    assert next_times(f"{minute} {hour} * * *", zone, instant, 4) == expected


@settings(max_examples=60)
@given(lines, places(), st.sampled_from([1, 7, 1000]))
@example("30 */2 * * sun", (ZoneInfo("Pacific/Chatham"), seconds("2017-04-01T14:56")), 1)
def test_the_last_missed_times_are_those_that_walking_forward_finds(line, place, count):
    zone, end = place
    cron, start = CronTimes(line, zone), end - DAY
    walked = [start, *itertools.takewhile(lambda due: due <= end, cron.times_after(start))]
    assert list(cron.last_before(start, end, count)) == walked[-count:]


@given(st.sampled_from([5, 6]), st.integers(0, 4), st.text("*0129/,-#LW", max_size=6))
def test_any_line_is_refused_or_has_a_next_time_and_words(length, position, field):
    fields = ["*"] * length
    fields[-1 - position] = field
    try:
        cron = CronTimes(read_line(" ".join(fields)), UTC)
    except ValueError:
        return
    assert cron.after(0) < seconds("2030-01-01T00:00")
    assert Cron(cron.line).describe()
