"""The flags of the commands that work on a store, and need no live node."""

from typing import Annotated

import typer

from tasc.engine.stored import Stored
from tasc.errors import InvalidSetting
from tasc.settings import options
from tasc.settings.store_url import read_url

Namespace = Annotated[str, typer.Option(metavar="NAME", help="The store's, as the nodes have it.")]


def open_store(store: str, namespace: str) -> Stored:
    url = read_url(store)
    if url.file is not None and not url.file.is_file():
        raise InvalidSetting("--store", str(url), f"there is no file {url.file}; check the path")
    return Stored(url, options.read_one("--namespace", namespace, options.text))
