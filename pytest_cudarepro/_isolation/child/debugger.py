"""`breakpoint()` and `--pdb` in a rank, on a terminal borrowed from the parent."""

from __future__ import annotations

import pdb
import sys

import pytest

from pytest_cudarepro._isolation.protocol.channel import Channel
from pytest_cudarepro._isolation.protocol.messages import TerminalGrant, WantTerminal


def install(channel: Channel, rank: int) -> None:
    """Make `breakpoint()` and `set_trace()` ask the parent for its terminal."""

    def set_trace(*_: object, **__: object) -> None:
        __tracebackhide__ = True
        prompt = _borrow_prompt(channel, rank)
        if isinstance(prompt, pdb.Pdb):
            prompt.set_trace(sys._getframe(1))
        elif not prompt.taken:
            pytest.fail(f"breakpoint() cannot open a prompt in rank {rank}: {prompt.refusal}")

    vars(pdb)["set_trace"] = set_trace
    vars(pytest)["set_trace"] = set_trace


def post_mortem(channel: Channel, rank: int, error: BaseException, traceback: str) -> None:
    """Show the traceback and open a prompt where the error was raised, as `--pdb` does."""
    prompt = _borrow_prompt(channel, rank)
    if isinstance(prompt, pdb.Pdb):
        prompt.message(traceback)
        prompt.reset()
        prompt.interaction(None, error.__traceback__)


def _borrow_prompt(channel: Channel, rank: int) -> pdb.Pdb | TerminalGrant:
    """A debugger on the parent's terminal, or else the parent's refusal."""
    channel.send(WantTerminal())
    answer, descriptors = channel.receive()
    assert isinstance(answer, TerminalGrant)
    if answer.refusal:
        print(f"no debugger prompt in rank {rank}: {answer.refusal}", file=sys.stderr)
        return answer
    # The debugger uses both for as long as it lives.
    stdin = open(descriptors[0])  # noqa: SIM115
    stdout = open(descriptors[1], "w", buffering=1)  # noqa: SIM115
    stdout.write("\n")
    prompt = pdb.Pdb(stdin=stdin, stdout=stdout, nosigint=True)
    prompt.prompt = f"rank {rank} (Pdb) "
    return prompt
