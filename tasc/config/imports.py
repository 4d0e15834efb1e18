"""Finding what `module:name` stands for, in the config file's folder first."""

import importlib
import os
import sys
import traceback
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from supervisors.lowlevel import summary
from tasc.errors import suggest

_NOT_TO_BE_HIDDEN = sys.stdlib_module_names | {"tasc", "supervisors", "pykka", "structlog"}


def find(reference: object, folder: Path) -> Any:
    """Raises `ValueError` with the remedy."""
    module_name, _, name = (part.strip() for part in str(reference).partition(":"))
    if not isinstance(reference, str) or not module_name or not name or module_name[0] == ".":
        raise ValueError('write "module:name", such as "counter:Counter" for counter.py')
    found = _import(module_name, folder)
    for part in name.split("."):
        if not hasattr(found, part):
            public = [each for each in dir(found) if not each.startswith("_")]
            raise ValueError(f"{module_name} has no {part!r}; {suggest(part, public, 'names')}")
        found = getattr(found, part)
    return found


def _import(name: str, folder: Path) -> Any:
    _put_first(name.partition(".")[0], str(folder))
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            remedy = suggest(
                name, sorted(path.stem for path in folder.glob("*.py")), "modules there"
            )
            problem = f"module {name!r} is neither in {folder} nor installed; {remedy}"
            raise ValueError(problem) from None
        problem = f"importing {name} raised {summary(error)}{_place_of(error, folder)}"
        raise ValueError(problem) from error


def _put_first(package: str, folder: str) -> None:
    # It stays on the path, for imports inside callbacks and for worker processes.
    sys.path[:] = [folder, *(entry for entry in sys.path if entry != folder)]
    importlib.invalidate_caches()
    local, loaded = PathFinder.find_spec(package, [folder]), sys.modules.get(package)
    if local is None or local.origin is None:
        return
    origin = getattr(loaded, "__file__", None)
    if origin is not None and os.path.realpath(origin) == os.path.realpath(local.origin):
        return
    if package in _NOT_TO_BE_HIDDEN:
        sys.path.remove(folder)
        raise ValueError(f"{local.origin} would hide the module {package!r}; rename the file")
    for name in [each for each in sys.modules if each.partition(".")[0] == package]:
        del sys.modules[name]  # Another config's module of the same name.


def _place_of(error: BaseException, folder: Path) -> str:
    """The last line on the way to `error` that is the user's own, or else the last of all."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    if isinstance(error, SyntaxError) or not frames:
        return ""
    place = ([each for each in frames if Path(each.filename).parent == folder] or frames)[-1]
    return f" ({place.filename}, line {place.lineno})"
