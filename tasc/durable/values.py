"""A job's options, arguments, result and errors as text. This is part of the store's format.

Each reader raises `ValueError` with the cause, and the remedy if there is one.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec import UNSET, UnsetType

from supervisors.lowlevel import printable, summary
from tasc.errors import BadResult, RemoteError, Stuck, TimedOut, WorkerDied
from tasc.execution import hooks
from tasc.jobs.handlers import Handlers
from tasc.jobs.next_attempt import NoRetry
from tasc.jobs.settings import FUNCTION_OPTIONS, DurableSettings, JobSettings, values_of
from tasc.settings.names import dotted_path
from tasc.values.codec import Codec, to_text

MAX_ERROR_TEXT = 20_000

_UNSTORABLE = "!"
"""What a result starts with that holds only the reason why it could not be stored."""
_OWN_ERRORS = {
    f"tasc.{kind.__name__}": kind for kind in (BadResult, NoRetry, Stuck, TimedOut, WorkerDied)
}

Slots = list[tuple[int | str, str]]
"""The positions and keywords of the arguments that stand for results, each with its job's id."""


class StoredOptions(msgspec.Struct, forbid_unknown_fields=True):
    """Those that were given and have no column. The rest come from the pool that runs the job."""

    retries: int | UnsetType = UNSET
    retry_on: tuple[str, ...] | UnsetType = UNSET
    backoff: float | UnsetType | None = UNSET
    max_backoff: float | UnsetType | None = UNSET
    timeout: float | UnsetType | None = UNSET
    undo_retries: int | UnsetType | None = UNSET
    doubt_on: tuple[str, ...] | UnsetType | None = UNSET
    undo: str | UnsetType = UNSET
    undo_unknown: str | UnsetType = UNSET
    reschedule_if: str | UnsetType = UNSET
    trace: dict[str, str] | UnsetType = UNSET


_decode = msgspec.json.Decoder().decode


def _read(text: str, kind: Any) -> Any:
    try:
        return _decode(text) if kind is Any else msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, RecursionError, TypeError) as error:
        raise ValueError(f"it is damaged, or from a later tasc ({error})") from None


def write_options(settings: JobSettings, given: Sequence[str], names: dict[str, str]) -> str | None:
    """`names` are those of the handlers among the options."""
    stored: dict[str, object] = {**names}
    if hooks.read_trace is not None and (trace := hooks.read_trace()):
        stored["trace"] = trace
    for option in set(given).intersection(StoredOptions.__struct_fields__):
        value = getattr(settings, option)
        if isinstance(value, tuple):
            value = [dotted_path(kind) for kind in value]
        stored[option] = None if value == math.inf else value
    return to_text(dict(sorted(stored.items()))) if stored else None


def given_options(text: str | None) -> dict[str, Any]:
    given = {} if text is None else msgspec.structs.asdict(_read(text, StoredOptions))
    return {option: value for option, value in given.items() if value is not UNSET}


def read_options(text: str | None, defaults: JobSettings, handlers: Handlers) -> JobSettings:
    given = given_options(text)
    given |= {option: handlers.find(given[option]) for option in given.keys() & FUNCTION_OPTIONS}
    values = values_of(defaults) | given
    # A client cannot check its half of these two against the pool's half.
    if values["max_backoff"] is not None and values["backoff"] is not None:
        values["max_backoff"] = max(values["max_backoff"], values["backoff"])
    return DurableSettings(**values)


def write_args(codec: Codec, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> str | None:
    if not kwargs:
        packed = [codec.pack(args[0])] if len(args) == 1 else codec.pack([*args])
        return to_text([packed]) if args else None
    return to_text(codec.pack([[*args], {**kwargs}]))


def read_args(codec: Codec, text: str | None) -> tuple[list[Any], dict[str, Any]]:
    match [[]] if text is None else codec.unpack(_read(text, Any)):
        case [list() as args]:
            return args, {}
        case [list() as args, dict() as kwargs]:
            return args, kwargs
    raise ValueError("it is damaged (these are no arguments)")


def read_slots(text: str | None) -> Slots:
    slots: Slots = [] if text is None else _read(text, Slots)
    return slots


def write_result(codec: Codec, value: object) -> str:
    """A result that cannot be stored becomes a note, which `unstorable_because` finds."""
    try:
        return "null" if value is None else to_text(codec.pack(value, takes_any=True))
    except Exception as error:  # A field may raise, or a thread may change the value meanwhile.
        return _UNSTORABLE + printable(str(error) if type(error) is ValueError else summary(error))


def unstorable_because(result: str) -> str | None:
    return result[1:] if result.startswith(_UNSTORABLE) else None


def read_result(codec: Codec, text: str) -> Any:
    """Raises `BadResult` too."""
    if (why := unstorable_because(text)) is not None:
        raise BadResult(f"the job succeeded, but its result could not be stored: {why}")
    return codec.unpack(_read(text, Any))


def write_error(error: BaseException) -> str:
    remote, own = RemoteError.of(error), f"tasc.{type(error).__name__}"
    name = own if _OWN_ERRORS.get(own) is type(error) else remote.type_name
    parts = name, remote.text[:MAX_ERROR_TEXT], remote.traceback[-MAX_ERROR_TEXT:]
    return to_text([printable(part) for part in parts])


def read_error(text: str) -> BaseException:
    """One of tasc's own errors, or else a `RemoteError`. It never raises."""
    try:
        name, message, traceback = _read(text, tuple[str, str, str])
    except ValueError as error:
        return RemoteError("an error that cannot be read", str(error), "")
    if name not in _OWN_ERRORS:
        return RemoteError(name, message, traceback)
    own = _OWN_ERRORS[name](message)
    if traceback.count("\n") > 1:
        own.add_note(traceback.rstrip())
    return own
