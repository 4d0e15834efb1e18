"""The `tasc` command."""

import io
import os
import sys


def main(words: list[str] | None = None, name: str = "tasc", defaults: object = None) -> None:
    """`defaults` has, for some commands, a dict of the values that need not be given."""
    # Imported here, since each worker process imports the script that calls this.
    from tasc.cli.flags import app, with_bare_flags_filled

    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace", line_buffering=True)
    words = with_bare_flags_filled(sys.argv[1:] if words is None else words)
    try:
        app(words, prog_name=name, default_map=defaults)
    except Exception as error:
        from supervisors.lowlevel import printable
        from tasc.errors import ConfigError, InvalidSetting, TascError

        if not isinstance(error, TascError | OSError):
            raise
        print(printable(f"tasc: {error}"), file=sys.stderr)
        if isinstance(error, OSError):  # Such as a full disk under stdout.
            os._exit(1)  # The interpreter would try stdout once more as it exits.
        sys.exit(2 if isinstance(error, ConfigError | InvalidSetting) else 1)
