import re
from datetime import timedelta

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tasc.options import MAX_SECONDS, format_duration, milliseconds_to_seconds, to_seconds

UNITS = {"ms": 0.001, "s": 1, "seconds": 1, "m": 60, "min": 60, "h": 3600, "days": 86400}


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        ("250ms", 0.25),
        ("1.5s", 1.5),
        (".5 s", 0.5),
        ("1h 30m", 5400),
        ("1H30M", 5400),
        ("1 hour, 30 minutes", 5400),
        ("2 days", 172800),
        ("1w", 604800),
        ("0s", 0),
        (0, 0),
        (0.0, 0),
        ("0", 0),
        ("1h 30M", 5400),
        ("1M 30S", 90),
        ("90 MIN", 5400),
        ("250MS", 0.25),
        ("10\N{MICRO SIGN}s", 1e-5),
        ("5\N{NO-BREAK SPACE}s", 5),
        ("\N{FULLWIDTH DIGIT FIVE}s", 5),
        (timedelta(minutes=2), 120),
    ],
)
def test_a_duration_is_read_however_it_is_written(value, seconds):
    assert to_seconds(value) == milliseconds_to_seconds(value) == seconds


@pytest.mark.parametrize(
    ("value", "remedy"),
    [
        (5, 'write "5s" for seconds or "5ms" for milliseconds'),
        (1.5, 'write "1.5s"'),
        ("30", 'write "30s"'),
        ("1M", "M may mean minutes or months"),
        (" 6 M ", "M may mean minutes or months"),
        ("1M 15d", "M may mean minutes or months"),
        ("1M 30m", "M may mean minutes or months"),
        (False, "write a duration such as"),
        ("1,5s", "a comma in a number is ambiguous"),
        ("1 month", "'month' is not a unit"),
        ("1h 30", "write a duration such as"),
        ("1:30", "write a duration such as"),
        ("1 500ms", "write a duration such as"),
        ("", "write a duration such as"),
        (True, "write a duration such as"),
        (None, "write a duration such as"),
        (float("nan"), "write a duration such as"),
        ("-5s", "cannot be negative"),
        (timedelta(seconds=-1), "cannot be negative"),
        ("40000 days", "over 100 years"),
        ("1s " * 50, "longer than 100 characters"),
    ],
)
def test_what_is_no_duration_is_refused_with_the_remedy(value, remedy):
    with pytest.raises(ValueError, match=re.escape(remedy)):
        to_seconds(value)


def test_where_milliseconds_are_allowed_only_a_whole_number_stands_for_them():
    assert milliseconds_to_seconds(1500) == 1.5
    for value, remedy in [(1.5, "unit"), (True, "such as"), (-1, "negative"), (10**400, "years")]:
        with pytest.raises(ValueError, match=remedy):
            milliseconds_to_seconds(value)


@pytest.mark.parametrize("number", [1, 30, 99, 120, 300, 3600, 86400])
def test_milliseconds_that_look_like_seconds_are_refused_with_both_readings(number):
    with pytest.raises(ValueError, match=f'"{number}s" for seconds or "{number}ms"'):
        milliseconds_to_seconds(number)


@given(
    st.lists(st.tuples(st.integers(0, 999), st.sampled_from(list(UNITS))), min_size=1, max_size=4),
    st.sampled_from([str.lower, str.upper, str.title]),
    st.lists(st.text(" \t", max_size=2), min_size=2, max_size=2),
)
def test_case_and_spacing_change_nothing(parts, case, spaces):
    text = "".join(f"{spaces[0]}{count}{spaces[1]}{case(unit)}" for count, unit in parts)
    assume("m" not in dict(map(reversed, parts)) or case is str.lower)  # "M" may be months.
    assert to_seconds(text) == pytest.approx(sum(count * UNITS[unit] for count, unit in parts))


@given(
    st.binary().map(lambda raw: raw.decode("utf-16", "replace"))
    | st.text("0123456789.,- \nsmhdwe_٣²")
    | st.floats()
    | st.integers()
    | st.timedeltas()
)
def test_any_value_is_read_into_range_or_refused(value):
    try:
        seconds = milliseconds_to_seconds(value)
    except ValueError:
        return
    assert 0 <= seconds <= MAX_SECONDS


@given(st.integers(0, MAX_SECONDS * 1000))
def test_a_duration_in_words_reads_back_the_same(milliseconds):
    assert to_seconds(format_duration(milliseconds / 1000)) == milliseconds / 1000
