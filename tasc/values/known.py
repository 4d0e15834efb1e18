"""The classes that one codec knows, and which of them a stored name means.

A value is stored with its class's name and mark. The mark decides. Where no class has it, the class
is taken to have moved, but only if there is no sign of two classes with that name.
"""

import sys
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any

from tasc.values.annotations import classes_in
from tasc.values.shapes import Shape, path_of, shape_of

MoreClasses = Callable[[], Iterable[type]]


class UnknownClass(ValueError):
    """No known class is the one that was stored."""


class _Index:
    """It never changes, so threads share it without a lock."""

    def __init__(self, classes: tuple[type, ...]) -> None:
        self.classes = classes
        self.shapes = {kind: shape for kind in classes if (shape := shape_of(kind))}
        self.by_name: dict[str, dict[str, type]] = {}
        """Each name's classes, by mark."""
        self.twins: set[str] = set()
        """The marks that several classes have, as when one function has made them all."""
        for kind, shape in self.shapes.items():
            first = self.by_name.setdefault(shape.name, {}).setdefault(shape.mark, kind)
            # A script that is also imported has each class twice, and either will do.
            if first is not kind and first.__module__ == kind.__module__:
                self.twins.add(shape.mark)


class KnownClasses:
    def __init__(self, listed: Iterable[type], setting: str, more: MoreClasses) -> None:
        self._listed, self._setting, self._more = tuple(listed), setting, more
        self._index = _Index(())
        self._met: dict[str, type] = {}

    def has(self, kind: type) -> bool:
        return kind in self._index.shapes

    def look_again(self) -> None:
        classes = (*classes_in(*self._listed), *self._more())
        if classes != self._index.classes:
            self._index = _Index(classes)

    def all(self) -> list[type]:
        self.look_again()
        return [*self._index.classes]

    def meet(self, kind: type, shape: Shape) -> None:
        """What this process has written, it can read."""
        self._met[shape.mark] = kind

    def notes_on(self, kind: type, shape: Shape) -> dict[str, Any]:
        """What is stored with each value, so that a reader finds its class and hides its fields."""
        index = self._index
        if shape.mark in index.twins:
            raise _twins(kind)
        notes: dict[str, Any] = {"mark": shape.mark}
        namesakes = index.by_name.get(shape.name, ())
        if len(namesakes) > (shape.mark in namesakes):
            notes["shared"] = True
        if shape.hidden:
            notes["hidden"] = list(shape.hidden)
        return notes

    def check_for_id(self, kind: type, shape: Shape) -> None:
        """A key holds only the name, so of the classes that share one, only one may be in keys."""
        namesakes = self._index.by_name.get(shape.name, {})
        if namesakes.keys() - {shape.mark} and self._listed_as(shape.name) != [kind]:
            raise ValueError(
                f"several classes are named {shape.name}, and a key would not tell them apart; "
                f"use plain values, or list only {path_of(kind)} in {self._setting}"
            )

    def by_mark(self, name: str, mark: str) -> type | None:
        index = self._index
        kind = index.by_name.get(name, {}).get(mark)
        if kind is not None and mark in index.twins:
            raise _twins(kind)
        return kind or self._met.get(mark)

    def search(self, tag: str, name: str, notes: Mapping[str, Any]) -> type:
        """The slow way, for a class that is new here, has moved, or was stored with no mark."""
        mark, listed = notes.get("mark"), self._listed_as(name)
        if mark is None and len(listed) == 1:
            return listed[0]
        self.look_again()
        if mark is not None and (kind := self.by_mark(name, mark)) is not None:
            return kind
        index = self._index
        namesakes = list(index.by_name.get(name, {}).values())
        if mark is None and len(namesakes) > 1:
            paths = " or ".join(map(path_of, namesakes))
            raise UnknownClass(f"it holds a {paths}; list only the right one in {self._setting}")
        if not namesakes:
            raise UnknownClass(f"it holds a {name}; add that class to {self._setting}")
        shape = index.shapes[namesakes[0]]
        is_alone = len(namesakes) == 1 and not notes.get("shared") and shape.mark not in index.twins
        if is_alone and shape.tag == tag and not (mark and _is_defined(name, mark)):
            return namesakes[0]
        paths = " or ".join(map(path_of, namesakes))
        raise UnknownClass(
            f"it holds a {name} that is not {paths}; "
            f"add that class to {self._setting}, or move it back to the module that it was in"
        )

    def _listed_as(self, name: str) -> list[type]:
        return [kind for kind in dict.fromkeys(self._listed) if kind.__name__ == name]


def _is_defined(name: str, mark: str) -> bool:
    """Whether the class that was stored is still where it was, and so has not moved."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # Asked in the usual way, a lazy module would load itself.
            kind = object.__getattribute__(module, "__dict__").get(name)
            shape = shape_of(kind) if issubclass(type(kind), type) else None
            if shape is not None and shape.mark == mark:
                return True
    return False


def _twins(kind: type) -> ValueError:
    return ValueError(f"two classes are both {path_of(kind)}; rename one")
