"""Tells those in this process who wait on a store that its tasks or its jobs have changed.

They would find out by themselves a little later, but a manual clock must not move on before then.
"""

import weakref
from typing import Protocol


class Listener(Protocol):
    def wake(self) -> None: ...


_listeners: list[tuple[object, weakref.ref[Listener]]] = []


def listen(topic: object, listener: Listener) -> None:
    """For as long as the listener lives."""
    entry = topic, weakref.ref(listener, lambda _: _listeners.remove(entry))
    _listeners.append(entry)


def announce(topic: object, sender: object = None) -> None:
    for subject, reference in _listeners.copy():
        if subject == topic and (listener := reference()) is not None and listener is not sender:
            listener.wake()
