"""Several nodes on one clock, and what outlasts each of them."""

import threading
from concurrent.futures import CancelledError

import pytest

import tasc
from tests.durable.stage import Order, calls, fail_until_noted, key_and_node, note
from tests.jobs.kit import Gate, echo, events, fail, path_of, put_off_until, times_of, work
from tests.waiting import PATIENCE, eventually


def test_a_job_outlasts_the_runtime_that_queued_it(node, clock):
    first = node()
    job = first.queue(echo, (Order(7),), delay="3d")
    first.runtime.stop()
    second = node()
    clock.advance("3d")
    assert second.job(job.id).result(0) == Order(7)


def test_a_client_queues_by_name_before_any_node_has_the_pool(client, node):
    job = client.pool("p").queue("succeed_on", (3,), backoff="0s")
    assert (job.status, [each.name for each in client.pool("p").jobs()]) == (
        "waiting",
        ["succeed_on"],
    )
    node(clock=None, retries=2)  # What the job does not say comes from the pool that runs it.
    assert (job.result(PATIENCE), job.attempts) == (3, 3)


def test_a_dict_of_handlers_keeps_an_old_name_working(client, node):
    old = client.pool("p").queue("say", ("hello",))
    pool = node(clock=None, handlers={"say": echo, "echo": echo})
    assert (old.result(PATIENCE), pool.submit(echo).name) == ("hello", "echo")


def test_an_error_comes_back_with_its_class_name_and_traceback_and_is_logged(node, clock, logs):
    job = node().submit(fail)
    clock.advance()
    error = job.exception()
    assert (type(error), str(error)) == (tasc.RemoteError, "ValueError: out of stock")
    assert "in fail" in error.traceback
    assert [entry["job"] for entry in events(logs, "job_failed")] == [job.id]


def test_a_pause_holds_every_node_and_outlasts_them(node, clock):
    first, second = node(), node()
    first.pause()
    job = second.submit(echo)
    clock.advance("1m")
    first.runtime.stop()
    second.runtime.stop()
    third = node()
    clock.advance("1m")
    assert (job.status, "paused" in str(third.runtime.tree())) == ("waiting", True)
    third.resume()
    clock.advance()
    assert third.job(job.id).status == "success"


def test_cluster_size_and_rate_hold_over_all_nodes(node, clock):
    pools = [node(2, cluster_size=3) for _ in range(3)]
    jobs = [pools[0].submit(work, 10) for _ in range(7)]
    clock.advance("1m")
    assert [times_of(job, "doing")[0] for job in jobs] == [0, 0, 0, 10, 10, 10, 20]
    node(2, rate="1/5s")
    jobs = [pools[0].submit(work, 12) for _ in range(5)]
    clock.advance("1m")
    assert [round(times_of(job, "doing")[0], 3) for job in jobs] == [60, 65, 70, 75, 80]


def test_a_member_may_run_in_another_pool_and_a_job_may_wait_for_a_group(node, clock):
    orders, mail = node(name="orders"), node(name="mail")
    with orders.group() as group:
        first = group.queue(work, (1, "paid"))
        second = group.queue(key_and_node, after=first, pool=mail)
        group.queue("echo", (first,), pool="mail")
    following = orders.queue(echo, after=group)
    clock.advance("1s")
    assert group.result()[::2] == ["paid", "paid"]
    assert second.result()[0] == f"mail:{second.id}"
    assert times_of(following, "success") == [1]


def test_a_job_that_failed_or_was_cancelled_can_be_retried(node, clock):
    pool = node()
    failed = pool.queue(fail_until_noted, ("a",), retries=1)
    child = pool.queue(echo, (failed,))
    clock.advance("1m")
    child.retry()
    clock.advance()
    assert child.cancelled()  # Its dependency has still not succeeded.
    note("mended")
    failed.retry()
    child.retry()
    clock.advance()
    assert (failed.result(), failed.attempts, child.result()) == ("a", 1, "a")
    assert path_of(failed).endswith("error queued waiting doing success")
    assert "cancelled queued" in path_of(child)
    with pytest.raises(tasc.TascError, match="is success; only an error"):
        failed.retry()


def test_a_retry_does_not_take_its_key_back(node, clock):
    pool = node()
    failed = pool.queue(fail, key="k")
    clock.advance()
    pool.pause()
    failed.retry()
    assert pool.queue(echo, key="k") != failed


def test_a_group_whose_undo_failed_is_kept_until_it_is_resumed(node, clock):
    pool = node()
    with pool.group("undo", key="k") as group:
        first = group.queue(echo, ("first",), undo=note)
        stuck = group.queue(echo, ("stuck",), after=first, undo=fail_until_noted)
        last = group.queue(fail, after=stuck)
    clock.advance("100d")
    found = pool.group_of("k")
    assert (found.status, calls) == ("undo_failed", ["first"])
    with pytest.raises(tasc.TascError, match="member of a group"):
        last.retry()
    note("mended")
    found.resume()
    clock.advance()
    assert (found.status, calls) == ("undone", ["first", "mended", "stuck"])
    assert path_of(stuck).endswith("success undoing undo_failed undoing undone")
    with pytest.raises(tasc.TascError, match="only one that ended undo_failed"):
        found.resume()


def test_a_result_that_comes_after_its_group_gave_up_is_undone_on_resume(node, clock):
    pool = node(handlers={"slow": (slow := lambda: clock.sleep(60) or "late"), "note": note})
    with pool.group("undo") as group:
        job = group.queue(slow, timeout="5s", undo=note)
    clock.advance("2m")
    assert (group.status, calls) == ("undo_failed", [])
    group.resume()
    clock.advance()
    assert (group.status, job.status, calls) == ("undone", "undone", ["late"])


def test_an_abort_from_another_node_ends_the_attempt(node, clock):
    seen = []
    owner = node(handlers={"wait": lambda: seen.append(tasc.current().wait())})
    job = owner.queue("wait")
    clock.advance()
    other = node(name="other").runtime.client.pool("p").job(job.id)
    assert (other.cancel(), other.abort()) == (False, True)
    clock.advance()
    assert (seen, job.status) == ([True], "cancelled")


def test_a_stop_cancels_nothing_and_gives_back_what_outlasts_it(node, clock, logs):
    first = node(1)
    with first.group("undo") as group:
        running = group.queue(work, (60, "done"), undo=note)
    waiting = first.submit(echo, 1)
    clock.advance("1s")
    assert first.stop(0) == [running]
    with pytest.raises(tasc.NotRunning):
        first.submit(echo)
    clock.advance()
    assert (path_of(running), running.attempts) == ("waiting doing retrying waiting", 0)
    node()
    clock.advance("1m")
    assert (group.result(), running.attempts, waiting.result()) == (["done"], 1, 1)
    assert [entry["job"] for entry in events(logs, "job_given_back_at_stop")] == [running.id]


def test_an_undo_waits_for_the_attempt_that_a_stop_gave_back(node, clock):
    handlers = {"charge": lambda: clock.sleep(5) or "paid", "note": note, "fail": fail}
    first = node(handlers=handlers)
    with first.group("undo") as group:
        group.queue("charge", undo=note, undo_unknown=note)
        group.queue(fail, delay="1s")
    clock.advance("2s")
    first.stop(0)
    node(handlers=handlers)
    clock.advance("1m")
    assert (group.status, calls) == ("undone", ["paid"])


def test_a_shutdown_still_runs_the_job_that_an_attempt_waits_for(node):
    gate = Gate()

    def parent():
        gate()
        return pool.runtime.client.pool("p").submit(echo, 1).result(PATIENCE)

    pool = node(1, clock=None, handlers={"parent": parent, "echo": echo})
    job = pool.submit(parent)
    gate.await_entry()
    pool.shutdown(wait=False)
    gate.open()
    assert job.result(PATIENCE) == 1


def test_a_job_that_can_be_retried_keeps_the_jobs_that_it_waits_for(node, clock):
    pool = node()
    done, dropped = pool.submit(echo, "a"), pool.queue(echo, delay="1h")
    failed = pool.queue(fail_until_noted, (done,))
    orphan = pool.queue(note, ("too soon",), after=dropped, retention="7d")
    dropped.cancel()
    clock.advance("3d")
    note("mended")
    failed.retry()
    orphan.retry()
    clock.advance()
    assert (failed.result(0), orphan.status) == ("a", "cancelled")
    clock.advance("3d")
    assert pool.queue(echo, (1,), after=failed).result(PATIENCE) == 1  # Its handle saw it succeed.


def test_the_members_of_a_group_that_is_over_are_no_longer_read(node, clock):
    pool = node()
    with pool.group("undo") as group:
        member = group.queue(work, (1,), undo=note)
    assert not member.done()
    clock.advance("1s")
    assert eventually(lambda: not pool._backend.watcher()._watched)


def test_a_runtime_that_stops_keeps_its_jobs_until_they_end(node, client):
    started, may_end = threading.Semaphore(0), threading.Event()

    def slow():
        started.release()
        assert may_end.wait(PATIENCE)
        return tasc.current().runtime.pool("p").queue(echo, ("follow-up",)).id

    first = node(clock=None, lease="1s", handlers={"slow": slow, "echo": echo})
    job = first.submit(slow)
    assert started.acquire(timeout=PATIENCE)
    second = node(clock=None, lease="200ms", handlers={"slow": slow, "echo": echo})
    stopping = threading.Thread(target=first.runtime.stop, args=(PATIENCE,))
    stopping.start()
    second.queue(echo, delay="1s").result(PATIENCE)  # By now it would have been rescued.
    may_end.set()
    stopping.join()
    assert path_of(found := client.pool("p").job(job.id)) == "waiting doing success"
    assert second.job(found.result(0)).result(PATIENCE) == "follow-up"


def test_ended_jobs_go_after_keep_and_failures_after_a_week(node, clock, sql):
    pool = node(keep="1h")
    pool.queue(echo, key="k")
    with pool.group(key="g") as group:
        group.queue(echo, after=group.queue(echo))
    retained, failed = pool.queue(echo, retention="2h"), pool.submit(fail)
    clock.advance("1h")
    assert pool.jobs() == [retained, failed]
    clock.advance("166h")
    assert pool.jobs() == [failed]
    clock.advance("1h")
    tables = ("tasc_job", "tasc_job_key", "tasc_job_edge")
    assert [sql(f"SELECT count(*) FROM {table}") for table in tables] == [[(0,)]] * 3


def test_a_job_outlasts_its_unfinished_dependants(node, clock):
    pool = node(keep="1m")
    with pool.group() as group:
        member = group.queue(echo, (2,))
    child = pool.queue(note, ([1],), after=pool.submit(echo), delay="10h")
    other = pool.queue(note, (member,), delay="10h")
    clock.advance("10h")
    assert (child.result(0), other.result(0)) == ([1], 2)
    clock.advance("2h")
    assert pool.jobs() == []


def test_a_dependant_of_a_failure_that_is_gone_is_cancelled_and_says_so(node, clock):
    pool = node(keep="1s")
    gone = pool.submit(fail)
    clock.advance("8d")
    child, cleanup = pool.queue(echo, after=gone), pool.queue(echo, after_done=gone)
    clock.advance()
    with pytest.raises(CancelledError, match="is not in the store"):
        child.result()
    with pytest.raises(tasc.UnknownJob, match="purged before it was read"):
        gone.result()
    assert cleanup.status == "success"


def test_more_jobs_than_fit_in_one_turn_are_all_settled_and_promoted(node, clock):
    pool = node(2000)
    root = pool.queue(fail, delay="1s")
    with pool.batch():
        for _ in range(600):
            pool.queue(echo, after=pool.queue(echo, after=root))
            pool.queue(note, delay="1s")
            pool.queue(echo, delay="1h", deadline="1s")
    clock.advance("1s")
    assert (len(calls), len(pool.jobs("cancelled", 5000))) == (600, 1800)


def test_a_history_stays_short_in_the_store(node, clock, sql):
    job = node().queue(put_off_until, (150,), delay="1s")
    clock.advance("1h")
    assert [step.status for step in job.history[:1] + job.history[-2:]] == [
        "delayed",
        "doing",
        "success",
    ]
    assert (len(job.history), times_of(job, "reschedule")[-1]) == (100, 149)
    assert sql("SELECT length(history) FROM tasc_job")[0][0] < 6200


def test_a_done_callback_runs_though_nobody_keeps_the_job(node, client):
    results = []
    client.pool("p").submit(echo, 5).add_done_callback(lambda job: results.append(job.result()))
    node(clock=None)
    assert eventually(lambda: results) == [5]


def test_a_durable_pool_runs_jobs_in_processes(node):
    pool = node(1, clock=None, isolation="process")
    assert pool.submit(echo, Order(1)).result(PATIENCE) == Order(1)
    assert "out of stock" in str(pool.submit(fail).exception(PATIENCE))


def test_a_callback_that_is_added_after_the_end_runs_by_the_next_advance(node, clock, monkeypatch):
    monkeypatch.setattr("tasc.store.connections.BUSY_POLL_SECONDS", 3600)
    job, ends = node().queue(echo, (1,)), []
    clock.advance()
    job.add_done_callback(ends.append)
    clock.advance()
    assert ends == [job]


def test_the_first_look_at_a_job_reads_it_though_it_has_a_callback(node, client, monkeypatch):
    monkeypatch.setattr("tasc.store.connections.BUSY_POLL_SECONDS", 3600)
    node(clock=None).pause()
    job = client.pool("p").queue(echo, (1,), delay="1h")
    job.add_done_callback(id)
    assert job.status == "delayed"


def test_a_slow_read_of_a_job_does_not_undo_a_newer_one(node, clock, monkeypatch):
    pool = node()
    job, store = pool.queue(work, (60,), delay="1s"), pool._backend.watcher().store

    read, own_thread = store.read, threading.current_thread()

    def read_and_be_overtaken(*args, **values):
        rows = read(*args, **values)
        if threading.current_thread() is own_thread:
            monkeypatch.undo()
            clock.advance("1s")
        return rows

    monkeypatch.setattr(store, "read", read_and_be_overtaken)
    assert job.status == "doing"
