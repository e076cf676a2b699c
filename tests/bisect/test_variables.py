import subprocess

import pytest
from captures import made_up

from pytest_cudarepro._bisect import variables
from pytest_cudarepro._util.errors import BadInput

# None stands for what is left out by name.
PLAIN = {
    "export A=1 B='x y' C=\"z\"  # D=1\n# export E=1\npython x.py": {"A": "1", "B": "x y", "C": "z"},
    "A=1 B=2 \\\n  torchrun train.py lr=3 2>&1 | cat": {"A": "1", "B": "2"},
    'N=4\nexport A=$N B="${N}x" C=${Z:-5} D=\'$N\' E=a\\ b F="it\'s"\npython x.py': {
        "A": "4", "B": "4x", "C": "5", "D": "$N", "E": "a b", "F": "it's",
    },
    "N=\nexport A=${N-1} B=${N:-2} C=x; C+=y\npython x.py": {"A": "", "B": "2", "C": "xy"},
    "A=1\nB=2\nexport A\nexport C; C=3\npython x.py": {"A": "1", "C": "3"},
    "set -ea\nA=1\nset +a\nB=2\npython x.py": {"A": "1"},
    "unset A; export A=1; export A=2 B=1; B=2 torchrun x.py": {"A": "2", "B": "2"},
    'cd . && export "A=c d" && declare -x B="#1" && env C=1 python x.py': {"A": "c d", "B": "#1", "C": "1"},
    "#!/bin/sh\necho export B=1\n(( V = 1 << 20 ))\nexport C=\npython x.py": {"C": ""},
    "if false; then\n  echo fi\nfi\ncase x in\n  a) ;;\n  (b) ;;\nesac\nf() { :; }\nA=1 python x.py": {"A": "1"},
    "export A=1\npython x.py A=1": {"A": "1"},
    "X=(\n  --a # it's (b\n)\nexport A=\"x\\\ny\"\npython x.py A=$A": {"A": "xy"},
}  # fmt: skip
RAY = {
    'N=2\nJ="{\n \\"env_vars\\": {\\"A\\": \\"1\\", \\"b\\": \\"${N}\\"}\n}"\nray job submit --runtime-env-json="${J}" -- x': {"A": "1", "b": "2"},
    """export A=0\nray start\nray job submit --runtime-env-json '{"env_vars": {"A": "1"}}' -- x""": {"A": "1"},
    'if x; then N=1; else N=0; fi\nray job submit --runtime-env-json "{\\"env_vars\\": {\\"A\\": \\"1\\", \\"B\\": \\"$N\\"}}"': {"A": "1", "B": None},
    'J=$(cat <<EOF\n{"env_vars": {"A": "1"}}\nEOF\n)\nray job submit --runtime-env-json="$J"': {"A": None, "--runtime-env-json": None},
    "ray job submit --runtime-env=conf/env.yaml -- python x.py": {"env.yaml": None},
}  # fmt: skip
LEFT_OUT = {
    "export A=$(touch ran; echo \"$(date) x\") B=`id -u` C=$HOME D=${#X} E=~/c": dict.fromkeys("ABCDE"),
    "if x; then N=1; else N=0; fi\nexport A=$N B=${N:-2} C=1": {"A": None, "B": None, "C": "1"},
    "N=0\nfor a in \"$@\"; do\n case $a in --n) N=1 ;; esac\ndone\nexport A=$N": {"A": None},
    "#!/bin/sh\nexport A=0\n[ -f x ] && export A=1\nx || B=1 python x.py\n(export C=1)": dict.fromkeys("ABC"),
    "f() {\n local n=1\n export A=${n:-0}\n}\nf": {"A": None},
    "function f { N=1; }\nN=0\nf\nexport A=$N": {"A": None},
    "N=8\nfor N in 1 2; do x; done\nV=1; ((V+=1))\nR=1; read R\nexport A=$N B=$V C=$R": dict.fromkeys("ABC"),
    "S=(\n  A=1\n  # B=1\n)\nenv \"${S[@]}\" torchrun x.py": {"A": None, "$S": None},
    "X=(--train-env-vars '{\"A_B\":\"c:True\"}')\npython x.py ${X[@]}": {"A_B": None},
    "N=1\nexport A=1\nsource \"$D/common.sh\"\nexport B=$N C=${Z:-0} D=1": {"A": "1", "B": None, "C": None, "D": "1", "common.sh": None},
    ". ./more\nexport $(cat .env)\nA=1": {"more": None, "$(cat ...)": None, "A": "1"},
    "export A=1 B=1 C=1; unset B\n./train.sh\nA=2 torchrun b.py": {"A": None, "B": None, "C": "1"},
    "#SBATCH --export=ALL,A=1\nsrun bash -c 'export B=2'\nmpirun -x C=3 a\nsh <<EOF\nD=it's\nEOF\nexport E=1": {**dict.fromkeys("ABCD"), "E": "1"},
    "K=JBSWY3DPEHPK3PXP=\npython x.py --key MZXW6===": {},
}  # fmt: skip
LISTINGS = {
    "export A=1\nB=2": {"A": "1", "B": "2"},
    "My settings:\n\nA=1\nB=x y; z\nC=a=b\nD=\nE=it's": {"A": "1", "B": "x y; z", "C": "a=b", "D": "", "E": "it's"},
    "# note\nA = 1\nB=\"x y\" # why\nC='$A'\nD=${A}0\nE=$(id)\nF=a#b\nG=1 # why": {
        "A": "1", "B": "x y", "C": "$A", "D": "10", "E": None, "F": "a#b", "G": "1",
    },
    "A=1\nBASH_FUNC_f%%=() {  B=2;\n export C=3\n}\nD=4": {"A": "1", "D": "4"},
    "export A=1\nB=C:\\\nC=-O2 -g # why\nD=-DX=1 Y=2": {"A": "1", "B": "C:\\", "C": "-O2 -g", "D": "-DX=1 Y=2"},
    "A=-----BEGIN KEY-----\nabc\nc2Vj==\n-----END KEY-----\nB=1": {"A": None, "B": "1"},
    "A=1 B=2\0C=rs=0:di=01;34": {"A": "1", "B": "2", "C": "rs=0:di=01;34"},
    "A=(venv) x y\nB=1": {"A": "(venv) x y", "B": "1"},
}  # fmt: skip


def read(path):
    found = variables.read(path)
    return found.values | dict.fromkeys(found.left_out)


@pytest.mark.parametrize(("text", "expected"), (PLAIN | RAY | LEFT_OUT | LISTINGS).items())
def test_what_a_file_sets(tmp_path, monkeypatch, text, expected):
    monkeypatch.chdir(tmp_path)
    saved = [text.encode(), text.replace("\n", "\r\n").encode("utf-8-sig"), text.encode("utf-16")]
    for content in saved:
        (tmp_path / "settings").write_bytes(content)
        assert read(tmp_path / "settings") == expected
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("text", "expected"), PLAIN.items())
def test_bash_agrees_on_the_plain_scripts(tmp_path, text, expected):
    for launcher in ("python", "torchrun"):
        (tmp_path / launcher).write_text("#!/bin/sh\nenv > given\n")
        (tmp_path / launcher).chmod(0o755)
    subprocess.run(["bash", "-c", text], cwd=tmp_path, env={"PATH": f"{tmp_path}:/usr/bin:/bin"})
    pairs = [line.split("=", 1) for line in (tmp_path / "given").read_text().splitlines()]
    assert {name: value for name, value in pairs if len(name) == 1 and name != "_"} == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("A=1\n" * 200_000, "the limit is 512 KiB"),
        ("".join(f"A{n}=1\n" for n in range(2001)), "more than 2,000"),
        ("if (\n" * 1000, "more than 200 blocks or brackets"),
    ],
    ids=["size", "count", "depth"],
)
def test_limits(tmp_path, text, message):
    (tmp_path / "settings").write_text(text)
    with pytest.raises(BadInput, match=message):
        variables.read(tmp_path / "settings")


def test_a_value_that_doubles_on_each_line_is_left_out(tmp_path):
    (tmp_path / "a.sh").write_text("export A=xx\n" + "export A=$A$A\n" * 100)
    assert read(tmp_path / "a.sh") == {"A": None}


def test_an_array_that_is_never_closed(tmp_path):
    (tmp_path / "a.sh").write_text("export A=1\nX=(\n" + "a#b # c\n" * 100 + "export B=1")
    assert read(tmp_path / "a.sh") == {"A": "1", "B": None}


def test_a_capture_gives_what_its_ranks_had(tmp_path):
    def rank(number, **own):
        common = {"NCCL_DEBUG": "WARN", "NCCL_COMM_ID": None}
        process = {"is": "process", "began": 0, "rank": number, "size": 2, "backend": "gloo"}
        return process | {"variables": common | own}

    notes = {0: rank(0, NCCL_ALGO="Ring", NCCL_CUMEM_ENABLE="0"), 1: rank(1, NCCL_ALGO="Tree")}
    made_up(tmp_path, ["barrier", "barrier"], notes=notes)
    found = variables.read(tmp_path)
    assert found.values == {"NCCL_CUMEM_ENABLE": "0", "NCCL_DEBUG": "WARN"}
    assert found.left_out == {
        "NCCL_ALGO": "the ranks had different values",
        "NCCL_COMM_ID": "the capture hides the value",
    }
    assert "only rank 0 had NCCL_CUMEM_ENABLE; a trial gives it to all" in found.notes
