"""The ids of stored jobs: UUIDs of version 7, which rise with time and within each process."""

import itertools
import secrets
import time
import uuid

from supervisors.lowlevel import after_fork

LOWEST, HIGHEST = str(uuid.UUID(int=0)), str(uuid.UUID(int=2**128 - 1))


class _Ids:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        digits = secrets.token_hex(4)
        self._process = f"7{digits[:3]}-{secrets.choice('89ab')}{digits[3:6]}-{digits[6:]}"
        self._counter = itertools.count(secrets.randbits(39))
        self._latest = 0, ""

    def new(self) -> str:
        now, (then, start) = time.time_ns() // 1_000_000, self._latest
        if now > then:
            start = f"{now >> 16:08x}-{now & 0xFFFF:04x}-{self._process}"
            self._latest = now, start
        return f"{start}{next(self._counter):010x}"


def made_at(id: str) -> float:
    """The wall time, to the millisecond."""
    return int(id[:8] + id[9:13], 16) / 1000


def read_id(value: object) -> str | None:
    """The id as a store spells it, if it is one."""
    try:
        return str(uuid.UUID(str(value).strip()))
    except ValueError:
        return None


_ids = _Ids()
new_id = _ids.new
after_fork(_ids.reset)
