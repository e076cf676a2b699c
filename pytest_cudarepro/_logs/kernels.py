"""The kernel and the line of its source, which a tool prints under a GPU's fault."""

from __future__ import annotations

import re

from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._logs import frames
from pytest_cudarepro._logs.events import Event, Place
from pytest_cudarepro._tools.sanitizer_log import kernel_and_source_in

LINES_UNDER_A_FAULT = 20
_FAULT = re.compile(r"========= |CUDBG_EXCEPTION_|CUDA Exception: |Opening GPU coredump")
_KERNEL = re.compile(
    r"coredump: +#0\s+0x[0-9a-f]+\s+(\S+)|triggered at PC 0x[0-9a-f]+ +([^\s(]+)"
    r"|^#0 +(?:0x[0-9a-f]+ in )?(?:void )?([^\s(<]+)"
)
_SOURCE = re.compile(r"(?:^(?:#\d.* |.*>>> \(\) )?at |triggered at PC .*\()([^\s()]+):(\d{1,7})\b")


class KernelPlaces:
    """Gives the latest fault of compute-sanitizer or of a core dump the place that follows it."""

    def __init__(self) -> None:
        self.wants_until = 0
        self._fault: Event | None = None

    def watch(self, event: Event) -> None:
        if _FAULT.search(event.text):
            self._fault = event
            self.wants_until = event.line + LINES_UNDER_A_FAULT

    def follow(self, number: int, body: str) -> None:
        fault = self._fault
        if fault is None or number > self.wants_until:
            return
        if fault.kind is Kind.HANG and body == "Assertion failed.":  # all that cuda-gdb says of it
            fault.kind = Kind.DEVICE_SIDE_ASSERT
        if fault.kind is Kind.SANITIZER_FINDING:
            kernel, source = self._of_the_sanitizer(body)
        else:
            kernel, source = _of_a_core_dump(body)
            if "CUDBG_EXCEPTION_" in fault.text:  # the driver gives no line, but torch soon does
                source = None
        place = fault.place = fault.place or Place()
        place.kernel = place.kernel or kernel
        if source and place.kernel and place.where is None:
            file, _, line = source.rpartition(":")
            place.where = frames.as_place(file, line)

    def _of_the_sanitizer(self, body: str) -> tuple[str | None, str | None]:
        # The frames of the host follow, or the next finding, which may be of another kernel.
        if "Saved host backtrace" in body or not body.startswith("=========  "):
            if body.startswith("========="):
                self._fault = None
            return None, None
        return kernel_and_source_in(body)


def _of_a_core_dump(body: str) -> tuple[str | None, str | None]:
    kernel, source = _KERNEL.search(body), _SOURCE.search(body)
    return (
        next(filter(None, kernel.groups())) if kernel else None,
        f"{source[1]}:{source[2]}" if source else None,
    )
