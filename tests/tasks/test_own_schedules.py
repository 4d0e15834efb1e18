"""A schedule for each task, in memory and in each store."""

from datetime import UTC, datetime, timedelta, timezone

import pytest

import tasc
from tests.tasks.kit import START, Spy, at, count, fail, ids, named, play, slow, start

HOUR = 3600


def dues(then=count):
    """A run that notes its due time, in hours since the start."""

    def run(*args):
        run.hours.append(round((tasc.current().due - START).total_seconds() / HOUR, 3))
        return then(*args)

    run.hours = []
    return run


def test_each_task_runs_by_its_own_line_and_zone_or_else_by_its_schedulers(rt, clock):
    start(rt, interval=None, cron="0 6 * * *", timezone="Europe/Berlin")
    own = {"tokyo": {"timezone": "Asia/Tokyo"}, "noon": {"cron": "0 12 * * *"}, "plain": {}}
    own |= {"often": {"interval": "90m"}, "fixed": {"timezone": timezone(timedelta(hours=-2))}}
    for id, schedule in own.items():
        rt.schedule("job", id, detached=True, **schedule)
    clock.advance()
    tasks = {id: rt.task("job", id) for id in own}
    assert [task.next_due for task in tasks.values()] == [at(h * HOUR) for h in (21, 11, 5, 1.5, 8)]
    assert (tasks["tokyo"].schedule, tasks["often"].schedule) == (
        "at 06:00 every day (Asia/Tokyo)",
        "every 1h 30m",
    )
    clock.advance("1d")
    assert [rt.task("job", id).state for id in own] == [1, 1, 1, 16, 1]
    assert rt.task("job", "noon").last_success == at(11 * HOUR)


def test_reschedule_keeps_the_state_and_calls_no_init(rt, clock):
    run, init = dues(), Spy("nochange")
    start(rt, run, init=init, interval="1h")
    rt.schedule("job", "t", detached=True)
    clock.advance("90m")
    for schedule, hours in [({"cron": "0 */5 * * *"}, 9), ({"timezone": "Etc/GMT-1"}, 4), ({}, 2)]:
        rt.reschedule("job", "t", **schedule)
        clock.advance(f"{hours}h")
    assert run.hours == [1, 5, 10, 14, 15.5, 16.5]
    assert (rt.task("job", "t").state, len(init.calls)) == (6, 1)


def test_a_later_schedule_replaces_the_tasks_own_only_if_it_gives_one(rt, clock):
    start(rt)
    for schedule, words in [
        ({"cron": "@daily", "timezone": "Asia/Tokyo"}, "at 00:00 every day (Asia/Tokyo)"),
        ({}, "at 00:00 every day (Asia/Tokyo)"),
        ({"cron": "0 1 * * *"}, "at 01:00 every day (UTC)"),
    ]:
        rt.schedule("job", "t", detached=True, **schedule)
        clock.advance()
        assert rt.task("job", "t").schedule == words
    assert rt.task("job", "t").next_due == at(HOUR)


@pytest.mark.parametrize(
    ("schedule", "hours"),
    [({"cron": "@hourly"}, [3, 4, 5]), ({"interval": "1h"}, [3, 4, 5]), ({}, [3, 5])],
)
def test_no_run_is_due_before_start_and_the_task_stops_after_end(rt, clock, schedule, hours):
    start(rt, run := dues(), interval="2h", immediate=True)
    messages = rt.schedule("job", "t", start=at(3 * HOUR), end=at(5.5 * HOUR), **schedule)
    clock.advance("5h 29m")
    task = rt.task("job", "t")
    assert (run.hours, task.next_due) == (hours, None)
    assert task.schedule.endswith("from 2025-01-01T03:00:00+00:00, until 2025-01-01T05:30:00+00:00")
    clock.advance("1m")
    assert (ids(rt), len(list(messages))) == ([], len(hours))


def test_start_and_end_can_be_moved_or_taken_away(rt, clock):
    start(rt, run := dues(), interval=None, cron="@hourly")
    rt.schedule("job", "t", detached=True, start=at(10 * HOUR), end=at(10 * HOUR))
    clock.advance("30m")
    rt.reschedule("job", "t", start=at(2 * HOUR))
    clock.advance("3h")
    rt.reschedule("job", "t", end=None)
    clock.advance("9h")
    assert run.hours == [*range(2, 13)]


def test_a_run_in_progress_and_its_retries_outlast_a_reschedule(rt, clock):
    run = dues(play(slow(600, fail), fail))
    start(rt, run, interval=None, cron="0 1 * * *", retries=2, backoff="1h", max_backoff="1h")
    rt.schedule("job", "t", detached=True)
    clock.advance("65m")
    rt.reschedule("job", "t", cron="0 1,2,8 * * *")
    clock.advance("10h")
    assert run.hours == [1, 1, 1, 2, 8]


@pytest.mark.parametrize(("misfire", "owed"), [("all", [1, 2, 3]), ("once", [3]), ("skip", [])])
def test_times_missed_before_a_reschedule_are_those_of_the_old_schedule(rt, clock, misfire, owed):
    start(rt, run := dues(), interval=None, cron="@hourly", misfire=misfire)
    rt.schedule("job", "t", detached=True)
    clock.advance()
    rt.pause("job", "t")
    clock.advance("3h 40m")
    rt.reschedule("job", "t", cron="30 * * * *")
    clock.advance("1m")
    rt.resume("job", "t")
    clock.advance("1h")
    assert run.hours == [*owed, 4.5]
    skipped = [each.due for each in rt.history("job", "t") if each.outcome == "skipped"]
    assert skipped == [at(hour * HOUR) for hour in (3, 2, 1) if hour not in owed]


@pytest.mark.parametrize(
    ("schedule", "remedy"),
    [
        ({"cron": "61 * * * *"}, "five fields"),
        ({"timezone": "Europe/Berln"}, "did you mean 'Europe/Berlin'"),
        ({"cron": "@daily", "interval": "1h"}, "keep one"),
        ({"start": datetime(2025, 1, 1)}, "time zone"),
        ({"start": at(9), "end": at(8)}, "before start"),
        ({"cronn": "@daily"}, "did you mean 'cron'"),
    ],
)
def test_a_bad_schedule_raises_at_the_call_and_leaves_the_task(rt, clock, schedule, remedy):
    start(rt)
    rt.schedule("job", "t", detached=True, interval="1h", start=at(60))
    clock.advance()
    before = rt.task("job", "t")
    for call in (rt.schedule, rt.reschedule):
        with pytest.raises(tasc.InvalidSetting, match=remedy):
            call("job", "t", **schedule)
    with pytest.raises(tasc.InvalidSetting, match="before start"):
        rt.reschedule("job", "t", end=at(59))
    clock.advance()
    assert rt.task("job", "t") == before


def test_a_clock_that_was_far_ahead_silences_no_cron_task(rt, clock, logs):
    start(rt, run := dues(), interval=None, cron="@hourly")
    rt.schedule("job", "t", detached=True)
    for step in (timedelta(days=365), timedelta(days=-365)):
        clock.advance("1m")
        clock.jump_wall(step)
    clock.advance("2h")
    assert (run.hours, len(named(logs, "clock_went_back"))) == ([365 * 24, 1, 2], 1)
    clock.jump_wall(timedelta(hours=-2))
    clock.advance("3h")
    assert run.hours[3:] == [3]


def test_a_rate_spaces_the_runs_of_all_tasks(rt, clock):
    start(rt, run := Spy(count, clock), interval=None, cron="@hourly", rate="30/m", misfire="skip")
    for id in range(5):
        rt.schedule("job", id, detached=True)
    clock.advance("1h")
    assert rt.metrics("job").message_queue_len == 4
    assert sorted(task.status for task in rt.tasks("job")) == ["idle", *["waiting"] * 4]
    rt.stop_task("job", next(task.task_id for task in rt.tasks("job") if task.status == "waiting"))
    clock.advance("1m")
    assert run.times == [HOUR + seconds for seconds in (0, 2, 4, 6)]


@pytest.mark.in_memory
def test_cron_checks_a_line_for_a_form(rt):
    cron = tasc.Cron("30 2 * * *", timezone="Europe/Berlin")
    times = cron.next(datetime(2025, 3, 29, 12, tzinfo=UTC), count=2)
    assert [f"{each:%d %H:%M%z}" for each in times] == ["30 03:00+0200", "31 02:30+0200"]
    assert (cron.describe(), len(cron.next())) == ("at 02:30 every day", 1)
    for call in (
        lambda: tasc.Cron("* *"),
        lambda: tasc.Cron("@daily", "Mars"),
        lambda: cron.next(5),
    ):
        with pytest.raises(tasc.InvalidSetting):
            call()


def test_each_edit_during_a_run_governs_until_the_next(rt, clock):
    dues, behave = [], play(slow(4 * HOUR))
    run = Spy(lambda *args: dues.append(tasc.current().due) or behave(*args))
    start(rt, run, interval=None, cron="0 6 * * *", timeout="10h")
    rt.schedule("job", "t")
    clock.advance("6h 10m")
    rt.reschedule("job", "t", cron="0 7 * * *")
    clock.advance("2h")
    rt.reschedule("job", "t", cron="0 12 * * *")
    clock.advance("6h")
    assert dues == [at(6 * HOUR), at(7 * HOUR), at(12 * HOUR)]


def test_a_pause_holds_the_runs_that_wait_for_the_rate(rt, clock):
    start(rt, run := Spy(("continue", 0)), interval=None, cron="0 6 * * *", rate="1/1h")
    for id in range(3):
        rt.schedule("job", id)
    clock.advance("6h 5m")
    for id in range(3):
        rt.pause("job", id)
    clock.advance("6h")
    assert len(run.calls) == 1
    for id in range(3):
        rt.resume("job", id)
    clock.advance("3h")
    assert len(run.calls) == 3
