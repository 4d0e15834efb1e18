"""What cannot work once gevent has turned threads into greenlets."""

from supervisors.lowlevel import is_patched_by_gevent

NO_PROCESSES = (
    "a worker process does not work under gevent, whose pipes do not block; "
    "run this in a process that gevent has not patched, such as `tasc run`"
)


def has_threads() -> bool:
    return is_patched_by_gevent("threading")


def has_sockets() -> bool:
    return is_patched_by_gevent("socket")
