"""Rendering HTML pages from Jinja2 templates, in which text can only be text."""

from __future__ import annotations

from pathlib import Path

from pytest_cudarepro._util.own_files import OwnFile, start_of
from pytest_cudarepro._util.text import printable

# The policy lets a page run no script and load nothing.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
# Our pages are known by this start. If it changed, the pages that users have could not be replaced.
_PAGE_START = (
    '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
    f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
)


def render_page(package: str, template_name: str, /, **values: object) -> str:
    """Render a template of `<package>/templates/`, where `package` is a dotted name.

    The template extends `base.html`, and fills its blocks `title`, `style` and `body`. Every value
    that it shows is escaped, and loses its control characters.
    """
    import jinja2  # Most commands make no page.

    loaders = [jinja2.PackageLoader(package), jinja2.PackageLoader("pytest_cudarepro._util")]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        finalize=_without_control_characters,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template(template_name).render(values, page_start=_PAGE_START)


def _without_control_characters(value: object) -> object:
    # A macro returns markup, which would be escaped again if it became a plain string.
    is_markup = hasattr(value, "__html__")
    if isinstance(value, str) and not is_markup:
        return printable(value)
    return value


def _is_our_page(path: Path) -> bool:
    return start_of(path).startswith(_PAGE_START)


PAGE = OwnFile("a page that cudarepro wrote", _is_our_page)
