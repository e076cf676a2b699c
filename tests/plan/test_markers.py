from pathlib import Path

import pytest
from plans import plan_of

from pytest_cudarepro._facts.kinds import Kind
from pytest_cudarepro._plan import markers
from pytest_cudarepro._util.errors import BadInput

BAD = {
    "ranks(0)": "ranks(n=0): expected a whole number from 1 to 64",
    "ranks(65)": "from 1 to 64",
    "ranks(2, backend=())": "at least one value",
    "ranks(2, rank_env={-1: {}})": "keys are ranks",
    "ranks(2, rank_env={0: {'WORLD_SIZE': '1'}})": "no WORLD_SIZE",
    "cuda_isolated(timeout=0)": "a positive number of seconds",
    "cuda_isolated(timeout=True)": "a positive number of seconds",
    "cuda_isolated(env={'A=B': ''})": "a dict from variable names",
    "cuda_isolated(env={'A': chr(0)})": "a dict from variable names",
    "sanitize(suppressions=1)": "the path of an XML file",
    "sanitize(kernels=[' '])": "part of a kernel's name",
    "versions(torch=',')": "a version specifier",
    "repro(' ', expect='hang')": "the address",
    "repro('u', expect='hang', fixed_in={'torch': 'new'})": "a dict such as",
    "ranks([2, 65])": "n=65): expected a whole number",
    "ranks(3, hosts=2)": "hosts=2): expected a number that divides n=3",
    "ranks((2, 3), hosts=2)": "divides n=(2, 3)",
    "ranks(2, hosts=0)": "hosts=0): expected a whole number",
    "ranks(2, may_die=(0, 1))": "at least one rank to be left out",
    "ranks((2, 4), may_die=[2])": "a tuple of ranks, from 0 to 1",
    "ranks(2, may_die=(-1,))": "a tuple of ranks",
    "ranks(2, may_die=True)": "a tuple of ranks",
    "ranks(True)": "n=True",
    "ranks()": "missing a required argument: 'n'",
    "ranks(2, bakend='gloo')": "it takes n, backend, env, rank_env, timeout, reuse",
    "ranks(2, backend='mpi')": "backend='mpi'): expected one of nccl, gloo",
    "ranks(2, backend=('gloo', 'mpi'))": "expected one of nccl, gloo",
    "ranks(2, rank_env={2: {}})": "keys are ranks, from 0 to 1",
    "ranks(2, env={'RANK': '1'})": "no RANK, which the plugin sets",
    "cuda_isolated(env={'A': 1})": "a dict from variable names to strings",
    "cuda_isolated(timeout=-1)": "a positive number of seconds",
    "cuda_isolated(reuse='yes')": "True or False",
    "gpu(memory='40 gigs')": 'expected a size such as "40GiB"',
    "gpu(capability=9)": 'a version specifier such as ">=9.0"',
    "gpu(name='(')": "a regular expression",
    "gpu(compute_mode='solo')": "one of default, exclusive-process",
    "versions(torch='2.6')": "a version specifier",
    "versions(**{'a b': '>=3'})": "expected the name of a distribution",
    "repro('a', expect='hang', repeat=0)": "a whole number from 1 to 1,000,000",
    "repro('a', expect='hang', repeat=2, hazard='b')": "never run again",
    "repro('a', expect='hang', introduced_in=True)": "expected a dict such as",
    "sanitize('valgrind')": "one or more of streams, collectives, nan, memcheck, racecheck, initcheck",
    "sanitize(('nan', 3))": "one or more of streams",
    "sanitize(' , ')": "one or more of streams",
    "sanitize('memcheck,racecheck')": "only one of memcheck and racecheck",
    "sanitize(ignore='trl')": "one of streams, collectives, nan too",
    "sanitize('nan', kernels='fill')": "a tool of compute-sanitizer too",
    "sanitize('nan', ignore=[1])": "a pattern of paths",
    "repro('u')": "'expect'",
    "repro('u', expect='boom')": "expect='boom'): expected one of collective-timeout, context-lost,",
    "repro('u', expect='hang', match='[')": "a regular expression",
    "repro('u', expect='hang', fixed_in='2.13')": 'a dict such as {"torch": "2.13"}',
    "repro('u', expect='hang', rebuilt=True, fixed_in=True)": "none with rebuilt=True",
    "repro('u', expect='hang', rebuilt='yes')": "True or False",
    "repro('u', expect='hang', cause='guess')": "one of confirmed, hypothesis, induced",
    "control(1, 2)": "it takes no arguments",
}


@pytest.mark.parametrize("mark", BAD)
def test_a_wrong_argument(mark):
    with pytest.raises(BadInput) as refusal:
        plan_of(mark)
    assert str(refusal.value).startswith(f"{mark.partition('(')[0]}(")
    assert BAD[mark] in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "size"), [("1KB", 1000), ("1.5 MiB", 3 * 2**19), ("40GiB", 40 * 2**30), ("2TB", 2e12)]
)
def test_sizes(text, size):
    assert plan_of(f"gpu(memory={text!r})").gpu.memory == size


def test_each_argument_reaches_its_field():
    assert markers.ranks(
        [2, 64, 2],
        backend=["gloo", "gloo"],
        env={"B": None, "A": ""},
        rank_env={63: {"C": "1"}, 0: None},
        timeout=0.5,
        reuse=True,
    ) == markers.Processes(
        sizes=(2, 64),
        backends=("gloo",),
        env=(("A", ""), ("B", None)),
        rank_env=((0, ()), (63, (("C", "1"),))),
        timeout=0.5,
        reuse=True,
    )
    assert markers.gpu(
        2, capability=">=8", name="a", nvlink=True, compute_mode="default", alone=True
    ) == markers.GpuNeeds(
        count=2,
        capability=">=8",
        memory=None,
        name="a",
        nvlink=True,
        p2p=False,
        compute_mode="default",
        alone=True,
    )
    assert markers.sanitize(
        "racecheck", kernels="a", exclude_kernels=["b"], suppressions=Path("c"), caching=True
    ).compute == markers.Sanitize(
        tool="racecheck", kernels=("a",), exclude_kernels=("b",), suppressions="c", caching=True
    )
    assert markers.repro(
        "u",
        expect=["hang", "crash"],
        match="m",
        fixed_in={"torch": "2"},
        cause="induced",
        hazard="h",
    ) == markers.Bug(
        url="u",
        expect=(Kind.HANG, Kind.CRASH),
        match="m",
        fixed_in=(("torch", "2"),),
        cause="induced",
        hazard="h",
    )
    assert markers.versions(linux="<7", torch=">=2") == (("torch", ">=2"), ("linux", "<7"))


def test_the_defaults():
    assert markers.ranks(1) == markers.Processes(sizes=(1,), backends=("nccl",))
    assert markers.cuda_isolated() == markers.Processes(
        sizes=(1,), backends=(), env=(), rank_env=(), timeout=None, reuse=False, eager=False
    )
    assert markers.gpu() == markers.GpuNeeds(
        count=1,
        capability=None,
        memory=None,
        name=None,
        nvlink=False,
        p2p=False,
        compute_mode=None,
        alone=False,
    )
    assert markers.sanitize().compute == markers.Sanitize(
        tool="memcheck", kernels=(), exclude_kernels=(), suppressions=None, caching=False
    )
    assert markers.repro("u", expect="hang") == markers.Bug(
        url="u", expect=(Kind.HANG,), match=None, fixed_in=False, cause="confirmed"
    )


@pytest.mark.parametrize(
    ("arguments", "exclusive"),
    [("", False), ("2", True), ("memory='1GB'", True), ("alone=True", True)],
)
def test_which_tests_have_their_gpus_to_themselves(arguments, exclusive):
    assert plan_of(f"gpu({arguments})").gpu.exclusive is exclusive


def test_a_refusal_shows_no_secret():
    with pytest.raises(BadInput, match=r"env={'TOKEN': \.\.\., 'N': 1}"):
        plan_of("cuda_isolated(env={'TOKEN': 'x', 'N': 1})")
