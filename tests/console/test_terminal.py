"""The real commands on a pseudo-terminal."""

import re
import signal
import subprocess

from tests.console.served import Terminal, write_config
from tests.console.stage import Operator
from tests.waiting import eventually

CTRL_C, CTRL_D, UP = "\x03", "\x04", "\x1b[A"
COLOUR = re.compile(r"\x1b\[(\d+;)*[39][0-8][;m]")


def test_the_prompt_completes_remembers_and_outlasts_ctrl_c(served, folder):
    with Terminal("repl") as terminal:
        terminal.shows("tasc>")
        terminal.press("tai\t")
        terminal.shows("l")
        terminal.press(" counter/")
        terminal.shows("counter/")
        terminal.press("\t")
        terminal.shows("a")
        terminal.press("\r")
        terminal.shows("counter/a  #")
        terminal.press(CTRL_C)
        terminal.shows("tasc>")
        terminal.press("tre\r")
        terminal.shows("did you mean 'tree'?")
        terminal.shows("tasc>")
        terminal.press("tree\r")
        terminal.shows("evicted")
        terminal.shows("tasc>")
        terminal.press(CTRL_D)
        assert terminal.wait() == 0
        assert re.search(r"\x1b\[1;31mevicted", terminal.raw)
    with Terminal("repl") as terminal:
        terminal.shows("tasc>")
        terminal.press(UP)
        terminal.shows("tree")


def test_watch_redraws_within_the_screen_and_obeys_no_color(served):
    with Terminal("tree", "--watch", rows=8, env={"NO_COLOR": "1"}) as terminal:
        for _ in range(2):
            terminal.shows("evicted")
            terminal.shows("more lines")
        terminal.press(CTRL_C)
        assert terminal.wait() == 0
        assert not COLOUR.search(terminal.raw)
        assert "\x1b[?1049l" in terminal.raw, "it left the terminal on the other screen"


def test_run_repl_prints_messages_above_the_prompt_and_leaves_the_log_in_its_file(folder):
    log = folder / "log"
    with (
        log.open("w") as stream,
        Terminal("run", write_config(folder), "--repl", stderr=stream) as terminal,
    ):
        terminal.shows("tasc>")
        terminal.press("tail counter\r")
        terminal.shows("counter/a  #")
        terminal.press(CTRL_C)
        terminal.shows("tasc>")
        Operator(None)("kill pools")
        eventually(lambda: "child=pools" in log.read_text() + terminal.text)
        terminal.shows("counter/a")
        terminal.signal(signal.SIGTERM)
        assert terminal.wait() == 0
        assert "child=pools" not in terminal.text
        counts = [int(n) for n in re.findall(r":\d\d counter/a +(\d+)\n", terminal.text)]
        assert counts == list(range(len(counts)))
    assert "runtime_stopped" in log.read_text()


def test_ctrl_d_ends_run_repl_and_its_runtime(folder):
    config, log = folder / "tasc.toml", folder / "log"
    config.write_text("[pools.mail]\nsize = 1\n")
    with log.open("w") as stream, Terminal("run", config, "--repl", stderr=stream) as terminal:
        terminal.shows("tasc>")
        terminal.press(CTRL_D)
        assert terminal.wait() == 0
    assert "runtime_stopped" in log.read_text()


def test_no_message_is_lost_as_prompts_come_and_go(folder):
    with Terminal("run", write_config(folder), "--repl", stderr=subprocess.DEVNULL) as terminal:
        terminal.shows("tasc>")
        for _ in range(40):
            terminal.press("nodes\r")
            terminal.shows("owns")
            terminal.shows("tasc>")
        # Not Ctrl-D: while a message is printed the terminal is in line mode, which swallows it.
        terminal.press("quit\r")
        assert terminal.wait() == 0
        counts = [int(n) for n in re.findall(r":\d\d counter/a +(\d+)\n", terminal.text)]
        assert counts == list(range(max(1, len(counts))))
