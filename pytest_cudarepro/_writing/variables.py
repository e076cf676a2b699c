"""Which of a job's environment variables a repro sets."""

from __future__ import annotations

import re
from collections.abc import Mapping

from pytest_cudarepro._util.privacy import is_shareable

# These choose devices or only add output.
_IRRELEVANT = re.compile(r"DEBUG|_LOG|VISIBLE_DEVICES|SOCKET_IFNAME|LAUNCH_BLOCKING|_HOME|_VERSION")


def relevant_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """The variables that may bear on a bug, and whose values are no secret."""
    relevant = {}
    for name, value in variables.items():
        if is_shareable(name, value) and not _IRRELEVANT.search(name):
            relevant[name] = value
    return relevant
