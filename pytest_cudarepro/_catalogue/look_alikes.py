"""Finding the bugs of the catalogue that resemble a failure."""

from __future__ import annotations

import re
from collections.abc import Sequence

from pytest_cudarepro._catalogue.entries import CatalogueEntry
from pytest_cudarepro._facts.kinds import Kind

_TOO_COMMON_TO_LOOK_ALIKE = (Kind.CRASH, Kind.EXCEPTION, Kind.HANG, Kind.WRONG_RESULT)
_USUAL_WORDS = "cuda error runtimeerror encountered triggered busy argument segv sigsegv sigabrt"
"""Most errors of a kind have these words, so a match of them tells nothing."""
_SCORE_OF_A_TELLING_MATCH = 2
_MOST_LOOK_ALIKES = 3


def look_alikes(
    entries: Sequence[CatalogueEntry], kind: Kind, errors: str, clues: str = ""
) -> list[CatalogueEntry]:
    """The bugs that agree with a log in more than the kind, the best fit first.

    `clues` has other words of the log, such as those of its traceback.
    """
    identifiers = _identifiers(f"{errors} {clues}")
    scored = []
    for entry in entries:
        score = _likeness(entry, kind, errors, identifiers)
        if score > 0:
            scored.append((score, entry))
    scored.sort(key=lambda pair: pair[0], reverse=True)
    return [entry for _, entry in scored[:_MOST_LOOK_ALIKES]]


def _likeness(entry: CatalogueEntry, kind: Kind, errors: str, identifiers: set[str]) -> int:
    matched_texts = []
    for repro in entry.repros:
        if kind not in repro.bug.expect:
            continue
        found = re.search(repro.bug.match or "", errors)
        if found:
            matched_texts.append(found[0])
    if not matched_texts:
        return 0

    shared = identifiers & _identifiers(f"{entry.symptom} {entry.explanation}")
    telling_words = _words(" ".join(matched_texts)) - _words(f"{kind} {_USUAL_WORDS}")
    if telling_words:
        return _SCORE_OF_A_TELLING_MATCH + len(shared)
    if kind in _TOO_COMMON_TO_LOOK_ALIKE:
        return 0
    return len(shared)


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z_]{4,}", text.lower()))


def _identifiers(text: str) -> set[str]:
    """The names of functions and settings in a text, such as `pin_memory`."""
    return set(re.findall(r"[a-z]+(?:_[a-z]+)+", text))
