"""The history of runs, in memory and in each store."""

import pytest

import tasc
from tests.tasks.kit import at, count, fail, play, slow, start


def outcomes(rt, *args, **options):
    return " ".join(run.outcome for run in rt.history("job", *args, **options))


def test_each_attempt_is_recorded_the_newest_first(rt, clock):
    run = play(slow(2), fail, slow(60), count)
    start(rt, run, interval="1m", mode="rate", timeout="5s", retries=1, backoff="1s")
    rt.schedule("job", ("t", 1), detached=True)
    clock.advance("3m")
    last, timed_out, crashed, first = rt.history("job", ("t", 1))
    node = rt.task("job", ("t", 1)).owner
    assert first == tasc.Run(
        task_id=("t", 1), due=at(60), started=at(60), seconds=2, attempt=1, node=node,
        outcome="ok", error=None,
    )  # fmt: skip
    assert (crashed.outcome, crashed.due, crashed.attempt) == ("crashed", at(120), 1)
    assert crashed.error.startswith("Traceback")
    assert crashed.error.endswith("ValueError: boom\n")
    assert (timed_out.outcome, timed_out.due, timed_out.attempt) == ("timed_out", at(120), 2)
    assert (timed_out.started, timed_out.seconds, last.due) == (at(121), 5, at(180))
    assert outcomes(rt, failed=True) == "timed_out crashed"


def test_failures_are_kept_apart_from_the_other_runs(rt, clock):
    start(rt, play(fail, fail, fail), interval="1m", history=2)
    rt.schedule("job", "t", detached=True)
    clock.advance("10m")
    assert outcomes(rt, "t", limit=100) == "ok ok crashed crashed"
    assert [run.due for run in rt.history("job")] == [at(60 * n) for n in (10, 9, 3, 2)]


@pytest.mark.parametrize(
    ("settings", "kept"), [({}, "crashed"), ({"history": 1}, "ok crashed"), ({"history": 0}, "")]
)
def test_a_frequent_task_keeps_only_its_failures_unless_told_otherwise(rt, clock, settings, kept):
    start(rt, play(count, fail), **settings)
    rt.schedule("job", "t", detached=True)
    clock.advance("5s")
    assert outcomes(rt) == kept


def test_a_schedulers_history_has_the_newest_runs_of_all_its_tasks(rt, clock):
    start(rt, interval="1m")
    for id in range(5):
        rt.schedule("job", id, detached=True)
        clock.advance("1s")
    clock.advance("2m")
    assert [run.task_id for run in rt.history("job", limit=7)] == [4, 3, 2, 1, 0, 4, 3]
    assert rt.history("job", "unknown") == []
    with pytest.raises(tasc.InvalidSetting, match="limit"):
        rt.history("job", limit=0)


def test_the_history_outlasts_its_task_and_goes_on_under_the_same_id(rt, clock):
    start(rt, play(fail, "stop", "stop"), interval="1m", evict_after=1)
    for _ in range(3):
        rt.schedule("job", "t", detached=True)
        clock.advance("1m")
    assert outcomes(rt, "t") == "ok ok crashed"


def test_a_setup_that_fails_is_recorded_and_a_long_error_is_cut(rt, clock):
    def shout(*_):
        raise ValueError("start" + "\0x" * 50_000 + "end")

    start(rt, fail, setup=play(None, shout, then=lambda _: None), interval="1m")
    rt.schedule("job", "t", detached=True)
    clock.advance("61s")
    error = rt.history("job", "t")[0].error
    assert (len(error), "start" in error, error.endswith("end\n")) == (10_000, True, True)
