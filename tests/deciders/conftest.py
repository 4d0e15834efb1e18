import _thread
import threading

import pytest


@pytest.fixture(autouse=True)
def _no_thread_starts(monkeypatch):
    def refuse(*_):
        pytest.fail("a decider started a thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    monkeypatch.setattr(_thread, "start_new_thread", refuse)
