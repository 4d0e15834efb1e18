"""Sending a message to a stored task, which is one insert. It reads and locks no task.

So it can be part of any transaction: one that queues jobs, a caller's own, or a task's commit.
"""

import os
from collections.abc import Sequence

import msgspec

from tasc.options import StoreUrl
from tasc.store.database import NOTIFY, Statement

CHANNEL = "tasc_tasks"
_ROUNDING_MS = 10_000  # So that the purge has much to do at once, and seldom.


class NewMail(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A framework's outbox may hold one, so this is part of the store's format."""

    key: str
    task_id: str
    """As JSON, in case the task must be made."""
    body: str
    arrives: int
    """In milliseconds of the wall clock."""
    due: int | None = None
    """The same, if it is delayed."""
    once: str | None = None
    """No other message to this task may have it, while this one's row is kept."""


_INSERT_MAIL = """
    INSERT INTO tasc_mail (namespace, key, box, task_id, body, size, arrives, due, once)
    SELECT :namespace, :namespace || chr(9) || (value ->> 0),
        CASE WHEN value ->> 4 IS NULL THEN 'ready' ELSE 'delayed' END,
        value ->> 1, value ->> 2, length(value ->> 2), CAST(value ->> 3 AS BIGINT),
        CAST(value ->> 4 AS BIGINT), value ->> 5
    FROM jsonb_array_elements(CAST(CAST(:rows AS TEXT) AS JSONB))"""

SEND = f"{_INSERT_MAIL} WHERE TRUE ON CONFLICT DO NOTHING"

# Handled mail leaves no trace. So a sending that may be repeated leaves a receipt, and only the try
# that wrote it sends anything.
WRITE_RECEIPT = """
    INSERT INTO tasc_mail (namespace, key, box, task_id, body, size, due, once)
    VALUES (:namespace, '', 'done', '', :attempt, 0, :until, :receipt) ON CONFLICT DO NOTHING"""
SEND_WITH_RECEIPT = f"""{_INSERT_MAIL}
    WHERE (SELECT body FROM tasc_mail WHERE key = '' AND once = :receipt) = :attempt
    ON CONFLICT DO NOTHING"""


SEND_FOR_CALLER = f"WITH sent AS ({SEND}) SELECT CAST(pg_notify(:channel, :namespace) AS TEXT)"


def topic_of(url: StoreUrl, namespace: str) -> object:
    """Equal for all who use the same tasks."""
    return "tasks", url.file or url.secret, namespace


def values_of(namespace: str, mail: Sequence[NewMail]) -> dict[str, object]:
    return {"namespace": namespace, "channel": CHANNEL, "rows": msgspec.json.encode(mail).decode()}


def sending(namespace: str, mail: Sequence[NewMail], receipt: str, until: float) -> list[Statement]:
    """The statements for one try. The receipt is kept until that wall time."""
    proof = {"receipt": receipt, "attempt": os.urandom(8).hex(), "until": purge_time(until)}
    statements = [(WRITE_RECEIPT, values_of(namespace, ()) | proof)]
    for part in _in_parts(mail):
        statements.append((SEND_WITH_RECEIPT, values_of(namespace, part) | proof))
    return [*statements, (NOTIFY, values_of(namespace, ()))]


def purge_time(wall_time: float) -> int:
    return (round(wall_time * 1000) // _ROUNDING_MS + 1) * _ROUNDING_MS


def _in_parts(mail: Sequence[NewMail]) -> list[list[NewMail]]:
    parts: list[list[NewMail]] = []
    room = 0
    for each in mail:
        if room <= 0:
            parts.append([])
            room = 2**20
        parts[-1].append(each)
        room -= len(each.body) + 200
    return parts
