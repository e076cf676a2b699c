"""Code, made from a seed, that leaves something for the garbage collector or for a process's end.

A process ends in stages. Python fixes the order of the stages but not the order within one, so a
test leaves at most one thing for each stage, and the order of its notes can be compared.
"""

from dataclasses import dataclass, field

HEADER = """\
import atexit, concurrent.futures, gc, sys, threading, weakref
import leftovers, torch

THREAD_LOCAL = threading.local()

class Holder:
    pass
"""
HOLDERS = ("sys.modules[__name__]", "Holder", "THREAD_LOCAL", "leftovers", "torch", "sys")
EFFECT = "{name} = leftovers.Effect()"
NATIVE_EFFECT = "{name} = leftovers.NativeEffect()"


@dataclass
class Code:
    on_import: list = field(default_factory=list)
    in_test: list = field(default_factory=list)

    def __add__(self, other):
        return Code(self.on_import + other.on_import, self.in_test + other.in_test)


@dataclass(frozen=True)
class Leftover:
    """Statements in which `name` is a new variable, and `place` a new attribute of a holder."""

    title: str
    make: tuple
    """They run either on import or in the test."""
    arm: str = "{name}.will_note({line})"
    start: tuple = ()
    """They run in the test, once the leftover is armed."""
    can_abort: bool = True


def _object(title, expression):
    return Leftover(title + " in {holder}", (EFFECT, "{place} = " + expression))


def _native_handler(title, method):
    return Leftover(title, (NATIVE_EFFECT, "{name}." + method + "()"))


THREADS = (
    Leftover(
        "thread",
        (EFFECT,),
        start=("leftovers.start_thread(leftovers.after, {seconds}, {name})",),
    ),
    Leftover(
        "thread that outlives the main one",
        (EFFECT,),
        start=("leftovers.start_thread(leftovers.after_the_main_thread, {seconds}, {name})",),
    ),
    Leftover(
        "thread beside an endless daemon",
        (EFFECT,),
        start=(
            "leftovers.start_thread(threading.Event().wait, daemon=True)",
            "leftovers.start_thread(leftovers.after_the_main_thread, {seconds}, {name})",
        ),
    ),
    Leftover(
        "executor",
        (EFFECT, "{name}_pool = {place} = concurrent.futures.ThreadPoolExecutor(1)"),
        start=("{name}_pool.submit(leftovers.after, {seconds}, {name})",),
    ),
)
EXIT_HANDLERS = (
    Leftover("atexit", (EFFECT, "atexit.register({name})")),
    Leftover("weakref.finalize", (EFFECT, "weakref.finalize(Holder, {name})")),
)
OBJECTS = (
    _object("destructor", "leftovers.Destructor({name})"),
    _object("cycle", "leftovers.Cycle(leftovers.Destructor({name}))"),
    _object("generator", "leftovers.suspended_generator({name})"),
    Leftover(
        "unflushed file in {holder}",
        ("{place} = leftovers.open_notes()",),
        arm="print({line}, file={place})",
        can_abort=False,
    ),
)
NATIVE_HANDLERS = (
    _native_handler("__cxa_atexit", "register_with_cxa_atexit"),
    _native_handler("on_exit", "register_with_on_exit"),
)
AFTER_NATIVE_HANDLERS = (
    _native_handler("destructor of a library", "register_with_the_library"),
    Leftover("unflushed stream of C's", ("{name} = leftovers.NativeFile()",), can_abort=False),
)
STAGES_WITHOUT_THREADS = (EXIT_HANDLERS, OBJECTS, NATIVE_HANDLERS, AFTER_NATIVE_HANDLERS)
STAGES = (THREADS, *STAGES_WITHOUT_THREADS)

CHILD_PROCESS = Leftover(
    "child process",
    (EFFECT,),
    start=("leftovers.start_process(leftovers.after, {seconds}, {name})",),
)
# It is in no stage, because a module that starts a thread on import takes its batch off the fast path.
EARLY_THREAD = Leftover(
    "early thread",
    (EFFECT, "leftovers.start_thread(leftovers.after_the_main_thread, 0.05, {name})"),
)


def noting(rng, name, subject, stages):
    """Leaves one thing for each stage, which writes a note. `subject` is part of an f-string."""
    code = Code()
    for number, stage in enumerate(stages):
        code += _leave(rng, rng.choice(stage), f"{name}_{number}", subject=subject)
    return code


def noting_in_a_child(rng, name, subject):
    """A child process keeps no order with the stages, so its note has a subject of its own."""
    return _leave(rng, CHILD_PROCESS, f"child_of_{name}", subject=f"{subject} child")


def aborting(rng, name, condition):
    """Leaves one thing, which aborts the process if the condition held in the test."""
    candidates = [leftover for stage in STAGES for leftover in stage if leftover.can_abort]
    return _leave(rng, rng.choice(candidates), name, aborts_if=condition)


def _leave(rng, leftover, name, *, subject=None, aborts_if=None):
    holder, is_made_on_import = rng.choice(HOLDERS), rng.random() < 0.5
    title = leftover.title.format(holder=holder)
    origin = "on import" if is_made_on_import else "in the test"
    words = {
        "name": name,
        "place": f"{holder}.kept_{name}",
        "line": f'f"{subject}: {title}, made {origin}"',
        # A long wait shows a fixed grace period, but it is too dear for every test.
        "seconds": rng.choices([0.05, 2.5], [9, 1])[0],
    }
    arm = f"if {aborts_if}: {name}.will_abort()" if aborts_if else leftover.arm
    make = [statement.format(**words) for statement in leftover.make]
    use = [statement.format(**words) for statement in (arm, *leftover.start)]
    if is_made_on_import:
        return Code(make, use)
    return Code([], make + use)


def asking_the_collector(rng, name):
    """Code that sets `answer` to something that the collector says of a cycle made on import."""
    place = f"{rng.choice(HOLDERS)}.kept_{name}"
    questions = (
        [f"reference = weakref.ref({place}.pop())", "gc.collect()", "answer = reference() is None"],
        [f"answer = id({place}[0]) in map(id, gc.get_objects())"],
        [f"answer = id({place}) in map(id, gc.get_referrers({place}[0]))"],
    )
    return Code([f"{place} = [leftovers.Cycle()]"], rng.choice(questions))
