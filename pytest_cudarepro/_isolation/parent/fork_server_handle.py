"""The parent's end of a template or a collector."""

from __future__ import annotations

import shutil
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

from pytest_cudarepro._isolation.parent.outcome import HarnessError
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
from pytest_cudarepro._util.unpatched import os, signal, subprocess, time

_T = TypeVar("_T")
ANSWER_SECONDS = 120
"""Generous: a process that holds much GPU memory takes long to die."""
_LAST_WAIT_SECONDS = 3
"""How long to wait for the end of a template that has already let a whole timeout pass."""
_GUARDIAN_SECONDS = 5
"""How long to wait for a guardian's exit code once its template has died."""


@dataclass
class PendingFork:
    """A fork that has been ordered. Its `pid` is 0 until the server has answered."""

    pid: int = 0


class ForkServerLost(HarnessError):
    """A template or one of its collectors is gone or silent. Making this closes the template."""

    def __init__(self, template: Template, what: str, *, has_waited: bool = False) -> None:
        template.close(has_waited=has_waited)
        super().__init__(
            f"the template process, from which ranks are forked, {what}."
            f" Its output:\n{template.output()}"
        )


class ForkServer:
    """The parent's end of a process that forks on request: a `Template` or a `Collector`.

    The process first does its imports, and then sends `Ready` (see `wait_until_ready`). From then
    on it takes orders to fork, to signal and to clear its children, until it is closed.

    The server answers in the order in which it was asked, and answers carry no number. So if a wait
    for an answer fails or is interrupted, the two ends are out of step, and the whole template is
    closed. The exits of children may arrive at any time, and are kept in `exits` until they are
    cleared.
    """

    def __init__(self, channel: Channel, template: Template) -> None:
        self.channel = channel
        self.template = template
        """The template that this server was forked from, or that it is."""
        self.exits: dict[int, Exited] = {}
        self.ready: Ready | None = None
        self._answers: list[object] = []
        self._forks: deque[PendingFork] = deque()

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
        """Wait for the end of its imports. Raises `EOFError` or `TimeoutError`."""
        if self.ready is None:
            self.ready = self._answer(Ready, seconds)
        return self.ready

    def order_fork(self, order: Fork | Exec, descriptors: Sequence[int]) -> PendingFork:
        """Ask for a fork without waiting for it, so that several servers can fork at once."""
        fork = PendingFork()
        with self._asking():
            self._forks.append(fork)
            self.channel.send(order, descriptors)
        return fork

    def pid_of(self, fork: PendingFork) -> int:
        """Wait until the server has made this fork."""
        with self._asking():
            self._read_until(lambda: fork.pid != 0, self.template.answer_seconds)
        return fork.pid

    def clear(self, pids: list[int]) -> None:
        """Kill these children and all that they have started, and wait until that is gone."""
        with self._asking():
            self.channel.send(Clear(pids))
            self._answer(Cleared, self.template.answer_seconds)
        for pid in pids:
            self.exits.pop(pid, None)

    def signal(self, pid: int, number: int) -> None:
        with suppress(OSError):  # its loss is noticed at the next read
            self.channel.send(Signal(pid, number))

    def remove_temporaries(self) -> None:
        """Remove the temporary files of its imports. Call this once the process is gone."""
        if self.ready is None:
            return
        for path in self.ready.temporary:
            if os.path.isdir(path):
                shutil.rmtree(path, ignore_errors=True)
            else:
                Path(path).unlink(missing_ok=True)

    @contextmanager
    def _asking(self) -> Iterator[None]:
        """Close the template if an exchange with this server does not come to its end."""
        try:
            yield
        except TimeoutError:
            raise ForkServerLost(self.template, "stopped answering", has_waited=True) from None
        except (EOFError, OSError):
            raise ForkServerLost(self.template, "died") from None
        except BaseException:  # interrupted: its answer would be taken for the next one's
            self.template.close()
            raise

    def _answer(self, expected: type[_T], seconds: float) -> _T:
        self._read_until(lambda: bool(self._answers), seconds)
        answer = self._answers.pop(0)
        assert isinstance(answer, expected)
        return answer

    def _read_until(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not condition():
            if not self.channel.has_news(deadline - time.monotonic()):
                raise TimeoutError
            if not self.read():
                raise EOFError


class Template(ForkServer):
    """The parent's end of a template, and of the guardian above it.

    Making one starts the guardian, which forks the template, and waits for neither. `close` ends
    the guardian, which first ends all below it: the template, its collectors and their ranks. A
    template is never started again. One that is `closed` but `lingers` has a descendant that even
    SIGKILL has not ended.
    """

    def __init__(
        self,
        *,
        invocation: PytestInvocation,
        modules: Sequence[str],
        environ: dict[str, str],
        lease_file: Path | None,
        log: Path,
        answer_seconds: float,
    ) -> None:
        channel, theirs = Channel.pair()
        super().__init__(channel, self)
        self.closed = False
        self.answer_seconds = answer_seconds
        """How long it or one of its collectors may take over an order."""
        self.collectors: list[Collector] = []
        self._log = log
        lease = ""
        if lease_file:
            lease = str(lease_file)
        command = python_command(
            "pytest_cudarepro._isolation.child.guardian", "guard_template", invocation.sys_path
        )
        command += [str(os.getpid()), str(theirs), lease]
        command += [invocation.seed, str(invocation.basetemp), *modules]
        try:
            with log.open("ab") as output:
                self._guardian = subprocess.Popen(
                    command,
                    cwd=invocation.directory,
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
        """The end of what the template, its guardian and its collectors have printed."""
        if text := tail(self._log).strip():
            return text
        return "(none)"

    def has_died_blamelessly(self) -> bool:
        """Whether it has died after it was ready, or was killed from outside before that.

        Such a template can be replaced. One that has failed to start owes a test an explanation.
        """
        if self.is_alive():
            return False
        if self.ready is not None:
            return True
        try:
            exit_code = self._guardian.wait(_GUARDIAN_SECONDS)
        except subprocess.TimeoutExpired:
            return False
        return exit_code == 128 + signal.SIGKILL

    @property
    def lingers(self) -> bool:
        """Whether something below it has outlived SIGKILL."""
        return self.closed and self._guardian.poll() is None

    def close(self, *, has_waited: bool = False) -> None:
        """End the template and everything below it, and wait until all of that is gone."""
        if self.closed:
            return
        self.closed = True
        was_alive = self.is_alive()
        for server in (self, *self.collectors):
            server.channel.close()
        if not was_alive:
            with suppress(subprocess.TimeoutExpired):
                self._guardian.wait(1)  # lets the guardian log how the template ended
        self._guardian.terminate()
        seconds = self.answer_seconds
        if has_waited:
            seconds = _LAST_WAIT_SECONDS
        with suppress(subprocess.TimeoutExpired):
            self._guardian.wait(seconds)
        for server in (self, *self.collectors):
            server.remove_temporaries()


class Collector(ForkServer):
    """The parent's end of a collector, or of a survey, which collects but forks nothing.

    Making one forks it from a ready template and tells it what to import, without waiting for the
    imports. If its `Ready` names a problem, the process has ended and serves no forks. It is closed
    by `close`, or along with its template.
    """

    def __init__(
        self,
        template: Template,
        invocation: Invocation,
        role: Literal["collector", "survey"] = "collector",
    ) -> None:
        channel, theirs = Channel.pair()
        super().__init__(channel, template)
        try:
            fork = template.order_fork(Fork(role), [theirs])
            self.pid = template.pid_of(fork)
        except BaseException:
            channel.close()
            raise
        finally:
            os.close(theirs)
        self.is_spoiled = False
        """Whether a rank's exit handlers have removed a file that its import may have made."""
        template.collectors.append(self)
        with suppress(OSError):  # its loss is noticed at the next read
            channel.send(invocation)

    def selection(self, seconds: float) -> Selected | None:
        """A survey's answer, or `None` if it has none. Raises `EOFError` or `TimeoutError`."""
        if self.wait_until_ready(seconds).problem:
            return None
        return self._answer(Selected, seconds)

    @property
    def closed(self) -> bool:
        return self.template.closed or self not in self.template.collectors

    def close(self) -> None:
        """End the collector and its ranks, and wait until they are gone."""
        self.channel.close()
        if not self.closed:
            self.template.clear([self.pid])
            self.template.collectors.remove(self)
            self.remove_temporaries()
