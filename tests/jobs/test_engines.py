"""What the pools in memory and in a store have in common."""

import asyncio
import dataclasses
import inspect
import logging
import threading

import pytest

import tasc
from supervisors.lowlevel import run_shielded
from tasc.durable.rows import NewJob, StoredOptions, WantedKey
from tasc.jobs.lifecycle import after_failure
from tasc.jobs.settings import KEY_OPTIONS, JobSettings
from tests.jobs.kit import echo


@pytest.mark.every_store
def test_pools_and_groups_are_of_the_public_classes_themselves(pool):
    with pool.group(key="k", retention="1h") as group:
        group.queue(echo, delay="1s")
    assert type(pool) is tasc.Pool
    assert type(group) is type(pool.group_of("k")) is tasc.Group


@pytest.mark.every_store
def test_a_twin_leaves_the_loop_only_for_a_store(pool, url, monkeypatch):
    job, set_paused, loops = pool.queue(echo, delay="1s"), pool._backend.set_paused, []

    def noting_the_loop(is_paused):
        loops.append(asyncio._get_running_loop())
        set_paused(is_paused)

    async def steer():
        await pool.apause()
        return await job.acancel()

    monkeypatch.setattr(pool._backend, "set_paused", noting_the_loop)
    assert asyncio.run(steer())
    assert [loop is not None for loop in loops] == [url is None]


def test_a_store_has_a_place_for_every_option_of_a_job():
    places = {*StoredOptions.__struct_fields__, *NewJob.__struct_fields__, *KEY_OPTIONS}
    places.update(WantedKey._fields)
    assert {field.name for field in dataclasses.fields(JobSettings)} - places == set()


@pytest.mark.parametrize(
    ("error", "attempt", "is_undo", "expected"),
    [
        (OSError(), 1, False, ("retrying", 3, logging.WARNING, "job_attempt_failed")),
        (OSError(), 2, False, ("error", 0, logging.ERROR, "job_failed")),
        (KeyError(), 1, False, ("error", 0, logging.ERROR, "job_failed")),
        (KeyError(), 2, True, ("retrying", 6, logging.WARNING, "undo_attempt_failed")),
        (KeyError(), 3, True, ("undo_failed", 0, logging.ERROR, "undo_failed")),
        (tasc.NoRetry(), 1, True, ("undo_failed", 0, logging.ERROR, "undo_failed")),
        (tasc.Reschedule("7s"), 9, False, ("reschedule", 7, logging.NOTSET, "")),
    ],
)
def test_one_function_says_what_follows_a_failure(error, attempt, is_undo, expected):
    settings = JobSettings(retries=1, undo_retries=2, backoff=3, retry_on=(OSError,))
    verdict = after_failure(settings, error, attempt, is_undo)
    assert (verdict.status, verdict.delay, verdict.level, verdict.event) == expected


def test_a_twin_has_its_own_name_and_calls_what_a_subclass_overrides():
    calls = []

    class Noting(tasc.Pool):
        def pause(self):
            calls.append("pause")

        def submit(self, fn, /, *args):
            calls.append(fn)

    with Noting(1) as pool:
        asyncio.run(pool.apause())
        asyncio.run(pool.asubmit(print))
    assert calls == ["pause", print]
    assert tasc.Pool.ajobs.__qualname__ == "Pool.ajobs"
    assert inspect.signature(tasc.Pool.ajobs) == inspect.signature(tasc.Pool.jobs)


def test_the_calls_inside_a_map_in_memory_are_shielded_from_interrupts():
    def threads():
        yield run_shielded(threading.get_ident)

    with tasc.Pool(1) as pool:
        assert list(pool.map(int, threads())) != [threading.get_ident()]
