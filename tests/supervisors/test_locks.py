import logging
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pykka
import pytest

from supervisors import Actor, start_link
from supervisors.interrupts import _Guarded, guarded
from supervisors.log import log, log_queue
from tests.waiting import PATIENCE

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


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs signals")
@pytest.mark.parametrize("guard", [guarded, _Guarded], ids=["this Python's", "3.14's"])
@pytest.mark.parametrize("error", [StopIteration, KeyboardInterrupt])
def test_what_a_handler_raises_during_the_wait_reaches_the_caller_and_breaks_nothing(guard, error):
    lock, raised, is_over = guard(threading.Lock()), [], threading.Event()

    def wait_for_lock():
        with lock:
            pass

    def interrupt(_number, frame):
        if not raised and frame.f_code.co_name in ("wait_for_lock", "__enter__"):
            raised.append(error)
            raise error

    def keep_signalling():
        while not is_over.wait(0.005):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, interrupt)
    sender = threading.Thread(target=keep_signalling)
    lock.acquire()
    sender.start()
    try:
        with pytest.raises(error):
            wait_for_lock()
    finally:
        is_over.set()
        sender.join()
        signal.signal(signal.SIGUSR1, before)
    lock.release()
    with lock:
        assert not is_free(lock)


class Watched:
    """A lock that notes which threads take it."""

    def __init__(self):
        self.takers, self._lock = set(), threading.RLock()
        self.release = self._lock.release

    def acquire(self):
        self.takers.add(threading.current_thread())
        self._lock.acquire()

    def __enter__(self):
        self.acquire()

    def __exit__(self, *_):
        self.release()


class HalfBuilt(Actor):
    def __init__(self):
        super().__init__()
        raise ValueError


def test_the_main_thread_takes_no_lock_of_loggings_which_an_interrupt_could_leave_held(
    caplog, monkeypatch
):
    caplog.set_level(logging.DEBUG, "pykka")
    lock = Watched()
    with monkeypatch.context() as patch:
        patch.setattr(logging, "_lock", lock)
        patch.setattr(caplog.handler, "lock", lock)
        ref = Actor.start()
        start_link(ref, Actor).stop()
        ref.stop()
        with pytest.raises(ValueError):  # noqa: PT011
            HalfBuilt.start()
        log.warning("an_event")
        log_queue.flush(PATIENCE)
    assert {"Registered", "Starting", "an_event"} <= {each.split()[0] for each in caplog.messages}
    assert threading.main_thread() not in lock.takers


def test_a_log_handler_may_start_an_actor(caplog, monkeypatch):
    caplog.set_level(logging.DEBUG, "pykka")
    emit, refs = caplog.handler.emit, []

    def start_one(record):
        if record.msg == "first":
            refs.append(Actor.start())
        emit(record)

    monkeypatch.setattr(caplog.handler, "emit", start_one)
    logging.getLogger("pykka").debug("first")
    assert refs[0].stop(timeout=PATIENCE)
