"""A Ctrl-C at each place in a call where Python can deliver one."""

import functools
import gc
import itertools
import sys

import pytest

import tasc
from tests.tasks.kit import Spy, start
from tests.waiting import PATIENCE, eventually

pytestmark = pytest.mark.slow

TASK_CALLS = {
    "schedule": lambda rt: rt.schedule("job", "new"),
    "schedule detached": lambda rt: rt.schedule("job", "new", detached=True),
    "join": lambda rt: rt.schedule("job", "old"),
    "trigger": lambda rt: rt.trigger("job", "old"),
}
JOB_CALLS = {
    "submit": lambda pool: pool.submit(int),
    "queue": lambda pool: pool.queue(int, priority=1),
}


def settle(rt):
    eventually(lambda: not rt._started_engine.env.system.workers.holds())


def interrupt(work, place):
    """Call `work()` with a Ctrl-C at the nth place, which must come out. False if it has fewer."""
    left = place

    def on_event(_frame, event, _argument):
        nonlocal left
        if event in ("call", "c_return"):  # Signals are handled on entry and after a C call.
            left -= 1
            if left == 0:
                raise KeyboardInterrupt

    gc.disable()  # A finalizer would swallow it.
    try:
        sys.setprofile(on_event)
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
        gc.enable()
    assert left > 0, f"the Ctrl-C at place {place} was swallowed"
    return False


@pytest.mark.parametrize("callbacks", [{}, {"init": Spy("nochange")}], ids=["plain", "with init"])
@pytest.mark.parametrize("call", TASK_CALLS.values(), ids=TASK_CALLS)
def test_a_ctrl_c_anywhere_in_a_call_reaches_the_caller_and_tasks_go_on(call, callbacks):
    for place in itertools.count(1):
        with tasc.Runtime() as rt:
            start(rt, interval="1h", immediate=True, backoff="0s", **callbacks)
            old = rt.schedule("job", "old")
            assert old.get(PATIENCE) == 1
            settle(rt)
            if not interrupt(functools.partial(call, rt), place):
                break
            new = rt.schedule("job", "new")
            new.ready(PATIENCE)
            for task_id, subscription in (("old", old), ("new", new)):
                rt.trigger("job", task_id)
                assert subscription.get(PATIENCE) >= 1
    assert place > 10


@pytest.mark.parametrize("call", JOB_CALLS.values(), ids=JOB_CALLS)
def test_a_ctrl_c_anywhere_in_queueing_reaches_the_caller_and_the_pool_goes_on(call):
    for place in itertools.count(1):
        with tasc.Runtime() as rt:
            pool = rt.start_pool("pool", size=2)
            settle(rt)
            if not interrupt(functools.partial(call, pool), place):
                break
            assert pool.submit(abs, -1).result(PATIENCE) == 1
            assert pool.stop(PATIENCE) == []
    assert place > 10


def test_a_ctrl_c_in_a_callback_added_to_an_ended_job_reaches_the_caller():
    def interrupted(_job):
        raise KeyboardInterrupt

    with tasc.Pool() as pool:
        job = pool.submit(int)
    with pytest.raises(KeyboardInterrupt):
        job.add_done_callback(interrupted)
