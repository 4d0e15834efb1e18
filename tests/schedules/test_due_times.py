import itertools
import time
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

import tasc
from supervisors import Clock
from tests.schedules.stage import START, Runs, taking, unread
from tests.waiting import PATIENCE

HOUR, DAY = 3600, 86400
EVERY_MINUTE = pytest.mark.parametrize(
    "schedule", [{"cron": "* * * * *"}, {"interval": "1m", "mode": "rate"}], ids=["cron", "rate"]
)


def test_an_interval_counts_from_the_end_of_a_run(rt, clock):
    runs = Runs(rt, clock, taking(3, 3), interval="10s")
    clock.advance("40s")
    assert runs.began == [10, 23, 36]


def test_a_rate_counts_from_the_previous_due_time(rt, clock):
    runs = Runs(rt, clock, taking(3, 3), interval="10s", mode="rate")
    clock.advance("40s")
    assert runs.began == runs.due == [10, 20, 30, 40]


def test_a_rate_does_not_drift(rt, clock):
    runs = Runs(rt, clock, taking(*[0.03] * 500), interval="100ms", mode="rate")
    clock.advance("50s")
    assert runs.began == [n / 10 for n in range(1, 501)]


@EVERY_MINUTE
def test_immediate_runs_at_once_and_then_on_schedule(rt, clock, schedule):
    runs = Runs(rt, clock, immediate=True, **schedule)
    assert runs.began == [0]
    clock.advance("2m")
    assert runs.began == [0, 60, 120]


@EVERY_MINUTE
def test_a_trigger_leaves_fixed_times_where_they_were(rt, clock, schedule):
    runs = Runs(rt, clock, **schedule)
    clock.advance("20s")
    rt.trigger("timed", "a", due=START - timedelta(days=1))
    clock.advance("100s")
    assert (runs.began, runs.due) == ([20, 60, 120], [-DAY, 60, 120])


@EVERY_MINUTE
def test_a_retry_keeps_its_due_time_and_the_next_run_its_own(rt, clock, schedule):
    runs = Runs(rt, clock, lambda number: 1 / (number > 2), retries=2, backoff="1s", **schedule)
    clock.advance("2m")
    assert (runs.began, runs.due) == ([60, 61, 62, 120], [60, 60, 60, 120])


def test_a_year_of_a_daily_line_runs_once_each_local_day(rt, clock):
    due = tasc.periodic(lambda: tasc.current().due)
    rt.start_scheduler(due, cron="30 2 * * *", timezone="Europe/Berlin", timeout="1m")
    subscription = rt.schedule(due, "a")
    clock.advance("365 days")
    times = unread(subscription)
    assert [each.date() for each in times] == [date(2025, 1, 1) + timedelta(n) for n in range(365)]
    assert {each.tzinfo for each in times} == {ZoneInfo("Europe/Berlin")}
    moved = [each.isoformat() for each in times if f"{each:%H:%M}" != "02:30"]
    assert moved == ["2025-03-30T03:00:00+02:00"]


def test_a_cron_task_is_given_no_interval_and_one_that_it_returns_moves_one_run(rt, clock):
    class Impatient(tasc.TascBehaviour):
        def init(self, task_id, args, state, interval):
            return ("ok", [interval])

        def run(self, task_id, state):
            state = [*state, f"{tasc.current().due:%H:%M}"]
            return ("reschedule", state, "5m") if len(state) == 2 else ("continue", state)

    rt.start_scheduler(Impatient, cron="@hourly", timeout="1s")
    rt.schedule(Impatient, "a")
    clock.advance("3h")
    task = rt.task(Impatient, "a")
    assert task.state == [None, "01:00", "01:05", "02:00", "03:00"]
    assert (task.interval, task.next_due) == (None, START + timedelta(hours=4))


def test_jitter_only_delays_and_loses_no_run(rt, clock):
    runs = Runs(rt, clock, cron="@hourly", jitter="2m")
    clock.advance("1000h 2m")
    assert runs.due == [n * HOUR for n in range(1, 1001)]
    delays = [began - due for began, due in zip(runs.began, runs.due, strict=True)]
    assert 0 <= min(delays) < 20
    assert 100 < max(delays) <= 120


def test_jitter_is_no_misfire(rt, clock):
    runs = Runs(rt, clock, interval="1m", mode="rate", jitter="50s", misfire="skip")
    clock.advance("20m 50s")
    assert runs.due == [n * 60 for n in range(1, 21)]


def test_jitter_lengthens_each_wait_of_an_interval(rt, clock):
    runs = Runs(rt, clock, interval="10s", jitter="5s")
    clock.advance("5m")
    waits = {round(b - a, 3) for a, b in itertools.pairwise([0, *runs.began])}
    assert len(waits) > 10
    assert all(10 <= wait <= 15 for wait in waits)


@EVERY_MINUTE
@pytest.mark.parametrize(
    ("misfire", "due", "skipped"),
    [("once", [180, 240], 2), ("skip", [240], 3), ("all", [60, 120, 180, 240], 0)],
)
def test_misfire_decides_about_a_pause(rt, clock, caplog, schedule, misfire, due, skipped):
    runs = Runs(rt, clock, misfire=misfire, **schedule)
    rt.pause("timed", "a")
    clock.advance("3m 30s")
    rt.resume("timed", "a")
    clock.advance("30s")
    assert runs.due == due
    assert rt.metrics("timed").skipped == skipped
    logged = f"due_times_skipped scheduler='timed' task_id='a' count={skipped}"
    assert (logged in caplog.text) == (skipped > 0)


@EVERY_MINUTE
@pytest.mark.parametrize(
    ("misfire", "began", "skipped"),
    [("once", [60, 181, 240], 1), ("skip", [60, 240], 2), ("all", [60, 181, 181, 240], 0)],
)
def test_misfire_decides_about_a_run_that_overran(rt, clock, schedule, misfire, began, skipped):
    runs = Runs(rt, clock, taking(121), misfire=misfire, **schedule)
    clock.advance("4m")
    assert runs.began == began
    assert rt.metrics("timed").skipped == skipped


@pytest.mark.parametrize(("misfire", "began"), [("once", [210, 270]), ("skip", [270])])
def test_an_interval_has_one_due_time_to_miss(rt, clock, misfire, began):
    runs = Runs(rt, clock, interval="1m", misfire=misfire)
    rt.pause("timed", "a")
    clock.advance("3m 30s")
    rt.resume("timed", "a")
    clock.advance("1m")
    assert runs.began == began


@EVERY_MINUTE
def test_at_most_a_thousand_missed_times_are_made_up_for(rt, clock, schedule):
    runs = Runs(rt, clock, misfire="all", **schedule)
    rt.pause("timed", "a")
    clock.advance("1500m")
    rt.resume("timed", "a")
    clock.advance()
    assert runs.due == [n * 60 for n in range(501, 1501)]
    assert rt.metrics("timed").skipped == 500


@pytest.mark.parametrize("misfire", ["once", "skip"])
def test_a_run_that_waits_for_a_busy_scheduler_still_runs_and_counts_as_late(rt, clock, misfire):
    runs = Runs(rt, clock, taking(30), cron="@hourly", max_concurrency=1, misfire=misfire)
    rt.schedule("timed", "b")
    clock.advance("1h 1m")
    assert (runs.due, runs.began) == ([HOUR, HOUR], [HOUR, HOUR + 30])
    metrics = rt.metrics("timed")
    assert (metrics.lateness.longest, metrics.skipped) == (30, 0)


def test_a_jump_of_ten_years_makes_one_run_without_walking_the_missed_times(rt, clock):
    runs = Runs(rt, clock, cron="* * * * * *")
    clock.jump_wall(timedelta(days=3650))
    assert runs.due == [3650 * DAY]
    assert rt.metrics("timed").skipped == 3650 * DAY - 1
    clock.advance("1s")
    assert runs.due == [3650 * DAY, 3650 * DAY + 1]


@pytest.mark.parametrize("mode", ["delay", "rate"])
@pytest.mark.parametrize("hours", [-1, 24])
def test_an_interval_keeps_its_pace_when_the_wall_clock_jumps(rt, clock, mode, hours):
    runs = Runs(rt, clock, interval="1m", mode=mode)
    clock.advance("90s")
    clock.jump_wall(timedelta(hours=hours))
    clock.advance("90s")
    assert runs.due == runs.began == [60, 120 + hours * HOUR, 180 + hours * HOUR]


def test_a_daily_line_that_just_ran_does_not_repeat_when_the_wall_clock_goes_back(rt, clock):
    runs = Runs(rt, clock, cron="0 6 * * *")
    clock.advance("6h 1m")
    clock.jump_wall(timedelta(hours=-1))
    clock.advance("25h")
    assert runs.due == [6 * HOUR, 30 * HOUR]


def test_a_due_time_that_the_machine_slept_through_runs_when_it_wakes():
    class Sleeper(Clock):
        offset = START.timestamp() - time.time()

        def time(self):
            return time.time() + self.offset

    clock, due = Sleeper(), tasc.periodic(lambda: tasc.current().due)
    with tasc.Runtime(clock=clock) as rt:
        rt.start_scheduler(due, cron="0 6 * * *", timeout="never")
        subscription = rt.schedule(due, "a")
        subscription.ready(PATIENCE)
        clock.offset += 8 * HOUR
        assert subscription.get(PATIENCE) == datetime(2025, 1, 1, 6, tzinfo=UTC)
