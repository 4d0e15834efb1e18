"""Where a store is. Its password and other secrets are kept out of all that is shown."""

from __future__ import annotations

import dataclasses
import importlib.util
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from tasc.errors import InvalidSetting

_FORMS = 'write "sqlite:///tasc.db", "sqlite:////absolute/tasc.db" or "postgresql://user@host/name"'
# libpq decodes the names of options, so one with an escape in it may be any of these.
_SECRET = r"(?:password|secret|_key|token|[?&][^=&]*%[^=&]*)\s*="
_LEASE_ONLY = re.compile(r"\?liveness=lease$|&liveness=lease\b|(?<=\?)liveness=lease&")


@dataclass(frozen=True, slots=True)
class StoreUrl:
    shown: str
    file: Path | None
    """SQLite's file, or `None` for PostgreSQL."""
    lease_only: bool
    """If true, peers judge this node by its lease alone."""
    secret: str = field(repr=False)

    def __str__(self) -> str:
        return self.shown

    def starting_at(self, folder: Path) -> StoreUrl:
        return self if self.file is None else dataclasses.replace(self, file=folder / self.file)

    def pinned(self) -> StoreUrl:
        """It names the same file after a change of directory."""
        return self if self.file is None else dataclasses.replace(self, file=self.file.absolute())


def read_url(value: object) -> StoreUrl:
    if not isinstance(value, str):
        raise InvalidSetting("store", value if isinstance(value, os.PathLike) else ..., _FORMS)
    shown = _without_password(value)
    url, lease_only = _LEASE_ONLY.subn("", value.strip())
    scheme, _, rest = url.partition("://")
    try:
        if not url.isprintable():  # A NUL would silently cut it short.
            raise ValueError("it holds a character that cannot be printed; take that out")
        if scheme == "sqlite":
            return StoreUrl(shown, _read_file(rest), bool(lease_only), "")
        if scheme not in ("postgresql", "postgres"):
            raise ValueError(f"it names no store; {_FORMS}")
        _check_postgres(url, rest)
    except ValueError as error:
        raise InvalidSetting("store", shown, str(error)) from None
    return StoreUrl(shown, None, bool(lease_only), url)


def _without_password(url: str) -> str:
    """It errs toward hiding too much, since the URL may be malformed."""
    up_to_colon = r"^((?:[^:]*://)?+[^:]*:)(?=.*@)"
    url = re.sub(rf"(?is){up_to_colon}(?:.*{_SECRET}.*|.*(?=@))", r"\1***", url)
    return re.sub(rf"(?is)({_SECRET}).*", r"\1***", url)


def _read_file(rest: str) -> Path:
    if not rest.startswith("/") or rest in ("/", "/:memory:"):
        raise ValueError(f"it names no file; {_FORMS}")
    if "?" in rest:
        raise ValueError("its only option is ?liveness=lease")
    return Path(rest[1:])


def _check_postgres(url: str, rest: str) -> None:
    if importlib.util.find_spec("psycopg") is None:
        raise ValueError("PostgreSQL needs psycopg; install tasc-otp with its extra [postgres]")
    import psycopg.conninfo

    # Else libpq would take a part of the password for the host, and quote it in its errors.
    if re.search(r"[@/?].*@", rest, re.DOTALL):
        raise ValueError("percent-encode each @, / and ? in its user and password: %40, %2F, %3F")
    try:
        psycopg.conninfo.conninfo_to_dict(url)
    except psycopg.ProgrammingError:  # Its text may quote the password.
        problem = "PostgreSQL cannot read it; check its options, and write % as %25"
        raise ValueError(problem) from None
