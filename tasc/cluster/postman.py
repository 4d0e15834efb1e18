"""Brings a scheduler's stored messages to the tasks that this node owns, on the store thread.

A task's messages are read from the head of its line, a window at a time, and the next window only
when all of the last is committed. One that commits late, under a lower id, is then still seen.

So a task is `_unread`, or `_in_hand`, or neither. One that is marked `may_have_mail` is unread, or
will be when its window is done.
"""

from __future__ import annotations

import itertools
import random
import time
import zlib
from collections import deque
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from tasc.cluster import edits
from tasc.cluster.claim import Claim
from tasc.cluster.records import Progress, to_raw
from tasc.cluster.tables import PAGE, Addressee, StoredLetter, TaskTables
from tasc.errors import UnknownTask
from tasc.tasks.mail import NO_TASK, Letter

if TYPE_CHECKING:
    from tasc.cluster.backend import StoreBackend
    from tasc.cluster.follower import Follower

WINDOW = 200
TASKS_AT_ONCE = 50
MAX_BYTES_IN_HAND = 16 * 2**20
"""Beyond this, a window that has been held for `SLOW_SECONDS` is cut to its first message."""
SLOW_SECONDS = 1.0
_LETTER_BYTES = 500
"""About what one weighs besides its body."""
_random = random.SystemRandom()


class Window(NamedTuple):
    size: int
    read_at: float


class Postman:
    def __init__(self, backend: StoreBackend, follower: Follower) -> None:
        self._follower, self._connection = follower, backend.connection
        self._scheduler, self._serializer = backend.scheduler, backend.serializer
        self._unread: dict[Claim, None] = {}
        """The owned tasks that may have mail, in the order of their turns."""
        self._in_hand: dict[Claim, Window] = {}
        """The oldest first."""
        spec = self._scheduler.spec
        self._holds_timers = spec.takes_mail and spec.has_run and not spec.settings.has_timer

    @property
    def is_at_work(self) -> bool:
        return self._scheduler.spec.takes_mail and self._follower.loader.is_serving

    def expect(self, claim: Claim) -> None:
        claim.may_have_mail = self._scheduler.spec.takes_mail
        if claim.may_have_mail and claim not in self._in_hand:
            self._unread[claim] = None

    def holds_back(self, claim: Claim) -> bool:
        """An actor's timer waits until it is known whether a message came before it."""
        return self._holds_timers and claim.may_have_mail and not claim.task.mailbox

    def on_found(self, tables: TaskTables, found: Addressee) -> bool:
        """A task has mail. Says whether this node does something about that."""
        key, outbox = found.key, self._connection.outbox
        claim = self._follower.bound.get(key)
        if claim is not None and claim.tenure:
            if claim.task.state.paused:
                outbox.add_edits([key], edits.take_or_park)
            elif claim not in self._in_hand or _has_finished(claim):
                self._in_hand.pop(claim, None)
                self.expect(claim)
            return claim not in self._in_hand
        if found.owner or not self._is_ours_to_load(key):
            return False
        if found.owner is not None:
            outbox.add_edits([key], edits.take_or_park)
        elif self._scheduler.settings.has_timer:
            if tables.bury_unaddressed(key, "ready", self._scheduler.wall_time()):
                task_id = self._serializer.bare_copy(key, _decoded(found.task_id)).id
                self._scheduler.stats.buried(task_id, UnknownTask(NO_TASK))
        else:
            outbox.add_edits([key], partial(edits.make, _decoded(found.task_id), self._progress()))
        return True

    def _is_ours_to_load(self, key: str) -> bool:
        share = self._follower.loader.share()
        if share is None or len(self._unread) >= PAGE:
            return False
        _, own, shares = share
        return zlib.crc32(key.encode()) % shares == own

    def _progress(self) -> Progress:
        """That of a task which its first message makes."""
        text, args = self._scheduler.rules.default.text, self._serializer.pack_args(())
        return Progress(
            _random.getrandbits(56), text, None, None, args, to_raw(None), detached=True
        )

    def after_look(self, tables: TaskTables) -> bool:
        """Says whether it has more to read at once."""
        for claim in [each for each in self._in_hand if _has_finished(each)]:
            del self._in_hand[claim]
            if claim.may_have_mail:
                self._unread[claim] = None
        if not self._unread or not self._make_room():
            return False
        claims = list(itertools.islice(self._unread, TASKS_AT_ONCE))
        # One that has ended here keeps its claim for a moment, but must take no more.
        owned = [each for each in claims if each.tenure and each.task.owner_token is not None]
        windows = tables.mail([each.key for each in owned], WINDOW) if self.is_at_work else {}
        for claim in claims:
            del self._unread[claim]
            with claim.task.lock:
                claim.may_have_mail = False
                if claim.task.owner_token is not None and windows.get(claim.key):
                    self._hand_in(claim, windows[claim.key])
                elif self._holds_timers:
                    claim.task.wake()
                claim.was_seized = False
        return bool(self._unread)

    def _make_room(self) -> bool:
        """Tasks that are paused, slow or failing must not keep the others' mail from being read."""
        excess = sum(each.size for each in self._in_hand.values()) - MAX_BYTES_IN_HAND
        slow_before = time.monotonic() - SLOW_SECONDS
        for claim, window in self._in_hand.items():
            if excess < 0 or window.read_at > slow_before:
                break
            if window.size:
                _keep_only_first(claim)
                self._in_hand[claim] = window._replace(size=0)
                excess -= window.size
        return excess < 0

    def _hand_in(self, claim: Claim, window: list[StoredLetter]) -> None:
        task, unpack = claim.task, self._serializer.codec.unpack
        mailbox, size = task.open_mailbox(), 0
        is_full = len(window) == WINDOW
        shown_from = len(window) if is_full else len(window) - self._scheduler.settings.kept_runs
        for place, stored in enumerate(window):
            try:
                message = unpack(msgspec.json.decode(stored.body))
            except (ValueError, msgspec.DecodeError) as cause:
                if not place:  # Those behind it wait too, or they would overtake it.
                    self._follower.give_up(
                        claim, ValueError(f"its next message is unread ({cause})")
                    )
                    return
                break
            is_suspect = claim.was_seized or stored.lost > 0
            facts = stored.tries, stored.lost, is_suspect, stored.kept_for, place < shown_from
            mailbox.append(Letter(stored.id, message, stored.arrives / 1000, *facts))
            size += len(stored.body) + _LETTER_BYTES
        # A window that is not full may have been cut for its bytes. The next look finds the rest.
        claim.may_have_mail = is_full or self._holds_timers
        self._in_hand[claim] = Window(size, time.monotonic())
        task.wake()


def _keep_only_first(claim: Claim) -> None:
    """The rest are read again when that one is done."""
    task = claim.task
    with task.lock:
        if len(task.mailbox) > 1:
            claim.may_have_mail, claim.was_seized = True, task.open_mailbox()[-1].is_suspect
            task.mailbox = deque([task.open_mailbox()[0]])


def _has_finished(claim: Claim) -> bool:
    if claim.task.mailbox:
        return False
    with claim.task.lock:  # A letter leaves the mailbox just before its commit begins.
        return not claim.task.mailbox and not claim.unconfirmed


def _decoded(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:
        return None  # The task that is made of it is then shown as unreadable.
