"""Calls that block on a store, made from a coroutine."""

import contextvars
import sys
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from supervisors import ActorSystem
from tasc.errors import TascError

T = TypeVar("T")


def is_on_a_loop() -> bool:
    # Unlike `get_running_loop`, this does not raise, which would cost each `queue` a microsecond.
    return "asyncio" in sys.modules and sys.modules["asyncio"]._get_running_loop() is not None


def forbid_blocking(name: str, awaitable_form: str) -> None:
    if is_on_a_loop():
        raise TascError(f"{name} would block the event loop on the store; use {awaitable_form}")


async def off_the_loop(call: Callable[[], T]) -> T:
    """On a worker. A store that hangs would fill the loop's own threads, which others need."""
    import asyncio

    outcome, context = Future[T](), contextvars.copy_context()

    def run() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(context.run(call))
            except BaseException as error:
                outcome.set_exception(error)

    ActorSystem.default().workers.submit(run)
    return await asyncio.wrap_future(outcome)
