"""Filling in the files of `templates/`.

A template puts text from outside through one of three filters: `as_code`, `docstring` or
`comment`. All else that it is given is code that we have written.
"""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import jinja2

from pytest_cudarepro._util.text import printable
from pytest_cudarepro._writing.values import as_code

_TEMPLATES = Path(__file__).with_name("templates")


@dataclass(frozen=True)
class Code:
    """Some statements for a generated file, and the import statements that they need."""

    text: str
    imports: frozenset[str] = frozenset()


def render_file(template: str, **values: object) -> str:
    """The text of a whole file."""
    return _environment().get_template(template).render(values)


def render_part(template: str, **values: object) -> Code:
    """A part of a file. Its template declares each import with `{% do needs("import os") %}`."""
    imports: set[str] = set()
    text = render_file(template, needs=imports.add, **values)
    return Code(text.strip(), frozenset(imports))


def copy_part(name: str) -> Code:
    """A part of a file whose template is plain Python: all that follows its imports."""
    source = (_TEMPLATES / name).read_text(encoding="utf-8")
    imports = set()
    last_import_line = 0
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            imports.add(ast.unparse(node))
            last_import_line = node.end_lineno or node.lineno
    text = "\n".join(source.split("\n")[last_import_line:])
    return Code(text.strip(), frozenset(imports))


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        undefined=jinja2.StrictUndefined,
        extensions=["jinja2.ext.do"],
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(as_code=as_code, docstring=_docstring, comment=_comment)
    return environment


def _docstring(text: str) -> str:
    """A docstring of several lines, which nothing in the text can end."""
    escaped = printable(text).replace("\\", "\\\\")
    escaped = re.sub(r'"{3,}', lambda quotes: quotes[0].replace('"', '\\"'), escaped)
    return f'"""{escaped}\n"""'


def _comment(text: str) -> str:
    return "\n".join(f"# {line}" for line in printable(text).splitlines())
