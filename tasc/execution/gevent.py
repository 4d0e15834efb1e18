"""What cannot work once gevent has turned threads into greenlets."""

import sys

NO_PROCESSES = (
    'isolation="process" does not work under gevent, whose pipes do not block; '
    "run this in a process that gevent has not patched, such as `tasc run`"
)
NO_COROUTINES = (
    "an `async def` callback or job does not work under gevent, where its event loop would take "
    "the application's only thread; write a plain function, or run it under `tasc run`"
)


def has_threads() -> bool:
    return _has_patched("threading")


def has_sockets() -> bool:
    return _has_patched("socket")


def _has_patched(module: str) -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and bool(monkey.is_module_patched(module))
