"""One test as a script that needs no pytest: only torch, and what the test itself imports."""

from __future__ import annotations

import ast
import inspect
import tokenize
from collections.abc import Mapping, Sequence
from pathlib import Path
from textwrap import fill

from pytest_cudarepro._execution.sweeps.tensor_spec import TensorSpec
from pytest_cudarepro._export import calling, imports, statements, versions
from pytest_cudarepro._export.exportable import Exportable
from pytest_cudarepro._export.extraction import Extract, extract_from
from pytest_cudarepro._export.literals import Literals
from pytest_cudarepro._export.runner import runner
from pytest_cudarepro._plan.plan import RankSpec
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.own_files import OwnFile, start_of
from pytest_cudarepro._util.privacy import without_credentials
from pytest_cudarepro._util.project_words import project_words
from pytest_cudarepro._util.secrets import Secrets
from pytest_cudarepro._writing.rendering import Code, copy_part, render_file

SIGNATURE = "Exported by pytest-cudarepro. It exits with 0 if the test passes, else with 1."
_IMPORTS_OF_TENSOR_SPEC = frozenset(
    [
        "from collections.abc import Sequence",
        "from dataclasses import dataclass",
        "from typing import Any",
        "import torch",
    ]
)


def _is_an_export(path: Path) -> bool:
    """Whether its docstring ends with the signature. A report, say, may only quote a script."""
    text = start_of(path)
    docstring = text.removeprefix('"""').partition('\n"""')[0]
    return text.startswith('"""') and '"""' not in docstring and docstring.endswith(SIGNATURE)


SCRIPT = OwnFile("an exported script", _is_an_export)


def script(test: Exportable, folder: Path) -> str:
    """The text of the test's script, which is to be saved in `folder`."""
    _check_processes(test.plan.rank_spec or RankSpec())
    source = _source_of(test.file)
    words = project_words([test.file])
    literals = Literals(test.module, _strings_in(source), words)
    if test.function not in words and literals.secrets.first_in(test.function):
        raise BadInput("its name was made from a value that may be a secret")
    cases = [literals.arguments(case) for case in test.cases]
    extract = _extract(test, also=_names_in(cases))

    test_imports = list(extract.imports)
    stand_ins = []
    if "import pytest" in test_imports and extract.of_pytest == {"raises"}:
        test_imports = [statement for statement in test_imports if statement != "import pytest"]
        stand_ins.append(copy_part("raises.py"))
    if extract.needs_tensor_spec:
        stand_ins.append(Code(inspect.getsource(TensorSpec).strip(), _IMPORTS_OF_TENSOR_SPEC))
    packages = [*map(imports.package_of, test_imports), *extract.inner_packages]
    libraries = versions.libraries(test.plan.libraries, packages)

    ending = []
    callee = test.function
    if test.owner or test.steps:
        callee = calling.NAME
        ending.append(calling.function(test.function, test.arguments, test.owner, test.steps))
    ending.append(
        runner(
            test,
            callee=callee,
            cases=cases,
            extract=extract,
            literals=literals,
            libraries=libraries,
        )
    )
    _check_names(extract, ending)

    parts = [*stand_ins, *map(Code, extract.definitions), *ending]
    all_imports = literals.imports.union(test_imports, *(part.imports for part in parts))
    return render_file(
        "script.py.jinja",
        docstring=_docstring(test, extract.docstring, libraries, literals.secrets),
        import_blocks=imports.blocks(all_imports, packages, folder),
        parts=[part.text for part in parts],
    )


def _check_processes(spec: RankSpec) -> None:
    """Refuse a test whose processes the launcher cannot start or judge."""
    if spec.sanitize:
        raise BadInput("it runs under compute-sanitizer")
    if spec.own_tools:
        raise BadInput(f"its verdict comes from the sanitizer {spec.own_tools.tools[0]}")
    if spec.may_die:
        raise BadInput("it uses may_die")
    if spec.hosts > 1:
        raise BadInput("it uses several hosts")


def _check_names(extract: Extract, own_parts: Sequence[Code]) -> None:
    """Refuse a test that would take a name from the script's own code, or lose one to it."""
    needed: set[str] = set()
    for part in own_parts:
        needed |= imports.plainly_imported(part.imports)
        for node in ast.parse(part.text).body:
            if not isinstance(node, ast.If):  # what `__main__` binds, no rank sees
                needed |= statements.bound_names(node)
    needed -= imports.plainly_imported(extract.imports)
    if clashes := extract.names & needed:
        raise BadInput(f"it defines {min(clashes)}, a name that the script needs")


def _source_of(file: Path) -> str:
    with tokenize.open(file) as opened:
        return opened.read()


def _strings_in(source: str) -> set[str]:
    strings = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            strings.add(node.value)
    return strings


def _names_in(cases: Sequence[Sequence[str]]) -> set[str]:
    """The names that the cases' arguments refer to. The script has its own `os`."""
    names: set[str] = set()
    for case in cases:
        names |= statements.used_names(ast.parse(f"_({', '.join(case)})"))
    return names - {"_", "os"}


def _extract(test: Exportable, *, also: set[str]) -> Extract:
    """The test and its fixtures, some of which may be a conftest's."""
    root = test.function
    if test.owner:
        root = f"{test.owner.name}.{test.function}"
    roots = {test.file: [root]}
    for step in test.steps:
        if isinstance(step, calling.Hooks):
            also = also.union(step.functions)
        else:
            roots.setdefault(step.file, []).append(step.function)

    package = str(test.module.get("__package__") or "")
    whole = extract_from(_source_of(test.file), roots.pop(test.file), also=also, package=package)
    for file, fixtures in roots.items():
        part = extract_from(_source_of(file), fixtures, package=package)
        if clashes := whole.clashes_with(part):
            raise BadInput(f"{file.name} and the test's module both define {min(clashes)}")
        whole = whole.after(part)
    return whole


def _docstring(test: Exportable, own: str, libraries: Mapping[str, str], secrets: Secrets) -> str:
    """The module's `own` docstring, the bug's address, and the versions on which it was seen."""
    paragraphs = [own]
    if bug := test.plan.bug:
        paragraphs.append(secrets.hide_known(without_credentials(bug.url)))
        if bug.hazard:
            paragraphs.append(f"WARNING: {secrets.hide(bug.hazard)}")
    if test.outcome:
        seen = f"The test {test.outcome} on {versions.in_words(libraries)}."
    else:
        seen = f"The test was not run. It was exported on {versions.in_words(libraries)}."
    paragraphs += [fill(seen, 100, break_on_hyphens=False), SIGNATURE]
    return "\n\n".join(filter(None, paragraphs))
