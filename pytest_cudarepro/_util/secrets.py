"""Finding secrets in text: those that variables are known to hold, and words shaped like one."""

from __future__ import annotations

import base64
import re
from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple
from urllib.parse import quote, unquote

HIDDEN = "<hidden>"

_CREDENTIAL = re.compile(
    r"TOKEN(?!IZ)|SECRET|(?<!BY)PASS(?!E[DS]|ING|THROUGH)|PWD|AUTH(?!OR(?!IZ))|CRED|LOGIN|COOKIE"
    r"|KEY(?![A-Z]{2})|PRIVATE|BEARER|(?<![A-Z])(?:PIN|PW|OTP|PAT|DSN)(?![A-Z])",
    re.IGNORECASE,
)
_SEPARATORS = r"""\s:;,=@/&?#|"'\\()\[\]{}<>"""
_PART = re.compile(f"[^{_SEPARATORS}]+")
# `"name": "value"`, `name=value` and `--name value`. It only looks ahead, as settings can nest.
_SETTING = re.compile(
    r"""(?<![\w-])(?=(?P<name>[\w-]{1,80})(?P<link>\\?["']? ?[:=] ?| )"""
    r"""(?:\\?"(?P<double>[^"]*)"|'(?P<single>[^']*)'|(?P<bare>[^\s,;&"'{}\[]+)))"""
)
_PASSWORD_IN_ADDRESS = re.compile(r"://[^/:\s]*:(?P<secret>[^/\s]+)@")
_SHAPES = (
    _PASSWORD_IN_ADDRESS,
    re.compile(r"\b(?:Bearer|Basic) (?![A-Za-z][a-z]{0,15}\b)(?P<secret>[\w.~+/=-]{8,})"),
    re.compile(
        r"(?i)(?:password|passwd|secret|api_?key|token)=['\"]?(?![\d.]+\b)(?P<secret>[^\s&'\"<]{6,})"
    ),
    # The prefixes that services give their tokens. Names such as hf_DistilBert have one too.
    re.compile(
        r"(?<![A-Za-z0-9])(?P<secret>(?:hf_|gh[pousr]_|github_pat_|glpat-|sk[-_]|xox[a-z]-|nvapi-)"
        r"(?:[a-z]{2,5}\d{0,2}[-_]){0,2}"
        r"(?:[A-Za-z0-9]{16}|(?=[a-z0-9]{0,16}[A-Z])(?=[A-Za-z]{0,16}\d)[A-Za-z0-9]{8})[\w-]*"
        r"|(?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w.-]{8,})"
    ),
    # A long run of random characters: hexadecimal, or of both cases with digits throughout.
    re.compile(
        r"(?<![A-Za-z0-9])(?P<secret>(?=\d{0,40}[a-f])[0-9a-f]{32,}"
        r"|(?=(?:[A-Za-z]{0,20}\d{1,9}(?!\d)){3})(?=[a-z0-9]{0,40}[A-Z])[A-Za-z0-9]{24,})"
    ),
)
_SAYS_NOTHING = re.compile(r"true|false|none|null|on|off|yes|no|\d{0,3}", re.IGNORECASE)
# Shorter text turns up by chance: as a word, within other words, and within a secret.
_SHORTEST_WORD = 4
SHORTEST_ANYWHERE = 6
_SHORTEST_SLICE = 8


class SecretSpan(NamedTuple):
    """Where a secret is in a text."""

    start: int
    end: int
    variable: str | None
    """The variable that holds it, or None if only its shape tells."""


class Secrets:
    """The secrets that some variables hold, in the forms that code tends to give them."""

    def __init__(self, variable_of: Mapping[str, str], harmless: Container[str] = ()) -> None:
        """`variable_of` maps each secret to its variable.

        A `harmless` word may contain a secret, or be contained in one, by chance.
        """
        self._harmless = harmless
        self._variable_of: dict[str, str] = {}
        self._single_words: dict[str, str] = {}
        for secret, variable in variable_of.items():
            if not _SAYS_NOTHING.fullmatch(secret):
                for form in _forms(secret):
                    self._variable_of[form.lower()] = variable
            # A slice of a longer value, such as an address, is most often an ordinary word.
            if _PART.fullmatch(secret):
                self._single_words[secret.lower()] = variable

    def first_in(self, text: str) -> SecretSpan | None:
        """The first secret in a text. One that a variable holds comes before any other."""
        return next(self._all_in(text), None)

    def hide(self, text: str) -> str:
        return _replaced(text, self._all_in(text))

    def hide_known(self, text: str) -> str:
        """Hide only what variables hold, for text in which a hash or an id must stay."""
        return _replaced(text, self._known_in(text))

    def _all_in(self, text: str) -> Iterator[SecretSpan]:
        yield from self._known_in(text)
        for shape in _SHAPES:
            for found in shape.finditer(text):
                yield SecretSpan(*found.span("secret"), None)

    def _known_in(self, text: str) -> Iterator[SecretSpan]:
        lowered = text.lower()
        if lowered in self._variable_of:
            yield SecretSpan(0, len(text), self._variable_of[lowered])
        for secret, variable in self._variable_of.items():
            if len(secret) < _SHORTEST_WORD or secret not in lowered:
                continue
            pattern = re.escape(secret)
            if len(secret) < SHORTEST_ANYWHERE:
                pattern = rf"(?<![^\W_]){pattern}(?![^\W_])"
            for found in re.finditer(pattern, text, re.IGNORECASE):
                if not self._is_within_a_harmless_word(found):
                    yield SecretSpan(*found.span(), variable)
        yield from self._slices_in(text)

    def _is_within_a_harmless_word(self, found: re.Match[str]) -> bool:
        # The password `test` says nothing about the name `test_step`.
        for word in re.finditer(r"\w+", found.string):
            contains_it = word.start() <= found.start() and found.end() <= word.end()
            if contains_it and word[0] != found[0] and word[0] in self._harmless:
                return True
        return False

    def _slices_in(self, text: str) -> Iterator[SecretSpan]:
        """The words that are part of a secret, such as a token without its prefix."""
        for word in re.finditer(rf"[^\W_]{{{_SHORTEST_SLICE},}}", text):
            if word[0] in self._harmless:
                continue
            for secret, variable in self._single_words.items():
                if word[0].lower() in secret:
                    yield SecretSpan(*word.span(), variable)


def names_a_credential(name: str) -> bool:
    """Whether what has this name gives access, unlike a host's or a user's name."""
    return bool(_CREDENTIAL.search(name))


def parts_of(value: str) -> list[str]:
    """What code may take out of a value by splitting or parsing it."""
    parts = _PART.findall(value)
    for setting in _SETTING.finditer(value):
        parts += setting.group("double", "single")
    # A password may itself hold separators.
    parts.append(value.partition(":")[2])
    return [part for part in parts if part]


def credentials_within(value: str) -> Iterator[str]:
    """The parts that show themselves to be secret, whatever the variable is called."""
    for setting in _SETTING.finditer(value):
        is_prose = setting["link"] == " " and not setting["name"].startswith("-")
        secret = setting["double"] or setting["single"] or setting["bare"]
        if secret and not is_prose and is_a_credential(setting["name"], secret):
            yield secret
    for shape in _SHAPES:
        for found in shape.finditer(value):
            yield found["secret"]


def is_a_credential(name: str, value: str) -> bool:
    counts_tokens = "TOKENS" in name.upper() and value.isdecimal()
    return names_a_credential(name) and not counts_tokens


def _forms(secret: str) -> set[str]:
    """A secret as it is, in an address, in an HTTP header, and escaped as in a `repr` or an id."""
    if len(secret) < SHORTEST_ANYWHERE:
        return {secret}
    raw = secret.encode(errors="replace")
    return {
        secret,
        quote(raw, safe=""),
        unquote(secret),
        base64.b64encode(raw).decode().rstrip("="),
        secret.encode("unicode_escape").decode(),
        repr(secret)[1:-1],
    }


def _replaced(text: str, secrets: Iterator[SecretSpan]) -> str:
    pieces = []
    position = 0
    for found in sorted(secrets, key=lambda found: (found.start, -found.end)):
        if found.start >= position:
            label = HIDDEN
            if found.variable:
                label = f"<{found.variable}>"
            pieces += [text[position : found.start], label]
        position = max(position, found.end)
    return "".join([*pieces, text[position:]])
