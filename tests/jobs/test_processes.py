import os
import threading
import time

import pytest

import tasc
from tasc.errors import WorkerDied
from tests.cli.programs import is_running
from tests.jobs.kit import aecho, announce_and_wait, echo, exit_with, fail
from tests.waiting import PATIENCE, eventually


@pytest.fixture
def pool(new_pool):
    return new_pool(1, isolation="process", clock=None)


def announce_and_hang(path):
    path.write_text(str(os.getpid()))
    threading.Event().wait()


def pid_in(path):
    return int(eventually(lambda: path.exists() and path.read_text()))


def test_one_worker_serves_job_after_job_whatever_they_raise_and_ends_with_its_pool(pool):
    pid = pool.submit(os.getpid).result()
    assert pid != os.getpid()
    assert pool.queue(pow, (pool.submit(aecho, 2), 3), reschedule_if=lambda: False).result() == 8
    with pytest.raises(ValueError, match="out of stock") as caught:
        pool.submit(fail).result()
    assert "in fail" in caught.value.__cause__.traceback
    for unfit in (lambda: 1), threading.Lock:
        with pytest.raises(tasc.TascError, match="cannot be copied"):
            pool.submit(unfit).result()
    assert pool.submit(os.getpid).result() == pid
    pool.shutdown()
    assert not is_running(pid)


def test_a_job_that_exits_its_process_is_retried_and_its_neighbours_succeed(new_pool, tmp_path):
    pool = new_pool(2, isolation="process", clock=None)
    exits, neighbours = {}, []
    for status in 0, 1:
        tally = tmp_path / str(status)
        exits[status] = pool.queue(exit_with, (status, tally), retries=2, backoff="0s")
        neighbours += [pool.submit(echo, n) for n in range(3)]
    for status, job in exits.items():
        with pytest.raises(WorkerDied, match=f"exited with status {status}"):
            job.result()
        assert (job.attempts, (tmp_path / str(status)).read_text()) == (3, "xxx")
    assert [(job.result(), job.attempts) for job in neighbours] == [(0, 1), (1, 1), (2, 1)] * 2


def test_a_timeout_kills_the_process_and_the_next_job_gets_a_new_one(pool):
    pid = pool.submit(os.getpid).result()
    assert isinstance(pool.queue(time.sleep, (1000,), timeout="20ms").exception(), tasc.TimedOut)
    assert pool.submit(os.getpid).result() != pid
    eventually(lambda: not is_running(pid))


def test_abort_kills_a_member_whose_outcome_is_then_unknown_and_the_rest_is_undone(
    pool, tmp_path, monkeypatch
):
    monkeypatch.setattr("tasc.execution.process.CLEANUP_SECONDS", 0)
    with pool.group("undo") as group:
        made = group.queue(echo, (tmp_path / "pid",), undo=os.remove)
        killed = group.queue(announce_and_hang, (made,), undo=echo)
    pid = pid_in(tmp_path / "pid")
    assert killed.abort()
    with pytest.raises(tasc.GroupFailed) as caught:
        group.result()
    assert (caught.value.unknown, made.status) == ((killed,), "undone")
    assert not (tmp_path / "pid").exists()
    assert not is_running(pid)


def test_stop_signals_a_job_in_its_process(pool, tmp_path):
    job = pool.submit(announce_and_wait, tmp_path / "pid")
    pid = pid_in(tmp_path / "pid")
    assert pool.stop(PATIENCE) == []
    assert job.result(0) is True
    assert not is_running(pid)


def test_map_sends_a_chunk_at_a_time_and_keeps_the_order():
    with tasc.Pool(2, isolation="process", retention="1h") as pool:
        assert list(pool.map(pow, range(25), [2] * 99, chunksize=10)) == [n * n for n in range(25)]
        assert len(pool.jobs()) == 3
        assert list(pool.map(aecho, "abc", chunksize=2)) == ["a", "b", "c"]
        with pytest.raises(ZeroDivisionError):
            list(pool.map(divmod, [1, 1], [1, 0], chunksize=2))
        with pytest.raises(tasc.InvalidSetting, match="chunksize"):
            pool.map(abs, [1], chunksize=0)
