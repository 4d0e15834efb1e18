"""The source of time for an actor system."""

from __future__ import annotations

import time as real
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from supervisors.actors.system import ActorSystem


class Clock:
    """Real time. A subclass that moves time by hand overrides all three methods."""

    if TYPE_CHECKING:

        def monotonic(self) -> float:
            """Seconds on a clock that never jumps."""

        def time(self) -> float:
            """Seconds since the epoch on the wall clock."""

    else:  # Bound directly, since every run reads them.
        monotonic = staticmethod(real.monotonic)
        time = staticmethod(real.time)

    def drives(self, system: ActorSystem) -> bool:
        """Asked once by each system. True says that this clock fires its timers."""
        return False
