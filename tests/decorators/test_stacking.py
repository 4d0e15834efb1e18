"""Decorators above and below tasc's, and decorated functions inside a group's block."""

import asyncio
import contextlib
import functools
import sys
import textwrap

import pytest

import tasc
from tasc.testing import running
from tests.cli.programs import run

START = "2025-01-01T00:00Z"


def tagged(function):
    @functools.wraps(function)
    def wrapper(*args):
        return ["outer", function(*args)]

    return wrapper


def tagged_without_wraps(function):
    return lambda: ["outer", function()]


def with_session(function):
    @functools.wraps(function)
    def wrapper(order):
        return function("session", order)

    return wrapper


def test_a_decorator_above_a_job_wraps_the_queued_call(rt):
    @tagged
    @with_session
    @rt.job(retries=1)
    def ship(session, order):
        assert tasc.current().attempt == 2
        return [session, order]

    with running(rt) as clock:
        jobs = [ship.queue(7), rt.pool("default").queue(ship, (7,))]
        clock.advance("1m")
        assert [job.result(0) for job in jobs] == [["outer", ["session", 7]]] * 2


def test_a_decorator_above_an_undo_wraps_it_too(rt):
    undone = []

    def noting(function):
        return functools.wraps(function)(lambda result: undone.append(function(result)))

    @noting
    @rt.job
    def refund(result):
        return result

    charge, ship = rt.job(undo=refund, name="charge")(lambda: 5), rt.job(lambda: 1 / 0)
    with running(rt) as clock:
        with rt.pool("default").group("undo"):
            ship.using(after=charge.queue()).queue()
        clock.advance()
    assert undone == [5]


@pytest.mark.parametrize("above", [tagged, tagged_without_wraps])
def test_a_decorator_above_a_schedule_wraps_each_run(rt, above):
    @above
    @rt.every("1m")
    def poll():
        return "polled"

    with running(rt) as clock:
        polls = rt.subscribe(poll)
        clock.advance("1m")
        assert polls.get(0) == ["outer", "polled"]


def test_a_later_function_of_the_same_name_is_no_decorator(rt):
    @rt.every("1m", name="first")
    def _():
        return 1

    @rt.every("1m", name="second")
    def _():
        return 2

    with running(rt) as clock:
        heard = [rt.subscribe(name) for name in ("first", "second")]
        clock.advance("1m")
        assert [each.get(0) for each in heard] == [1, 2]


def test_a_decorator_that_cannot_be_called_through_is_refused_at_the_start(rt):
    class Command:
        def __init__(self, callback):
            self.callback = callback

        def __call__(self):
            raise SystemExit

    @Command
    @rt.every("1m")
    def sync(): ...

    with pytest.raises(tasc.InvalidSetting, match="put that one below"):
        rt.start()


def test_wrappers_that_a_loop_has_overwritten_are_refused(rt):
    for name in "ab":

        @tagged
        @rt.job(name=name)
        def work(): ...

    with pytest.raises(tasc.InvalidSetting, match="put that one below"):
        rt.start()


def test_a_worker_process_calls_through_the_decorator_above(tmp_path):
    source = """
        import functools, tasc
        rt = tasc.Runtime(pools={"default": {"isolation": "process", "size": 1}})
        def doubled(function):
            return functools.wraps(function)(lambda: 2 * function())
        @doubled
        @rt.job
        def one(): return 1
        @doubled
        @rt.every("1h", isolation="process")
        def two(): return 2
        if __name__ == "__main__":
            with rt:
                results = rt.subscribe(two)
                rt.schedule(two, "default", detached=True).ready(20)
                rt.trigger(two, "default")
                print(one.queue().result(20), results.get(20))
    """
    (tmp_path / "app.py").write_text(textwrap.dedent(source))
    assert run(sys.executable, "app.py", cwd=tmp_path).stdout == "2 4\n"


@pytest.mark.parametrize("is_async", [False, True], ids=["plain", "async"])
@pytest.mark.parametrize("job_first", [True, False], ids=["every above", "job above"])
def test_each_due_time_queues_the_job_with_its_options(rt, job_first, is_async):
    tries = []

    def sync():
        call = tasc.current()
        tries.append((f"{call.due:%H:%M}", call.attempt, call.job_id is not None))
        raise ConnectionError

    async def async_sync():
        sync()

    function, decorators = async_sync if is_async else sync, [rt.job(retries=1), rt.every("1h")]
    for decorate in decorators if job_first else reversed(decorators):
        decorate(function)
    with running(rt, START) as clock:
        messages = rt.subscribe(function)
        clock.advance("2h 1m")
        with pytest.raises(TimeoutError):
            messages.get(0)
    assert tries == [(due, attempt, True) for due in ("01:00", "02:00") for attempt in (1, 2)]


def test_a_repeated_run_queues_no_second_job(sqlite_url):
    @contextlib.contextmanager
    def lose_the_first_try(call):
        yield
        if call.job_id is None and call.attempt == 1:
            raise ConnectionError

    rt, ran = tasc.Runtime(sqlite_url, around=[lose_the_first_try]), []

    @rt.every("1h", retries=1)
    @rt.job
    def bill():
        ran.append(1)

    with running(rt) as clock:
        clock.advance("61m")
        assert [run.outcome for run in rt.history(bill)] == ["ok", "crashed"]
    assert ran == [1]


@pytest.mark.parametrize("setting", [{"interval": 30}, {"interval": 500}, {"timeout": 150}])
def test_a_bare_number_is_refused_at_the_decorator(rt, setting):
    settings = {"interval": "1m", **setting}
    [number] = setting.values()
    with pytest.raises(tasc.InvalidSetting, match=f'"{number}s"'):
        rt.every(settings.pop("interval"), **settings)(lambda: None)


def test_a_job_that_is_queued_in_a_groups_block_joins_the_group(rt):
    ship = rt.job(lambda: None)
    with running(rt) as clock:
        with rt.pool("default").group() as group, rt.pool("default").batch():
            inside = ship.queue()
        outside = ship.queue()
        clock.advance()
        assert (group.jobs, outside.status) == ((inside,), "success")


def test_a_durable_group_takes_the_jobs_of_other_pools(sqlite_url):
    rt = tasc.Runtime(sqlite_url, pools={"mail": {}, "local": {"durable": False}})
    send, note = (rt.job(pool=pool, name=pool)(lambda: 1) for pool in ("mail", "local"))
    with running(rt) as clock:
        with rt.client.pool("default").group() as group:
            sent = send.queue()
            with pytest.raises(tasc.InvalidSetting, match="outside the block"):
                note.queue()
        with rt.pool("local").group(), pytest.raises(tasc.InvalidSetting, match="outside the b"):
            send.queue()
        clock.advance()
        assert (group.result(0), rt.pool("mail").job(sent.id)) == ([1], sent)


def test_the_tasks_that_a_groups_block_gathers_add_members(rt):
    ship = rt.job(lambda n: n)

    async def main():
        async with rt:
            async with rt.pool("default").group() as group:
                await asyncio.gather(ship.aqueue(1), ship.aqueue(2))
                after_the_block = asyncio.create_task(ship.aqueue(3))
            return await group, await (await after_the_block)

    assert asyncio.run(main()) == ([1, 2], 3)
