"""Cutting one test, with all that it refers to, out of its module."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterator
from importlib.util import resolve_name
from pathlib import Path

from pytest_cudarepro._util.errors import BadInput

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_OF_A_RUNNER = re.compile(
    r"pytest\.|hypothesis\.|mark\.|(?:fixture|given|example|settings|seed)\(|fixture$"
)
"""The decorators that only pytest and Hypothesis understand."""
_TENSOR_SPEC = Path(__file__).parents[1] / "_execution" / "sweeps" / "tensor_spec.py"


class Extract:
    def __init__(
        self, source: str, roots: Collection[str], also: Collection[str], package: str = ""
    ) -> None:
        """`roots` are a test and its fixtures, such as `TestModel.test_step`.

        `also` has further names that the script uses, of the module or `TensorSpec`.
        """
        module = ast.parse(source)
        self.docstring = ast.get_docstring(module) or ""
        self.imports: list[str] = []
        self.definitions: list[str] = []
        self.names: set[str] = set()
        self._lines, self._package = source.split("\n"), package
        self._left_out: set[int] = set()
        """The lines of decorators that only pytest understands, and of other tests."""
        body = module.body[bool(self.docstring) :]
        self._marks = {
            name
            for node in body
            if isinstance(node, ast.Assign) and _is_for_a_runner(node.value)
            for name in _bound(node)
        }
        named = {each.attr for each in ast.walk(module) if isinstance(each, ast.Attribute)}
        self._strip(body, named | _methods_for(roots, module))
        tops = {root.partition(".")[0] for root in roots}
        if missing := tops - set().union(*map(_bound, body)):
            raise BadInput(f"{missing.pop()} is not defined at the top of its module")
        kept = _closure(body, {*tops, *also})
        used = set(also).union(*map(_used, kept))
        for node in kept:
            if isinstance(node, ast.Import | ast.ImportFrom):
                self._add_import(node, used)
            else:
                if any(isinstance(each, ast.ImportFrom) and each.level for each in ast.walk(node)):
                    raise BadInput("it has a relative import that is not at the top of its module")
                self.definitions.append(self._text(node))
            self.names |= _bound(node)
        if "TensorSpec" in used and not any(
            "class TensorSpec" in text for text in self.definitions
        ):
            spec = Extract(
                _TENSOR_SPEC.read_text(encoding="utf-8") + "def _(): TensorSpec", ["_"], ()
            )
            self.imports += spec.imports
            self.definitions.insert(0, spec.definitions[0])
        self.of_pytest = {
            each.attr
            for node in kept
            for each in ast.walk(node)
            if isinstance(each, ast.Attribute) and ast.unparse(each.value) == "pytest"
        }
        """The names of pytest's that the code uses."""
        for each in (each for node in kept for each in ast.walk(node)):
            if isinstance(each, ast.Call) and ast.unparse(each.func) == "pytest.raises":
                is_plain = len(each.args) == 1 and {k.arg for k in each.keywords} <= {"match"}
                self.of_pytest |= set() if is_plain else {"raises with more arguments"}

    def _strip(self, body: list[ast.stmt], wanted: set[str], *, in_class: bool = False) -> None:
        for node in list(body):
            is_other_test = (
                _is_test(node) and isinstance(node, _Function) and node.name not in wanted
            )
            if in_class and len(body) > 1 and (is_other_test or "pytestmark" in _bound(node)):
                self._left_out |= set(range(_first_line(node), (node.end_lineno or 0) + 1))
                body.remove(node)
            elif isinstance(node, _Function | ast.ClassDef):
                for each in list(node.decorator_list):
                    if _is_for_a_runner(each) or ast.unparse(each).partition("(")[0] in self._marks:
                        self._left_out |= set(range(each.lineno, (each.end_lineno or 0) + 1))
                        node.decorator_list.remove(each)
                if isinstance(node, ast.ClassDef):
                    self._strip(node.body, wanted, in_class=True)

    def _add_import(self, node: ast.Import | ast.ImportFrom, used: set[str]) -> None:
        future = isinstance(node, ast.ImportFrom) and node.module == "__future__"
        node.names = [
            alias
            for alias in node.names
            if (future or alias.name == "*" or _name_of(alias) in used)
            and alias.name != "TensorSpec"
        ]
        if isinstance(node, ast.ImportFrom) and node.level:
            node.module = resolve_name("." * node.level + (node.module or ""), self._package)
            node.level = 0
        if isinstance(node, ast.Import):
            self.imports += [f"import {ast.unparse(alias)}" for alias in node.names]
        elif node.names:
            self.imports.append(ast.unparse(node))

    def _text(self, node: ast.stmt) -> str:
        first = _first_line(node)
        while first > 1 and self._lines[first - 2].startswith("#") and not _is_test(node):
            first -= 1
        numbers = range(first, (node.end_lineno or 0) + 1)
        text = "\n".join(self._lines[each - 1] for each in numbers if each not in self._left_out)
        return text.rstrip()


def _methods_for(roots: Collection[str], module: ast.Module) -> set[str]:
    """A harness makes a method such as `test_step_size_2` from the `test_step` in the source."""
    defined = {node.name for node in ast.walk(module) if isinstance(node, _Function)}
    wanted = {root.rpartition(".")[2] for root in roots}
    generated = wanted - defined
    return wanted | {name for name in defined if any(each.startswith(name) for each in generated)}


def _is_for_a_runner(node: ast.expr) -> bool:
    return bool(_OF_A_RUNNER.match(ast.unparse(node)))


def _first_line(node: ast.stmt) -> int:
    return int(min(each.lineno for each in [node, *getattr(node, "decorator_list", [])]))


def _closure(body: list[ast.stmt], needed: set[str]) -> list[ast.stmt]:
    """What defines these names, each statement that is there for its effect, and all they use."""
    kept = set(filter(_has_effect, body))
    while True:
        needed = needed.union(*map(_used, kept))
        more = {node for node in body if _bound(node) & needed} - kept
        if not more:
            return [node for node in body if node in kept]
        kept |= more


def _is_test(node: ast.stmt) -> bool:
    return isinstance(node, _Function) and node.name.startswith("test")


def _has_effect(node: ast.stmt) -> bool:
    if isinstance(node, ast.ImportFrom):
        return node.module == "__future__" or node.names[0].name == "*"
    if isinstance(node, ast.If) and "__name__" in _used(node.test):
        return False
    if isinstance(node, ast.Assign | ast.AnnAssign):
        return not _bound(node)
    return not isinstance(node, _Function | ast.ClassDef | ast.Import)


def _bound(node: ast.stmt) -> set[str]:
    if isinstance(node, _Function | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.Import | ast.ImportFrom):
        return set(map(_name_of, node.names))
    return {name.id for name in _names(node) if isinstance(name.ctx, ast.Store)}


def _used(node: ast.AST) -> set[str]:
    loaded = {name.id for name in _names(node) if not isinstance(name.ctx, ast.Store)}
    # `SIZES += [2]` stores a name, but needs its earlier value too.
    changed = (each.target for each in ast.walk(node) if isinstance(each, ast.AugAssign))
    loaded |= {target.id for target in changed if isinstance(target, ast.Name)}
    if isinstance(node, _Function):  # a fixture's argument is not the fixture's function
        outside = [*node.decorator_list, *node.args.defaults, *filter(None, node.args.kw_defaults)]
        loaded -= {each.arg for each in [*node.args.args, *node.args.kwonlyargs]}
        return loaded.union(*map(_used, outside))
    return loaded


def _names(node: ast.AST) -> Iterator[ast.Name]:
    return (each for each in ast.walk(node) if isinstance(each, ast.Name))


def _name_of(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]
