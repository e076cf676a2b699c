"""Cutting one test, with all that it refers to, out of its module."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from importlib.util import resolve_name

from pytest_cudarepro._export import statements
from pytest_cudarepro._export.statements import Function, Import, bound_names, used_names
from pytest_cudarepro._util.errors import BadInput

_OF_A_RUNNER = re.compile(
    r"pytest\.|hypothesis\.|mark\.|(?:fixture|given|example|settings|seed)\(|fixture$"
)
"""The decorators that only pytest and Hypothesis understand."""
_TENSOR_SPEC = "TensorSpec"


@dataclass(frozen=True, kw_only=True)
class Extract:
    """The part of the user's code that one test needs, without pytest's decorators."""

    docstring: str
    imports: tuple[str, ...]
    """The import statements of its top level, without the names that it does not use."""
    definitions: tuple[str, ...]
    """All other statements, as they were written."""
    names: frozenset[str]
    """The names that its imports and definitions bind."""
    inner_packages: tuple[str, ...]
    """The packages that are imported inside its definitions."""
    of_pytest: frozenset[str]
    """The names of pytest's that it uses."""
    needs_tensor_spec: bool
    """Whether it uses our `TensorSpec`, which a script cannot import."""

    def clashes_with(self, other: Extract) -> frozenset[str]:
        """The names that both bind, and that may mean different things in each."""
        common_imports = set(self.imports) & set(other.imports)
        imported_alike = set(re.findall(r"\w+", " ".join(common_imports)))
        return (self.names & other.names) - imported_alike - {"torch", "pytest"}

    def after(self, other: Extract) -> Extract:
        """One extract of both, in which the other's definitions come first."""
        return Extract(
            docstring=self.docstring,
            imports=self.imports + other.imports,
            definitions=other.definitions + self.definitions,
            names=self.names | other.names,
            inner_packages=other.inner_packages + self.inner_packages,
            of_pytest=self.of_pytest | other.of_pytest,
            needs_tensor_spec=self.needs_tensor_spec or other.needs_tensor_spec,
        )


def extract_from(
    source: str, roots: Collection[str], *, also: Collection[str] = (), package: str = ""
) -> Extract:
    """What `roots` need of a module. They are a test and its fixtures, such as `TestModel.test_a`.

    `also` has further names that the script uses, and `package` is for relative imports.
    """
    module = ast.parse(source)
    docstring = ast.get_docstring(module) or ""
    body = list(module.body)
    if docstring:
        del body[0]
    text = _ModuleText(source, body, wanted_tests=_wanted_tests(roots, module))

    tops = {root.partition(".")[0] for root in roots}
    if missing := tops.difference(*map(bound_names, body)):
        raise BadInput(f"{min(missing)} is not defined at the top of its module")
    kept = statements.needed_for([*tops, *also], body)
    used = set(also).union(*map(used_names, kept))

    imports: list[str] = []
    definitions = []
    inner_packages: list[str] = []
    for node in kept:
        if isinstance(node, Import):
            _drop_unused_names(node, used)
            imports += _import_statements(node, package)
        else:
            inner_packages += _packages_imported_in(node)
            definitions.append(text.of(node))
    names = frozenset[str]().union(*map(bound_names, kept))
    return Extract(
        docstring=docstring,
        imports=tuple(imports),
        definitions=tuple(definitions),
        names=names,
        inner_packages=tuple(inner_packages),
        of_pytest=_names_of_pytest(kept),
        needs_tensor_spec=_TENSOR_SPEC in used and not _defines_class(kept, _TENSOR_SPEC),
    )


class _ModuleText:
    """The source of a module, without what only a test runner understands.

    That is its decorators, and the other tests of a class. They are also taken out of the tree,
    so that the names which only they use are not taken along.
    """

    def __init__(self, source: str, body: Sequence[ast.stmt], *, wanted_tests: set[str]) -> None:
        self._lines = source.split("\n")
        self._wanted_tests = wanted_tests
        self._left_out: set[int] = set()
        self._named_marks: set[str] = set()
        """Such as the `slow` of `slow = pytest.mark.slow`."""
        for node in body:
            if isinstance(node, ast.Assign) and _is_for_a_runner(node.value):
                self._named_marks |= bound_names(node)
        for node in body:
            self._strip(node)

    def of(self, node: ast.stmt) -> str:
        """The statement as it was written. Unless it is a test, the comments above it come too."""
        first = _first_line(node)
        if not _is_test(node):
            while first > 1 and self._line(first - 1).startswith("#"):
                first -= 1
        numbers = range(first, _last_line(node) + 1)
        lines = [self._line(number) for number in numbers if number not in self._left_out]
        return "\n".join(lines).rstrip()

    def _line(self, number: int) -> str:
        return self._lines[number - 1]

    def _strip(self, node: ast.stmt) -> None:
        if not isinstance(node, Function | ast.ClassDef):
            return
        for decorator in list(node.decorator_list):
            name = ast.unparse(decorator).partition("(")[0]
            if _is_for_a_runner(decorator) or name in self._named_marks:
                self._leave_out(decorator)
                node.decorator_list.remove(decorator)
        if not isinstance(node, ast.ClassDef):
            return
        for member in list(node.body):
            is_the_only_member = len(node.body) == 1  # a class cannot be empty
            if self._is_unwanted(member) and not is_the_only_member:
                self._leave_out(member)
                node.body.remove(member)
            else:
                self._strip(member)

    def _is_unwanted(self, member: ast.stmt) -> bool:
        names = bound_names(member)
        if _is_test(member):
            return not names & self._wanted_tests
        return "pytestmark" in names

    def _leave_out(self, node: ast.stmt | ast.expr) -> None:
        self._left_out.update(range(_first_line(node), _last_line(node) + 1))


def _wanted_tests(roots: Collection[str], module: ast.Module) -> set[str]:
    """The names of the methods that must stay in their classes, even if they are tests."""
    defined = set()
    attributes = set()
    for node in ast.walk(module):
        if isinstance(node, Function):
            defined.add(node.name)
        elif isinstance(node, ast.Attribute):  # one test may call another
            attributes.add(node.attr)
    wanted = {root.rpartition(".")[2] for root in roots}
    # A harness makes a method such as `test_step_size_2` from the `test_step` in the source.
    for generated in wanted - defined:
        wanted.update(name for name in defined if generated.startswith(name))
    return wanted | attributes


def _drop_unused_names(node: Import, used: set[str]) -> None:
    is_future = isinstance(node, ast.ImportFrom) and node.module == "__future__"
    aliases = []
    for alias in node.names:
        if alias.name == _TENSOR_SPEC:
            continue
        if is_future or alias.name == "*" or statements.name_of(alias) in used:
            aliases.append(alias)
    node.names = aliases


def _import_statements(node: Import, package: str) -> list[str]:
    """The import in absolute form, with one statement for each module."""
    if isinstance(node, ast.Import):
        return [f"import {ast.unparse(alias)}" for alias in node.names]
    if not node.names:
        return []
    module = resolve_name("." * node.level + (node.module or ""), package)
    return [f"from {module} import {', '.join(map(ast.unparse, node.names))}"]


def _packages_imported_in(definition: ast.stmt) -> list[str]:
    modules = []
    for node in ast.walk(definition):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            if node.level or node.module is None:
                raise BadInput("it has a relative import that is not at the top of its module")
            modules.append(node.module)
    return [module.partition(".")[0] for module in modules]


def _names_of_pytest(kept: Sequence[ast.stmt]) -> frozenset[str]:
    names = set()
    for statement in kept:
        for node in ast.walk(statement):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "pytest":
                names.add(node.attr)
            elif isinstance(node, ast.Call) and ast.unparse(node.func) == "pytest.raises":
                keywords = {keyword.arg for keyword in node.keywords}
                # The script's own `raises` takes only these.
                if len(node.args) != 1 or keywords - {"match"}:
                    names.add("raises with more arguments")
    return frozenset(names)


def _defines_class(kept: Sequence[ast.stmt], name: str) -> bool:
    for statement in kept:
        for node in ast.walk(statement):
            if isinstance(node, ast.ClassDef) and node.name == name:
                return True
    return False


def _is_for_a_runner(node: ast.expr) -> bool:
    return bool(_OF_A_RUNNER.match(ast.unparse(node)))


def _is_test(node: ast.stmt) -> bool:
    return isinstance(node, Function) and node.name.startswith("test")


def _first_line(node: ast.stmt | ast.expr) -> int:
    if isinstance(node, Function | ast.ClassDef) and node.decorator_list:
        return node.decorator_list[0].lineno
    return node.lineno


def _last_line(node: ast.stmt | ast.expr) -> int:
    assert node.end_lineno is not None  # the parser always sets it
    return node.end_lineno
