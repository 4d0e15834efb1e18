"""The recipes of docs/frameworks.md, under real servers."""

import re
import signal
import sys
from pathlib import Path

import pytest

from tests.cli.programs import TASC, Program
from tests.examples.serving import post, url_of

PAGE = (Path(__file__).parents[2] / "docs" / "frameworks.md").read_text("utf-8")
GUNICORN = (sys.executable, "-m", "gunicorn", "-b", "127.0.0.1:0", "-w", "2")


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    for text, name in re.findall(r"^```python\n(# file: (\S+).*?)^```", PAGE, re.M | re.S):
        (tmp_path / name).write_text(text, "utf-8")
    return lambda *command: Program(*command, cwd=tmp_path)


def stops_in_order(server):
    server.process.send_signal(signal.SIGTERM)
    server.wait()
    assert "Traceback" not in server.stderr


def test_fastapi_runs_the_work_in_its_own_process(start):
    with start(sys.executable, "-m", "uvicorn", "--port", "0", "api:app") as web:
        post(f"{url_of(web)}/users?email=a@example.com")
        web.says("welcome, a@example.com")
        stops_in_order(web)


@pytest.mark.parametrize("workers", ["sync", "gevent"])
@pytest.mark.slow
def test_flask_queues_and_another_process_runs(start, workers):
    with start(*GUNICORN, "-k", workers, "web:app") as web:
        post(f"{url_of(web)}/users", email="a@example.com")
        stops_in_order(web)
        assert "welcome" not in web.stdout
    with start(*TASC, "run", "work:rt") as node:
        node.says("welcome, a@example.com")


def test_gunicorns_own_workers_can_be_the_nodes(start):
    with start(*GUNICORN, "--preload", "-c", "nodes.conf.py", "web:app") as web:
        post(f"{url_of(web)}/users", email="a@example.com")
        web.says("welcome, a@example.com")
        stops_in_order(web)
