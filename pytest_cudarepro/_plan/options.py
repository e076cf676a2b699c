"""The command-line and ini options.

argparse cannot withdraw an option, and a conftest may add one of the same name at any time. So only
the long forms, such as `--cudarepro-gpus`, are registered. `_hooks/early_options.py` rewrites the
short ones where no project has taken them.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

import pytest

from pytest_cudarepro._plan import tools
from pytest_cudarepro._plan.names import (
    ARTIFACTS_OPTION,
    BACKENDS,
    MAX_RANKS,
    MAX_REPEATS,
    long_option,
)
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.text import whole_number

WITH_A_VALUE: dict[str, dict[str, Any]] = {
    "--gpus": {
        "metavar": "GPUS",
        "help": "the GPUs to use, one for each xdist worker."
        " A count, all, none, positions (0,2 or 3,) or UUIDs.",
    },
    "--sanitize": {
        "metavar": "TOOLS",
        "action": "append",
        "help": f"check every selected test with these tools, given with commas: {tools.KNOWN}.",
    },
    "--sanitize-ignore": {
        "metavar": "PATTERN",
        "action": "append",
        "help": "drop the findings of streams, collectives and nan in files that match.",
    },
    "--ranks": {
        "metavar": "N",
        "help": "run every selected test that has no ranks marker in N ranks.",
    },
    "--ranks-backend": {
        "choices": BACKENDS,
        "help": "the backend for --ranks. With nccl, the default, each rank needs a GPU.",
    },
    "--repro-record": {"metavar": "FILE", "help": "write a JSON record of this run."},
    "--repro-repeat": {
        "metavar": "N",
        "help": "give how often a test fails in N runs, each in fresh ranks. It acts on every"
        " selected test but one with a hazard, which runs once.",
    },
}
_FLAGS = {
    "--share-gpus": "let NCCL ranks share GPUs when there are too few.",
    "--strict-hardware": "fail a test that would be skipped for lack of hardware.",
    "--repro-hazards": "also run the repros that can harm the machine.",
    "--cuda-isolate": "run every selected test in a process of its own.",
    "--cuda-isolate-reuse": "as --cuda-isolate, but keep the process until a test fails.",
    "--cuda-locate": "run a test that lost its CUDA context again with CUDA_LAUNCH_BLOCKING=1.",
    "--cuda-leaks": "fail a test that leaves GPU memory allocated.",
    "--sweep-all": "let a sweep go on after a failure, and shrink one failure of each group.",
    "--ranks-reuse": "with --ranks, keep the ranks from one test to the next, until a test fails.",
    "--adopt-ranks": "use the plugin's ranks for torch.multiprocessing.spawn, and for the harnesses"
    " of PyTorch, DeepSpeed and torchrec.",
}
SHORT_OPTIONS = (*WITH_A_VALUE, *_FLAGS)
_ALSO_IN_INI = ("--ranks-reuse", "--adopt-ranks")
_SECONDS = {
    "cudarepro_timeout": ("300", "seconds that an isolated test may take"),
    "cudarepro_example_timeout": ("30", "seconds that one example of a sweep may take"),
    "cudarepro_shrink_timeout": ("120", "seconds that a sweep may spend shrinking"),
    "cudarepro_startup_timeout": ("300", "seconds that a child may take to start and import"),
    "cudarepro_host_timeout": ("60", "seconds after which a silent host counts as lost"),
}
_CHOICES = {
    "cudarepro_context_probe": (
        ("failed", "always", "never"),
        "after which ordinary tests to check for a lost CUDA context",
    ),
    "cudarepro_ranks_backend": (BACKENDS, "the same as --ranks-backend"),
}


@dataclass(frozen=True, kw_only=True)
class Ini:
    """An ini option, as it is registered."""

    help: str
    default: Any = ""
    type: Literal["string", "bool", "args"] = "string"


def _ini_options() -> dict[str, Ini]:
    table = {"cudarepro_ranks": Ini(help="the same as --ranks")}
    for short in _ALSO_IN_INI:
        table[dest(short)] = Ini(help=f"the same as {short}", default=False, type="bool")
    for name, (default, text) in _SECONDS.items():
        table[name] = Ini(help=f"{text} (default {default})", default=default)
    table["cudarepro_preload"] = Ini(
        help="modules to import once, with torch", default=[], type="args"
    )
    table["cudarepro_fast_path"] = Ini(
        help="import a test module once and fork its ranks from that (default true)",
        default=True,
        type="bool",
    )
    for name, (choices, text) in _CHOICES.items():
        table[name] = Ini(help=f"{text}: {', '.join(choices)}", default=choices[0])
    return table


def dest(flag: str) -> str:
    return "cudarepro_" + flag.removeprefix("--").replace("-", "_")


INI = _ini_options()
TAKEN_INI: pytest.StashKey[list[str]] = pytest.StashKey()
"""Those of our ini options that the project has registered as its own."""


def add(parser: pytest.Parser, taken_ini: Collection[str]) -> None:
    group = parser.getgroup("cudarepro", "CUDA and NCCL repros")
    for short in SHORT_OPTIONS:
        group.addoption(long_option(short), **attributes(short))
    # It has no short form, as many a project has an --artifacts of its own.
    group.addoption(
        ARTIFACTS_OPTION,
        metavar="DIR",
        help="keep each failed test's report, output and logs in a folder under DIR.",
    )
    on_the_command_line = set(map(dest, SHORT_OPTIONS))
    for name, option in INI.items():
        if name not in taken_ini:
            parser.addini(name, option.help, type=option.type, default=option.default)
        if name in on_the_command_line:
            continue
        choices = None
        if option.type == "bool":
            choices = ("true", "false")
        group.addoption(
            option_for_ini(name),
            dest=name,
            metavar="VALUE",
            choices=choices,
            help=f"in place of the ini option {name}.",
        )


def option_for_ini(name: str) -> str:
    return "--" + name.replace("_", "-")


def attributes(short: str) -> dict[str, Any]:
    """The keywords with which `addoption` registers an option."""
    if short in WITH_A_VALUE:
        own = WITH_A_VALUE[short]
    else:
        own = {"action": "store_true", "help": _FLAGS[short]}
    return {**own, "dest": dest(short), "help": f"or just {short}: {own['help']}"}


def setting(config: pytest.Config, name: str) -> Any:
    """The value of an ini option, unless the command line overrides it or it is the project's."""
    given = config.getoption(name, None)
    if not isinstance(given, str):
        return _from_ini(config, name)
    if INI[name].type == "bool":
        return given == "true"
    if INI[name].type == "args":
        return given.split()
    return given


def _from_ini(config: pytest.Config, name: str) -> Any:
    if name in config.stash.get(TAKEN_INI, []):
        return INI[name].default
    return config.getini(name)


def flag(config: pytest.Config, name: str) -> bool:
    if config.getoption(dest(name)):
        return True
    if name in _ALSO_IN_INI:
        return bool(_from_ini(config, dest(name)))
    return False


def ranks(config: pytest.Config, given: str | None) -> int | None:
    """The number of ranks for every test. `given` is the option, which overrides the ini file."""
    if given:
        label = "--ranks="
        text = str(given).strip()
    else:
        label = "cudarepro_ranks = "
        text = str(_ini_ranks(config)).strip()
    if not text:
        return None
    return _count(label, text, MAX_RANKS)


def sanitizers(config: pytest.Config) -> tools.Tools | None:
    given = config.getoption(dest("--sanitize"))
    if not given:
        return None
    try:
        return tools.read(given)
    except BadInput as expected:
        raise pytest.UsageError(f"--sanitize={','.join(given)}: expected {expected}") from None


def repeats(config: pytest.Config) -> int | None:
    text = config.getoption("cudarepro_repro_repeat")
    if text is None:
        return None
    return _count("--repro-repeat=", text, MAX_REPEATS)


def _count(label: str, text: str, most: int) -> int:
    number = whole_number(text)
    if number is None or not 1 <= number <= most:
        raise pytest.UsageError(f"{label}{text}: expected a whole number from 1 to {most:,}")
    return number


def _ini_ranks(config: pytest.Config) -> object:
    try:
        return _from_ini(config, "cudarepro_ranks")
    except TypeError:
        raise pytest.UsageError('cudarepro_ranks: expected a number in quotes, as in "2"') from None


def seconds(config: pytest.Config, name: str) -> float:
    try:
        value = float(setting(config, name))
    except (TypeError, ValueError) as error:
        raise pytest.UsageError(
            f"{name}: expected a positive number of seconds ({error})"
        ) from None
    if not 0 < value < float("inf"):
        raise pytest.UsageError(f"{name} = {value:g}: expected a positive number of seconds")
    return value


def choice(config: pytest.Config, name: str) -> str:
    value = str(setting(config, name))
    choices, _ = _CHOICES[name]
    if value.lower() not in choices:
        raise pytest.UsageError(f"{name} = {value}: expected {', '.join(choices)}")
    return value.lower()


def check(config: pytest.Config) -> None:
    """Raise a usage error now for any setting that is wrong."""
    repeats(config)
    sanitizers(config)
    for name in _SECONDS:
        seconds(config, name)
    for name in ("cudarepro_fast_path", *map(dest, _ALSO_IN_INI)):
        try:
            setting(config, name)
        except (TypeError, ValueError, pytest.UsageError):
            raise pytest.UsageError(f"{name}: expected true or false") from None
    if ranks(config, config.getoption("cudarepro_ranks")) is None:
        for option in ("--ranks-backend", "--ranks-reuse"):
            if config.getoption(dest(option)):
                raise pytest.UsageError(f"{option} needs --ranks=N, or --cudarepro-ranks=N")
    elif flag(config, "--cuda-isolate-reuse"):
        raise pytest.UsageError("--cuda-isolate-reuse cannot act with --ranks; use --ranks-reuse")
    for name in _CHOICES:
        choice(config, name)
