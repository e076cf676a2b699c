"""The address of an issue or pull request on GitHub, after which a repro is named."""

from __future__ import annotations

import re
from dataclasses import dataclass

from pytest_cudarepro._util.errors import BadInput

_URL = re.compile(
    r"https?://(?:www\.)?github\.com/(\w[\w-]*)/([\w.-]*[^\W_][\w.-]*)/(issues|pull)/([1-9]\d{0,9})"
    r"(?:/(?:files|commits))?/?(?:[?#][\w=&%#.-]*)?",
    re.ASCII,
)
_LONGEST_SLUG = 60


@dataclass(frozen=True, kw_only=True)
class Address:
    """An issue or a pull request."""

    url: str
    """The address without a tail, such as the anchor of a comment."""
    project: str
    """The repository's name as a slug, which is also its folder in the catalogue."""
    number: int


def github_address(url: str) -> Address | None:
    """The issue or pull request at `url`, or None if it is any other address."""
    parts = _URL.fullmatch(url.strip())
    if parts is None:
        return None
    owner, project, section, number = parts.groups()
    return Address(
        url=f"https://github.com/{owner}/{project}/{section}/{number}",
        project=slug(project),
        number=int(number),
    )


def parse_url(url: str) -> Address:
    """The issue or pull request at `url`. Any other address is refused."""
    address = github_address(url)
    if address is None:
        raise BadInput(
            f"{url!r:.200} is not an issue or pull request; expected"
            " https://github.com/OWNER/PROJECT/issues/NUMBER, or .../pull/NUMBER"
        )
    return address


def slug(text: str) -> str:
    """The text as a part of the name of a folder or a module."""
    joined = re.sub(r"[^a-z0-9]+", "_", text.lower())
    return joined.strip("_")[:_LONGEST_SLUG]
