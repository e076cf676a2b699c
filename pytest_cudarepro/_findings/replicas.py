"""Whether tensors that should be equal across ranks are."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_cudarepro._facts.sanitizers import COLLECTIVES, REPLICAS
from pytest_cudarepro._findings.members import Member, in_words, outvoted
from pytest_cudarepro._findings.records import Finding, Replicas
from pytest_cudarepro._util.text import first_few, ranks_by_value

_MOST_NAMES = 3
_WAY_OUT = f'if they are meant to differ, add "{REPLICAS}" to ignore= or to --sanitize-ignore'


def judge(members: Sequence[Member[Replicas]]) -> Finding | None:
    records = [member.record for member in members]
    first = records[0]
    if all(record.hashes == first.hashes for record in records):
        return None
    columns = zip(first.names, *(record.hashes for record in records), strict=False)
    differing = {name: hashes for name, *hashes in columns if len(set(hashes)) > 1}
    if not differing:
        return None
    (name, hashes), *others = differing.items()
    odd = outvoted(members, list(ranks_by_value(dict(enumerate(hashes))).values()))
    message = f"{name} should be equal on {in_words(members)}, and differs"
    if first.step is not None:
        message += f" after step {first.step}"
    details = []
    if others:
        names = first_few([other for other, _ in others], _MOST_NAMES, "{} more")
        details.append(f"so it is with {', '.join(names)}")
    return Finding(
        at=min(record.at for record in records),
        tool=COLLECTIVES,
        variety=COLLECTIVES,
        blamed=odd.writer if odd else None,
        where=first.where,
        message=message,
        details=(*details, _WAY_OUT),
        topic=f"replicas {first.where}",
    )
