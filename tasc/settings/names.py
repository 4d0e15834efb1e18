"""What a decorator notes on a function or a class, so that it can stand for a name."""

from typing import Any, Literal

Note = Literal["tasc_scheduler", "tasc_handler", "tasc_options"]


def note(subject: object, note: Note, value: object) -> None:
    setattr(subject, note, value)


def noted(subject: object, note: Note) -> Any:
    """`None` if there is none. A subclass does not inherit its base's."""
    return getattr(subject, "__dict__", {}).get(note)


def of_scheduler(key: object) -> Any:
    return noted(key, "tasc_scheduler") or getattr(key, "__name__", key)
