"""The ranks in which a sweep runs."""

import pytest

from .known import is_stepped_around

_VARIABLES = {}
if is_stepped_around("unreported_dtensor_hash_seed"):
    _VARIABLES["PYTHONHASHSEED"] = "0"


def in_ranks(count):
    """Older releases of torch have many bugs that are long fixed, and that no rule here knows."""

    def decorate(test):
        test = pytest.mark.versions(torch=">=2.13")(test)
        return pytest.mark.ranks(count, backend=("gloo", "nccl"), reuse=True, env=_VARIABLES)(test)

    return decorate
