"""Schedules as people type them."""

import re
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tasc
from tasc.schedules.cron import read_line

AFTER = datetime(2027, 1, 1, tzinfo=UTC)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("0 0 2 * * ?", "0 2 * * *"),
        ("0 0 3 ? * MON", "0 3 * * 1"),
        ("0 0 ? * 1", "0 0 * * 1"),
        ("0 0 12 15 * ? *", "0 12 15 * *"),
        ("0 0 12 ? * 2-6 *", "0 12 * * mon-fri"),
        ("0 0 12 ? * 6L *", "0 12 * * 5L"),
        ("0 0 12 ? * 6#3 *", "0 12 * * 5#3"),
        ("0 9 * * mon-sun", "0 9 * * *"),
        ("0 9 * * wed,SAT-SUN", "0 9 * * 0,3,6"),
        ("0 9 * * 6-0", "0 9 * * 0,6"),
        ("0 9 * * sun-sun", "0 9 * * 0"),
        ("0 9 * * 0-0", "0 9 * * 0"),
    ],
)
def test_a_line_of_another_scheduler_means_what_it_means_there(theirs, ours):
    assert tasc.Cron(theirs).next(AFTER, 15) == tasc.Cron(ours).next(AFTER, 15)


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("0 6 * * * /usr/bin/backup --all", 'write only "0 6 * * *"'),
        ("0 6 * * 1 root backup", 'write only "0 6 * * 1"'),
        ("@daily backup", 'write only "@daily"'),
        ("0 6 * * * # daily", 'comment; write only "0 6 * * *"'),
        ("@reboot", "immediate = true"),
        ("@every 1h30m", 'interval = "1h30m"'),
        ("CRON_TZ=Asia/Tokyo 0 6 * * *", 'cron = "0 6 * * *", timezone = "Asia/Tokyo"'),
        ("rate(5 minutes)", 'interval = "5 minutes"'),
        ("cron(0 12 * * ? *)", 'AWS, with a year last; write "0 12 * * *"'),
        ("0 18 ? * 2-6 *", 'write "0 18 * * mon-fri"'),
        ("0 0 12 ? * 2", "Quartz, where Sunday is 1"),
        ("0 0 12 * * ? 2030", "the year of Quartz"),
        ("0 0 12 15W * ?", "Quartz's forms"),
        ("H/15 * * * *", "Jenkins"),
        ("0 H(0-7) * * *", "Jenkins"),
        ("0 22-2 * * *", "a range runs upward"),
        ("0 9 * * fri-mon", "a range runs upward"),
    ],
)
def test_one_that_could_be_misread_is_refused_by_name(line, remedy):
    with pytest.raises(tasc.InvalidSetting, match=re.escape(remedy)):
        tasc.Cron(line)


PIECES = st.sampled_from([*"*?,-/#LWH0127", "sun", "MON", "jan", "*/2", "1-5"])


@given(st.lists(st.just("*") | st.lists(PIECES, min_size=1, max_size=3).map("".join), max_size=8))
def test_any_line_is_refused_or_read_as_one_that_stays_the_same(fields):
    try:
        line = read_line(" ".join(fields))
    except ValueError:
        return
    assert read_line(line) == line


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("GMT+8", "Etc/GMT-8"),
        ("UTC-05:00", "Etc/GMT+5"),
        ("Z", "UTC"),
        ("new york", "America/New_York"),
        ("Asia/Tokio", None),
        ("+05:30", None),
        ("CEST", None),
        ("JST", None),
        ("Asia/Mumbai", None),
        ("America/Boston", None),
    ],
)
def test_a_hint_for_a_zone_keeps_the_time_that_was_meant(name, hint):
    remedy = re.escape(f"did you mean {hint!r}") if hint else "use an IANA name"
    with pytest.raises(tasc.InvalidSetting, match=remedy):
        tasc.Cron("@daily", name)


@pytest.mark.parametrize(
    ("settings", "event"),
    [
        ({"cron": "*/90 * * * *"}, "cron_step_too_wide"),
        ({"cron": "0 */48 * * *"}, "cron_step_too_wide"),
        ({"interval": "1M"}, "duration_is_minutes"),
        ({"interval": "1h", "rate": "1000/M"}, "duration_is_minutes"),
        ({"interval": 3600}, "duration_is_milliseconds"),
        ({"interval": "1h", "timeout": 300}, "duration_is_milliseconds"),
        ({"cron": "*/60 */24 * * *"}, None),
        ({"interval": 60_000, "timeout": 1500, "linger": "1 Min"}, None),
    ],
)
def test_a_likely_slip_is_accepted_with_a_warning(rt, caplog, settings, event):
    rt.start_scheduler(tasc.periodic(print), **{"timeout": "1m"} | settings)
    assert [each.getMessage().split()[0] for each in caplog.records] == [event] * bool(event)


def test_so_is_one_in_a_pool(rt, caplog):
    rt.start_pool("mail", retention="1M")
    assert "duration_is_minutes" in caplog.text


def test_a_step_that_is_too_wide_is_described_as_it_runs():
    assert tasc.Cron("*/90 * * * *").describe() == tasc.Cron("@hourly").describe()
