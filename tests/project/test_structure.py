"""The rules of docs/architecture.md that can be read off the source."""

import ast
import dis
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

# Loops at which an interrupt could pass a `with` or a `try`, and why that does no harm.
HARMLESS_LOOPS = {
    # They run on tasc's own threads, and signal handlers run on the main one.
    "supervisors.actors.cell.__call__",
    "supervisors.actors.loop._serve",
    "tasc.cluster.connection._take_entry",
    "tasc.console.control._accept",
    "tasc.django.databases._taking_a_turn",
    "tasc.durable.runner._work",
    "tasc.execution.process._next_reply",
    "tasc.execution.worker._listen",
    "tasc.web.live._sweep",
    # What is passed only catches an error.
    "supervisors.log._write",
    "tasc.admin.queries._crashes_of",
    "tasc.engine.engine.has_work",
    "supervisors.supervision.supervisor.on_start",
    "tasc.engine.engine.take",
    # The main thread runs it only at exit.
    "supervisors.log._write_all",
    # At worst /dev/null stays open.
    "tasc.store.postgres._reset_in_forked_child",
}


def attributes_of_others(text):
    for node in ast.walk(ast.parse(text)):
        is_foreign = isinstance(node, ast.Attribute) and not node.attr.startswith("__")
        if is_foreign and ast.unparse(node.value) not in ("self", "cls", "super()"):
            yield node


def functions_in(code):
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield each
            yield from functions_in(each)


def protected_lines(text):
    """Of each `with` and `try`: its own line, and those whose exceptions it must see."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.With | ast.AsyncWith | ast.Try | ast.TryStar):
            parts = node.body
            if getattr(node, "finalbody", None):
                parts = [*parts, *node.handlers, *node.orelse]
            yield node.lineno, range(parts[0].lineno, parts[-1].end_lineno + 1)


def with_unprotected_loops(text):
    """The functions with a loop, inside a `with` or a `try`, whose jump back has no handler."""
    blocks = list(protected_lines(text))
    for code in functions_in(compile(text, "", "exec")):
        bodies = [lines for start, lines in blocks if start > code.co_firstlineno]
        instructions = dis.Bytecode(code)
        entries = instructions.exception_entries
        handled = {offset for entry in entries for offset in range(entry.start, entry.end)}
        line_at = {each.offset: each.positions.lineno for each in instructions}
        for each in instructions:
            if each.opname == "JUMP_BACKWARD" and each.offset not in handled:
                ends = {line_at[each.offset], line_at[each.argval]}
                if any(ends <= set(lines) for lines in bodies):
                    yield code.co_name


def test_at_most_9_lines_in_1000_reach_into_another_objects_private_names():
    texts = SOURCES.values()
    reaches = sum(
        node.attr.startswith("_") for text in texts for node in attributes_of_others(text)
    )
    assert 0 < reaches <= 0.009 * sum(text.count("\n") for text in texts)


@pytest.mark.skipif(sys.version_info[:2] not in [(3, 13), (3, 14)], reason="a bug of 3.13 and 3.14")
def test_no_loop_lets_an_interrupt_pass_the_with_or_try_around_it():
    for block in "with x:\n{}", "async with x:\n{}", "try: x()\n except E:\n{}\n finally: x()":
        sample = "async def f(x):\n " + block.format("  for y in x:\n   if y:\n    y()")
        assert set(with_unprotected_loops(sample)) == {"f"}
    found = {f"{name}.{f}" for name, text in SOURCES.items() for f in with_unprotected_loops(text)}
    assert found - HARMLESS_LOOPS == set()
