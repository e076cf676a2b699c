"""Dumps of made-up jobs, in the form that torch's flight recorder gives them."""

import json
import pickle
from collections import Counter


def records(text, rank, size, backend="nccl", first=0):
    """`all_reduce:4 send>1 barrier@tp=0,1?`: each call with its elements, its peer and its group.

    One that ends in `?` has not finished. The ring has lost the calls before the `first`.
    """
    entries, groups, counts = [], {"0": ("default_pg", list(range(size)))}, Counter()
    for index, word in enumerate(text.split()):
        has_finished = not word.endswith("?")
        word, _, group = word.rstrip("?").partition("@")
        word, _, elements = word.partition(":")
        name, _, peer = word.partition(">")
        group, _, members = (group or "0").partition("=")
        groups.setdefault(group, (group, [int(one) for one in members.split(",") if one]))
        if peer:
            name += f" {rank}{'->' if name == 'send' else '<-'}{peer}"
        counts[group, bool(peer)] += 1
        is_completed = has_finished and backend == "nccl"
        entries.append(
            {
                "frames": [{"name": "step", "filename": "/job/train.py", "line": index + 1}],
                "record_id": index,
                "process_group": (group, groups[group][0]),
                "collective_seq_id": counts[group, False],
                "p2p_seq_id": counts[group, True],
                "profiling_name": f"{backend}:{name}",
                "time_created_ns": index,
                "input_sizes": [[int(elements or 1)]],
                "input_dtypes": ["Float"],
                "output_sizes": [[int(elements or 1)]],
                "output_dtypes": ["Float"],
                "state": "completed" if is_completed else "scheduled",
                "retired": has_finished,
            }
        )
    config = {name: {"desc": desc, "ranks": str(ranks)} for name, (desc, ranks) in groups.items()}
    if backend == "gloo":
        config = {"": {"desc": "", "ranks": "[]"}}
    return {"version": "2.10", "pg_config": config, "entries": entries[first:]}


def pickled(dump):
    return pickle.dumps(dump, protocol=2)


def as_json(dump):
    return json.dumps(dump, sort_keys=True).encode()


def write(folder, ranks, *, size=None, name="trace_{}", form=pickled, **options):
    """`ranks` has the calls of each, as for `records`, or None where there is no dump."""
    for rank, text in enumerate(ranks):
        if text is not None:
            path = folder / name.format(rank)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(form(records(text, rank, size or len(ranks), **options)))
