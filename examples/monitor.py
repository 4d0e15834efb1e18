"""The behaviours of `tasc.toml`. They watch a real disk, a real folder and a real file."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import structlog

import tasc
from supervisors import Actor

_scratch = tempfile.TemporaryDirectory(prefix="tasc-example-")
SCRATCH = Path(_scratch.name)


class DiskSpace(tasc.TascBehaviour[Path, str]):
    """Reports free space, and looks less often while there is plenty."""

    def init(
        self, task_id: str, args: list[str], state: Path | None, interval: int | None
    ) -> tasc.InitResult[Path]:
        return ("ok", Path(args[0]).expanduser())

    def run(self, task_id: str, state: Path) -> tasc.RunResult[Path, str]:
        usage = shutil.disk_usage(state)
        interval = "3s" if usage.free / usage.total > 0.1 else "1s"
        return (
            "reschedule",
            f"{usage.free / 1e9:.1f} GB free, again in {interval}",
            state,
            interval,
        )


class FolderChanges(tasc.TascBehaviour[dict[str, int], str]):
    """Reports the files that are new or have changed size."""

    def run(
        self, task_id: str, state: dict[str, int] | None
    ) -> tasc.RunResult[dict[str, int], str]:
        sizes = {path.name: path.stat().st_size for path in SCRATCH.iterdir()}
        changed = [
            f"{n} is {size} bytes" for n, size in sizes.items() if (state or {}).get(n) != size
        ]
        return ("continue", ", ".join(changed), sizes) if changed else ("continue", sizes)


class Tail(tasc.TascBehaviour[dict[str, int], Any]):
    """Emits each line of a JSON log. It handles no error: that is the supervisor's job."""

    def init(
        self, task_id: str, args: Any, state: dict[str, int] | None, interval: int | None
    ) -> tasc.InitResult[dict[str, int]]:
        return ("ok", {"offset": 0}) if state is None else "nochange"

    def run(self, task_id: str, state: dict[str, int]) -> tasc.RunResult[dict[str, int], Any]:
        with (SCRATCH / task_id).open("rb") as log:
            log.seek(state["offset"])
            line = log.readline()
        if not line.endswith(b"\n"):
            return ("continue", state)
        state["offset"] += len(line)  # A crash below undoes this, so the retry reads the same line.
        if tasc.current().attempt > 1:
            return ("continue", {"unparsed": line.decode(errors="replace").strip()}, state)
        return ("continue", json.loads(line), state)


class Writer(tasc.TascBehaviour[list[str], str]):
    """Plays an application that writes a log, one line of which is corrupt."""

    def init(
        self, task_id: str, args: Any, state: list[str] | None, interval: int | None
    ) -> tasc.InitResult[list[str]]:
        (SCRATCH / task_id).touch()
        return ("ok", ['{"status": 200}', "corrupt", '{"status": 503}', '{"status": 200}'])

    def run(self, task_id: str, state: list[str]) -> tasc.RunResult[list[str], str]:
        if not state:
            return ("stop", "wrote every line")
        with (SCRATCH / task_id).open("a") as log:
            print(state[0], file=log)
        return ("continue", state[1:])


class Alerts(Actor):
    """A subscriber: it reacts to what the `tail` tasks emit."""

    def on_receive(self, message: object) -> None:
        match message:
            case {"status": int(status)} if status >= 500:
                structlog.get_logger().warning("ALERT", text=f"the app answered {status}")
            case tasc.TaskFailed(task_id=file, evicted=True):
                structlog.get_logger().warning("ALERT", text=f"nobody watches {file} now")
