"""The command-line and ini options."""

from __future__ import annotations

import pytest

from pytest_cudarepro._names import SANITIZER_TOOLS

_FLAGS = {
    "--share-gpus": "let NCCL ranks share GPUs when there are too few.",
    "--strict-hardware": "fail a test that would be skipped for lack of hardware.",
    "--repro-hazards": "also run the repros that can harm the machine.",
    "--cuda-isolate": "run every selected test in a process of its own.",
    "--cuda-locate": "run a test that lost its CUDA context again with CUDA_LAUNCH_BLOCKING=1.",
    "--cuda-leaks": "fail a test that leaves GPU memory allocated.",
}
_SECONDS = {
    "cudarepro_timeout": ("300", "seconds that an isolated test may take"),
    "cudarepro_example_timeout": ("30", "seconds that one example of a sweep may take"),
    "cudarepro_shrink_timeout": ("120", "seconds that a sweep may spend shrinking"),
    "cudarepro_startup_timeout": ("300", "seconds that a child may take to start and import"),
}
_PROBES = ("failed", "always", "never")


def add(parser: pytest.Parser) -> None:
    group = parser.getgroup("cudarepro", "CUDA and NCCL repros")
    group.addoption(
        "--cudarepro-gpus",
        metavar="GPUS",
        help="or just --gpus: the GPUs to use, one for each xdist worker."
        " A count, all, none, positions (0,2 or 3,) or UUIDs.",
    )
    group.addoption(
        "--cudarepro-sanitize",
        metavar="TOOL",
        choices=SANITIZER_TOOLS,
        help="or just --sanitize: run every selected test under compute-sanitizer's"
        f" {', '.join(SANITIZER_TOOLS)}.",
    )
    group.addoption("--repro-record", metavar="FILE", help="write a JSON record of this run.")
    for flag, text in _FLAGS.items():
        group.addoption(flag, action="store_true", dest=dest(flag), help=text)
    for name, (default, text) in _SECONDS.items():
        parser.addini(name, f"{text} (default {default})", default=default)
    parser.addini("cudarepro_preload", "modules to import once, with torch", type="args")
    parser.addini(
        "cudarepro_fast_path",
        "import a test module once and fork its ranks from that (default true)",
        type="bool",
        default=True,
    )
    parser.addini(
        "cudarepro_context_probe",
        "after which ordinary tests to check for a lost CUDA context: failed, always or never",
        default=_PROBES[0],
    )


def dest(flag: str) -> str:
    return "cudarepro_" + flag.removeprefix("--").replace("-", "_")


def flag(config: pytest.Config, name: str) -> bool:
    return bool(config.getoption(dest(name)))


def seconds(config: pytest.Config, name: str) -> float:
    try:
        value = float(config.getini(name))
    except (TypeError, ValueError) as error:
        raise pytest.UsageError(
            f"{name}: expected a positive number of seconds ({error})"
        ) from None
    if not 0 < value < float("inf"):
        raise pytest.UsageError(f"{name} = {value:g}: expected a positive number of seconds")
    return value


def check(config: pytest.Config) -> None:
    for name in _SECONDS:
        seconds(config, name)
    try:
        config.getini("cudarepro_fast_path")
    except (TypeError, ValueError, pytest.UsageError):
        raise pytest.UsageError("cudarepro_fast_path: expected true or false") from None
    if (probe := config.getini("cudarepro_context_probe")) not in _PROBES:
        raise pytest.UsageError(f"cudarepro_context_probe = {probe}: expected {', '.join(_PROBES)}")
