"""Calling an actor's constructor, which may give its ref away and then raise."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import pykka

A = TypeVar("A", bound=pykka.Actor)


def construct(actor_class: type[A], args: Sequence[Any], kwargs: Mapping[str, Any]) -> A:
    try:
        return actor_class(*args, **kwargs)
    except BaseException as error:
        _end_half_built(actor_class, error)
        raise


def _end_half_built(actor_class: type, error: BaseException) -> None:
    """Else its ref would seem alive for ever, and keep any name that it has registered."""
    entry = error.__traceback__
    while entry is not None:
        frame, entry = entry.tb_frame, entry.tb_next
        is_constructor = frame.f_code.co_name == "__init__"
        if is_constructor and type(actor := frame.f_locals.get("self")) is actor_class:
            if (cell := vars(actor).get("_actor_cell")) is not None:
                cell.kill()
            elif (stopped := vars(actor).get("actor_stopped")) is not None:
                stopped.set()
            return
