"""multiprocessing's spawned process, less the faults that some releases of Python give it."""

import sys
from multiprocessing.context import SpawnProcess
from typing import Any

from supervisors.lowlevel import after_fork

if sys.platform == "win32":
    Process = SpawnProcess
else:
    from multiprocessing import popen_spawn_posix, resource_tracker

    class _Popen(popen_spawn_posix.Popen):
        def _launch(self, process: Any) -> None:
            try:
                super()._launch(process)  # type: ignore[misc]
            except BrokenPipeError:
                # The child died before it read its start-up data. Python 3.14.8, for one, raises
                # for that, and its caller could then neither reap the child nor learn its status.
                if not hasattr(self, "sentinel"):  # There is no child.
                    raise

    class Process(SpawnProcess):
        """Its `start` succeeds even if the child has died at once."""

        _Popen = staticmethod(_Popen)

    def _disown_resource_tracker() -> None:
        # At its exit, a fork on 3.12 would wait for its parent's tracker, and print a traceback.
        resource_tracker._resource_tracker._pid = None  # type: ignore[attr-defined]

    after_fork(_disown_resource_tracker)
