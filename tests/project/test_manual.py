"""Each Python block of the manual runs, and each TOML block passes `tasc check`.

A block that starts with `# file: name` is saved under that name for the rest of its page.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks_of(page):
    return re.findall(r"^```(python|toml)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def command_for(language, name, text):
    if language == "toml":
        return ["-m", "tasc", "check", name]
    if re.search(r"^(async )?def test_", text, re.M):
        return ["-m", "pytest", "-q", name]
    return [name]


@pytest.mark.parametrize("page", [*filter(blocks_of, PAGES)], ids=lambda page: page.name)
def test_the_snippets_run(page, tmp_path):
    for index, (language, text) in enumerate(blocks_of(page)):
        named = re.match(r"# file: (\S+)", text)
        name = named[1] if named else f"snippet_{index}.{'py' if language == 'python' else 'toml'}"
        (tmp_path / name).write_text(text, "utf-8")
        command = [sys.executable, *command_for(language, name, text)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, f"{text}\n{done.stdout}\n{done.stderr}"


def test_every_link_within_the_project_leads_somewhere():
    links = [
        page.parent / target
        for page in PAGES
        for target in re.findall(r"\]\((?!https?:|#)([^)#\s]+)[^)\s]*\)", page.read_text("utf-8"))
    ]
    assert [link for link in links if not link.exists()] == []
    assert {link.resolve() for link in links} >= set(PAGES[1:])
