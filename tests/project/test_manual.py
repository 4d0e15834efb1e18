"""Follows each page of the manual as a reader would.

A Python block runs, and a TOML block passes `tasc check`. One that starts with `# file: name` is
saved under that name, and one with `# add to: name` is added to that file. In the tutorial and the
recipes the shell blocks run too.
"""

import contextlib
import importlib
import inspect
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.waiting import eventually

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
PUBLIC_MODULES = [
    *("tasc", "tasc.django", "tasc.otel", "tasc.prometheus", "tasc.testing", "tasc.web"),
    "supervisors",
]


def blocks_of(page):
    is_followed = page.name == "tutorial.md" or page.parent.name == "recipes"
    languages = "python|toml|sh" if is_followed else "python|toml"
    return re.findall(rf"^```({languages})\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


class Reader:
    """Has a folder, and the servers that a page has started there."""

    def __init__(self, folder, environment):
        self.folder, self.environment = folder, environment
        self.servers = []

    def follow(self, language, text):
        if language == "sh":
            self.type_in(text.splitlines())
            return
        name = self.save(language, text)
        if language == "toml":
            self.run(f"tasc check {name}")
        elif re.search(r"^(async )?def test_", text, re.M):
            self.run(f"pytest -q {name}")
        else:
            self.run(f"python {name}")

    def save(self, language, text):
        named = re.match(r"# (file|add to): (\S+)", text)
        unnamed = "snippet.toml" if language == "toml" else "snippet.py"
        how, name = named.groups() if named else ("file", unnamed)
        with (self.folder / name).open("w" if how == "file" else "a", encoding="utf-8") as file:
            file.write(text)
        return name

    def type_in(self, lines):
        if any("tasc run" in line for line in lines):
            self.stop_servers()
        for line in lines:
            if re.search("tasc (run|web)", line):
                self.serve(line)
            else:
                self.run(line)

    def run(self, line):
        def attempt():
            return subprocess.run(line, shell=True, capture_output=True, timeout=60, **self.where)

        done = attempt()
        if done.returncode and re.match("tasc (tree|health)", line):  # The node may be reloading.
            done = eventually(lambda: (again := attempt()).returncode == 0 and again)
        assert done.returncode == 0, f"{line}\n{done.stdout}\n{done.stderr}"

    def serve(self, line):
        line = line.replace("tasc web", "tasc web --listen 127.0.0.1:0")
        log = self.folder / f"server{len(self.servers)}.log"
        with log.open("w") as file:
            server = subprocess.Popen(
                f"exec env {line}", shell=True, stdout=file, stderr=file, **self.where
            )
        self.servers.append(server)
        eventually(lambda: re.search("runtime_started|http://", log.read_text()))

    def stop_servers(self):
        servers, self.servers = self.servers, []
        for server in servers:
            server.terminate()
        assert [server.wait(30) for server in servers] == [0] * len(servers)

    @property
    def where(self):
        return {"cwd": self.folder, "env": self.environment, "text": True}


@contextlib.contextmanager
def reading(folder, **variables):
    programs = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as sockets:  # So that `tasc tree` finds only its own node.
        reader = Reader(folder, os.environ | {"PATH": programs, "TMPDIR": sockets} | variables)
        try:
            yield reader
        finally:
            reader.stop_servers()


@pytest.mark.parametrize("page", [*filter(blocks_of, PAGES)], ids=lambda page: page.name)
def test_the_snippets_run(page, tmp_path, request):
    blocks, variables = blocks_of(page), {}
    if any("DATABASE_URL" in text for _, text in blocks):
        variables["DATABASE_URL"] = request.getfixturevalue("postgres_url")
    with reading(tmp_path, **variables) as reader:
        for language, text in blocks:
            reader.follow(language, text)


def test_every_link_within_the_project_leads_somewhere():
    links = [
        page.parent / target
        for page in PAGES
        for target in re.findall(r"\]\((?!https?:|#)([^)#\s]+)[^)\s]*\)", page.read_text("utf-8"))
    ]
    assert [link for link in links if not link.exists()] == []
    assert {link.resolve() for link in links} >= set(PAGES[1:])


@pytest.mark.parametrize("module", PUBLIC_MODULES)
def test_every_exported_name_is_in_the_reference(module):
    pages = "".join(page.read_text("utf-8") for page in PAGES if page.parent.name == "reference")
    listed = set(re.findall(r"^::: (\S+)", pages, re.M))
    assert {f"{module}.{name}" for name in importlib.import_module(module).__all__} <= listed


def public_parts():
    """Each exported class and function of `tasc`, and each method that tasc has given a class."""
    tasc = importlib.import_module("tasc")
    for name in tasc.__all__:
        exported = getattr(tasc, name)
        if inspect.isfunction(exported) or inspect.isclass(exported):
            yield name, exported
        own_classes = [each for each in getattr(exported, "__mro__", ()) if is_ours(each)]
        for own_class in own_classes:
            for method, value in vars(own_class).items():
                if method[0] != "_" and (inspect.isfunction(value) or isinstance(value, property)):
                    yield f"{name}.{method}", value


def is_ours(a_class):
    return a_class.__module__.startswith("tasc.")


def test_every_public_class_and_method_has_a_docstring():
    parts = dict(public_parts())
    assert "Pool.queue" in parts
    assert [name for name, part in parts.items() if not part.__doc__] == []
