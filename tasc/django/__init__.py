"""The Django app. It needs the `django` extra.

Both names are made at their first use, since Django imports this before its apps are loaded.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tasc.options import missing_extra

try:
    importlib.import_module("django")
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"tasc.django: {missing_extra('django', 'Django')}") from error

if TYPE_CHECKING:
    from tasc.django.project import rt
    from tasc.django.queues import Backend

__all__ = ["Backend", "rt"]

_MODULES = {"Backend": "tasc.django.queues", "rt": "tasc.django.project"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'tasc.django' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)
