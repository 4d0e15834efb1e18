"""Large graphs. Work is counted, and never timed."""

import itertools
import sys
import threading
import traceback

import pytest

from tasc.jobs.dispatcher import Dispatcher
from tests.jobs.kit import echo, fail, work

pytestmark = pytest.mark.slow

MANY = 100_000


def chain(queue, root, length):
    job = root
    for _ in range(length):
        job = queue(increment, (job,))
    return job


def fan_in(queue, root, width):
    return queue(add, [queue(increment, (root,)) for _ in range(width)])


def increment(n):
    return n + 1


def add(*numbers):
    return sum(numbers)


@pytest.fixture
def pool(new_pool):
    return new_pool(1)


@pytest.fixture
def notices(monkeypatch):
    """For each time that a job hears of a dependency: the stack's depth, if it was sampled."""
    depths, on_dependency_done = [], Dispatcher.on_dependency_done

    def counting(*args):
        depths.append(0 if len(depths) % 1000 else sum(1 for _ in traceback.walk_stack(None)))
        return on_dependency_done(*args)

    monkeypatch.setattr(Dispatcher, "on_dependency_done", counting)
    return depths


def test_a_chain_of_100_000_passes_each_result_on_once(pool, clock, notices):
    last = chain(pool.queue, pool.queue(echo, (0,), delay="1s"), MANY)
    clock.advance("1s")
    assert (last.result(0), len(notices)) == (MANY, MANY)
    assert max(notices) < 30


def test_a_failure_cancels_a_chain_of_100_000_without_recursion(pool, clock, notices):
    last = chain(pool.queue, pool.queue(fail, delay="1s"), MANY)
    clock.advance("1s")
    assert (last.status, len(notices)) == ("cancelled", MANY)
    assert max(notices) < 30


def test_a_fan_in_of_100_000_hears_of_each_dependency_once(pool, clock, notices):
    pool.submit(work, 1)  # Holds the one worker, so that all the dependencies are unfinished.
    last = pool.queue(add, [pool.submit(increment, 0) for _ in range(MANY)])
    clock.advance("1s")
    assert (last.result(0), len(notices)) == (MANY, MANY)
    assert max(notices) < 30


@pytest.mark.parametrize("shape", [chain, fan_in])
@pytest.mark.parametrize("ending", [echo, fail])
def test_four_times_the_jobs_run_four_times_the_lines_undo_included(new_pool, clock, shape, ending):
    def lines_for(count):
        lines = itertools.count()

        def trace(frame, _event, _argument):
            if frame.f_globals.get("__name__", "").startswith("tasc.jobs"):
                next(lines)
                return trace
            return None

        before = sys.gettrace(), threading.gettrace()
        sys.settrace(trace)
        threading.settrace(trace)  # The pool has threads of its own, which start after this.
        try:
            with new_pool().group("undo") as group:
                root = group.queue(echo, (0,))
                last = shape(lambda *args: group.queue(*args, undo=echo), root, count)
                group.queue(ending, after=last)
            clock.advance()
        finally:
            sys.settrace(before[0])
            threading.settrace(before[1])
        assert last.status == group.status == ("success" if ending is echo else "undone")
        return next(lines)

    assert 3.5 < lines_for(400) / lines_for(100) < 4.2
