"""Patches that a test's node applies to its own copy of tasc. The stores stay real."""

import collections
import signal
import threading
import time

from tasc.store import connections as polling
from tasc.store import task_log as base
from tasc.store import task_log as sql

OPERATIONS = ("open", "heartbeat", "dead_peers", "expire", "commit", "read", "tail")


class Sabotage:
    def __init__(self, report):
        self._report = report
        self._calls = collections.Counter()
        self._next_call = {}
        self._broken = set()
        for name in OPERATIONS:
            setattr(base.Store, name, self._intercepted(name, getattr(base.Store, name)))

    def calls(self, operation):
        """How many have returned."""
        return self._calls[operation]

    def break_operation(self, operation):
        self._broken.add(operation)

    def mend(self):
        self._broken.clear()

    def lose_next_reply(self, operation):
        def take_effect_and_fail(perform, store, *_):
            perform()
            self._fail(store, operation)

        self._next_call[operation] = take_effect_and_fail

    def delay_next(self, operation, seconds):
        def wait_and_perform(perform, *_):
            time.sleep(seconds)
            return perform()

        self._next_call[operation] = wait_and_perform

    def freeze_before(self, operation):
        """Stop the process after the node's own checks, so that only the store's remain.

        Its lease ends there and then: a short one could run out too soon on a busy machine.
        """

        def freeze_and_perform(perform, store, session, *_):
            store.heartbeat(session, 0, 0)
            signal.pthread_kill(threading.get_ident(), signal.SIGSTOP)  # This thread first.
            result = perform()
            self._report("thawed", accepted=result)
            return result

        self._next_call[operation] = freeze_and_perform

    def remove_fence(self):
        append, condition, _ = sql.APPEND_IF_FENCE_HOLDS.partition("FROM entry WHERE")
        assert condition
        sql.APPEND_IF_FENCE_HOLDS = f"{append} FROM entry RETURNING rev"

    def keep_little_log(self, size):
        assert size < base.MIN_LOG_BYTES
        base.MIN_LOG_BYTES = size

    def retry_sooner(self, seconds):
        assert seconds < polling.MAX_RETRY_SECONDS
        polling.MAX_RETRY_SECONDS = seconds

    def _intercepted(self, name, operation):
        def call(store, *args, **kwargs):
            def perform():
                result = operation(store, *args, **kwargs)
                self._calls[name] += 1
                return result

            if name in self._broken:
                self._fail(store, name)
            instead = self._next_call.pop(name, None)
            return perform() if instead is None else instead(perform, store, *args)

        return call

    def _fail(self, store, operation):
        self._report("failed", operation=operation)
        store._read(f"SELECT * FROM broken_{operation}", {})  # The error is the database's own.
