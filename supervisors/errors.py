"""What `supervisors` raises."""

from collections.abc import Hashable
from typing import Any

import pykka


class SupervisorError(Exception):
    """The base of every error in this package."""


class InvalidSpec(SupervisorError, ValueError):
    """A child or a supervisor was declared wrongly. Nothing was started."""


class Deadlock(SupervisorError, RuntimeError):
    """An actor waited for a reply that only its own thread could give."""


class AlreadyRegistered(SupervisorError):
    """The `name` belongs to a live actor, which is `ref`."""

    def __init__(self, name: Hashable, ref: pykka.ActorRef[Any]) -> None:
        super().__init__(name, ref)
        self.name, self.ref = name, ref

    def __str__(self) -> str:
        return f"the name {self.name!r} belongs to {self.ref}: unregister it, or use another"


class MailboxFull(SupervisorError):
    """The actor has `max_mailbox` messages waiting. This one was not sent."""


class ChildError(SupervisorError):
    """An error about one child, whose id is `child_id`."""

    def __init__(self, message: str, child_id: Hashable = None) -> None:
        super().__init__(message)
        self.child_id = child_id


class StartFailed(ChildError):
    """A child's constructor or `on_start` raised. That exception is the `__cause__`."""


class GaveUp(ChildError):
    """A supervisor ran out of restarts. The child's last exception is the `__cause__`."""


class AlreadyStarted(ChildError):
    """The id belongs to a running child, which is `ref`."""

    ref: pykka.ActorRef[Any]


class AlreadyPresent(ChildError):
    """The id belongs to a child that is not running."""


class ChildNotFound(ChildError, LookupError):
    """No child has this id."""


class ChildRunning(ChildError):
    """The call needs a stopped child, and this one is running."""


class ChildRestarting(ChildError):
    """The call needs a stopped child, and this one is being restarted."""


class TooManyChildren(ChildError):
    """A dynamic supervisor already has `max_children`."""
