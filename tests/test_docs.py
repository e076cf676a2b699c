"""The manual's examples run, its links lead somewhere, and its reference is complete."""

import json
import re
import shlex

import pytest
from harness import ROOT, torch_is

from pytest_cudarepro import _names, _options, strategies
from pytest_cudarepro._catalogue.verdicts import Verdict
from pytest_cudarepro._kinds import Kind

PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
MANUAL = "\n".join(PAGES.values())
NAMES = [path.name for path in PAGES]


def blocks(text):
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```$", text)


def examples():
    """Each Python block, with the lines of the text block that follows it, if one does."""
    for path, text in PAGES.items():
        found = [*blocks(text), ("", "")]
        for number, (language, code) in enumerate(found):
            if language == "python":
                shown = found[number + 1][1] if found[number + 1][0] == "text" else ""
                yield pytest.param(code, shown.splitlines(), id=f"{path.stem}-{number}")


@pytest.mark.skipif(not torch_is("==2.13.*"), reason="the manual shows torch 2.13")
@pytest.mark.parametrize(("code", "shown"), list(examples()))
def test_example(project, code, shown):
    run = project.write(code, "test_example.py", prelude="").run("--gpus=none")
    assert run.tests and (run.status == 0 or shown), run
    for line in shown:
        assert " ".join(line.split()) in " ".join(run.output.split()), run


def test_the_guide_from_log_to_script(project):
    guide = blocks(PAGES[ROOT / "docs/adding-a-repro.md"])
    name = "repros/pytorch/test_141335_rowwise_uneven.py"
    for language, text in guide:
        if language == "log":
            project.write(text, "report.log")
        elif language == "python":
            assert (project.folder / name).exists() and text == (ROOT / name).read_text()
            project.write(text, name, prelude="")
        elif language == "console":
            command, _, shown = text.partition("\n")
            result = project.cli(*shlex.split(command)[2:])
            assert result.returncode == 0 and result.stdout.startswith(shown), result
    assert "test_any_width(process_group=group, width=" in (project.folder / "repro.py").read_text()


@pytest.mark.parametrize("page", PAGES, ids=NAMES)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = (page.parent / target).resolve() if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", PAGES[path])
            assert anchor in [
                re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings
            ]


def test_every_option_in_a_command_exists(project):
    helps = [
        project.cli(name, "--help").stdout for name in ("doctor", "triage", "new", "list", "export")
    ]
    known = "".join([project.run("--help").output, *helps])
    commands = re.findall(
        r"(?m)\b(?:pytest|cudarepro) .*",
        "".join(text for kind, text in blocks(MANUAL) if kind == "sh"),
    )
    options = set(re.findall(r" (--[\w-]+)", " ".join(commands)))
    assert len(options) > 5 and [option for option in options if option not in known] == []


def keys_of(value):
    if isinstance(value, list):
        return set().union(*map(keys_of, value))
    if isinstance(value, dict):
        return set(value).union(
            *(keys_of(each) for key, each in value.items() if key != "verdicts")
        )
    return set()


def test_the_reference_is_complete(project):
    log = b"[rank0]: CUDA error: invalid argument\n[rank1]: Connection closed by peer"
    printed = [
        project.cli(name, "--json", stdin=log).stdout for name in ("doctor", "triage", "list")
    ]
    records = [path.read_text() for path in ROOT.glob("repros/records/*.json")]
    names = {
        *_names.MARKERS,
        *_names.FIXTURES,
        *_options._FLAGS,
        *_options._SECONDS,
        *strategies.__all__,
        *(each.value for each in [*Kind, *Verdict]),
        *keys_of([json.loads(text) for text in printed + records]),
    }
    assert [name for name in names if not re.search(f"`{name}[`(=]", MANUAL)] == []


def test_ci_runs_the_readmes_command():
    assert (ROOT / ".ci/run").read_text().splitlines()[-1] in PAGES[ROOT / "README.md"]
