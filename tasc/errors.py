"""What `tasc` raises."""

import re
import traceback
from collections.abc import Iterable
from typing import Self

from supervisors.lowlevel import formattable, one_line, safe_repr, summary

MAX_TRACEBACK, MAX_SUMMARY = 20_000, 400
_CHAINING = re.compile(r"\n\n(?:During handling of the|The) above exception.*:\n\n")
# Frames are indented, and a group's own lines follow a bar. The module is left out.
_RAISED = re.compile(
    r"^(?:  \| )?(?:(?:tasc\.errors\.)?RemoteError: )?(?:[\w<>]+\.)*(\w+)(?:: \s*(.*))?$",
    re.MULTILINE,
)


def shortened(text: str, most: int = MAX_TRACEBACK) -> str:
    """Cut out the middle: a traceback begins with the first cause, and ends with the last."""
    half = most // 2
    return text if len(text) <= most else f"{text[: half - 2]}\n…\n{text[1 - half :]}"


class TascError(Exception):
    """The base of every error in this package."""


class InvalidSetting(TascError, ValueError):
    """The setting `name` cannot have this `value`. `problem` says why, and what to write."""

    def __init__(self, name: str, value: object, problem: str) -> None:
        super().__init__(name, value, problem)
        self.name, self.value, self.problem = name, value, problem

    def __str__(self) -> str:
        subject = self.name if self.value is ... else f"{self.name} = {safe_repr(self.value)}"
        return f"{subject}: {self.problem}"


class ConfigError(TascError):
    """A configuration file is wrong. Nothing was started."""


class NotRunning(TascError, RuntimeError):
    """The runtime or pool has not started, has stopped, or belongs to another process."""


class UnknownScheduler(TascError, LookupError):
    """No scheduler of this name or class is running."""


class UnknownTask(TascError, LookupError):
    """The scheduler has no task with this id."""


class AlreadyScheduled(TascError):
    """The subscriber is on this task already."""


class InitFailed(TascError):
    """The `init` of this `schedule` failed. What it raised is the `__cause__`."""


class TaskEvicted(TascError):
    """The task crashed too often in a row. Its last crash is the `__cause__`."""


class TaskEnded(TascError):
    """The task has stopped, or the subscription is closed, and no message is left."""


class TimedOut(TascError):
    """A call overran its timeout. It is no `TimeoutError`, so the two cannot be confused."""


class BadResult(TascError):
    """A callback returned something that is not one of its tagged tuples."""


class Stuck(TascError):
    """A call was not started, since too many abandoned ones are still alive."""


class WorkerDied(TascError):
    """A worker process ended in the middle of a call."""


class StoreError(TascError):
    """The store, or a task in it, cannot be used until a person mends it."""


class UnknownPool(TascError, LookupError):
    """The runtime has no pool of this name."""


class UnknownJob(TascError, LookupError):
    """The pool has no job with this id, or has forgotten it."""


class BacklogFull(TascError):
    """A pool or a mailbox is full and took no more, or a subscription has lost messages."""


class RemoteError(TascError):
    """An exception from another process or node: its `type_name`, `text` and `traceback`."""

    def __init__(self, type_name: str, text: str, traceback: str) -> None:
        super().__init__(type_name, text, traceback)
        self.type_name, self.text, self.traceback = type_name, text, traceback
        self.__notes__ = [traceback.rstrip()] if traceback else []

    def __str__(self) -> str:
        return f"{self.type_name}: {self.text}" if self.text else self.type_name

    @classmethod
    def of(cls, error: BaseException) -> Self:
        """What can be said of `error` to a process that may not have its class."""
        if isinstance(error, cls):
            return error
        report = traceback.TracebackException.from_exception(formattable(error))
        return cls(type(error).__name__, str(report), "".join(report.format()))


def suggest(word: object, known: Iterable[str], noun: str) -> str:
    """The remedy for a misspelt name: the nearest one, or else a few of them all."""
    import difflib

    names = list(known)
    folded = {name.casefold(): name for name in names}
    nearest = difflib.get_close_matches(str(word)[:200].casefold(), folded, n=1)
    if nearest:
        return f"did you mean {safe_repr(folded[nearest[0]])}?"
    if not names:
        return f"there are no {noun}"
    more = ", …" if len(names) > 20 else ""
    return f"the {noun} are {', '.join(map(safe_repr, names[:20]))}{more}"


def error_summary(error: object) -> str:
    """Its type and first line. `error` is an exception, or one as Python prints it."""
    if isinstance(error, RemoteError):
        name, text = error.type_name, error.text
    elif isinstance(error, BaseException):
        try:
            name, text = type(error).__name__, str(error)
        except Exception:
            return summary(error)
    elif found := _RAISED.search(_CHAINING.split(str(error))[-1]):
        name, text = found.groups("")
    else:
        name, text = "", str(error)
    first_line = text.strip().partition("\n")[0].rstrip()
    return one_line(": ".join(filter(None, [name, first_line])), MAX_SUMMARY)
