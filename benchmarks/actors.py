"""`supervisors.Actor` beside `pykka.ThreadingActor`."""

from __future__ import annotations

from typing import Any

import pykka

from benchmarks.gauges import Figures, seconds_of
from supervisors import Actor, Child, DynamicSupervisor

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


def start_and_stop(count: int) -> Figures:
    def work() -> None:
        supervisor = DynamicSupervisor.start()
        for n in range(count):
            supervisor.start_child(Child(n, Unregistered))
        supervisor.stop()

    return {"seconds": seconds_of(work)}
