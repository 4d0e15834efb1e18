"""Schedules as people type them."""

import re
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tasc
from tasc.schedules import read_line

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
        ("0 6 * * * /usr/bin/backup --all", "five fields comes a crontab's command, \"/usr/bin/b"),
        ("0 6 * * * www-data php artisan schedule:run", 'command, "www-data php artisan'),
        ("0 6 * * * run-parts daily", 'command, "run-parts daily"; write only "0 6 * * *"'),
        ("0 6 * * * [ -x backup ] && backup", 'write only "0 6 * * *"'),
        ("0 6 * * * $HOME", 'command, "$HOME"'),
        ("0 6 * * * w", 'command, "w"'),
        ("0 6 * * * mon check", 'command, "mon check"'),
        ("0 6 1 jan mon echo a, b H # c", 'write only "0 6 1 jan mon"'),
        ("0 6 * * * echo" + " word" * 300, 'write only "0 6 * * *"'),
        ("0 0 6 * * * backup", 'command, "backup"; write only "0 0 6 * * *"'),
        ("0 0 6 * * monday", "bad day-of-week"),
        ("0 9 * * mon, fri", 'a space ends a field, so none may stand inside one; write "0 9 * *'),
        ("0 9 * * mon, wed, fri", 'write "0 9 * * mon,wed,fri"'),
        ("0, 30 9 - 17 * jan ,jul *", 'write "0,30 9-17 * jan,jul *"'),
        ("* /5 * * * * backup", 'write "*/5 * * * *"'),
        ("*/90 * * * *", "the step in */90 is wider than the minute field"),
        ("0-59/90 * * * *", "wider than the minute field"),
        ("0 6,*/48 * * *", "wider than the hour field"),
        ("*/61 * * * * *", "wider than the second field"),
        ("0 0 */45 * *", "wider than the day field"),
        ("@daily backup # all", 'command; write only "@daily"'),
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


def test_a_step_may_be_as_wide_as_its_field():
    assert tasc.Cron("*/60 */24 * * *").next(AFTER, 3) == tasc.Cron("@daily").next(AFTER, 3)


@pytest.mark.parametrize("settings", [{"retention": "1M"}, {"rate": "1000/M"}, {"rate": "5/1M"}])
def test_a_capital_m_is_refused_in_a_pool_too(rt, settings):
    with pytest.raises(tasc.InvalidSetting, match="minutes or months"):
        rt.start_pool("mail", **settings)
