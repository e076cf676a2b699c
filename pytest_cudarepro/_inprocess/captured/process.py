"""Recording one process of a captured job or below a test, from its start to its end."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_cudarepro._compat import children_api, python_api, ray_api
from pytest_cudarepro._inprocess import faults, names
from pytest_cudarepro._inprocess.captured import labels
from pytest_cudarepro._inprocess.captured.children import Children
from pytest_cudarepro._inprocess.captured.endings import Endings, error_fields
from pytest_cudarepro._inprocess.captured.journal import Journal
from pytest_cudarepro._inprocess.imports import after_import
from pytest_cudarepro._inprocess.ring import Record
from pytest_cudarepro._inprocess.sanitizers import asked
from pytest_cudarepro._util.announced import Announced
from pytest_cudarepro._util.unpatched import faulthandler, os, thread, time

if TYPE_CHECKING:
    from pytest_cudarepro._inprocess.sanitizers.running import Sanitizers
    from pytest_cudarepro._inprocess.watcher import Watcher

__tracebackhide__ = True

_LOOK_SECONDS = 0.5


class CapturedProcess:
    """What keeps the journal of this process, and after a fork that of the new one.

    The journal says who the process is, whom it has started, which errors it has sent to others,
    and how it has ended. Once the job imports torch, a `CapturedRank` adds the calls and ops. A
    process that ends well, and has nothing to tell, removes its files. Where only its exit code
    can show that, the folder's owner removes them.

    A test's own process notes only its children, and has no files until it starts one. A fault of
    ours ends all recording in this process and its forks.
    """

    def __init__(self, folder: Path, watcher: Callable[[], Watcher], *, with_ops: bool) -> None:
        self.journal = Journal(folder)
        self.is_a_test = False
        self.is_a_worker = children_api.is_being_spawned()
        """Whether it is a fork or a child of multiprocessing, and so has its parent's `RANK`."""
        self.is_off = False
        self.last_call_at: Callable[[], float] | None = None
        """It is set once the process is a rank."""
        self.at_the_end: Callable[[], object] = lambda: None
        self._folder = folder
        self._watcher = watcher
        self._with_ops = with_ops
        self._who: Record = {"is": "process", "rank": None, "size": None, "backend": None}
        self._who.update(began=time.time(), label=labels.of_command(sys.orig_argv or ["python"]))
        self._keeps_its_files = os.environ.get(names.PARENT_VARIABLE) == str(os.getppid())
        self._is_sampled = False
        self._endings: Endings | None = None
        self._sanitizers: Sanitizers | None = None
        self._test_rank: int | None = None
        self.children = Children(self.guarded, self._note, self._unpin, self._variables)

    def start(self) -> None:
        self._install_hooks()
        # There is one destination for crashes, and a job that has chosen it keeps it.
        self.guarded(self._begin)(with_crashes=not faulthandler.is_enabled())

    def start_as_a_test(self, rank: int) -> None:
        self.is_a_test, self._test_rank = True, rank
        self.introduce(label=labels.TEST)
        self._install_hooks()

    def guarded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The function, such that a fault in it ends the recording and does not reach the job."""

        def guarded_function(*args: Any, **kwargs: Any) -> Any:
            try:
                if not self.is_off:
                    return function(*args, **kwargs)
            except Exception as error:
                if not self._has_ended and faults.is_ours(error):
                    self.turn_off(error)
            return None

        return guarded_function

    def turn_off(self, error: Exception) -> None:
        self.is_off = True
        with suppress(Exception):
            if names.is_open(self._folder):
                self.journal.give_up_calls(error)
                if self._sanitizers is None and asked.is_asked(self._folder):  # they never will run
                    asked.note_fault(self._folder, f"{type(error).__name__}: {error}")

    def flush_sanitizers(self) -> None:
        if self._sanitizers is not None:
            self._sanitizers.write_everything_down()

    def introduce(self, **facts: object) -> None:
        """Note more of who this process is."""
        self._who.update(facts)
        if self.journal.is_open:
            self.journal.note(self._who)

    def is_still_wanted(self) -> bool:
        """Ray starts workers ahead, and may give one to a job that comes after the capture."""
        if not names.is_open(self._folder):
            self.is_off = True
            self.journal.leave_to_parent()
        return not self.is_off

    def note_unreaped_children(self) -> None:
        self.guarded(self.children.note_unreaped)()

    def note_failed_test(self, error: BaseException) -> None:
        """This process is a pytest, whose exit code says only that a test has failed."""
        record = {"is": "senterror", "at": time.time(), "explains_the_exit": True}
        self.guarded(lambda: self.journal.note(record | error_fields(error), "failed test"))()

    def sample_stacks(self) -> None:
        """From now on, note where this thread is. A signal could disturb a healthy job."""
        if not self._is_sampled:
            self._is_sampled = True
            # Below `threading`, so that the job does not see it.
            thread.start_new_thread(self.guarded(self._sample), (thread.get_ident(),))

    @property
    def _has_ended(self) -> bool:
        return self._endings is not None and self._endings.has_ended

    def _install_hooks(self) -> None:
        guarded = self.guarded

        def after(module: str, action: Callable[..., object], *args: object) -> None:
            after_import(module, guarded(lambda imported: action(imported, *args)))

        os.register_at_fork(after_in_child=guarded(self._after_fork))
        begin, end = guarded(self._begin_target), guarded(self._end_target)
        after("multiprocessing.process", python_api.around_a_process, begin, end)
        for module, carrier in children_api.ERROR_CARRIERS.items():
            after(module, self._follow_errors, carrier)
        loader_module = "torch.utils.data._utils.signal_handling"
        after(loader_module, children_api.around_loader_handlers, self._keep_crashes_through)
        for_ray = guarded(self._runtime_env_with_variables)
        after(ray_api.WORKER_MODULE, ray_api.on_connect, for_ray)
        after(ray_api.JOBS_MODULE, ray_api.on_submit, for_ray, guarded(self._note_submission))
        after(ray_api.FUNCTIONS_MODULE, ray_api.on_actor, guarded(self._become_an_actor))
        after("torch", self._watch_torch)

    def _begin(self, *, with_crashes: bool) -> None:
        self.journal.open(with_stacks=not self.is_a_test, with_crashes=with_crashes)
        self.introduce(ancestors=names.ancestors())
        if self._endings is None and not self.is_a_test:
            self._endings = Endings(self.guarded, self._end)
            children_api.on_abrupt_exit(self.guarded(self._note_abrupt_exit))
            for stream in (sys.stdout, sys.stderr):
                _on_write(stream, self.guarded(self._note_printing))

    def _after_fork(self) -> None:
        with_crashes = self.is_a_test or self.journal.takes_crashes or not faulthandler.is_enabled()
        self.journal.leave_to_parent()
        self.journal = Journal(self._folder)
        self.children.begin_again()
        if self._endings is not None:
            self._endings.begin_again()
        self.is_a_test = self._keeps_its_files = self._is_sampled = False
        self.is_a_worker, self.last_call_at = True, None
        self._who.update(began=time.time(), label=labels.FORK, is_an_actor=False)
        self._who.update(rank=None, size=None, backend=None)
        if self.is_still_wanted():
            self._begin(with_crashes=with_crashes)

    def _watch_torch(self, _: object) -> None:
        from pytest_cudarepro._inprocess.captured.rank import CapturedRank

        if self._endings is not None:
            self._endings.find_the_main_module()
        if self.is_a_test or self.is_still_wanted():
            CapturedRank(self._watcher(), self, with_ops=self._with_ops).start()
            if asked.is_asked(self._folder):
                self._start_sanitizers()

    def _start_sanitizers(self) -> None:
        from pytest_cudarepro._inprocess.sanitizers.running import Sanitizers

        def who() -> Record:
            return {
                "label": self._who["label"],
                "is_an_actor": self._who.get("is_an_actor", False),
                "test_rank": self._test_rank if self.is_a_test else None,
            }

        self._sanitizers = Sanitizers(self._watcher(), self._folder, who)
        self._sanitizers.start()

    def _note(self, record: Record, key: str) -> None:
        if self.is_a_test and not self.journal.is_open:
            self._begin(with_crashes=False)
        self.journal.note(record, key)

    def _unpin(self, key: str) -> None:
        self.journal.unpin(key)

    def _note_abrupt_exit(self, code: object = 0) -> None:
        """A shell that has started this rank may keep its code to itself."""
        self.flush_sanitizers()
        if self.last_call_at is not None and isinstance(code, int) and code % 256:
            self.journal.note_exit_code(code % 256)

    def _note_printing(self) -> None:
        self.journal.note_printing()

    def _keep_crashes_through(self, replace_handlers: Callable[[], object]) -> None:
        self.journal.keep_crashes_through(replace_handlers)

    def _variables(self, environ: Mapping[str, str]) -> dict[str, str]:
        ops = {names.OPS_VARIABLE: str(int(self._with_ops))}
        return names.variables_to_watch(self._folder, environ) | ops

    def _runtime_env_with_variables(self, given: Mapping[str, Any] | None) -> dict[str, Any] | None:
        """PYTHONPATH is left out: here it would replace the cluster's own."""
        environment = dict(given or {})
        variables = environment.get("env_vars") or {}
        if not isinstance(variables, dict) or not self.is_still_wanted():
            return None
        ours = self._variables({})
        del ours["PYTHONPATH"]
        return environment | {"env_vars": variables | ours}

    def _note_submission(self, address: str, identity: str) -> None:
        from pytest_cudarepro._util.privacy import without_credentials

        self._keeps_its_files = True
        job = {"address": without_credentials(address), "id": identity, "python": sys.executable}
        self._note({"is": "submission", "at": time.time(), **job}, f"submission {identity}")

    def _become_an_actor(self, class_name: str) -> None:
        if self.is_still_wanted():
            self.introduce(label=labels.of_target(class_name), is_an_actor=True)
            self.sample_stacks()

    def _follow_errors(self, module: object, carrier: str) -> None:
        if hasattr(module, carrier):
            tell = self.guarded(self._note_sent_error)
            children_api.on_error_wrapped(getattr(module, carrier), tell)

    def _note_sent_error(self, error: BaseException) -> None:
        if not self.is_a_test:
            self._keeps_its_files = True
            self.journal.note({"is": "senterror", "at": time.time(), **error_fields(error)})

    def _begin_target(self, process: object) -> None:
        self.introduce(label=labels.of_target(children_api.target_of(process)))

    def _end_target(self, error: BaseException | None) -> None:
        if self._endings is not None:
            self._endings.end_with(error)

    def _sample(self, thread_id: int) -> None:
        from pytest_cudarepro._inprocess.captured.descriptions import stack_note

        time.sleep(_LOOK_SECONDS)
        while not (self.is_off or self._has_ended):
            quiet = _LOOK_SECONDS
            if self.last_call_at is not None:
                quiet = max(time.time() - self.last_call_at(), 0)
            if quiet >= _LOOK_SECONDS:
                self.journal.note(stack_note(thread_id))
                time.sleep(_LOOK_SECONDS)
            else:
                time.sleep(_LOOK_SECONDS - quiet)

    def _end(self, ending: Record, has_ended_well: bool) -> None:
        is_a_rank = self.last_call_at is not None
        has_more_to_tell = is_a_rank or self._keeps_its_files or self.children.has_one_failed
        self.journal.note({**ending, "has_more_to_tell": has_more_to_tell})
        self.at_the_end()
        self.flush_sanitizers()
        if has_ended_well and not has_more_to_tell:
            self.journal.remove()


def is_worth_watching() -> bool:
    """False for the helpers of Python and of Ray, which run none of a job's code."""
    is_a_tracker = "multiprocessing.resource_tracker" in " ".join(sys.orig_argv)[:200]
    return not (is_a_tracker or ray_api.is_a_service(sys.orig_argv))


def _on_write(stream: Any, tell: Callable[[], object]) -> None:
    """The stream stays the same object, so a job that compares it with another cannot tell."""
    with suppress(AttributeError):
        stream.write = Announced(stream.write, lambda *_: tell(), (getattr, (stream, "write")))
