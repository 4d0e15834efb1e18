import hashlib
import subprocess
import sys
from pathlib import Path

import pytest

from tasc.jobs import lifecycle
from tests.waiting import PATIENCE

ROOT = Path(__file__).parents[2]


def run(example, *args):
    command = [sys.executable, ROOT / "examples" / example, *args]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)


def test_the_order_is_rolled_back_when_its_last_step_fails():
    ended = run("order_rollback.py")
    assert ended.stdout.splitlines() == [
        "reserved a teapot",
        "charged 2500 cents for a teapot",
        "shipping a teapot, attempt 1",
        "shipping a teapot, attempt 2",
        "refunded 2500 cents",
        "released a teapot",
        "the group ended undone: "
        "job 3 (order_rollback.ship) failed with ConnectionError: the courier does not answer",
    ]
    assert ended.returncode == 0


def test_every_file_is_hashed_and_the_bar_fills(tmp_path):
    (tmp_path / "inner").mkdir()
    files = {tmp_path / "inner" / f"{n:02}": bytes([n]) * 1000 * n for n in range(20)}
    for path, content in files.items():
        path.write_bytes(content)
    ended = run("hash_files.py", tmp_path)
    assert ended.stdout.splitlines() == [
        f"{hashlib.sha256(content).hexdigest()}  {path}" for path, content in files.items()
    ]
    assert "100%" in ended.stderr
    assert ended.returncode == 0


def test_hashing_a_missing_folder_is_an_error(tmp_path):
    ended = run("hash_files.py", tmp_path / "missing")
    assert (ended.returncode, ended.stderr) == (1, f"{tmp_path / 'missing'} is not a folder\n")


@pytest.mark.slow
def test_each_customer_gets_its_webhooks_in_order_though_some_fail_at_first():
    ended = run("webhooks.py")
    *customers, total = ended.stdout.splitlines()
    assert customers == [f"customer {n} got created, paid, packed, shipped" for n in range(20)]
    assert (total, ended.returncode) == ("80 webhooks took 107 attempts", 0)


@pytest.mark.slow
def test_an_export_goes_on_where_it_was_killed(tmp_path):
    command = [sys.executable, ROOT / "examples" / "export.py", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as first:
        assert "exported page 5 of 20\n" in first.stdout
        first.kill()
    pages = run("export.py", tmp_path).stdout
    assert "page 5 of" not in pages
    assert "page 20 of" in pages
    rows = (tmp_path / "squares.csv").read_text().splitlines()
    assert rows == [f"{row},{row * row}" for row in range(20_000)]


def test_the_manual_holds_the_current_state_diagram():
    page = (ROOT / "docs" / "jobs.md").read_text(encoding="utf-8")
    assert f"```mermaid\n{lifecycle.diagram()}\n```" in page
