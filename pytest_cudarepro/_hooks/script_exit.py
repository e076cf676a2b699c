"""A script that a test runs through `runpy`, and that ends in `sys.exit`, as many do."""

from __future__ import annotations

import ast
import linecache
from types import CodeType, TracebackType

_RUNNERS = ("run_path", "run_module")
_ADVICE = (
    "The script's sys.exit() has ended the test. That passes only if the status is 0 and the call"
    " of runpy is the last statement of a plain test function. To check more after a script, run"
    " it with the `job` fixture, as in job.run([sys.executable, 'script.py'])."
)


def completes_the_test(stop: SystemExit, test: object) -> bool:
    """Whether a script has ended well, and its exit has skipped nothing of the function `test`.

    Under a decorator that wraps it, `test` is the wrapper, which may have had more to check.
    """
    is_success = stop.code is None or (isinstance(stop.code, int) and stop.code == 0)
    if not is_success:
        return False
    entry = stop.__traceback__
    while entry and entry.tb_frame.f_code is not getattr(test, "__code__", None):
        entry = entry.tb_next
    if entry is None or entry.tb_next is None or not _is_in_runpy(entry.tb_next):
        return False
    return _is_the_closing_run(entry.tb_frame.f_code, entry.tb_lineno)


def advise(stop: SystemExit) -> None:
    """Say under the traceback what to do about an exit that has come out of a script."""
    entry = stop.__traceback__
    while entry and not _is_in_runpy(entry):
        entry = entry.tb_next
    if entry:
        vars(stop).setdefault("__notes__", []).append(_ADVICE)  # Python 3.10 has no add_note


def _is_in_runpy(entry: TracebackType) -> bool:
    return entry.tb_frame.f_globals.get("__name__") == "runpy"


def _is_the_closing_run(code: CodeType, line: int) -> bool:
    """Whether this line is in the function's last statement, which is just one call of runpy.

    A call within `with`, `try` or a loop does not count, as those may have had more to do.
    """
    function = _definition_of(code, line)
    if function is None:
        return False
    last = function.body[-1]
    if [statement for statement in function.body if _spans(statement, line)] != [last]:
        return False
    if not isinstance(last, ast.Expr):
        return False
    return [node for node in ast.walk(last) if _runs_a_script(node)] == [last.value]


def _definition_of(code: CodeType, line: int) -> ast.FunctionDef | None:
    try:
        module = ast.parse("".join(linecache.getlines(code.co_filename)))
    except SyntaxError:  # the file has been edited since its import
        return None
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name and _spans(node, line):
            return node
    return None


def _spans(statement: ast.stmt, line: int) -> bool:
    assert statement.end_lineno is not None
    return statement.lineno <= line <= statement.end_lineno


def _runs_a_script(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in _RUNNERS
