"""Pools in a runtime's tree."""

import asyncio
import math
import sys

import pytest

import tasc
from supervisors import kill
from supervisors.lowlevel import children_of
from tasc.errors import UnknownPool
from tasc.jobs.dispatcher import Dispatcher
from tests.jobs.kit import echo, fail, work


@pytest.fixture
def rt(clock):
    with tasc.Runtime(clock=clock, stop_timeout="0s") as runtime:
        yield runtime
    clock.advance("1000d")


def test_a_started_pool_is_found_by_name_and_shown_in_the_tree(rt, clock):
    pool = rt.start_pool("mail", size=1)
    for _ in range(3):
        pool.submit(work, 1)
    clock.advance()
    assert rt.pool("mail") is pool
    assert "size 1, 2 waiting, 1 doing" in str(rt.tree())
    with pytest.raises(UnknownPool, match="did you mean 'mail'"):
        rt.pool("mial")


def test_a_name_is_free_again_once_its_pool_has_shut_down(rt):
    first = rt.start_pool("mail")
    with pytest.raises(tasc.InvalidSetting, match="another name"):
        rt.start_pool("mail")
    first.shutdown()
    assert rt.start_pool("mail").submit(echo, 1).result() == 1


def test_killing_the_node_of_a_pool_costs_no_job(rt, clock, logs):
    pool = rt.start_pool("mail", size=1)
    jobs = [pool.submit(work, 1, n) for n in range(2)]
    clock.advance()
    kill(children_of(children_of(rt._started_engine.tree.root)["pools"])["mail"])
    clock.advance("2s")
    assert any("killed" in str(entry) for entry in logs)
    assert [job.result(0) for job in jobs] == [0, 1]
    assert "size 1, 2 success" in str(rt.tree())


def test_a_scheduled_task_hands_work_to_a_pool(rt, clock):
    def hand_over():
        return tasc.current().runtime.pool("mail").queue(work, (60, "sent"), key="digest")

    rt.start_pool("mail")
    rt.start_scheduler(tasc.periodic(hand_over), name="digest", interval="40s", timeout="1s")
    jobs = rt.schedule("digest", "a")
    clock.advance("2m")
    first, second, third = (jobs.get(0) for _ in range(3))
    assert first is second is not third
    assert first.result(0) == "sent"


def test_stopping_the_runtime_ends_every_job(rt, clock):
    pool = rt.start_pool("mail", size=1)
    jobs = [pool.submit(clock.sleep, 60), pool.submit(echo), pool.queue(echo, delay="1h")]
    clock.advance()
    rt.stop()
    assert [job.status for job in jobs] == ["cancelled"] * 3
    with pytest.raises(RuntimeError, match="after the shutdown"):
        pool.submit(echo)


def test_under_async_with_coroutines_run_on_the_callers_loop():
    async def which_loop():
        return asyncio.get_running_loop()

    async def main():
        async with tasc.Runtime() as rt:
            pool = rt.start_pool("mail")
            assert await pool.submit(which_loop) is asyncio.get_running_loop()
            with pytest.raises(tasc.TascError, match="await job"):
                pool.queue(echo, delay="1h").result()

    asyncio.run(main())


def test_a_config_file_declares_pools(tmp_path, clock):
    path = tmp_path / "tasc.toml"
    path.write_text('[pools.mail]\nsize = 1\nretries = 2\nbackoff = "1s"\n[pools.plain]\n')
    with tasc.Runtime.from_config(path, clock=clock) as rt:
        job = rt.pool("mail").submit(fail)
        clock.advance("3s")
        assert (job.status, job.attempts) == ("error", 3)
        assert repr(rt.pool("plain")) == "<Pool 'plain' of size 100>"


@pytest.mark.parametrize(
    ("line", "words"), [("size = 0", r"pools\.mail\.size"), ("sise = 1", "did you mean 'size'")]
)
def test_a_bad_pool_in_a_config_file_is_named(tmp_path, line, words):
    (tmp_path / "tasc.toml").write_text(f"[pools.mail]\n{line}\n")
    with pytest.raises(tasc.ConfigError, match=words):
        tasc.Runtime.from_config(tmp_path / "tasc.toml")


def test_jobs_are_listed_while_others_come_and_go(rt):
    pool = rt.start_pool("p")
    run, interval = rt._engine.pools["p"], sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for _ in range(500):
            job = pool.submit(echo)
            while not job.done():
                assert next(run.newest(None, job.id + 1)).id == job.id
                assert job.id in [each.id for each in run.summaries(50)]
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("later", [0, 999, 1500])
def test_jobs_are_listed_by_id_although_threads_add_them_in_another_order(rt, monkeypatch, later):
    pool, admit, overtaking = rt.start_pool("p"), Dispatcher.admit, []

    def be_overtaken(*arguments):
        monkeypatch.setattr(Dispatcher, "admit", admit)
        overtaking.extend(pool.queue(echo, delay="1h") for _ in range(5))
        return admit(*arguments)

    monkeypatch.setattr(Dispatcher, "admit", be_overtaken)
    overtaken = pool.queue(echo, delay="1h")
    jobs = [overtaken, *overtaking, *(pool.queue(echo, delay="1h") for _ in range(later))]
    listed = rt._engine.pools["p"].newest(None, math.inf)
    assert [each.id for each in listed] == [job.id for job in reversed(jobs)]


def test_a_job_that_ends_during_a_long_listing_is_still_listed(rt):
    pool = rt.start_pool("p")
    jobs = [pool.queue(echo, delay="1h") for _ in range(1500)]
    listing = rt._engine.pools["p"].newest(None, math.inf)
    first = next(listing)
    jobs[0].cancel()
    assert [each.id for each in (first, *listing)] == [job.id for job in reversed(jobs)]
