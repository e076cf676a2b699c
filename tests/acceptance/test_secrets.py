"""One rule decides which values of variables are copied into what users publish."""

import json
import subprocess
import sys

import pytest
from captures import capture

SECRET = "hf_MADEUP"


def test_reports_junit_and_records(project):
    project.write("""
        OWN = {"TORCH_NOTE": os.environ["MY_TOKEN"]}

        @pytest.mark.ranks(2, backend="gloo", rank_env={1: OWN})
        def test_differs(process_group):
            assert process_group.rank == 0

        @pytest.mark.parametrize("_", [
            pytest.param(0, marks=pytest.mark.cuda_isolated(env={**OWN, "N": 1})),
            pytest.param(1, marks=pytest.mark.cuda_isolated(OWN)),
            pytest.param(2, marks=pytest.mark.cuda_isolated(env=list(OWN.items()))),
            pytest.param(3, marks=pytest.mark.ranks(2, rank_env={5: OWN})),
        ])
        def test_bad_marker(_): pass
    """)
    run = project.run("--junitxml=junit.xml", env={"MY_TOKEN": SECRET})
    assert list(run.outcomes.values()) == ["failed", *["error"] * 4]
    assert "TORCH_NOTE: unset on rank 0; set (not shown) on rank 1" in run.output
    assert "env={'TORCH_NOTE': ..., 'N': 1}" in run.output
    assert SECRET not in run.output + (project.folder / "junit.xml").read_text()

    project.write("@pytest.mark.parametrize('t', [os.environ['MY_TOKEN']])\ndef test_it(t): pass")
    project.run("--repro-record=run.json", env={"MY_TOKEN": SECRET})
    assert "test_it[<MY_TOKEN>]" in (project.folder / "run.json").read_text()


def test_doctor_triage_and_new(project):
    assert (
        "TORCH_NOTE is set (not shown)" in project.cli("doctor", env={"TORCH_NOTE": SECRET}).stdout
    )
    project.write(
        f"TORCH_NOTE={SECRET} NCCL_ALGO=Ring \nNCCL error: unhandled system error", "a.log"
    )
    variables = json.loads(project.cli("triage", "--json", "a.log").stdout)["variables"]
    assert variables == {"TORCH_NOTE": None, "NCCL_ALGO": "Ring"}
    path = project.cli("new", "https://github.com/a/b/issues/5", "--log=a.log").stdout.strip()
    assert 'env={"NCCL_ALGO": "Ring"}' in (project.folder / path).read_text()


@pytest.mark.slow
def test_an_exported_script_reads_secrets_from_its_own_environment(project):
    project.write("""
        TOKEN = os.environ["MY_TOKEN"]

        @pytest.mark.cuda_isolated(env={"MY_TOKEN": TOKEN, "WRITTEN": "in the source"})
        @pytest.mark.parametrize("token", [TOKEN, f"Bearer {TOKEN}"], ids=["whole", "part"])
        def test_it(token):
            print(token, os.environ["MY_TOKEN"], os.environ["WRITTEN"])
    """)
    env = {"MY_TOKEN": SECRET}
    assert project.cli("export", "test_it.py::test_it[whole]", "-oe.py", env=env).returncode == 0
    assert SECRET not in (project.folder / "e.py").read_text()
    output = subprocess.check_output(
        [sys.executable, project.folder / "e.py"], env=project.environ(MY_TOKEN="other"), text=True
    )
    assert output == "other other in the source\npassed\n"
    refusal = project.cli("export", "test_it.py::test_it[part]", "-oe.py", env=env).stderr
    assert "token holds the value of MY_TOKEN" in refusal and SECRET not in refusal


PARTS = {
    "JOB_CONFIG": '{"hf_token": "hf_MADEUP9999", "route": "MADEUProute"}',
    "HUB_LOGIN": "alice:MADEUPpassword",
    "DB_PIN": "471147",
}
TAKEN_APART = """
    # Run it with HUB_LOGIN=alice:MADEUPpassword, and MADEUProute as the route.
    import json
    CONFIG = json.loads(os.environ["JOB_CONFIG"])
    LOGIN = os.environ["HUB_LOGIN"].split(":")

    @pytest.mark.parametrize(("config", "word", "plain"), [(CONFIG, LOGIN[1], f"layer{1}")])
    def test_named(config, word, plain):
        print(config["route"], word, plain)

    @pytest.mark.parametrize("value", [
        pytest.param(f"via {CONFIG['route']}", id="route"),
        pytest.param({"login": LOGIN[1].upper().encode()}, id="bytes"),
        pytest.param(int(os.environ["DB_PIN"]), id="number"),
        pytest.param(Path("saved").read_text(), id="file"),
    ])
    def test_inline(value): pass
"""


@pytest.mark.slow
@pytest.mark.thorough
def test_an_exported_script_takes_variables_apart_for_itself(project):
    project.write(TAKEN_APART).write("hf_MADEUP1234", "saved")
    assert project.cli("export", "test_it.py::test_named", "-oe.py", env=PARTS).returncode == 0
    assert "MADEUP" not in (project.folder / "e.py").read_text()
    others = project.environ(JOB_CONFIG='{"route": "north"}', HUB_LOGIN="bob:other")
    output = subprocess.check_output([sys.executable, project.folder / "e.py"], env=others)
    assert output == b"north other layer1\npassed\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "reason"),
    [("route", "JOB_CONFIG"), ("bytes", "HUB_LOGIN"), ("number", "DB_PIN"), ("file", "a token")],
)
def test_a_secret_that_the_script_cannot_work_out_is_refused(project, case, reason):
    project.write(TAKEN_APART).write("hf_MADEUP1234", "saved")
    result = project.cli("export", f"test_it.py::test_inline[{case}]", "-oe.py", env=PARTS)
    assert result.returncode == 2 and reason in result.stderr and "MADEUP" not in result.stderr
    assert not (project.folder / "e.py").exists()


@pytest.mark.parametrize("options", [[], pytest.param(["-n1"], marks=pytest.mark.slow)], ids=str)
def test_a_record_and_its_page_hold_no_part_of_a_variable_and_no_login(project, options):
    source = """
        # Run it with HUB_LOGIN=alice:MADEUPpassword, and MADEUProute as the route.
        import json
        CONFIG = json.loads(os.environ["JOB_CONFIG"])

        @pytest.mark.repro("https://me:MADEUPlogin@bugs.example/7", expect="wrong-result")
        @pytest.mark.parametrize("word", [CONFIG["route"], os.environ["HUB_LOGIN"][6:], "plain"])
        def test_it(word): assert not word
    """
    project.write(source, "repros/a/test_7.py").write("", "repros/records/run.json")
    project.run("--repro-record=repros/records/run.json", *options, env=PARTS)
    assert project.cli("list", "--html=page.html").returncode == 0
    record = (project.folder / "repros/records/run.json").read_text()
    page = (project.folder / "page.html").read_text()
    names = {test["id"].partition("::")[2] for test in json.loads(record)["tests"]}
    assert names == {"test_it[<JOB_CONFIG>]", "test_it[<HUB_LOGIN>]", "test_it[plain]"}
    assert "MADEUP" not in record + page
    assert 'href="https://bugs.example/7"' in page and ">reproduced<" in page


@pytest.mark.slow
def test_a_capture_its_page_and_its_replay_hold_no_secret(project):
    job = """
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        word = os.environ["HUB_LOGIN"].partition(":")[2]
        try:
            raise ValueError(f"could not use {word}")
        except ValueError:
            dist.barrier()
        torch._assert_async(torch.tensor(False), f"refused {word} and {Path('saved').read_text()}")
    """
    project.write(job, "job.py").write("hf_AbCdEfGh1234", "saved")
    command = ["--ops", "-orun", "--", sys.executable, "job.py"]
    assert capture(project, *command, env={"HUB_LOGIN": "alice:swordfish"}).returncode == 1
    holders = [p.name for p in project.folder.glob("run/*/*") if b"swordfish" in p.read_bytes()]
    assert holders == ["output-0.log"]

    assert project.cli("triage", "run", "--html=page.html").returncode == 0
    made = project.cli("new", "--capture", "run")
    assert "the test was reproduced" in made.stderr
    for name in ("page.html", made.stdout.strip()):
        text = (project.folder / name).read_text()
        assert "refused" in text and "swordfish" not in text and "AbCdEfGh" not in text
