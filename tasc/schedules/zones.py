"""Time zones by name, and hints that keep the time that was meant."""

import re
from datetime import tzinfo

_HOW = 'use an IANA name such as "Europe/Berlin"'
_OFFSET = re.compile(r"(?:gmt|utc)?_?([-+])(\d\d?)(?::?(\d\d))?")
_NEAR_ENOUGH = 0.85
"""A slip of one letter is nearer than this, and Mumbai to Dubai is not."""


def read_zone(value: object) -> tzinfo:
    """A time zone by its IANA name. Raises `ValueError` with the remedy."""
    # A pytz zone gives wrong offsets to `datetime.replace`, so it is looked up by its name.
    if isinstance(value, tzinfo) and not hasattr(value, "localize"):
        return value
    import zoneinfo

    try:
        return zoneinfo.ZoneInfo(str(value).strip())
    except (KeyError, ValueError, OSError):
        name = str(value).strip().lower().replace(" ", "_")[:100]
        remedy = _remedy(name, sorted(zoneinfo.available_timezones()))
        raise ValueError(f"there is no such time zone; {remedy}") from None


def _remedy(name: str, zones: list[str]) -> str:
    import difflib

    if offset := _OFFSET.fullmatch(name):
        zone = f"Etc/GMT{int(offset[1] + offset[2]) * -1:+d}"
        if zone in zones and not int(offset[3] or 0):
            return f"did you mean {zone!r}? Its sign is reversed; for daylight saving, {_HOW}"
        return _HOW
    by_name = {zone.lower(): zone for zone in zones} | {"z": "UTC"}
    by_city = {key.rpartition("/")[2]: zone for key, zone in by_name.items() if "gmt" not in key}
    city = name.rpartition("/")[2]
    if name in by_name or city in by_city:
        return f"did you mean {by_name.get(name) or by_city[city]!r}?"
    if len(name) <= 4:
        return f"an abbreviation may stand for several, so {_HOW}"
    nearest = difflib.get_close_matches(city, by_city, 1, _NEAR_ENOUGH)
    return f"did you mean {by_city[nearest[0]]!r}?" if nearest else _HOW
