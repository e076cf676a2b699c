"""A follower's part in one run: carrying out the leader's orders, and saying how its ranks are."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import get_args

from pytest_cudarepro._findings import ledgers
from pytest_cudarepro._hosts import host_messages, orders
from pytest_cudarepro._hosts.host_messages import LogName, Message, RankOrder, RankStatus
from pytest_cudarepro._hosts.remote import POLL_SECONDS
from pytest_cudarepro._hosts.store_channel import LEADER, HostLost, StoreChannel
from pytest_cudarepro._inprocess import names
from pytest_cudarepro._isolation.parent.environment import stays_on_its_host
from pytest_cudarepro._isolation.parent.local_host import LocalHost
from pytest_cudarepro._isolation.parent.outcome import HarnessError
from pytest_cudarepro._isolation.parent.rank_handle import RankHandle
from pytest_cudarepro._isolation.parent.request import RunRequest
from pytest_cudarepro._isolation.protocol import messages
from pytest_cudarepro._isolation.protocol.messages import SetUp
from pytest_cudarepro._util.errors import BadInput

_LOG_BYTES = 1 << 20
_NO_TERMINAL = "only ranks on the first host can have the terminal"

Launch = Callable[[], tuple[LocalHost, RunRequest, SetUp]]


def serve(channel: StoreChannel, launch: Launch) -> None:
    """Return when the leader has closed the run, and this host's ranks are gone."""
    leader = channel.peers[LEADER]
    try:
        host, request, set_up = launch()
        _Follower(channel, host, request, set_up).serve()
    except HostLost:
        raise
    except (HarnessError, BadInput, OSError) as error:
        channel.send([leader], host_messages.Broken(str(error)))
        channel.skip_to(leader, host_messages.Close)
    channel.send([leader], host_messages.Closed())


class _Follower:
    """The keeper of this host's ranks, in a run that another host leads.

    It gets ranks that have been started, and `serve` ends them whatever happens. Until the leader
    says `Close`, it carries out each order, and sends a rank's status whenever that has changed.
    Then it sends the ranks' logs. It decides nothing itself, not even a timeout.
    """

    def __init__(
        self, channel: StoreChannel, host: LocalHost, request: RunRequest, set_up: SetUp
    ) -> None:
        self._channel = channel
        self._leader = channel.peers[LEADER]
        self._host = host
        self._may_die = request.spec.may_die
        self._has_own_tools = request.spec.own_tools is not None
        self._set_up = set_up
        self._ranks = {rank.index: rank for rank in host.ranks}
        self._orders_received = dict.fromkeys(self._ranks, 0)
        self._last_status: dict[int, RankStatus] = {}

    def serve(self) -> None:
        try:
            while self._take_orders():
                self._host.wait(POLL_SECONDS)
                for rank in self._ranks.values():
                    for request in rank.poll():
                        self._answer(rank, request)
                    self._send_status(rank)
        except BaseException:
            self._host.close()
            raise
        with suppress(HarnessError):  # the leader has closed the run, and expects no error now
            self._host.close()
        for rank in self._ranks.values():
            self._send_logs(rank)

    def _take_orders(self) -> bool:
        """Carry out the orders that have arrived, and say whether the run goes on."""
        while message := self._channel.take(self._leader):
            if isinstance(message, host_messages.Close):
                return False
            if not isinstance(message, RankOrder) or message.rank not in self._ranks:
                raise self._channel.out_of_turn(self._leader, message)
            self._orders_received[message.rank] += 1
            self._carry_out(self._ranks[message.rank], message.order)
        return True

    def _carry_out(self, rank: RankHandle, order: orders.Order) -> None:
        match order:
            case orders.SetUp():
                rank.order(replace(self._set_up, pids=self._pids_to_watch()))
            case orders.Call():
                rank.order(messages.Call())
            case orders.TearDown():
                rank.order(messages.TearDown(next_test=None))
            case orders.Leave():
                rank.order(messages.Leave())
            case orders.Join():
                rank.send(messages.Join())
            case orders.HangUp():
                rank.send(messages.HangUp())
            case orders.Inspect():
                rank.inspect(with_frames=order.with_frames)
            case orders.DumpStacks():
                rank.dump_stacks()
            case orders.GiveEvidence():
                self._send_status(rank)
                self._send_evidence(rank)
            case orders.Kill():
                rank.kill()
            case orders.Dismiss():
                rank.dismiss()

    def _pids_to_watch(self) -> dict[int, int]:
        return {rank: pid for rank, pid in self._host.pids.items() if rank not in self._may_die}

    def _answer(self, rank: RankHandle, request: object) -> None:
        match request:
            case messages.LiveText():
                self._send(host_messages.RankText(rank=rank.index, request=request))
            case messages.Quit():
                self._send(host_messages.RankQuit(rank=rank.index, request=request))
            case messages.WantTerminal():
                rank.send(messages.TerminalGrant(refusal=_NO_TERMINAL))

    def _send_status(self, rank: RankHandle) -> None:
        status = self._status_of(rank)
        if status != self._last_status.get(rank.index):
            self._last_status[rank.index] = status
            self._send(status)

    def _status_of(self, rank: RankHandle) -> RankStatus:
        outcome = rank.outcome()
        ready = refused = None
        if isinstance(outcome.reply, messages.Ready):
            ready = outcome.reply
        elif isinstance(outcome.reply, messages.Refused):
            refused = outcome.reply
        snapshot = rank.snapshot
        if snapshot:
            snapshot = replace(snapshot, variables=_sendable(snapshot.variables))
        return RankStatus(
            rank=rank.index,
            orders_received=self._orders_received[rank.index],
            state=rank.state,
            vitals=rank.vitals,
            ready=ready,
            report=outcome.report,
            refused=refused,
            snapshot=snapshot,
            alarm_at=rank.alarm_at,
            may_yet_abort=rank.may_yet_abort(),
            stack_bytes=rank.stack_bytes,
            hash_seed=outcome.hash_seed,
        )

    def _send_evidence(self, rank: RankHandle) -> None:
        evidence = rank.evidence()
        # The time of a provisional report is on this host's clock, which the leader cannot use.
        evidence = replace(evidence, variables=_sendable(evidence.variables), provisional=None)
        self._send(host_messages.RankEvidence(rank=rank.index, evidence=evidence))

    def _send_logs(self, rank: RankHandle) -> None:
        output = rank.take_output()  # this closes its files, so it comes first
        logs = {}
        for name in get_args(LogName):
            with suppress(OSError):
                logs[name] = _head_and_tail(self._set_up.folder / f"rank{rank.index}.{name}")
        if self._has_own_tools and rank.index == min(self._ranks):
            logs["ledgers"] = ledgers.for_another_host(self._set_up.folder / names.OF_A_TEST)
        self._send(host_messages.RankLogs(rank=rank.index, output=output, logs=logs))

    def _send(self, message: Message) -> None:
        self._channel.send([self._leader], message)


def _sendable(variables: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if not stays_on_its_host(name)}


def _head_and_tail(path: Path) -> str:
    with path.open("rb") as log:
        data = log.read(_LOG_BYTES)
        cut = path.stat().st_size - 2 * _LOG_BYTES
        if cut > 0:
            data += f"\n[... {cut:,} bytes cut; the whole is in {path} on its host ...]\n".encode()
            log.seek(_LOG_BYTES + cut)
        data += log.read(_LOG_BYTES)
    return data.decode(errors="replace")
