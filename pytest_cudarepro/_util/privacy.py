"""Keeping host names, user names, paths and secrets out of what users publish."""

from __future__ import annotations

import getpass
import os
import re
import socket
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from pytest_cudarepro._util import secrets
from pytest_cudarepro._util.secrets import Secrets

_ABSOLUTE_PATH = re.compile(r"(?<![\w./>~])(?:/[\w.@+~-]+)+/?")
_SECRET_NAME = re.compile(
    r"KEY|TOKEN(?!IZ)|SECRET|(?<!BY)PASS|PWD|AUTH|CRED|LOGIN|COOKIE|SESSION|PRIVATE|ACCOUNT"
    r"|LICEN[CS]E|HOST(?!_ENABLE|_REGISTER)|ADDR|URL|COMM_ID"
    r"|(?<![A-Z])(?:PIN|PW|OTP|PAT|USER)(?![A-Z])",
    re.IGNORECASE,
)
_NUMBER = r"[+-]?[0-9]{1,20}(?:\.[0-9]{1,20})?(?:e[+-]?[0-9]{1,2})?"
_LOOPBACK = re.compile(
    r"(?:(?:https?|tcp|ray)://)?(?:localhost|127(?:\.[0-9]{1,3}){3}|::1|\[::1\])(?::[0-9]{1,5})?/?"
)
_COUNTS_TOKENS = re.compile("TOKENS", re.IGNORECASE)
_SWITCH = "true|false|on|off|yes|no"
_INTERFACE = r"(?:lo|eth|en[ops]?|em|ib[ps]?|bond|hsn|docker|veth|virbr)(?:[0-9][0-9dfnps]{0,12})?"
_ALLOCATOR = (
    r"backend|native|cudaMallocAsync|expandable_segments|garbage_collection_threshold"
    r"|max_(?:split_size|non_split_rounding)_mb|roundup_power2_divisions|release_lock_on_cudamalloc"
    r"|pinned_(?:use_cuda_host_register|num_register_threads|use_background_threads)"
)
_COLLECTIVE = "allreduce|allgather|reducescatter|broadcast|reduce"
_DISTANCE = "loc|nvl|nvb|pix|pxb|phb|sys"
_VERSION = r"[0-9]{1,4}(?:\.[0-9]{1,4}){0,2}"
# The words that each known setting is made of, besides numbers and on/off words.
_WORDS_OF_SETTING = {
    "CUBLAS_WORKSPACE_CONFIG": "",
    "CUDA_DEVICE_ORDER": "pci_bus_id|fastest_first",
    "CUDA_LOG_FILE": "stdout|stderr",
    "CUDA_MODULE_LOADING": "lazy|eager|default",
    "CUDA_VERSION": _VERSION,
    "CUDA_VISIBLE_DEVICES": r"(?:GPU|MIG)-[0-9a-f-]{1,36}",
    "GLOO_SOCKET_IFNAME": _INTERFACE,
    "NCCL_ALGO": f"ring|tree|collnet(?:direct|chain)?|nvls(?:tree)?|pat|{_COLLECTIVE}",
    "NCCL_DEBUG": "none|version|warn|info|abort|trace",
    "NCCL_DEBUG_SUBSYS": "all|init|coll|p2p|shm|net|graph|tuning|env|alloc|call|proxy|nvls"
    "|bootstrap|reg|profile|ras",
    "NCCL_IB_HCA": "mlx[45]?(?:_bond)?(?:_[0-9]{0,2})?",
    "NCCL_LAUNCH_MODE": "parallel|group",
    "NCCL_NET": "ib|socket",
    "NCCL_NET_GDR_LEVEL": _DISTANCE,
    "NCCL_NET_PLUGIN": "none",
    "NCCL_P2P_LEVEL": _DISTANCE,
    "NCCL_PROTO": f"ll|ll128|simple|{_COLLECTIVE}",
    "NCCL_SOCKET_FAMILY": "af_inet6?",
    "NCCL_SOCKET_IFNAME": _INTERFACE,
    "NCCL_VERSION": f"{_VERSION}(?:-[0-9])?",
    "PYTORCH_ALLOC_CONF": _ALLOCATOR,
    "PYTORCH_CUDA_ALLOC_CONF": _ALLOCATOR,
    "PYTORCH_VERSION": _VERSION,
    "TORCH_CPP_LOG_LEVEL": "info|warning|error|fatal",
    "TORCH_CUDA_ARCH_LIST": r"[0-9]{1,2}\.[0-9][af]?(?:\+PTX)?",
    "TORCH_DISTRIBUTED_DEBUG": "info|detail",
}
HIDDEN = secrets.HIDDEN
_OPTION = re.compile(r"-[A-Za-z]|--(?:[A-Za-z][\w.-]{0,60})?")
_ASSIGNMENT = re.compile(r"((?:--|\+{0,2})[A-Za-z_][\w.-]{0,60})=([^=].*)", re.DOTALL)
_MODULE = re.compile(r"[A-Za-z_][\w.]*")
_PARAMETER_IN_ADDRESS = re.compile(r"(?<=[?&#])(?P<name>[\w.-]+)=[^&#\s]*")
_COMMON_WORD = re.compile(
    r"python3?|pytest|bash|sh|env|uv|torchrun|deepspeed|accelerate|ray|srun|mpirun|launch|run|job"
    r"|submit|start|serve|c10d|static|gloo|nccl|cpu|cuda|gpu|auto|bf16|fp16|fp32|b?float(?:16|32)"
)
"""Programs that start others, their subcommands, and the usual values of their options."""
_SCRIPTS = (".py", ".sh")
_MAX_VALUE = 400


def without_names(text: str) -> str:
    """`text` with placeholders for the home folder, the host's name and the user's."""
    host = socket.gethostname()
    names = {host: "<host>", host.partition(".")[0]: "<host>"}
    with suppress(KeyError, OSError, RuntimeError):  # A container's user may have no name.
        names = {str(Path.home()): "~", **names, getpass.getuser(): "<user>"}
    for name, placeholder in names.items():
        if len(name) > 1:
            text = re.sub(rf"(?<![\w<]){re.escape(name)}(?![\w>])", placeholder, text)
    return text


def without_paths(text: str) -> str:
    return without_names(_ABSOLUTE_PATH.sub("<path>", text))


def looks_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def is_shareable(name: str, value: str) -> bool:
    """The one rule for showing a variable's value: only what is known to be harmless."""
    if _is_secret_by_name(name, value) or len(value) > _MAX_VALUE:
        return False
    if _LOOPBACK.fullmatch(value):
        return True
    own_words = _WORDS_OF_SETTING.get(name)
    words = [value]
    pattern = f"{_NUMBER}|{_SWITCH}"
    if own_words is not None:
        words = re.split(r"[\s,;:^=\[\]>]+", value)
        pattern += f"|{own_words}"
    return all(re.fullmatch(pattern, word, re.IGNORECASE | re.ASCII) for word in words if word)


def _is_secret_by_name(name: str, value: str) -> bool:
    if _LOOPBACK.fullmatch(value):
        return secrets.names_a_credential(name)  # a password stays one, whatever it looks like
    if value.isdecimal():
        return looks_secret(_COUNTS_TOKENS.sub("", name))
    return looks_secret(name)


def shown(name: str, value: str) -> str | None:
    if is_shareable(name, value):
        return value
    return None


def credentials_in(environ: Mapping[str, str]) -> Secrets:
    """The secrets that give access to something. Names of hosts and users are not among them."""
    variable_of = {}
    for name, value in environ.items():
        for secret in _credentials(name, value):
            variable_of[secret] = name
    return Secrets(variable_of)


def secrets_in(environ: Mapping[str, str], code: Container[str] = ()) -> Secrets:
    """All that must not be copied out of text that could have been made from these variables.

    `code` has the words of the code that has made the text. A variable that it names may have been
    taken apart, whereas the value of another agrees with a word only by chance.
    """
    variable_of = {}
    for name, value in environ.items():
        for secret in [*_other_values(name, value, code), *_credentials(name, value)]:
            variable_of[secret] = name
    return Secrets(variable_of, code)


def _credentials(name: str, value: str) -> Iterator[str]:
    yield from secrets.credentials_within(value)
    if secrets.is_a_credential(name, value) and not _is_a_path(value):
        yield value
        yield from secrets.parts_of(value)


def _other_values(name: str, value: str, code: Container[str]) -> list[str]:
    if is_shareable(name, value) or _is_a_path(value):
        return []
    texts = []
    if name in code:
        texts = [value, *secrets.parts_of(value)]
    elif looks_secret(name) and len(value) >= secrets.SHORTEST_ANYWHERE:
        texts = [value]
    return [text for text in texts if text not in code and not re.fullmatch(_NUMBER, text)]


def _is_a_path(value: str) -> bool:
    if not value.startswith("/"):
        return False
    # A key in base64 may begin with a slash too, but not with a folder that exists.
    top_folder = re.split("[/:]", value)[1]
    return os.path.isdir(f"/{top_folder}")


def without_secrets(text: str, environ: Mapping[str, str]) -> str:
    return secrets_in(environ).hide(text)


def shown_command(command: Sequence[str]) -> list[str]:
    """A command line with its programs, files and options' names, and only harmless values."""
    if not command:
        return []
    words = [_shown_program(command[0])]
    for before, word in pairwise(command):
        words.append(_shown_argument(word, _option_named_by(before)))
    return words


def _option_named_by(word: str) -> str:
    """The option whose value the next word may be, or an empty string."""
    if word.startswith("-") and "=" not in word:
        return word
    return ""


def _shown_program(word: str) -> str:
    if _ASSIGNMENT.fullmatch(word):
        return _shown_argument(word, "")
    path = Path(word)
    if not path.is_absolute():
        return word
    shown_path = _shown_path(word)
    if shown_path == HIDDEN or path.parent.name == "bin":
        return path.name
    if shown_path.startswith(HIDDEN):
        return shown_path
    return f"./{shown_path}"


def _shown_argument(word: str, option: str) -> str:
    if _is_secret_by_name(option, word):
        return HIDDEN
    if assignment := _ASSIGNMENT.fullmatch(word):
        name, value = assignment.groups()
        return f"{name}={_shown_value(name, value)}"
    if _OPTION.fullmatch(word) or (option == "-m" and _MODULE.fullmatch(word)):
        return word
    return _shown_value(option, word)


def _shown_value(name: str, value: str) -> str:
    if _is_secret_by_name(name, value):
        return HIDDEN
    if is_shareable(name, value) or _COMMON_WORD.fullmatch(value):
        return value
    return _shown_path(value)


def _shown_path(word: str) -> str:
    """A path that exists, from the current folder. Of a script elsewhere only the name is shown."""
    if not os.path.exists(word) or Secrets({}).first_in(word):
        return HIDDEN
    path = Path(word)
    if not path.is_absolute():
        return word
    if path.is_relative_to(Path.cwd()):
        return str(path.relative_to(Path.cwd()))
    if word.endswith(_SCRIPTS):
        return f"{HIDDEN}/{path.name}"
    return HIDDEN


class TypedCommand(NamedTuple):
    """A command line that its user has asked to have written down."""

    words: list[str]
    """They are as they were typed, but for the values whose name or shape looks secret."""
    hidden: list[str]
    """Those values, which must not be copied from the job's errors either."""


def typed_command(command: Sequence[str], environ: Mapping[str, str]) -> TypedCommand:
    """`environ` is the user's, whose credentials a shell may have put into the command."""
    credentials = credentials_in(environ)
    typed = TypedCommand(words=[], hidden=[])
    for before, word in pairwise(["", *command]):
        name, value = _option_named_by(before), word
        if word.startswith("--"):  # so the option before it has no value
            name = ""
        assignment = _ASSIGNMENT.fullmatch(word)
        if assignment and not looks_secret(name):
            name, value = assignment.groups()
        is_named_secret = _is_secret_by_name(name, value) and not os.path.isfile(value)
        if is_named_secret or _holds_a_credential(value, credentials):
            typed.words.append(word.removesuffix(value) + HIDDEN)
            typed.hidden.append(value)
        else:
            typed.words.append(word)
    return typed


def _holds_a_credential(value: str, credentials: Secrets) -> bool:
    if credentials.first_in(value) or any(secrets.credentials_within(value)):
        return True
    return "://" in value and without_credentials(value) != value


def without_credentials(address: str) -> str:
    """An address without its user and password, and without the parameters that look secret."""
    address = re.sub(r"(?<=://)[^/\s]*@", "", address)
    address = _PARAMETER_IN_ADDRESS.sub(_without_secret_value, address)
    # A long id in the path is what tells one ticket from another, so only the query loses those.
    place, mark, query = address.partition("?")
    return place + mark + Secrets({}).hide(query)


def _without_secret_value(parameter: re.Match[str]) -> str:
    name = parameter["name"]
    is_a_signature = "sig" in name.lower()
    if looks_secret(name) or is_a_signature:
        return f"{name}="
    return parameter[0]
