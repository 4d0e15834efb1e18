"""Significant children, limits on starting, and proxies of siblings."""

import asyncio
from pathlib import Path

import pykka
import pytest

from supervisors import Actor, Child, InvalidSpec, StartFailed, sibling
from tests.supervisors.stage import boom, itself, leave, statuses
from tests.waiting import PATIENCE, eventually

RECORDED = Path(__file__).with_name("otp_auto_shutdown.txt").read_text().splitlines()[1:]


@pytest.mark.parametrize("line", RECORDED, ids=lambda line: line.rsplit("|", 2)[0])
def test_a_supervisor_shuts_down_when_erlangs_does_and_in_its_order(pooled, line):
    auto_shutdown, strategy, restart, steps, events, is_alive = line.split("|")
    significant = (pooled.child(id, restart=restart, significant=True) for id in "bc")
    children = "a", *significant, pooled.child("d", restart="transient")
    root, seen = pooled.supervise(*children, strategy=strategy, auto_shutdown=auto_shutdown), []
    for verb, id in map(str.split, steps.split(", ")):
        if root.is_alive() and verb == "terminate":
            root.terminate_child(id)
        elif root.is_alive():
            root.child(id).tell(boom if verb == "crash" else leave)
        seen += pooled.take()
    assert (", ".join(seen), root.is_alive()) == (events, is_alive == "true")


def test_a_dynamic_supervisor_shuts_down_too_and_cleanly(pooled):
    root = pooled.dynamic(auto_shutdown="all_significant")
    root.start_child(pooled.child("a", restart="temporary", significant=True)).tell(leave)
    assert root.wait(PATIENCE)


def test_a_significant_child_must_be_able_to_end_and_to_end_its_supervisor(pooled):
    with pytest.raises(InvalidSpec, match="transient"):
        pooled.child("a", significant=True)
    with pytest.raises(InvalidSpec, match="auto_shutdown"):
        pooled.supervise(pooled.child("a", restart="transient", significant=True))


@pytest.mark.parametrize("hook", ["init", "start"])
def test_a_start_that_overruns_its_limit_on_the_systems_clock_fails(stage, hook):
    root = stage.dynamic()
    stage.script(hook, "slow", gate := stage.gate())
    adding = root.proxy().start_child(stage.child("slow", start_seconds=3))
    gate.reached()
    eventually(lambda: len(stage.system.timers))
    stage.clock.now += 3
    stage.system.timers.fire_due()
    with pytest.raises(StartFailed, match="start_seconds=3"):
        adding.get(timeout=PATIENCE)
    gate.open()
    assert root.start_child(stage.child("slow", start_seconds=3)).ask("hello") == "hello"
    stage.advance(10)
    assert statuses(root) == {"slow": "running"}


def test_an_async_start_that_overruns_is_cancelled(pooled):
    steps = []

    class Slow(Actor):
        async def on_start(self):
            try:
                steps.append("began")
                await asyncio.Event().wait()
            finally:
                steps.append("cancelled")

    adding = pooled.dynamic().proxy().start_child(Child("slow", Slow, start_seconds=3))
    eventually(lambda: steps and len(pooled.system.timers))
    pooled.clock.now += 3
    pooled.system.timers.fire_due()
    with pytest.raises(StartFailed, match="TimeoutError"):
        adding.get(timeout=PATIENCE)
    pooled.settle()
    assert steps == ["began", "cancelled"]


def test_the_proxy_of_a_sibling_follows_it_even_if_it_is_later_or_stopped(stage):
    root = stage.supervise(stage.child("a", sibling("b").proxy()), "b")
    [b] = root.child("a").ask(itself).args
    stage.tell(root, "b", boom)
    assert b.double(2).get(timeout=PATIENCE) == 4
    root.terminate_child("b")
    stage.tell(root, "a", boom)
    with pytest.raises(pykka.ActorDeadError):
        root.child("a").ask(itself).args[0].double(1).get(timeout=PATIENCE)
