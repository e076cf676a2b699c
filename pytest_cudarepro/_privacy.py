"""Keeping host names, user names, paths and secrets out of what users publish."""

from __future__ import annotations

import getpass
import re
import socket
from contextlib import suppress
from pathlib import Path

_ABSOLUTE_PATH = re.compile(r"(?<![\w./>~])(?:/[\w.@+~-]+)+/?")
_SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASS|AUTH|CRED|HOST(?!_ENABLE)|ADDR|URL|COMM_ID")
_PLAIN_VALUE = re.compile(r"[\w.,:;=^+ -]{0,400}")
_ADDRESS = re.compile(r"\d+\.\d+\.\d+\.\d+|[a-z]\.[a-z]{2}", re.IGNORECASE)


def without_names(text: str) -> str:
    """`text` with placeholders for the home folder, the host's name and the user's."""
    host = socket.gethostname()
    names = {host: "<host>", host.partition(".")[0]: "<host>"}
    with suppress(KeyError, OSError, RuntimeError):  # a container's user may have no name
        names = {str(Path.home()): "~", **names, getpass.getuser(): "<user>"}
    for name, placeholder in names.items():
        if len(name) > 1:
            text = re.sub(rf"(?<![\w<]){re.escape(name)}(?![\w>])", placeholder, text)
    return text


def without_paths(text: str) -> str:
    return without_names(_ABSOLUTE_PATH.sub("<path>", text))


def is_shareable(name: str, value: str) -> bool:
    """Whether a variable's value is a plain setting, rather than a path, address or secret."""
    return bool(
        not _SECRET_NAME.search(name)
        and _PLAIN_VALUE.fullmatch(value)
        and not _ADDRESS.search(value)
        and without_names(value) == value
    )
