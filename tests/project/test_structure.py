"""The rules of docs/architecture.md that can be read off the source."""

import ast
import dis
import graphlib
import sys
from pathlib import Path
from types import CodeType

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

# No signal handler runs in these, or the `try` that it would pass has nothing to clean up.
HARMLESS_LOOPS = {
    "supervisors.actors.cell": {"__call__"},
    "supervisors.log": {"_write", "_write_all"},
    "supervisors.supervision.base": {"on_start"},
    "tasc.django.databases": {"_taking_a_turn"},
    "tasc.durable.runner": {"_work"},
    "tasc.engine.activity": {"take"},
    "tasc.execution.process": {"_next_reply"},
    "tasc.execution.worker": {"_listen"},
    "tasc.store.postgres": {"_reset_in_forked_child"},
    "tasc.web.following": {"_sweep"},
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


def functions_in(code):
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield each
            yield from functions_in(each)


def with_unprotected_loops(text):
    """The functions in which a jump back, inside a `with` or a `try`, has no exception handler."""
    blocks = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.With | ast.Try)]
    for code in functions_in(compile(text, "", "exec")):
        bodies = [block.body for block in blocks if block.lineno > code.co_firstlineno]
        instructions = dis.Bytecode(code)
        entries = instructions.exception_entries
        handled = {offset for entry in entries for offset in range(entry.start, entry.end)}
        for each in instructions:
            is_jump_back = each.opname == "JUMP_BACKWARD"
            if is_jump_back and each.argval in handled and each.offset not in handled:
                line = each.positions.lineno or 0
                if any(body[0].lineno <= line <= body[-1].end_lineno for body in bodies):
                    yield code.co_name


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


@pytest.mark.skipif(sys.version_info[:2] not in [(3, 13), (3, 14)], reason="a bug of 3.13 and 3.14")
def test_no_loop_lets_an_interrupt_pass_the_with_or_try_around_it():
    sample = "def f(x):\n with x:\n  for y in x:\n   if y:\n    y()"
    assert set(with_unprotected_loops(sample)) == {"f"}
    for name, text in SOURCES.items():
        assert set(with_unprotected_loops(text)) <= HARMLESS_LOOPS.get(name, set()), name
