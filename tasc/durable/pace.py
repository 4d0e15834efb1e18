"""How many jobs a node claims beyond its free workers, so that quick jobs share a commit.

It claims as many more as it has lately got through in 5 ms. For slow jobs that is none, so they are
never held back from other nodes.
"""

import math

AHEAD_SECONDS = 0.005
GIVE_BACK_SECONDS = 0.05
"""A job that was claimed ahead and has not started by then is left to other nodes."""
_MEMORY_SECONDS = 0.02


class Pace:
    def __init__(self) -> None:
        self._recent = self._at = 0.0
        """How many jobs have ended. Each counts for less as it ages."""

    def note_ends(self, count: int, now: float) -> None:
        self._recent = self._recent * math.exp((self._at - now) / _MEMORY_SECONDS) + count
        self._at = now

    def start_afresh(self) -> None:
        self._recent = 0.0

    def jobs_ahead(self) -> int:
        return int(self._recent / _MEMORY_SECONDS * AHEAD_SECONDS)
