import pytest
from plans import plan_of

from pytest_cudarepro._facts.sanitizers import OwnTools
from pytest_cudarepro._plan.markers import Processes, Sanitize, sanitize
from pytest_cudarepro._plan.plan import Plan, RankSpec
from pytest_cudarepro._util.errors import BadInput

REPRO = "repro('u', expect='hang')"


@pytest.mark.parametrize(
    ("marks", "fixtures", "ranks", "backend", "gpus", "fewest_gpus", "needs_cuda_build"),
    [
        ([], [], None, None, None, 0, False),
        ([], ["shared_tmp_path"], None, None, None, 0, False),
        ([], ["process_group"], 2, "nccl", 2, 1, True),
        ([], ["gpus"], None, None, 1, 1, False),
        ([], ["cuda_device"], None, None, 1, 1, True),
        ([], ["launch_blocking"], 1, None, None, 0, False),
        (["cuda_isolated()"], [], 1, None, None, 0, False),
        (["sanitize()"], [], 1, None, None, 0, False),
        (["gpu(2)"], ["gpus"], 1, None, 2, 2, False),
        (["gpu()", REPRO], [], None, None, 1, 1, True),
        (["gpu()", "control()"], [], None, None, 1, 1, True),
        ([REPRO], [], None, None, None, 0, False),
        (["ranks(3, backend='gloo')"], ["process_group"], 3, "gloo", None, 0, False),
        (["ranks(3, backend='gloo')", "gpu()"], [], 3, "gloo", 1, 1, False),
        (["ranks(4)"], [], 4, "nccl", 4, 1, True),
        (["ranks(4)", "gpu(2)"], [], 4, "nccl", 4, 2, True),
        (["ranks(2)", "gpu(8)"], [], 2, "nccl", 8, 8, True),
        (["ranks(4)", "gpu(nvlink=True)"], [], 4, "nccl", 4, 4, True),
        (["ranks(4)", "gpu(p2p=True)"], [], 4, "nccl", 4, 4, True),
    ],
)
def test_processes_and_gpus(marks, fixtures, ranks, backend, gpus, fewest_gpus, needs_cuda_build):
    plan = plan_of(*marks, fixtures=fixtures)
    assert (plan.rank_spec and plan.rank_spec.ranks, plan.backend) == (ranks, backend)
    assert (plan.gpu and plan.gpu.count, plan.min_gpus) == (gpus, fewest_gpus)
    assert plan.needs_cuda_build is needs_cuda_build and plan.fixtures == set(fixtures)
    assert plan.automatic_markers == [backend] * bool(backend) + ["gpu"] * bool(gpus)


def test_a_test_without_markers_has_the_empty_plan():
    assert plan_of() == Plan()


def test_the_nearer_variables_win():
    plan = plan_of(
        "ranks(2, backend='gloo', env={'A': 'all', 'B': 'all'}, rank_env={1: {'B': None}})",
        "cuda_isolated(env={'A': 'outer', 'C': 'outer', 'CUDA_LAUNCH_BLOCKING': '0'})",
        fixtures=["launch_blocking"],
    )
    common = {"A": "all", "C": "outer", "CUDA_LAUNCH_BLOCKING": "1"}
    assert list(map(dict, plan.rank_spec.envs)) == [common | {"B": "all"}, common | {"B": None}]


@pytest.mark.parametrize(
    ("marks", "options", "spec"),
    [
        (["cuda_isolated(timeout=3, reuse=True)"], {}, RankSpec(timeout=3, reuse=True)),
        (["ranks(1, timeout=2)", "cuda_isolated(timeout=3)"], {}, RankSpec(backend="nccl", timeout=2)),
        (["ranks(1, reuse=True, eager=True)"], {}, RankSpec(backend="nccl", reuse=True, eager=True)),
        (["ranks(1, backend=('nccl', 'gloo'), eager=True)"], {"backend": "gloo"}, RankSpec(backend="gloo")),
        (["ranks(1)"], {"backend": "gloo"}, RankSpec(backend="nccl")),
        (["cuda_isolated(reuse=True)", "sanitize()"], {}, RankSpec(sanitize=Sanitize())),
        ([], {"sanitize_all": sanitize("initcheck")}, RankSpec(sanitize=Sanitize("initcheck"))),
        ([], {"isolate_all": Processes(reuse=True)}, RankSpec(reuse=True)),
        (["cuda_isolated()"], {"isolate_all": Processes(reuse=True)}, RankSpec()),
        (["ranks(1)"], {"isolate_all": Processes(reuse=True)}, RankSpec(backend="nccl")),
        (["sanitize()"], {"isolate_all": Processes(reuse=True)}, RankSpec(sanitize=Sanitize())),
        (["sanitize()"], {"sanitize_all": sanitize("initcheck")}, RankSpec(sanitize=Sanitize())),
        (["cuda_isolated(reuse=True)", "sanitize(' NaN, streams,')"], {}, RankSpec(reuse=True, own_tools=OwnTools(tools=("streams", "nan")))),
        (["sanitize('nan', ignore='a')"], {"sanitize_all": sanitize(["memcheck", "streams"]), "ignore_all": ("b",)}, RankSpec(sanitize=Sanitize(), own_tools=OwnTools(tools=("streams", "nan"), ignore=("a", "b")))),
    ],
)  # fmt: skip
def test_how_ranks_are_run(marks, options, spec):
    assert plan_of(*marks, **options).rank_spec == spec


def test_two_backends_need_a_parameter():
    with pytest.raises(BadInput, match="expected one backend"):
        plan_of("ranks(2, backend=('nccl', 'gloo'))")


def test_a_control_is_no_bug():
    repro, control = plan_of(REPRO, "versions(torch='>=2')"), plan_of(REPRO, "control()")
    assert (repro.bug.url, repro.control, repro.versions) == ("u", False, (("torch", ">=2"),))
    assert (control.bug, control.control) == (None, True)


@pytest.mark.parametrize(
    ("more", "reuse", "hosts"), [("", True, 1), ("may_die=(1,)", False, 1), ("hosts=2", False, 2)]
)
def test_ranks_that_may_die_or_are_on_several_hosts_are_fresh(more, reuse, hosts):
    spec = plan_of(f"ranks(4, reuse=True, {more})").rank_spec
    assert (spec.reuse, spec.hosts) == (reuse, hosts)
