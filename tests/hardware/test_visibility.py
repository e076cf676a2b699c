import pytest

from pytest_cudarepro._hardware import visibility
from pytest_cudarepro._hardware.inventory import Gpu
from pytest_cudarepro._util.errors import BadInput

THREE = [Gpu(index=0, uuid="GPU-aa"), Gpu(index=1, uuid="GPU-ab"), Gpu(index=2, uuid="GPU-c")]


@pytest.mark.parametrize(
    ("setting", "indices"),
    [
        (None, [0, 1, 2]),
        ("", []),
        ("2,1", [2, 1]),
        ("0,2,-1,1", [0, 2]),
        ("1,7,0", [1]),
        ("all", []),
        ("0,0", []),
        ("0,,1", [0]),
        ("1, 0", [1, 0]),
        ("1gpu2,2x", [1, 2]),
        ("GPU-c,GPU-aa", [2, 0]),
        ("GPU-c,GPU-a,GPU-ab", [2]),
        ("GPU-c, GPU-aa", [2]),
        ("gpu-c", []),
        ("0,GPU-c", [0]),
        ("GPU-c,0", [2]),
    ],
)
def test_cuda_visible_devices(setting, indices):
    assert [gpu.index for gpu in visibility.visible(THREE, setting)] == indices


@pytest.mark.parametrize(
    ("option", "indices"),
    [
        ("2", [0, 1]),
        ("all", [0, 1, 2]),
        ("none", []),
        ("2,", [2]),
        ("2,0", [2, 0]),
        ("GPU-ab", [1]),
    ],
)
def test_forms_of_the_gpus_option(option, indices):
    assert [gpu.index for gpu in visibility.select(option, THREE)] == indices


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("8", "asks for more than there are: found 3 visible GPUs"),
        ("0", "ambiguous"),
        ("0,0", "names a GPU twice"),
        ("3,", "no GPU at position 3"),
        ("GPU-zz", "unknown UUID"),
        ("GPU-a", "several GPUs"),
        ("many", "expected a count"),
    ],
)
def test_a_wrong_gpus_option(option, message):
    with pytest.raises(BadInput, match=message):
        visibility.select(option, THREE)
