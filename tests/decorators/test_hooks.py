"""`setup` and `around`."""

import contextlib
import multiprocessing
import os
import threading

import pytest

import tasc
from tasc.testing import running

entered, set_ups = [], []


def set_up():
    set_ups.append(os.getpid())


def fail_in_a_worker():
    if multiprocessing.parent_process() is not None:
        raise OSError("no settings")


@contextlib.contextmanager
def noting(current):
    entered.append((current.name, current.task_id, threading.get_ident()))
    yield
    entered.pop()


def look():
    [(name, task_id, thread)] = [each for each in entered if each[0] == tasc.current().name]
    return name, task_id, thread == threading.get_ident(), set_ups == [os.getpid()]


async def look_later():
    return look()


@pytest.mark.parametrize("isolation", ["pool", "thread", "process"])
@pytest.mark.parametrize("function", [look, look_later])
def test_hooks_are_entered_where_the_call_runs_after_one_setup(isolation, function):
    with tasc.Runtime(setup=set_up, around=[noting]) as rt:
        job = rt.start_pool("p", isolation=isolation).submit(function)
        assert job.result(20) == (f"{__name__}.{function.__name__}", None, True, True)
        options = {"interval": "1h", "timeout": "1m", "immediate": True, "isolation": isolation}
        rt.start_scheduler(tasc.periodic(function), name="s", **options)
        assert rt.schedule("s", "a").get(20) == ("s", "a", True, True)


def test_they_surround_every_callback_the_first_outermost():
    seen = []

    def hook(name):
        @contextlib.contextmanager
        def around(current):
            seen.append(name)
            yield
            seen.append(f"/{name}")

        return around

    class Once(tasc.TascBehaviour):
        def setup(self, task_id):
            seen.append("setup")

        def init(self, task_id, args, state, interval):
            return seen.append("init") or "nochange"

        def run(self, task_id, state):
            return seen.append("run") or "stop"

        def terminate(self, task_id, state, reason):
            seen.append("terminate")

    rt = tasc.Runtime(around=[hook("a"), hook("b")])
    rt.every("1s")(Once)
    with running(rt) as clock:
        rt.schedule(Once, "t")
        clock.advance("1s")
    callbacks = ("setup", "init", "run", "terminate")
    assert seen == [word for each in callbacks for word in ("a", "b", each, "/b", "/a")]


@pytest.mark.parametrize(
    ("hook", "error"),
    [
        (lambda: 1 / 0, ZeroDivisionError),
        (lambda: None, tasc.TascError),
        (lambda: contextlib.suppress(OSError), OSError),
    ],
)
@pytest.mark.parametrize("is_async", [False, True])
def test_a_bad_hook_fails_that_call_alone_and_none_swallows_an_error(hook, error, is_async):
    def work(fails):
        if fails:
            raise OSError
        return "done"

    async def await_work(fails):
        return work(fails)

    ids = []

    def around(current):
        ids.append(current.job_id)
        return hook() if len(ids) == 1 else contextlib.nullcontext()

    with tasc.Runtime(around=[around]) as rt:
        pool, function = rt.start_pool("p"), await_work if is_async else work
        assert type((first := pool.submit(function, True)).exception(20)) is error
        assert pool.submit(function, False).result(20) == "done"
    assert ids[0] == first.id


def test_a_setup_that_fails_in_a_worker_fails_its_calls_by_name():
    with tasc.Runtime(setup=fail_in_a_worker) as rt:
        error = rt.start_pool("p", isolation="process").submit(abs, 1).exception(20)
    assert "could not be set up (OSError: no settings)" in str(error)
