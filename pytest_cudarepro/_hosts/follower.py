"""A follower's part in one run: doing to its ranks what the leader says, and passing on news."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import get_args

from pytest_cudarepro._hosts import host_messages
from pytest_cudarepro._hosts.host_messages import Command, Letter, LogName, RankStatus
from pytest_cudarepro._hosts.remote import POLL_SECONDS
from pytest_cudarepro._hosts.store_channel import LEADER, HostLost, StoreChannel
from pytest_cudarepro._isolation.parent.environment import stays_on_its_host
from pytest_cudarepro._isolation.parent.local_host import LocalHost
from pytest_cudarepro._isolation.parent.rank_handle import RankHandle
from pytest_cudarepro._isolation.parent.request import RunRequest
from pytest_cudarepro._isolation.protocol import messages
from pytest_cudarepro._isolation.protocol.messages import SetUp
from pytest_cudarepro._isolation.protocol.outcome import HarnessError
from pytest_cudarepro._util.errors import BadInput

_LOG_BYTES = 1 << 20
_NO_TERMINAL = "only ranks on the first host can have the terminal"

Launch = Callable[[], tuple[LocalHost, RunRequest, SetUp]]


def serve(mail: StoreChannel, launch: Launch) -> None:
    """Return when the leader has closed the run, and this host's ranks are gone."""
    leader = mail.peers[LEADER]
    try:
        _Follower(mail, *launch()).serve()
    except HostLost:
        raise
    except (HarnessError, BadInput, OSError) as error:
        mail.send([leader], host_messages.Broken(str(error)))
        mail.skip_to(leader, host_messages.Close)
    mail.send([leader], host_messages.Closed())


class _Follower:
    def __init__(
        self, mail: StoreChannel, host: LocalHost, request: RunRequest, order: SetUp
    ) -> None:
        self._mail, self._leader = mail, mail.peers[LEADER]
        self._host, self._request, self._order = host, request, order
        self._ranks = {rank.index: rank for rank in host.ranks}
        self._commands = dict.fromkeys(self._ranks, 0)
        self._last_news: dict[int, RankStatus] = {}

    def serve(self) -> None:
        try:
            while self._take_commands():
                self._host.wait(POLL_SECONDS)
                for rank in self._ranks.values():
                    for request in rank.poll():
                        self._answer(rank, request)
                    self._tell_news(rank)
        except BaseException:
            self._host.close()
            raise
        with suppress(HarnessError):  # the leader has closed the run, and expects no error now
            self._host.close()
        for index, rank in self._ranks.items():
            self._say(host_messages.RankLogs(index, rank.take_output(), self._logs(index)))

    def _take_commands(self) -> bool:
        while letter := self._mail.take(self._leader):
            if isinstance(letter, host_messages.Close):
                return False
            if not isinstance(letter, Command) or letter.rank not in self._ranks:
                raise self._mail.out_of_turn(self._leader, letter)
            self._commands[letter.rank] += 1
            self._obey(self._ranks[letter.rank], letter.deed)
        return True

    def _obey(self, rank: RankHandle, deed: host_messages.Order) -> None:
        match deed:
            case "set up":
                mortal = self._request.spec.may_die
                pids = {index: pid for index, pid in self._host.pids.items() if index not in mortal}
                rank.order(replace(self._order, pids=pids))
            case "call":
                rank.order(messages.Call())
            case "tear down":
                rank.order(messages.TearDown(None))
            case "leave":
                rank.order(messages.Leave())
            case "join":
                rank.send(messages.Join())
            case "hang up":
                rank.send(messages.HangUp())
            case "look" | "inspect":
                rank.inspect(with_frames=deed == "inspect")
            case "dump stacks":
                rank.dump_stacks()
            case "give evidence":
                self._tell_news(rank)
                found = rank.with_evidence(replace(rank.outcome(), stuck=True))
                variables = _sendable(found.variables)
                self._say(host_messages.Evidence(rank.index, found.stacks, found.output, variables))
            case "kill":
                rank.kill()
            case "dismiss":
                rank.dismiss()

    def _answer(self, rank: RankHandle, request: object) -> None:
        match request:
            case messages.LiveText():
                self._say(host_messages.Asked(rank.index, text=request))
            case messages.Quit():
                self._say(host_messages.Asked(rank.index, quit=request))
            case messages.WantTerminal():
                rank.send(messages.TerminalGrant(_NO_TERMINAL))

    def _tell_news(self, rank: RankHandle) -> None:
        outcome, snapshot = rank.outcome(), rank.snapshot
        news = RankStatus(
            rank.index,
            self._commands[rank.index],
            rank.state,
            rank.vitals,
            outcome.reply if isinstance(outcome.reply, messages.Ready) else None,
            outcome.report,
            outcome.reply if isinstance(outcome.reply, messages.Refused) else None,
            snapshot and replace(snapshot, variables=_sendable(snapshot.variables)),
            rank.alarm_at,
            rank.may_yet_abort(),
            rank.stack_bytes,
            outcome.hash_seed,
        )
        if news != self._last_news.get(rank.index):
            self._last_news[rank.index] = news
            self._say(news)

    def _say(self, letter: Letter) -> None:
        self._mail.send([self._leader], letter)

    def _logs(self, rank: int) -> dict[LogName, str]:
        logs = {}
        for name in get_args(LogName):
            with suppress(OSError):
                logs[name] = _head_and_tail(self._order.folder / f"rank{rank}.{name}")
        return logs


def _sendable(variables: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if not stays_on_its_host(name)}


def _head_and_tail(path: Path) -> str:
    with path.open("rb") as log:
        data = log.read(_LOG_BYTES)
        if (cut := path.stat().st_size - 2 * _LOG_BYTES) > 0:
            data += f"\n[... {cut:,} bytes cut; the whole is in {path} on its host ...]\n".encode()
            log.seek(_LOG_BYTES + cut)
        return (data + log.read(_LOG_BYTES)).decode(errors="replace")
