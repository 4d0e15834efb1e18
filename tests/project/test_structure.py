"""The rules of docs/architecture.md that can be read off the source."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): text
    for package in ("supervisors", "tasc")
    for path in (ROOT / package).rglob("*.py")
    for text in [path.read_text("utf-8")]
}

# An object's fields are assigned by its own methods, but for these.
OTHER_WRITERS = {
    "tasc.execution.executor": {
        *("abandoned", "args", "arrivals", "cancelled", "deadline", "error", "function"),
        *("place", "started", "token", "value"),
    },
    "tasc.jobs.dispatcher": {"abandoned_at", "call", "deadline", "error", "timer"},
    "tasc.tasks.stats": {"crashes", "runs", "timeouts"},
    "tasc.cluster.mirror": {"damage", "membership", "note", "progress", "tickets", "unknown"},
    # These set up an object that they have just made, or one of a library's.
    "supervisors.log": {"created", "msecs"},
    "supervisors.actors.threaded": {"actor_inbox"},
    "supervisors.supervision.base": {"ref"},
    "supervisors.supervision.child": {
        *("actor_class", "args", "backoff", "evict_after", "id", "kwargs", "restart"),
        *("shutdown_seconds", "significant", "start_seconds"),
    },
    "supervisors.supervision.child_ref": {"actor_ref"},
    "supervisors.supervision.signals": {"message"},
    "tasc.django.settings": {"EMAIL_BACKEND", "MAILERS"},
    "tasc.execution.worker": {"daemon"},
    "tasc.jobs.pool": {"atexit"},
    "tasc.web.server": {"should_exit"},
    "tasc.store.sqlite": {"text_factory"},
    "tasc.tasks.instance": {"instance"},
    "tasc.cluster.edits": {"note"},
    "tasc.jobs.errors": {"errors", "status", "undo_errors", "unknown"},
}


def imports_of(text):
    """Those for types and those inside functions count too."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            for alias in node.names:
                inner = f"{node.module}.{alias.name}"
                yield inner if inner in SOURCES else node.module


def attributes_of_others(text):
    for node in ast.walk(ast.parse(text)):
        is_foreign = isinstance(node, ast.Attribute) and not node.attr.startswith("__")
        if is_foreign and ast.unparse(node.value) not in ("self", "cls", "super()"):
            yield node


def check_no_circle(sources):
    graph = {name: set(imports_of(text)) & set(sources) for name, text in sources.items()}
    graphlib.TopologicalSorter(graph).prepare()


def assigned_in(text):
    return {node.attr for node in attributes_of_others(text) if not isinstance(node.ctx, ast.Load)}


def test_no_files_import_each_other_in_a_circle():
    check_no_circle(SOURCES)


@pytest.mark.parametrize("guard", ["if TYPE_CHECKING:", "def later():"])
def test_a_hidden_import_counts_toward_a_circle(guard):
    upward = f"{guard}\n    from tasc.runtime import Runtime"
    with pytest.raises(graphlib.CycleError):
        check_no_circle(SOURCES | {"tasc.tasks.task": upward})


def test_at_most_9_lines_in_1000_reach_into_another_objects_private_names():
    texts = SOURCES.values()
    reaches = sum(
        node.attr.startswith("_") for text in texts for node in attributes_of_others(text)
    )
    assert 0 < reaches <= 0.009 * sum(text.count("\n") for text in texts)


def test_only_its_owner_assigns_to_a_record():
    assert assigned_in("task.state.due += 1; self.own = 1; del job.call") == {"due", "call"}
    found = {name: assigned_in(text) for name, text in SOURCES.items()}
    assert {name: fields for name, fields in found.items() if fields} == OTHER_WRITERS
