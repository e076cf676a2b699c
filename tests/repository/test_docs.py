"""The manual's examples run, its links lead somewhere, and its reference is complete."""

import json
import os
import re
import shlex
import shutil
import sys
from collections import Counter

import dumps
import pytest
from agents import Agents, free_port
from captures import made_up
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
REFERENCE = PAGES[ROOT / "docs/reference.md"]
GLOSSARY = PAGES[ROOT / "docs/glossary.md"]
ENV_OF_SHARED_RUN = {"CUDA_VISIBLE_DEVICES": ""}
NAMES = [path.name for path in PAGES]


def blocks(text):
    """The language and the text of each block of code."""
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```$", text)


def without_blocks(text):
    return re.sub(r"(?ms)^```.*?^```$", "", text)


def section(text, heading):
    """The text from the heading that begins so, up to the next heading."""
    return heading + text.split(f"# {heading}", 1)[1].split("\n#", 1)[0]


def examples(*, with_options):
    """Each Python block, with the lines of the text block that follows it, if one does.

    A block that needs options begins with its command, as a comment.
    """
    for path, text in PAGES.items():
        found = [*blocks(text), ("", "")]
        for number, (language, code) in enumerate(found):
            if language != "python" or code.startswith("# pytest ") != with_options:
                continue
            next_language, shown = found[number + 1]
            if next_language != "text":
                shown = ""
            marks = []
            if not with_options:
                marks.append(source(code, "test_example.py", ""))
            if with_options or path.stem == "from-a-log-to-a-test":
                marks.append(pytest.mark.slow)
            yield pytest.param(code, shown, marks=marks, id=f"{path.stem}-{number}")


def assert_shows(run, shown):
    assert run.tests and (run.status == 0 or shown), run
    for line in shown.splitlines():
        assert " ".join(line.split()) in " ".join(run.output.split()), run


@pytest.mark.slow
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
    code = dict(blocks(section(PAGES[ROOT / "docs/gpus-and-hosts.md"], "One test over")))["python"]
    agents = Agents(project.write(code, "test_example.py", ""), rendezvous="c10d")
    for run in agents.run("-m", "gloo"):
        run.assert_all_passed(1)


@pytest.mark.slow
def test_the_guide_from_log_to_script(project):
    guide = blocks(PAGES[ROOT / "docs/from-a-log-to-a-test.md"])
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


def test_the_guide_to_dumps_and_stacks(project):
    waits = "all_reduce all_reduce all_reduce?"
    dumps.write(project.folder / "dumps", [waits, "all_reduce all_reduce", waits])
    guide = PAGES[ROOT / "docs/reading-dumps-and-stacks.md"]
    [stacks] = [text for language, text in blocks(guide) if language == "log"]
    project.write(stacks, "stacks.txt")
    run_the_commands(project, guide)
    assert "all_reduce" in (project.folder / "dumps.html").read_text()


def run_the_commands(project, text):
    """Check what a page shows of them, and give the variables that their torchrun needs."""
    env = {
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
        "PET_MASTER_ADDR": "127.0.0.1",
        "PET_MASTER_PORT": free_port(),
        "GLOO_SOCKET_IFNAME": "lo",
        "TMPDIR": project.folder,
    }
    for console in (code for language, code in blocks(text) if language == "console"):
        command, *shown = console.splitlines()
        result = project.cli_in_a_process(*shlex.split(command)[2:], env=env, check=False)
        assert set(shown) <= set((result.stdout + result.stderr).splitlines()), result
    project.assert_no_process_left()
    return env


def follow_the_hung_job(project, text):
    job = dict(reversed(blocks(PAGES[ROOT / "docs/capturing-a-job.md"])))["py"]
    env = run_the_commands(project.write(job, "train.py", ""), text)
    assert (
        dict(blocks(text))["py"] in (project.folder / "repros/local/test_train_job.py").read_text()
    )
    return env


@pytest.mark.slow
@pytest.mark.skipif(not torch_is("==2.13.*"), reason="the manual shows torch 2.13")
def test_the_guide_from_a_hung_job_to_its_test(project):
    follow_the_hung_job(project, section(PAGES[ROOT / "docs/capturing-a-job.md"], "Follow a hung"))


@pytest.mark.slow
@pytest.mark.skipif(not torch_is("==2.13.*"), reason="the manual shows torch 2.13")
def test_the_readmes_test_of_a_job_outlasts_an_edit_and_passes_after_the_fix(project):
    env = follow_the_hung_job(project, section(PAGES[ROOT / "README.md"], "Start from a failing"))
    job = (project.folder / "train.py").read_text()
    project.write(f"# One more line.\n{job}", "train.py", "")
    assert project.run("repros", env=env)["test_job"].verdict == "reproduced"
    project.write(job.replace("if tokens > 0:", "if True:"), "train.py", "")
    assert project.run("repros", env=env)["test_job"].outcome == "xpassed"


@pytest.mark.slow
def test_the_guides_job_whose_replicas_drift(project):
    text = section(PAGES[ROOT / "docs/finding-silent-errors.md"], "In a job")
    run_the_commands(project.write(dict(blocks(text))["py"], "drift.py", ""), text)


WIDGETS = """
import os
def gather(values):
    with open("runs", "a") as runs:
        is_due = runs.tell() % 2 == 1
        runs.write(".")
    return values[1:] if is_due else values
def reduce(values):
    return sum(values) - ({} and os.environ.get("WIDGETS_FUSED") == "1")
"""


@pytest.mark.slow
def test_the_guide_to_a_rate_a_variable_and_a_release(project):
    guide = blocks(PAGES[ROOT / "docs/narrowing-a-bug-down.md"])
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
    # The rare failure rests on no variable, and `--repeat` sees it at both ends.
    search = ("bisect", "test_step.py::test_gather", "--env=launch.sh", "--repeat=2")
    result = project.cli(*search, env=env)
    assert result.returncode == 2 and result.stderr.count("1 of 2 runs failed") >= 2, result


def anchors(text):
    """The anchors that GitHub gives to the headings. It numbers those that repeat."""
    seen = Counter()
    for heading in re.findall(r"(?m)^#+ (.*)", without_blocks(text)):
        anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
        seen[anchor] += 1


@pytest.mark.parametrize("page", PAGES, ids=NAMES)
def test_links(page):
    broken = []
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = (page.parent / target).resolve() if target else page
        if not path.exists() or (anchor and anchor not in anchors(PAGES[path])):
            broken.append(f"{target}#{anchor}")
    assert broken == []


def test_the_readme_links_to_every_page():
    readme = PAGES[ROOT / "README.md"]
    assert [path for path in ROOT.glob("docs/*.md") if f"(docs/{path.name})" not in readme] == []


def test_every_term_of_the_glossary_is_used():
    terms = re.findall(r"(?m)^\| ([^|]+) \|", GLOSSARY)[1:]
    guides = [text for path, text in PAGES.items() if path.stem not in ("glossary", "catalogue")]
    prose = " ".join(without_blocks("\n".join(guides)).split())
    assert terms and [term for term in terms if not re.search(rf"(?i)\b{term}s?\b", prose)] == []


def test_the_architecture_has_the_rows_of_the_import_rule():
    table = section(PAGES[ROOT / "docs/architecture.md"], "The folders")
    cells = re.findall(r"(?m)^\| (`.*?) \|", table)
    rows = [" | ".join(re.findall(r"`(\w+)", cell)) for cell in cells]
    # Python 3.10 has no reader of TOML. The first list of layers is that of the folders.
    layers = re.search(r"(?ms)^layers = \[$(.*?)^\]", (ROOT / "pyproject.toml").read_text())[1]
    assert rows == re.findall(r'"(.*)"', layers)


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/architecture.md"])
def test_the_files_that_a_contributor_is_sent_to_exist(page):
    text = PAGES[ROOT / page]
    paths = [f"pytest_cudarepro/{path}" for path in re.findall(r"`(_\w+/[\w/.]*)`", text)]
    paths += re.findall(r"[` ](tests/[\w/.]*)[` ]", text)
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []


def options_of_subcommands(project):
    """The options of each subcommand of `cudarepro`, as its help lists them."""
    subcommands = re.search(r"\{(.*?)\}", project.cli("--help").stdout)[1].split(",")
    found = {}
    for name in subcommands:
        listed = re.findall(r"(?m)^  (-.*?)(?:  |$)", project.cli(name, "--help").stdout)
        found[name] = set(re.findall(r"(?<!\S)-[\w-]+", " ".join(listed))) - {"-h", "--help"}
    return found


def test_every_option_in_a_command_exists(project):
    known = options_of_subcommands(project)
    known["pytest"] = set(re.findall(r"--[\w-]+", project.run("--help").output))
    shown = set()
    for language, text in blocks(MANUAL):
        if language not in ("sh", "console"):
            continue
        for program, arguments in re.findall(r"(?<![\w-])(pytest|cudarepro \w+) (.*)", text):
            for option in re.findall(r"(?<!\S)--[\w-]+", arguments.partition(" -- ")[0]):
                shown.add((program.removeprefix("cudarepro "), option))
    assert shown and [(name, option) for name, option in shown if option not in known[name]] == []


def unnamed(names, text):
    """Those of the names that the text does not give as code."""
    words = set()
    for code in re.findall(r"`([^`]+)`", without_blocks(text)):
        words.update(re.findall(r"[\w-]+", code))
    return sorted(set(names) - words)


def test_the_reference_has_each_option_under_its_subcommand(project):
    for name, of_subcommand in options_of_subcommands(project).items():
        assert of_subcommand, name
        assert unnamed(of_subcommand, section(REFERENCE, f"`cudarepro {name}")) == [], name


def test_the_reference_has_exactly_the_options_of_pytest_and_the_ini_options():
    first_cells = " ".join(re.findall(r"(?m)^\| (.*?) \|", section(REFERENCE, "Options")))
    listed = re.findall(r"`(--[\w-]+|cudarepro_\w+)", first_cells)
    assert sorted(listed) == sorted([*options.SHORT_OPTIONS, names.ARTIFACTS_OPTION, *options.INI])


def keys_of(value):
    """The names of the fields in some JSON, at any depth."""
    keys = set()
    if isinstance(value, list):
        for element in value:
            keys |= keys_of(element)
    elif isinstance(value, dict):
        for key, inner in value.items():
            keys.add(key)
            if key not in ("verdicts", "versions", "fixed_in", "introduced_in"):  # users name these
                keys |= keys_of(inner)
    return keys


def test_the_reference_has_every_marker_fixture_kind_and_field(project):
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
        *strategies.__all__,
        *(member.value for member in [*Kind, *Verdict]),
        *keys_of([json.loads(text) for text in printed + records]),
    }
    assert [name for name in public if not re.search(f"`{name}[`(=]", REFERENCE)] == []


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
