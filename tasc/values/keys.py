"""Names and ids as parts of a store's keys. This is part of the store's format."""

import hashlib
import json
from typing import Any

_MAX_PART = 400  # PostgreSQL limits the size of an index entry.


def key_part(plain: Any) -> str:
    """Short ASCII with no tab, whatever the name or id holds."""
    text = json.dumps(plain, separators=(",", ":"))
    return text if len(text) <= _MAX_PART else "#" + hashlib.sha256(text.encode()).hexdigest()


def shown_part(part: str) -> Any:
    try:
        return plain if type(plain := json.loads(part)) in (str, int) else part
    except ValueError:
        return part
