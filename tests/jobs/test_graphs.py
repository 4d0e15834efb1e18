"""Random graphs of jobs that fail, hang, and are cancelled."""

import uuid
from dataclasses import dataclass
from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tasc
from tasc.testing import ManualClock
from tests.jobs.kit import START, fail, lists_what_it_is_given
from tests.waiting import PATIENCE

pytestmark = [pytest.mark.every_store, pytest.mark.slow]

TIMEOUT = 4
SECONDS = {"ok": 0, "slow": 2, "fail": 1, "late": TIMEOUT + 1, "hang": 1000}


@dataclass
class Spec:
    after: set[int]
    after_done: set[int]
    tries: list[str]
    options: dict
    undo_fails: bool


@st.composite
def graphs(draw):
    specs = []
    for index in range(draw(st.integers(1, 8))):
        earlier = st.sets(st.integers(0, index - 1), max_size=2) if index else st.just(set())
        outcomes = st.sampled_from(["ok", "slow"] * 3 + ["fail", "fail", "late", "hang"])
        options = {
            "delay": st.sampled_from([None, None, "1s", "3s"]),
            "deadline": st.sampled_from([None] * 5 + ["4s"]),
            "priority": st.integers(0, 1),
        }
        specs.append(
            Spec(
                draw(earlier),
                draw(earlier),
                draw(st.lists(outcomes, min_size=1, max_size=3)),
                draw(st.fixed_dictionaries(options)),
                draw(st.sampled_from([False] * 7 + [True])),
            )
        )
    return specs


interruptions = st.lists(
    st.tuples(st.integers(0, 3), st.sampled_from(["cancel", "abort"]), st.integers(0, 7)),
    max_size=2,
)


class Play:
    """Runs a graph, and notes what breaks a rule at the moment of each call."""

    def __init__(self, specs, size, url):
        self.specs, self.size = specs, size
        self.clock = ManualClock(START, patience=PATIENCE)
        self.runtime = tasc.Runtime(url, namespace=uuid.uuid4().hex, clock=self.clock).start()
        options = {"timeout": f"{TIMEOUT}s", "backoff": "1s"}
        options |= {"durable": True, "handlers": [], "keep": "2d"} if url else {}
        self.pool, self.is_durable = self.runtime.start_pool("p", size, **options), bool(url)
        if url:
            lists_what_it_is_given(self.pool)
        self.jobs, self.calls, self.faults, self.undone = [], set(), [], []

    def queue_all(self, queue):
        self.pool.pause()  # Until every job is in `jobs`.
        for index, spec in enumerate(self.specs):
            after = [self.jobs[each] for each in spec.after]
            after_done = [self.jobs[each] for each in spec.after_done]
            options = {"retries": len(spec.tries) - 1, "undo": self.undo, **spec.options}
            self.jobs.append(
                queue(self.run, (index,), after=after, after_done=after_done, **options)
            )

    def run(self, index):
        spec, call = self.specs[index], tasc.current()
        self.calls.add(call)
        if sum(not each.cancelled for each in self.calls.copy()) > self.size:
            self.faults.append(f"{index} ran in a full pool")
        if not all(self.now(self.jobs[each]).done() for each in spec.after | spec.after_done):
            self.faults.append(f"{index} started before its dependencies ended")
        elif not all(has_succeeded(self.now(self.jobs[each])) for each in spec.after):
            self.faults.append(f"{index} started though a dependency failed")
        outcome = spec.tries[call.attempt - 1]
        self.clock.sleep(SECONDS[outcome])
        self.calls.remove(call)
        return fail() if outcome == "fail" else index

    def now(self, job):
        """The handle of a stored job may be a moment behind."""
        return self.pool.job(job.id) if self.is_durable else job

    def undo(self, index):
        if not all(self.now(job).done() for job in self.jobs):
            self.faults.append(f"{index} was undone while a member was unfinished")
        if tasc.current().attempt == 1:
            self.undone.append(index)
        if self.specs[index].undo_fails:
            fail()

    def play_out(self, interruptions):
        try:
            self.pool.resume()
            for seconds, verb, index in interruptions:
                self.clock.advance(timedelta(seconds=seconds))
                getattr(self.jobs[index % len(self.jobs)], verb)()
            self.clock.advance("1d")
            assert self.faults == []
            assert all(job.done() for job in self.jobs)
            assert self.is_durable or self.pool._backend.dispatcher.table.is_empty()
        finally:
            self.runtime.stop(0)
        for job, spec in zip(self.jobs, self.specs, strict=True):
            assert job.attempts <= len(spec.tries)
            if has_succeeded(job):
                assert spec.tries[job.attempts - 1] in ("ok", "slow")


def has_succeeded(job):
    return any(step.status == "success" for step in job.history)


def test_jobs_keep_their_order_and_the_size_and_all_end(url):
    cases = given(graphs(), st.integers(1, 3), interruptions, st.just(url))
    settings(max_examples=15 if url else 80)(cases(check_jobs))()


def test_a_failed_undo_group_undoes_each_success_once_and_in_order(url):
    modes = st.sampled_from(["undo", "undo", "stop", "continue"])
    cases = given(graphs(), st.integers(1, 3), interruptions, modes, st.just(url))
    settings(max_examples=30 if url else 120)(cases(check_group))()


def check_jobs(specs, size, interruptions, url):
    play = Play(specs, size, url)
    play.queue_all(play.pool.queue)
    play.play_out(interruptions)
    assert play.undone == []
    for job, spec in zip(play.jobs, specs, strict=True):
        could_run = all(has_succeeded(play.jobs[each]) for each in spec.after)
        if could_run and not interruptions and spec.options["deadline"] is None:
            assert has_succeeded(job) == bool({"ok", "slow"} & set(spec.tries))


def check_group(specs, size, interruptions, mode, url):
    play = Play(specs, size, url)
    with play.pool.group(mode) as group:
        play.queue_all(group.queue)
    play.play_out(interruptions)
    successes = {index for index, job in enumerate(play.jobs) if has_succeeded(job)}
    undone = play.undone
    assert (group.status == "success") == (len(successes) == len(specs))
    if mode != "undo" or group.status == "success":
        assert group.status in ("success", "error", "cancelled")
        assert undone == []
        return
    assert len(undone) == len(set(undone))
    assert successes <= set(undone)
    for position, index in enumerate(undone):
        spec, job = specs[index], play.jobs[index]
        assert not (spec.after | spec.after_done) & set(undone[:position])
        assert job.status == ("undo_failed" if spec.undo_fails else "undone")
        assert set(spec.tries[: job.attempts]) != {"fail"}
    is_unsure = any("hang" in s.tries[: j.attempts] for s, j in zip(specs, play.jobs, strict=True))
    if is_unsure or any(specs[index].undo_fails for index in undone):
        assert group.status == "undo_failed"
    elif not interruptions:
        assert group.status == "undone"
