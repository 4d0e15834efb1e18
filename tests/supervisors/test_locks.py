import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pykka
import pytest

from supervisors.interrupts import guarded

either_kind = pytest.mark.parametrize("kind", [threading.Lock, threading.RLock])


def is_free(lock):
    def probe():
        if is_taken := lock.acquire(blocking=False):
            lock.release()
        return is_taken

    with ThreadPoolExecutor(1) as other:
        return other.submit(probe).result()


@either_kind
def test_a_lock_is_held_inside_the_block_alone(kind):
    lock = guarded(kind())
    for _ in range(2):
        with lock:
            assert not is_free(lock)
        assert is_free(lock)


@pytest.mark.parametrize(
    "lock",
    [guarded(threading.Lock()), guarded(threading.RLock()), pykka.ActorRegistry._actor_refs_lock],
    ids=["Lock", "RLock", "pykka's registry"],
)
def test_an_interrupt_after_any_call_leaves_it_free(lock):
    def interrupt(_frame, event, function):
        if event == "c_return" and function is not sys.setprofile:
            raise KeyboardInterrupt

    def take():
        sys.setprofile(interrupt)
        try:
            with lock:
                pass
        finally:
            sys.setprofile(None)

    with pytest.raises(KeyboardInterrupt):
        take()
    assert is_free(lock)
