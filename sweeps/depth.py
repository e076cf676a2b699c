"""How many examples a sweep tries, and which. Importing this registers Hypothesis's profiles."""

import zlib

from hypothesis import HealthCheck, core, seed, settings

_USUAL = settings.get_profile("default")
settings.register_profile("sample", _USUAL, max_examples=5, derandomize=True)
settings.register_profile("deep", _USUAL, max_examples=1_000)
settings.register_profile("deepest", _USUAL, max_examples=10_000)

_FEWEST_EXAMPLES = 4
"""The first is always the simplest, so fewer would say little."""


def add_sweep(module, name, examples, make):
    """Put the sweep that `make()` gives among a module's names, with so many examples by default.

    A profile scales that number. Where it comes to very few, only a share of the sweeps is added.
    The share and the examples are the same in each run, so that green stays green, unless the user
    has chosen a seed or a profile that is not derandomized.
    """
    profile = settings.default
    examples *= profile.max_examples / _USUAL.max_examples
    lot = zlib.crc32(f"{name} {core.global_force_seed}".encode())
    if lot / 2**32 >= examples / _FEWEST_EXAMPLES:
        return
    test = make()
    if (profile is _USUAL or profile.derandomize) and core.global_force_seed is None:
        test = seed(lot)(test)
    module[name] = settings(
        max_examples=max(round(examples), _FEWEST_EXAMPLES),
        derandomize=False,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )(test)
