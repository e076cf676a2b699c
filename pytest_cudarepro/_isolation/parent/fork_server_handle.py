"""The parent's end of a template or a collector."""

from __future__ import annotations

import shutil
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

from pytest_cudarepro._isolation.parent.output import tail
from pytest_cudarepro._isolation.parent.spawn import python_command
from pytest_cudarepro._isolation.protocol.channel import Channel
from pytest_cudarepro._isolation.protocol.messages import (
    Clear,
    Cleared,
    Exec,
    Exited,
    Fork,
    Forked,
    Invocation,
    PytestInvocation,
    Ready,
    Selected,
    Signal,
)
from pytest_cudarepro._isolation.protocol.outcome import HarnessError
from pytest_cudarepro._util.unpatched import os, signal, subprocess, time

_T = TypeVar("_T")
ANSWER_SECONDS = 120
"""Generous: a process that holds much GPU memory takes long to die."""
_LAST_WAIT_SECONDS = 3


@dataclass
class Promise:
    """A fork that has been ordered."""

    pid: int = 0


class ForkServerLost(HarnessError):
    def __init__(self, template: Template, what: str, *, has_waited: bool = False) -> None:
        template.close(has_waited=has_waited)
        super().__init__(
            f"the template process, from which ranks are forked, {what}."
            f" Its output:\n{template.output()}"
        )


class ForkServer:
    def __init__(self, channel: Channel, template: Template) -> None:
        self.channel = channel
        self.template = template
        self.exits: dict[int, Exited] = {}
        self.ready: Ready | None = None
        self._answers: list[object] = []
        self._forks: deque[Promise] = deque()

    def read(self) -> bool:
        """Take in what has arrived. False if the process is gone."""
        alive = self.channel.read()
        while self.channel.inbox:
            message, _ = self.channel.inbox.popleft()
            if isinstance(message, Exited):
                self.exits[message.pid] = message
            elif isinstance(message, Forked):
                self.exits.pop(message.pid, None)  # an earlier process may have had this number
                self._forks.popleft().pid = message.pid
            else:
                self._answers.append(message)
        return alive

    def is_alive(self) -> bool:
        while self.channel.has_news():
            if not self.read():
                return False
        return True

    def wait_until_ready(self, seconds: float) -> Ready:
        """Raises `EOFError` or `TimeoutError`."""
        if self.ready is None:
            self.ready = self._answer(Ready, seconds)
        return self.ready

    def order_fork(self, order: Fork | Exec, descriptors: Sequence[int]) -> Promise:
        promise = Promise()
        with self._asking():
            self._forks.append(promise)
            self.channel.send(order, descriptors)
        return promise

    def pid_of(self, promise: Promise) -> int:
        with self._asking():
            self._read_until(lambda: promise.pid, self.template.patience)
        return promise.pid

    def clear(self, pids: list[int]) -> None:
        with self._asking():
            self.channel.send(Clear(pids))
            self._answer(Cleared, self.template.patience)
        for pid in pids:
            self.exits.pop(pid, None)

    def signal(self, pid: int, number: int) -> None:
        with suppress(OSError):  # its loss is noticed at the next read
            self.channel.send(Signal(pid, number))

    def remove_temporaries(self) -> None:
        for path in self.ready.temporary if self.ready else ():
            if os.path.isdir(path):
                shutil.rmtree(path, ignore_errors=True)
            else:
                Path(path).unlink(missing_ok=True)

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError) as error:
            silent = isinstance(error, TimeoutError)
            what = "stopped answering" if silent else "died"
            raise ForkServerLost(self.template, what, has_waited=silent) from None
        except BaseException:  # interrupted: its answer would be taken for the next one's
            self.template.close()
            raise

    def _answer(self, expected: type[_T], seconds: float) -> _T:
        self._read_until(lambda: self._answers, seconds)
        answer = self._answers.pop(0)
        assert isinstance(answer, expected)
        return answer

    def _read_until(self, condition: Callable[[], object], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not condition():
            if not self.channel.has_news(deadline - time.monotonic()):
                raise TimeoutError
            if not self.read():
                raise EOFError


class Template(ForkServer):
    def __init__(
        self,
        arguments: list[str],
        environ: dict[str, str],
        session: PytestInvocation,
        log: Path,
        patience: float,
    ) -> None:
        channel, theirs = Channel.pair()
        super().__init__(channel, self)
        self.closed = False
        self.patience = patience
        self.collectors: list[Collector] = []
        self._log = log
        command = python_command(
            "pytest_cudarepro._isolation.child.guardian", "guard_template", session.sys_path
        )
        try:
            with log.open("ab") as output:
                self._guardian = subprocess.Popen(
                    [*command, str(os.getpid()), str(theirs), *arguments],
                    cwd=session.directory,
                    env=environ,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    pass_fds=[theirs],
                    start_new_session=True,
                )
        except OSError as error:
            channel.close()
            raise HarnessError(f"could not start a template process: {error}") from None
        finally:
            os.close(theirs)

    def output(self) -> str:
        return tail(self._log).strip() or "(none)"

    def has_died_blamelessly(self) -> bool:
        """Once ready, or from outside. One that has failed to start owes a test an explanation."""
        if self.is_alive():
            return False
        with suppress(subprocess.TimeoutExpired):
            return self.ready is not None or self._guardian.wait(5) == 128 + signal.SIGKILL
        return False

    @property
    def lingers(self) -> bool:
        """Whether something below it has outlived SIGKILL."""
        return self.closed and self._guardian.poll() is None

    def close(self, *, has_waited: bool = False) -> None:
        """End the template and everything below it, and wait until all of that is gone."""
        if self.closed:
            return
        self.closed = True
        gone = not self.is_alive()
        for server in (self, *self.collectors):
            server.channel.close()
        with suppress(subprocess.TimeoutExpired):  # lets the guardian log how the template ended
            self._guardian.wait(1 if gone else 0)
        self._guardian.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._guardian.wait(_LAST_WAIT_SECONDS if has_waited else self.patience)
        for server in (self, *self.collectors):
            server.remove_temporaries()


class Collector(ForkServer):
    def __init__(
        self,
        template: Template,
        session: Invocation,
        role: Literal["collector", "survey"] = "collector",
    ) -> None:
        channel, theirs = Channel.pair()
        super().__init__(channel, template)
        try:
            self.pid = template.pid_of(template.order_fork(Fork(role), [theirs]))
        except BaseException:
            channel.close()
            raise
        finally:
            os.close(theirs)
        self.is_spoiled = False
        """Whether a rank's exit handlers have removed a file that its import may have made."""
        template.collectors.append(self)
        with suppress(OSError):
            channel.send(session)

    def selection(self, seconds: float) -> Selected | None:
        """The answer of a survey. Raises `EOFError` or `TimeoutError`."""
        return None if self.wait_until_ready(seconds).problem else self._answer(Selected, seconds)

    @property
    def closed(self) -> bool:
        return self.template.closed or self not in self.template.collectors

    def close(self) -> None:
        self.channel.close()
        if not self.closed:
            self.template.clear([self.pid])
            self.template.collectors.remove(self)
            self.remove_temporaries()
