"""Numbers that are the same in every process, for seeding."""

from __future__ import annotations

import hashlib


def number_from(*parts: object) -> int:
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=16).digest()
    return int.from_bytes(digest, "big")
