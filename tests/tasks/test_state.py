from datetime import UTC

import pytest
from hypothesis import given
from hypothesis import strategies as st

from supervisors import Clock
from tasc.schedules import CronSchedule, FixedRate, Schedule
from tasc.tasks.behaviour import NOTHING
from tasc.tasks.task import Retry, Snapshot, TaskState

pytestmark = pytest.mark.usefixtures("no_threads")

misfires = st.sampled_from(["once", "skip", "all"])
schedules = st.one_of(
    st.builds(Schedule, st.just(Clock()), st.just(UTC), misfires),
    st.builds(FixedRate, st.just(Clock()), st.just(UTC), misfires),
    st.builds(CronSchedule, st.just("* * * * *"), st.just(Clock()), st.just(UTC), misfires),
)
intervals = st.integers(1, 300).map(float)
runs = st.lists(st.tuples(st.integers(0, 900), st.integers(0, 90), st.booleans()), max_size=20)


def started(schedule, interval):
    state = TaskState(1, None if schedule.on_wall_clock else interval)
    state.joined(schedule, 0.0, (0, None), (), detached=False, immediate=False)
    return state


def as_snapshot(state):
    return Snapshot(*(getattr(state, name) for name in Snapshot._fields))


@given(schedules, intervals, runs)
def test_no_due_time_or_run_number_comes_twice_however_late_the_runs(schedule, interval, runs):
    state, now, seen = started(schedule, interval), 0.0, []
    for late, took, emits in runs:
        now = max(now, state.due) + late
        state.catch_up(schedule, now, overran=False)
        now = max(now, state.due) + took
        seen.append((state.due, state.number))
        state.ran("message" if emits else NOTHING, state.value + 1)
        state.move_on(schedule, now, was_due=True)
    for column in zip(*seen, strict=True):
        assert list(column) == sorted(set(column))
    assert (state.value, state.seq) == (len(runs), sum(emits for *_, emits in runs))


@given(intervals, st.integers(0, 10**6))
def test_the_short_way_through_a_run_ends_where_the_long_one_does(interval, now):
    schedule = Schedule(Clock(), UTC, "once")
    short, long = started(schedule, interval), started(schedule, interval)
    for state in short, long:
        state.try_again(Retry(0, 2, True))
    short.ran("message", 1, now + interval)
    long.ran("message", 1)
    long.move_on(schedule, now, was_due=True)
    assert as_snapshot(short) == as_snapshot(long)


@given(schedules, intervals, st.lists(st.booleans()))
def test_later_joins_move_no_due_time_and_one_detached_join_is_enough(schedule, interval, joins):
    state = started(schedule, interval)
    due = state.due
    for now, detached in enumerate(joins):
        state.joined(schedule, now, (NOTHING, None), [now], detached, immediate=True)
    assert (state.due, state.value, state.detached) == (due, 0, any(joins))


@given(st.builds(Snapshot, *[st.integers()] * len(Snapshot._fields)), st.booleans())
def test_loading_sets_every_stored_field_and_leaves_the_pause(snapshot, paused):
    state = TaskState(0, None)
    state.paused = paused
    state.load(snapshot)
    assert (as_snapshot(state), state.paused) == (snapshot, paused)
