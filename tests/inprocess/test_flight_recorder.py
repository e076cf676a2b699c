import pytest

from pytest_cudarepro._diagnosis.journal import as_calls
from pytest_cudarepro._facts import call_text
from pytest_cudarepro._facts.flight_entries import pending_in
from pytest_cudarepro._facts.roster import Roster

ENTRY = {
    "process_group": ["0", "default_pg"],
    "input_dtypes": ["Float"],
    "input_sizes": [[4]],
    "collective_seq_id": 1,
    "p2p_seq_id": 3,
    "state": "scheduled",
    "retired": False,
}


def pending(*entries, members=None, **dump):
    entries = [ENTRY | entry for entry in entries]
    return as_calls(pending_in({"entries": entries, **dump}, members or {"0": (4, 5)}))


def test_the_parts_of_a_finished_nccl_batch_are_not_pending():
    [call] = pending(
        {"profiling_name": "nccl:send 0->1"},
        {"profiling_name": "nccl:coalesced", "state": "completed"},
        {"profiling_name": "nccl:recv 0<-1"},
    )
    assert call_text.call(call, Roster()) == "recv #3 of Float[4] from rank 5" and call.is_on_a_gpu


def test_a_call_that_has_timed_out_is_pending_and_one_that_gloo_has_retired_is_not():
    calls = pending(
        {"profiling_name": "nccl:all_reduce", "state": "started", "retired": True},
        {"profiling_name": "gloo:barrier", "retired": True},
    )
    assert [call.name for call in calls] == ["all_reduce"]


@pytest.mark.parametrize(
    ("recorded", "members", "group"),
    [
        (["0", "default_pg"], {"0": (0, 1)}, "the default group [0, 1]"),
        (["4", "mesh_tp"], {"4": (2, 3)}, "mesh_tp [2, 3]"),
        (["4", "undefined"], {}, "group 4 [5, 7]"),
        (["", ""], {"": (0, 1)}, "an unnamed group [0, 1]"),
    ],
)
def test_a_group_has_its_name_and_members(recorded, members, group):
    entry = {"profiling_name": "gloo:barrier", "process_group": recorded}
    [call] = pending(entry, members=members, pg_config={"4": {"ranks": "[5, 7]"}})
    assert call_text.group(call.group, Roster()) == group
