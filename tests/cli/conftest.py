import pytest

MODULE = """\
import dataclasses, datetime, os, time
import structlog
import tasc
from supervisors import Actor

class Counter(tasc.TascBehaviour):
    def run(self, task_id, state):
        return ("continue", state or 0, (state or 0) + 1)

    def terminate(self, task_id, state, reason):
        tasc.current().log.info("terminated", reason=reason)

@dataclasses.dataclass
class Price:
    cents: int

class Odd(tasc.TascBehaviour):
    def init(self, task_id, args, state, interval):
        day = datetime.date(2025, 1, 2)
        return ("ok", ["café\\x1b[2J\\nforged", None, Price(250), day, range(3), float("nan")])

    def run(self, task_id, state):
        if not state:
            raise ValueError("none\\x1b[2J left")
        return ("continue", state[0], state[1:])

class Unstartable(Actor):
    def on_start(self):
        raise OSError("no disk")

def sleep():
    structlog.get_logger().info("sleeping", pid=os.getpid())
    time.sleep(1000)

def wait_for_gate():
    tasc.current().log.info("waiting")
    while not os.path.exists("gate"):
        time.sleep(0.005)
    return "finished"
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    """Saves `tasc.toml` and its module in a new current folder."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "work.py").write_text(MODULE, "utf-8")

    def save(text):
        (tmp_path / "tasc.toml").write_text(text, "utf-8")
        return "tasc.toml"

    return save
