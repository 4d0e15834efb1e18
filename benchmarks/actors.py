"""`supervisors.Actor` beside `pykka.ThreadingActor`."""

from __future__ import annotations

import asyncio
import gc
import threading
import time
from typing import Any

import pykka

from benchmarks.gauges import Figures, seconds_of, wait_until
from benchmarks.tasks import Tally, received
from supervisors import Actor, Child, DynamicSupervisor, Registry, kill

TELLS, ASKS = 500_000, 30_000


def messages(pooled: bool) -> Figures:
    class Echo(Actor if pooled else pykka.ThreadingActor):
        def on_receive(self, message: Any) -> Any:
            return message

    ref = Echo.start()

    def tell() -> None:
        for n in range(TELLS):
            ref.tell(n)
        ref.ask("all handled")

    def ask() -> None:
        for n in range(ASKS):
            ref.ask(n)

    return {"tell": TELLS / seconds_of(tell), "ask": ASKS / seconds_of(ask)}


class Unregistered(Actor):
    registered = False


def registry(count: int) -> Figures:
    """Each actor has a name and is in one group. `left` counts objects that outlast them."""
    gc.collect()
    names, before = Registry(), len(gc.get_objects())
    refs = [Tally.start() for _ in range(count)]
    for ref in refs:
        ref.tell("warm")
    wait_until(lambda: received() == count)
    gc.collect()

    def register() -> None:
        for n, ref in enumerate(refs):
            names.register(n, ref)

    def publish() -> None:
        names.publish("all", "news")
        wait_until(lambda: received() == 2 * count)

    figures = {"names_s": seconds_of(register)}
    for ref in refs:
        names.join("all", ref)
    gc.collect()
    figures["publish_s"] = seconds_of(publish)
    while refs:
        kill(refs.pop())
    gc.collect()
    return figures | {"left": len(gc.get_objects()) - before}


def waiting(count: int) -> Figures:
    """The threads that there are while all wait, once the idle workers have left."""
    began = []

    class Waiter(Unregistered):
        async def on_receive(self, message: Any) -> None:
            began.append(None)
            await asyncio.sleep(3600)

    for _ in range(count):
        Waiter.start().tell("wait")
    wait_until(lambda: len(began) == count)
    time.sleep(3)
    return {"threads": threading.active_count()}


def start_and_stop(count: int) -> Figures:
    def work() -> None:
        supervisor = DynamicSupervisor.start()
        for n in range(count):
            supervisor.start_child(Child(n, Unregistered))
        supervisor.stop()

    return {"seconds": seconds_of(work)}
