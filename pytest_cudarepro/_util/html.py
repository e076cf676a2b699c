"""Building a page in which text can only be text."""

from __future__ import annotations

from html import escape
from pathlib import Path

from pytest_cudarepro._util.own_files import OwnFile, start_of
from pytest_cudarepro._util.text import printable

_STYLE = """
:root { color-scheme: light dark; }
body { font: 15px/1.4 system-ui, sans-serif; margin: 1.5rem; }
h1 { font-size: 1.3rem; overflow-wrap: anywhere; }
table { border-collapse: collapse; }
th, td { border: 1px solid #8886; padding: .3rem .5rem; text-align: left; vertical-align: top; }
small { display: block; opacity: .8; }
pre { white-space: pre-wrap; overflow-wrap: anywhere; }
"""
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_HEAD = (
    '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
    f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
)
"""Our pages are known by it, so after a change the pages that users have could not be replaced."""


class Markup(str):
    """Made by `element`. Any other string is escaped."""


def element(name: str, /, *children: str, **attributes: str) -> Markup:
    """`class_` gives the attribute `class`, and `data_kind` gives `data-kind`."""
    given = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(printable(value))}"'
        for key, value in attributes.items()
    )
    inner = "".join(each if type(each) is Markup else escape(printable(each)) for each in children)
    return Markup(f"<{name}{given}>{inner}</{name}>")


def document(title: str, style: str, *body: Markup) -> str:
    """It runs no script, and its policy lets it load nothing."""
    return (
        f"{_HEAD}{element('title', title)}<style>{_STYLE}{style}</style></head>\n"
        f"{element('body', *body)}</html>\n"
    )


def _is_our_page(path: Path) -> bool:
    return start_of(path).startswith(_HEAD)


PAGE = OwnFile("a page that cudarepro wrote", _is_our_page)
