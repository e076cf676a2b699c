"""What generated tests leave behind for the end of their process, and the notes that result.

A leftover does nothing until a test arms it, because processes that are not ranks import the test's
module too. A note is a line `subject: text` in the file that NOTES_FILE names.
"""

import ctypes
import multiprocessing
import os
import subprocess
import threading
import time
from ctypes import c_void_p
from functools import partial
from pathlib import Path

LIBC = ctypes.CDLL(None)
LIBC.calloc.restype = LIBC.fopen.restype = c_void_p
LIBRARY = "libleftovers.so"


def prepare(folder):
    """Builds the native library, and returns the variables that the generated tests need."""
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / LIBRARY, source], check=True)
    (folder / "notes").touch()
    return {"NOTES_FILE": folder / "notes"}


def take_notes(folder):
    """Each subject's notes since the last call, in the order in which they were written."""
    notes = {}
    for line in (folder / "notes").read_text().splitlines():
        subject, _, text = line.partition(": ")
        notes.setdefault(subject, []).append(text)
    (folder / "notes").write_text("")
    return notes


def open_notes():
    return open(os.environ["NOTES_FILE"], "a")


def note(line):
    with open_notes() as file:
        file.write(line + "\n")


class Effect:
    """A function that needs no module's globals, which may be gone when it is called."""

    def __init__(self):
        self._action = None

    def __call__(self):
        if self._action:
            self._action()

    def will_note(self, line):
        file = os.open(os.environ["NOTES_FILE"], os.O_WRONLY | os.O_APPEND)
        self._action = partial(os.write, file, f"{line}\n".encode())

    def will_abort(self):
        self._action = os.abort


class NativeEffect:
    """An order to leftovers.c, in memory that is never freed."""

    def __init__(self):
        self._order = c_void_p(LIBC.calloc(256, 1))
        self._library = ctypes.CDLL(str(Path(os.environ["NOTES_FILE"]).with_name(LIBRARY)))

    def register_with_cxa_atexit(self):
        LIBC["__cxa_atexit"](self._library.obey, self._order, None)

    def register_with_on_exit(self):
        LIBC.on_exit(self._library.obey_on_exit, self._order)

    def register_with_the_library(self):
        self._library.obey_when_unloaded(self._order)

    def will_note(self, line):
        LIBC.strcpy(self._order, f"{line}\n".encode())

    def will_abort(self):
        LIBC.strcpy(self._order, b"abort")


class NativeFile:
    """A stream of C's, which `exit` flushes after all of its handlers."""

    def __init__(self):
        self._stream = c_void_p(LIBC.fopen(os.environ["NOTES_FILE"].encode(), b"a"))

    def will_note(self, line):
        LIBC.fputs(f"{line}\n".encode(), self._stream)


class Destructor:
    def __init__(self, effect):
        self._effect = effect

    def __del__(self):
        self._effect()


class Cycle:
    def __init__(self, content=None):
        self.itself, self.content = self, content


def suspended_generator(effect):
    def generate():
        try:
            yield
        finally:
            effect()

    generator = generate()
    next(generator)
    return generator


def after(seconds, effect):
    time.sleep(seconds)
    effect()


def after_the_main_thread(seconds, effect):
    threading.main_thread().join()
    after(seconds, effect)


def start_thread(function, *args, daemon=False):
    threading.Thread(target=function, args=args, daemon=daemon).start()


def start_process(function, *args):
    multiprocessing.get_context("fork").Process(target=function, args=args).start()
