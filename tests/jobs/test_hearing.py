"""A job hears that it is aborted, and that its node is stopping."""

import asyncio
import os
import queue
import threading
from concurrent.futures import CancelledError

import pytest

import tasc
from tests.cli.programs import is_running
from tests.jobs.kit import echo
from tests.waiting import PATIENCE, eventually


def pid_in(folder):
    path = folder / "pid"
    return int(eventually(lambda: path.exists() and path.read_text()))


def wait_and_clean_up(folder):
    try:
        (folder / "pid").write_text(str(os.getpid()))
        tasc.current().wait()
    finally:
        (folder / "cleaned").touch()


async def sleep_and_clean_up(folder):
    try:
        (folder / "pid").write_text(str(os.getpid()))
        await asyncio.sleep(1000)
    finally:
        (folder / "cleaned").touch()


def work_until_the_stop(folder):
    was_stopping = tasc.current().stopping
    (folder / "pid").write_text(str(os.getpid()))
    eventually(lambda: tasc.current().stopping)
    (folder / "heard").write_text(str(was_stopping))


@pytest.mark.parametrize("function", [wait_and_clean_up, sleep_and_clean_up])
def test_an_aborted_job_cleans_up_in_its_process_which_then_ends(new_pool, tmp_path, function):
    pool = new_pool(1, isolation="process", clock=None)
    job = pool.submit(function, tmp_path)
    pid = pid_in(tmp_path)
    assert job.abort()
    eventually(lambda: not is_running(pid))
    assert (tmp_path / "cleaned").exists()


def test_a_stopped_task_cleans_up_in_its_process(tmp_path):
    with tasc.Runtime() as rt:
        behaviour = tasc.periodic(wait_and_clean_up)
        name = rt.start_scheduler(behaviour, interval=0, timeout="1m", isolation="process")
        rt.schedule(name, "a", [tmp_path], detached=True)
        pid = pid_in(tmp_path)
        rt.stop_task(name, "a")
        eventually(lambda: not is_running(pid))
    assert (tmp_path / "cleaned").exists()


@pytest.mark.every_store
def test_an_aborted_job_is_woken_from_its_wait_and_queues_no_more(new_pool, gate):
    pool, steps, refusals = new_pool(clock=None), [], queue.SimpleQueue()

    def agent():
        steps.append(pool.queue(gate, ("paid",)))
        for step in steps[0].result, lambda: pool.queue(echo), lambda: pool.submit(echo):
            try:
                step()
            except CancelledError as refusal:
                refusals.put(str(refusal))

    job = pool.queue(agent)
    gate.await_entry()
    assert job.abort()
    for _ in range(3):
        assert "was aborted" in refusals.get(timeout=PATIENCE)
    gate.open()
    assert steps[0].result(PATIENCE) == "paid"


def test_an_aborted_job_sends_no_message():
    began, refusals = threading.Event(), queue.SimpleQueue()
    rt = tasc.Runtime()

    @rt.actor
    class Till(tasc.TascBehaviour):
        def on_receive(self, task_id, message, state):
            return ("reply", message, state)

    @rt.job
    def agent():
        began.set()
        tasc.current().wait()
        for send in lambda: rt.tell(Till, 1, "pay"), lambda: rt.ask(Till, 1, "pay", PATIENCE):
            with pytest.raises(CancelledError) as caught:
                send()
            refusals.put(str(caught.value))

    with rt:
        job = agent.queue()
        assert began.wait(PATIENCE)
        job.abort()
        for _ in range(2):
            assert "was aborted" in refusals.get(timeout=PATIENCE)
        assert rt.tasks(Till) == []


@pytest.mark.every_store
def test_a_member_that_is_aborted_as_it_waits_is_undone_as_one_in_doubt(new_pool, gate):
    pool, undone = new_pool(clock=None), threading.Event()
    with pool.group("undo") as group:
        member = group.queue(lambda: pool.queue(gate).result(), undo_unknown=lambda: undone.set())
    gate.await_entry()
    member.abort()
    assert undone.wait(PATIENCE)


@pytest.mark.parametrize("isolation", ["pool", "process"])
def test_a_job_hears_that_its_node_is_stopping(tmp_path, isolation):
    with tasc.Runtime() as rt:
        job = rt.start_pool("p", 1, isolation=isolation).submit(work_until_the_stop, tmp_path)
        pid_in(tmp_path)
    assert (job.status, (tmp_path / "heard").read_text()) == ("success", "False")


@pytest.mark.parametrize("isolation", ["pool", "thread", "process", "process_pool"])
def test_a_run_hears_that_its_node_is_stopping(tmp_path, isolation):
    with tasc.Runtime() as rt:
        behaviour = tasc.periodic(work_until_the_stop)
        name = rt.start_scheduler(behaviour, interval=0, timeout="1m", isolation=isolation)
        rt.schedule(name, "a", [tmp_path], detached=True)
        pid_in(tmp_path)
    assert (tmp_path / "heard").read_text() == "False"


def test_a_job_that_starts_in_a_process_during_the_stop_knows_of_it(tmp_path):
    with tasc.Runtime() as rt:
        first = rt.start_pool("first").submit(work_until_the_stop, tmp_path)
        later = tmp_path / "later"
        later.mkdir()
        rt.start_pool("p", isolation="process").queue(work_until_the_stop, (later,), after=first)
        pid_in(tmp_path)
    assert (later / "heard").read_text() == "True"
