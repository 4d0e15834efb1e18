"""Brings a scheduler's stored messages to the tasks that this node owns, on the store thread.

A task's messages are read from the head of its line, a window at a time, and the next window only
when all of the last is committed. One that commits late, under a lower id, is then still seen.
"""

from __future__ import annotations

import itertools
import random
import zlib
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from tasc.cluster import edits, sql
from tasc.cluster.claim import Claim
from tasc.cluster.records import Progress, in_ms, to_raw
from tasc.cluster.tables import PAGE, Addressee, StoredLetter, TaskTables
from tasc.errors import UnknownTask
from tasc.tasks.mail import NO_TASK, Letter
from tasc.values.codec import to_text

if TYPE_CHECKING:
    from tasc.cluster.backend import StoreBackend
    from tasc.cluster.follower import Follower

WINDOW = 200
TASKS_AT_ONCE = 50
MAX_BYTES_IN_HAND = 16 * 2**20
_LETTER_BYTES = 500
"""About what one weighs besides its body."""
_NO_TASK = to_text((UnknownTask.__name__, NO_TASK, ""))
_random = random.SystemRandom()


class Postman:
    def __init__(self, backend: StoreBackend, follower: Follower) -> None:
        self._follower, self._connection = follower, backend.connection
        self._scheduler, self._serializer = backend.scheduler, backend.serializer
        self._unread: dict[Claim, None] = {}
        """The owned tasks that may have mail, in the order of their turns."""
        self._in_hand: dict[Claim, int] = {}
        """The bytes of each task's window."""

    @property
    def is_at_work(self) -> bool:
        return self._scheduler.spec.takes_mail and self._follower.loader.is_serving

    def expect(self, claim: Claim) -> None:
        claim.may_have_mail = self._scheduler.spec.takes_mail
        if claim.may_have_mail and claim not in self._in_hand:
            self._unread[claim] = None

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
            now = in_ms(self._scheduler.wall_time())
            if tables.write(sql.BURY_FOR_NO_TASK, key=key, error=_NO_TASK, at=now):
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
        if not self._unread or sum(self._in_hand.values()) >= MAX_BYTES_IN_HAND:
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
                claim.was_seized = False
        return bool(self._unread)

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
            mailbox.append(Letter(stored.id, message, *facts))
            size += len(stored.body) + _LETTER_BYTES
        # A window that is not full may have been cut for its bytes. The next look finds the rest.
        claim.may_have_mail, self._in_hand[claim] = is_full, size
        task.wake()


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
