"""multiprocessing's spawned process, whose `start` succeeds even if the child has died at once."""

import sys
from multiprocessing.context import SpawnProcess
from typing import Any

if sys.platform == "win32":
    Process = SpawnProcess
else:
    from multiprocessing import popen_spawn_posix

    class _Popen(popen_spawn_posix.Popen):
        def _launch(self, process: Any) -> None:
            try:
                super()._launch(process)  # type: ignore[misc]
            except BrokenPipeError:  # From newer Pythons. It would lose the child's exit status.
                if not hasattr(self, "sentinel"):  # There is no child.
                    raise

    class Process(SpawnProcess):
        _Popen = staticmethod(_Popen)
