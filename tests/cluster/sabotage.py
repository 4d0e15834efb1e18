"""Patches that a test's node applies to its own copy of tasc. The stores stay real."""

import collections
import signal
import threading
import time

from tasc.cluster import loading, peers, sql, tables
from tasc.cluster.tables import TaskTables
from tasc.store import connections

OF_A_NEW_SESSION = ("end_session", "open_session", "renew", "declare", "catalog", "rows")
OPERATIONS = ("sessions", *OF_A_NEW_SESSION, "commit", "look")
END_LEASE = """UPDATE tasc_session SET expires = {now} - :leases_ago * lease
    WHERE namespace = :namespace AND id = :session"""


class Sabotage:
    def __init__(self, report):
        self._report = report
        self._calls = collections.Counter()
        self._next_call = {}
        self._broken = set()
        for name in OPERATIONS:
            setattr(TaskTables, name, self._intercepted(name, getattr(TaskTables, name)))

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

    def freeze_before(self, operation, leases_ago=100):
        """Stop the process after the node's own checks, so that only the store's remain.

        Its lease ends there and then: a short one could run out too soon on a busy machine.
        """

        def freeze_and_perform(perform, store, *_):
            store.write(END_LEASE, leases_ago=leases_ago)
            signal.pthread_kill(threading.get_ident(), signal.SIGSTOP)  # This thread first.
            result = perform()
            self._report("thawed", accepted=result not in (None, False))
            return result

        self._next_call[operation] = freeze_and_perform

    def remove_fence(self):
        fences = {"COMMIT": " AND t.owner || '' = :session AND t.claim = w.claim"}
        for name, fence in (fences | {"RENEW": " AND ended IS NULL"}).items():
            assert fence in getattr(sql, name)
            setattr(sql, name, getattr(sql, name).replace(fence, ""))

    def mislay_sent_mail(self):
        """The first that a task sends is left out of its commit."""
        commit = TaskTables.commit

        def commit_with_less(store, turn, *args):
            if turn.sent:
                TaskTables.commit = commit
                del turn.sent[0]
            return commit(store, turn, *args)

        TaskTables.commit = commit_with_less

    def read_mail_backwards(self):
        read = TaskTables.mail
        TaskTables.mail = lambda *args: {key: line[::-1] for key, line in read(*args).items()}

    def keep_few_events(self, size):
        assert size < tables.MIN_EVENT_BYTES
        tables.MIN_EVENT_BYTES = size

    def wait_one_lease(self):
        """Even for a peer that holds its lock."""
        assert peers.BUSY_LEASES > 1
        peers.BUSY_LEASES = 1

    def unload_at_once(self):
        loading.MAX_LOADED, loading.NEAR_SECONDS, loading.LEAD_SECONDS = 0, 0.1, 0.05

    def retry_sooner(self, seconds):
        assert seconds < connections.MAX_RETRY_SECONDS
        connections.MAX_RETRY_SECONDS = seconds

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
        store.read(f"SELECT * FROM broken_{operation}")  # The error is the database's own.
