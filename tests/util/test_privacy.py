import pytest

from pytest_cudarepro._util.privacy import (
    credentials_in,
    is_shareable,
    secrets_in,
    shown_command,
    typed_command,
    without_credentials,
)

SECRET = "hf_MADEUP"


@pytest.mark.parametrize(
    "setting",
    [
        "NCCL_CUMEM_ENABLE=0",
        "NCCL_CUMEM_HOST_ENABLE=1",
        "TORCH_ANYTHING=-1.5",
        "TORCH_ANYTHING=1e-4",
        "TORCH_ANYTHING=True",
        "MASTER_ADDR=127.0.0.1",
        "STORE_URL=tcp://localhost:29500",
        "MAX_TOKENS=4096",
        "TORCH_ANYTHING=",
        "NCCL_ALGO=Ring",
        "NCCL_ALGO=^nvls,tree",
        "NCCL_SOCKET_IFNAME=^lo,docker0",
        "NCCL_SOCKET_IFNAME==enp94s0f0",
        "NCCL_IB_HCA=mlx5_0:1,mlx5_1:1",
        "CUDA_VISIBLE_DEVICES=0,2",
        "CUBLAS_WORKSPACE_CONFIG=:4096:8",
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True,max_split_size_mb:128",
        "TORCH_CUDA_ARCH_LIST=8.0;9.0a+PTX",
    ],
)
def test_shown(setting):
    assert is_shareable(*setting.split("=", 1))


@pytest.mark.parametrize(
    "setting",
    [
        "PYTORCH_DB_PWD=1234",
        "torch_db_pin=1234",
        "TORCH_HUB_LOGIN=on",
        "TORCH_ANYTHING=word",
        "TORCH_ANYTHING=10.1.2.3",
        "TORCH_ANYTHING=1,2",
        "MASTER_ADDR=localhost.example",
        "STORE_URL=tcp://me:pw@localhost:1",
        "DB_PASSWORD=localhost",
        "API_TOKENS_PIN=1234",
        f"TORCH_ANYTHING={'7' * 40}",
        f"NCCL_ALGO={SECRET}",
        f"NCCL_ALGO=Ring,{SECRET}",
        f"PYTORCH_CUDA_ALLOC_CONF=backend:{SECRET}",
        "NCCL_SOCKET_IFNAME=ethanspassword",
    ],
)
def test_hidden(setting):
    assert not is_shareable(*setting.split("=", 1))


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        (
            "/opt/me/bin/torchrun --nproc-per-node 8 -m my.train",
            "torchrun --nproc-per-node 8 -m my.train",
        ),
        (
            "job --hf-token 12345 --pin=1234 --lr=0.1",
            "job --hf-token <hidden> --pin=<hidden> --lr=0.1",
        ),
        ("job --password --abc -phunter2 aGk=", "job --password <hidden> <hidden> <hidden>"),
        (
            "env KEY=1 NCCL_ALGO=Ring python +db.name=x",
            "env KEY=<hidden> NCCL_ALGO=Ring python +db.name=<hidden>",
        ),
        ("job https://me:pw@host/x.py?a=b no_such.py", "job <hidden> <hidden>"),
    ],
)
def test_command_lines(command, shown):
    assert shown_command(command.split()) == shown.split()


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("python train.py --config a.yaml --data=. b.yaml", "python train.py --config a.yaml --data=. <hidden>"),
        ("python {here}/train.py --config={here}/a.yaml", "python train.py --config=a.yaml"),
        ("{here}/train.py --key a.yaml", "./train.py --key <hidden>"),
        ("{here}/bin/python {above}/other.py {above}", "python <hidden>/other.py <hidden>"),
        ("{above}/other.py", "<hidden>/other.py"),
        ("ray job submit --address http://127.0.0.1:8265", "ray job submit --address http://127.0.0.1:8265"),
        ("torchrun --master-addr=10.0.0.5 --rdzv-backend c10d", "torchrun --master-addr=<hidden> --rdzv-backend c10d"),
        ("python " + "x" * 300 + ".py", "python <hidden>"),
    ],
    ids=range(8),
)  # fmt: skip
def test_the_files_and_addresses_of_a_command(tmp_path, monkeypatch, command, shown):
    here = tmp_path / "project"
    (here / "bin").mkdir(parents=True)
    for name in ("train.py", "a.yaml", "bin/python", "../other.py"):
        (here / name).touch()
    monkeypatch.chdir(here)
    assert shown_command(command.format(here=here, above=tmp_path).split()) == shown.split()


@pytest.mark.parametrize(
    ("words", "written"),
    [
        (["--model", "Qwen/Qwen3-4B", "trainer.name=ppo", "-c", "import os; x = 1"], None),
        (["--tokenizer", "gpt2", "--max-tokens", "128", "--no-auth", "--lr", "1"], None),
        (["--master-addr=127.0.0.1", "--host", "localhost", "--key-file", __file__], None),
        (["--hf-token", "abc", "--api-key=a=b"], ["--hf-token", "<hidden>", "--api-key=<hidden>"]),
        (["--password", "a=b", "+db.pwd=x"], ["--password", "<hidden>", "+db.pwd=<hidden>"]),
        (["--master-addr", "node7"], ["--master-addr", "<hidden>"]),
        (["hf_AbCdEfGh1234", "--id=swordfish"], ["<hidden>", "--id=<hidden>"]),
        (["--store=redis://opensesame@db/0"], ["--store=<hidden>"]),
        (["--env-json", '{"env_vars": {"WANDB_API_KEY": "abcd"}}'], ["--env-json", "<hidden>"]),
        (["-c", "cd x && HF_TOKEN=abcd python a.py"], ["-c", "<hidden>"]),
    ],
)  # fmt: skip
def test_a_typed_command_loses_only_what_looks_secret(words, written):
    typed = typed_command(["job", *words], {"HUB_LOGIN": "bob:swordfish"})
    assert typed.words == ["job", *(written or words)]
    restored = "\n".join(typed.words)
    for value in typed.hidden:
        restored = restored.replace("<hidden>", value, 1)
    assert restored == "\n".join(["job", *words])


@pytest.mark.parametrize(
    ("setting", "text", "hidden"),
    [
        ("HUB_LOGIN=alice:swordfish", "alice-swordfish", "<HUB_LOGIN>-<HUB_LOGIN>"),
        ("HUB_LOGIN=alice:sw@rd/fish", "as sw@rd/fish", "as <HUB_LOGIN>"),
        ("HUB_LOGIN=alice:swordfish", "YWxpY2U6c3dvcmRmaXNo", "<HUB_LOGIN>"),
        ("HUB_LOGIN=al:xy", "xy", "<HUB_LOGIN>"),
        ('JOB={"db": {"password": "two words"}, "mode": "faster"}', "two words, faster", "<JOB>, faster"),
        ("JOB=/usr/bin/job --api-key swordfish --mode faster", "swordfish faster", "<JOB> faster"),
        ("JOB=host=db;pwd=swordfish", "SWORDFISH", "<JOB>"),
        ("STORE=redis://me:sw%40rdfish@db/0", "sw@rdfish", "<STORE>"),
        ("MY_TOKEN=abcdefghijklmnop", "cdefghijk...", "<MY_TOKEN>..."),
        ("MY_KEY=/kXq+abc/def", "key /kXq+abc/def", "key <MY_KEY>"),
        ("MY_PASSWORD=pässwörter", r"p\xe4ssw\xf6rter", "<MY_PASSWORD>"),
        ("DB_PIN=4711", "n=4711, m=47110", "n=<DB_PIN>, m=47110"),
        ("A=", "got hf_AbCdEfGh1234.", "got <hidden>."),
        ("A=", "sk-proj-abcdefghijklmnopqrstuvwx", "<hidden>"),
        ("A=", "0123456789abcdef" * 2, "<hidden>"),
        ("A=", "https://me:pw@db Bearer aB3.x-9_zz", "https://me:<hidden>@db Bearer <hidden>"),
    ],
)  # fmt: skip
def test_a_secret_is_found_in_the_forms_that_code_gives_it(setting, text, hidden):
    environ = dict([setting.split("=", 1)])
    assert secrets_in(environ).hide(text) == credentials_in(environ).hide(text) == hidden


@pytest.mark.parametrize(
    ("setting", "text"),
    [
        ("PIP_INDEX_URL=https://download.example/pytorch/simple", "pytorch-simple-download"),
        ("MAX_TOKENS=131072", "n=131072"),
        ("TOKENIZERS_PARALLELISM=false", "false"),
        ("USE_AUTH=true", "true"),
        ("SSH_AUTH_SOCK=/tmp/agent/socket", "socket"),
        ("CI_COMMIT_MESSAGE=fix the token count of float16", "float16 count"),
        ("DB_PASSWORD=test", "test_step[fastest]"),
        ("A=", "hf_DistilBert Qwen2VLForConditionalGeneration max_token=100000 Basic usage"),
    ],
)
def test_ordinary_words_stay(setting, text):
    assert secrets_in(dict([setting.split("=", 1)]), {"test_step"}).hide(text) == text


def test_any_part_of_a_variable_that_the_code_reads_may_be_secret():
    environ = {"ROUTE": "swordfish,direct,4096"}
    text = "swordfish-direct-4096"
    assert secrets_in(environ).hide(text) == text
    assert secrets_in(environ, {"ROUTE", "direct"}).hide(text) == "<ROUTE>-direct-4096"


@pytest.mark.parametrize(
    ("address", "public"),
    [
        ("https://me:p@ss@bugs.example/7", "https://bugs.example/7"),
        ("https://bugs.example/7?id=3&token=abc", "https://bugs.example/7?id=3&token="),
        ("https://bugs.example/7?as=hf_AbCdEfGh1234", "https://bugs.example/7?as=<hidden>"),
        (f"https://bugs.example/commit/{'a1' * 20}",) * 2,
    ],
)
def test_addresses(address, public):
    assert without_credentials(address) == public


def test_a_credential_stays_secret_where_the_code_has_it_too():
    text = "swordfish hf_AbCdEfGh1234"
    secrets = secrets_in({"HUB_LOGIN": "alice:swordfish"}, set(text.split()))
    assert secrets.hide(text) == "<HUB_LOGIN> <hidden>"
