import sys
from pathlib import Path

import pytest

from pytest_cudarepro._writing.command_code import command_code

TEST = "repros/local/test_it.py"


def evaluated(code, test_file):
    """The command and the folder that the code gives, once its file has moved to `test_file`."""
    names = {"__file__": test_file}
    exec("\n".join([*code.imports, *code.definitions]), names)
    return [eval(word, names) for word in code.words], str(eval(code.folder, names))


@pytest.mark.parametrize(
    ("folder", "test_file", "is_a_repository", "moved_folder"),
    [
        ("", TEST, False, "/moved"),
        ("", f"tests/{TEST}", False, "/moved"),
        ("examples/ppo", TEST, False, "/moved/examples/ppo"),
        ("examples", f"tests/{TEST}", True, "/moved/examples"),
        ("examples", f"examples/{TEST}", True, "/moved/examples"),
    ],
)
def test_the_project_may_move(tmp_path, folder, test_file, is_a_repository, moved_folder):
    if is_a_repository:
        (tmp_path / ".git").mkdir()
    command = [sys.executable, f"{tmp_path}/a.py", f"--path={tmp_path}:{tmp_path}/b", "c.py", ""]
    code = command_code(command, folder=tmp_path / folder, test_file=tmp_path / test_file)
    moved = [Path(sys.executable).name, "/moved/a.py", "--path=/moved:/moved/b", "c.py", ""]
    assert evaluated(code, f"/moved/{test_file}") == (moved, moved_folder)
    assert code.paths_of_this_machine == []


def test_what_lies_outside_the_project_stays_and_is_named():
    command = ["/opt/tool", "--data=/project2/a", "/mnt/project/b"]
    code = command_code(command, folder=Path("/elsewhere"), test_file=Path("/project", TEST))
    assert evaluated(code, f"/moved/{TEST}") == (command, "/elsewhere")
    assert code.paths_of_this_machine == ["/opt/tool", "/project2/a", command[2], "/elsewhere"]


def test_each_hidden_value_is_read_from_a_variable_of_its_own(monkeypatch):
    command = "job <hidden>/a.py --key <hidden> --key=<hidden> <hidden> +db.pw=<hidden>"
    code = command_code(command.split(), folder=Path("/project"), test_file=Path("/project", TEST))
    assert code.hidden == {
        "JOB_FOLDER": "the folder of a.py",
        "JOB_KEY": "the value of --key",
        "JOB_KEY_4": "the value of --key",
        "JOB_ARGUMENT_5": "argument 5 of the command",
        "JOB_DB_PW": "the value of +db.pw",
    }
    for number, variable in enumerate(code.hidden):
        monkeypatch.setenv(variable, str(number))
    words, _ = evaluated(code, f"/project/{TEST}")
    assert " ".join(words) == "job 0/a.py --key 1 --key=2 3 +db.pw=4"


@pytest.mark.parametrize(
    "text", ['"]; 1 / 0 #', "a\nb", "ends in \\", "{ROOT}", "\ud800"], ids=ascii
)
def test_text_stays_text(text):
    folder = Path("/project", text)
    code = command_code([text, f"/project/{text}"], folder=folder, test_file=Path("/project", TEST))
    assert evaluated(code, f"/project/{TEST}") == ([text, f"/project/{text}"], str(folder))
