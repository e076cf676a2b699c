"""The manual's examples run, its links lead somewhere, and its reference is complete."""

import json
import re
import shlex
import shutil
import sys
from collections import Counter

import pytest
from agents import Agents, free_port
from captures import capture, made_up
from harness import ROOT, source, torch_is
from wheels import only_from, write_wheel

from pytest_cudarepro import strategies
from pytest_cudarepro._catalogue import loading
from pytest_cudarepro._diagnosis.verdicts import Verdict
from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._plan import names, options

PAGES = {
    path: path.read_text() for path in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
}
MANUAL = "\n".join(PAGES.values())
ENV_OF_SHARED_RUN = {"CUDA_VISIBLE_DEVICES": ""}
NAMES = [path.name for path in PAGES]


def blocks(text):
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```$", text)


def examples(*, with_options):
    """Each Python block, with the lines of the text block that follows it, if one does.

    A block that needs options begins with its command, as a comment.
    """
    for path, text in PAGES.items():
        found = [*blocks(text), ("", "")]
        for number, (language, code) in enumerate(found):
            if language == "python" and code.startswith("# pytest ") == with_options:
                shown = found[number + 1][1] if found[number + 1][0] == "text" else ""
                marks = [] if with_options else [source(code, "test_example.py", "")]
                marks += [pytest.mark.slow] * (with_options or path.stem == "adding-a-repro")
                yield pytest.param(code, shown, marks=marks, id=f"{path.stem}-{number}")


def assert_shows(run, shown):
    assert run.tests and (run.status == 0 or shown), run
    for line in shown.splitlines():
        assert " ".join(line.split()) in " ".join(run.output.split()), run


@pytest.mark.skipif(not torch_is("==2.13.*"), reason="the manual shows torch 2.13")
@pytest.mark.parametrize("code, shown", list(examples(with_options=False)))
def test_example(run, code, shown):
    assert_shows(run, shown)


@pytest.mark.parametrize("code, shown", list(examples(with_options=True)))
def test_example_with_options(project, code, shown):
    options = code.partition("\n")[0].split()[2:]
    assert_shows(project.write(code, "test_example.py", "").run(*options), shown)


@pytest.mark.slow
def test_the_example_for_two_hosts_under_the_rendezvous_for_slurm(project):
    code = dict(blocks(PAGES[ROOT / "docs/several-hosts.md"]))["python"]
    agents = Agents(project.write(code, "test_example.py", ""), rendezvous="c10d")
    for run in agents.run("-m", "gloo"):
        run.assert_all_passed(1)


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.skipif(not torch_is("==2.13.*"), reason="the manual shows torch 2.13")
def test_the_guide_from_a_hung_job_to_its_test(project):
    guide = blocks(PAGES[ROOT / "docs/capturing-a-job.md"])
    job, test = (text for language, text in guide if language == "py")
    project.write(job, "train.py", "")
    torchrun = f"{sys.executable} -m torch.distributed.run --master-addr=127.0.0.1 --master-port={free_port()}"
    for text in (text for language, text in guide if language == "console"):
        command, *shown = text.replace("torchrun", torchrun).splitlines()
        name, *args = shlex.split(command)[2:]
        result = capture(project, *args) if name == "capture" else project.cli(name, *args)
        assert set(shown) <= set((result.stdout + result.stderr).splitlines()), result
    assert test in (project.folder / "repros/local/test_all_reduce_hang.py").read_text()


WIDGETS = """
import os
def reduce(values):
    with open("runs", "a") as runs:
        is_due = runs.tell() % 2 == 1
        runs.write(".")
    return sum(values) - ({} and is_due and os.environ.get("WIDGETS_FUSED") == "1")
"""


@pytest.mark.slow
def test_the_guide_to_a_rate_a_variable_and_a_release(project):
    guide = blocks(PAGES[ROOT / "docs/hunting-a-bug.md"])
    project.write(dict(guide)["py"], "test_step.py", "").write(dict(guide)["sh"], "launch.sh")
    for version in ("1.0", "1.1", "1.2"):
        write_wheel(project.folder / "index", "widgets", version, WIDGETS.format(version == "1.2"))
    shutil.unpack_archive(next(project.folder.glob("index/*1.2*")), project.folder / "site", "zip")
    env = {
        **only_from(project.folder / "index"),
        "PYTHONPATH": f"{project.folder / 'site'}:{project.environ()['PYTHONPATH']}",
        "WIDGETS_FUSED": 1,
        "XDG_CACHE_HOME": project.folder / "cache",
    }
    for text in (text for language, text in guide if language == "console"):
        command, *shown = text.splitlines()
        _, program, *args = shlex.split(command)
        result = (project.run if program == "pytest" else project.cli)(*args, env=env)
        printed = result.output if program == "pytest" else result.stdout + result.stderr
        assert set(shown) <= set(printed.splitlines()), printed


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
        project.cli(name, "--help").stdout
        for name in ("doctor", "capture", "triage", "new", "bisect", "list", "export")
    ]
    known = "".join([project.run("--help").output, *helps])
    commands = re.findall(
        r"(?m)\b(?:pytest|cudarepro) .*",
        "".join(text for kind, text in blocks(MANUAL) if kind == "sh"),
    )
    own = " ".join(command.partition(" -- ")[0] for command in commands)
    options = set(re.findall(r" (--[\w-]+)", own))
    assert len(options) > 5 and [option for option in options if option not in known] == []


def keys_of(value):
    if isinstance(value, list):
        return set().union(*map(keys_of, value))
    if isinstance(value, dict):
        named_by_users = ("verdicts", "versions", "fixed_in", "introduced_in")
        return set(value).union(
            *(keys_of(each) for key, each in value.items() if key not in named_by_users)
        )
    return set()


def test_the_reference_is_complete(project):
    log = b"[rank0]: CUDA error: invalid argument\n[rank1]: Connection closed by peer"
    printed = [
        project.cli(name, "--json", stdin=log).stdout for name in ("doctor", "triage", "list")
    ]
    made_up(project.folder / "run", ["barrier", ""])
    printed.append(project.cli("triage", "--json", "run").stdout)
    records = [path.read_text() for path in ROOT.glob("repros/records/*.json")]
    public = {
        *names.MARKERS,
        *names.FIXTURES,
        *options._FLAGS,
        *options._SECONDS,
        *options._CHOICES,
        *strategies.__all__,
        *(each.value for each in [*Kind, *Verdict]),
        *keys_of([json.loads(text) for text in printed + records]),
    }
    assert [name for name in public if not re.search(f"`{name}[`(=]", MANUAL)] == []


def test_ci_runs_the_readmes_command():
    [command] = [
        line for line in (ROOT / ".ci/run").read_text().splitlines() if "venv .venv" in line
    ]
    assert command in PAGES[ROOT / "README.md"]


def test_the_readme_counts_the_catalogue_as_it_is():
    sorts = Counter(entry.sort for entry in loading.load(ROOT / "repros")[0])
    readme = " ".join(PAGES[ROOT / "README.md"].split())
    assert f"For {sorts['regression test']} bugs it is a *regression test*" in readme
    assert f"For {sorts['rebuilt pattern']} it is a *rebuilt pattern*" in readme
