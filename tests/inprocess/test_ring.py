import json
import os
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_cudarepro._inprocess import ring

SIZE = 2048


def filled(path, records, pinned_records=tuple):
    written = ring.Ring(path, SIZE, pinned_records)
    for record in records:
        written.write(record)
    return written


def read(path):
    entries, is_whole = ring.read(path.read_bytes(), SIZE)
    return [json.loads(entry.text) for entry in entries], is_whole


@pytest.mark.parametrize("seed", range(5))
def test_it_always_holds_the_last_records_in_order(tmp_path, seed):
    rng, written, records = random.Random(seed), filled(tmp_path / "ring", []), []
    for number in range(150):
        records.append([number, "\n\0é" * rng.randrange(30)])
        written.write(records[-1])
        kept, is_whole = read(tmp_path / "ring")
        assert is_whole and kept == records[-len(kept) :] and len(kept) >= min(len(records), 3)
    assert (tmp_path / "ring").stat().st_size == SIZE


def test_a_pinned_record_is_never_lost(tmp_path):
    written = filled(tmp_path / "ring", ["kept"], lambda: [b'"kept"'])
    for number in range(500):
        written.write("x" * (number % 200))
        assert "kept" in read(tmp_path / "ring")[0]


def test_a_mark_does_not_touch_the_record_that_has_taken_its_place(tmp_path):
    written = filled(tmp_path / "ring", [])
    first = written.write("first", ring.OPEN)
    for number in range(200):
        last = written.write(number, ring.OPEN)
    written.mark(first, ring.RAISED)
    written.mark(last, ring.DONE)
    entries, _ = ring.read((tmp_path / "ring").read_bytes(), SIZE)
    assert [entry.mark for entry in entries] == [ring.OPEN] * (len(entries) - 1) + [ring.DONE]
    assert written.write("x" * SIZE) is None


@pytest.mark.parametrize("count", [30, 300], ids=["first-lap", "later-lap"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[:1000],
        lambda content: content[:200] + b"?" + content[201:],
        lambda content: content[:100] + bytes(100) + content[200:],
    ],
    ids=["cut", "changed", "zeroed"],
)
def test_damage_is_noticed_and_the_rest_is_read(tmp_path, count, damage):
    filled(path := tmp_path / "ring", range(count))
    whole, _ = read(path)
    path.write_bytes(damage(path.read_bytes()))
    kept, is_whole = read(path)
    assert not is_whole and len(kept) > 20 and set(kept) <= set(whole)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(st.integers(0, 200), max_size=14), max_size=12))
def test_reading_on_gives_each_record_once_or_says_what_was_lost(bursts):
    size, descriptor = 1024, os.memfd_create("ring")
    os.ftruncate(descriptor, size)
    writer, position, count = ring.Ring(descriptor, size, tuple), 0, 0
    for lengths in bursts:
        written = [[count + number, "x" * length] for number, length in enumerate(lengths)]
        count += len(lengths)
        places = [writer.write(record) for record in written]
        entries, lost = ring.read_on(descriptor, size, position)
        records = [json.loads(entry.text) for entry in entries]
        if not written or places[-1] + 256 - position < size:
            assert (records, lost) == (written, 0)
        else:
            assert records and records == written[-len(records) :]
            assert lost or records == written
        position = entries[-1].end if entries else position
    writer.close()
