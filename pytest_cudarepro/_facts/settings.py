"""The environment variables that configure CUDA, NCCL and torch, which reports take note of."""

from __future__ import annotations

from collections.abc import Mapping

PREFIXES = ("NCCL_", "CUDA_", "CUBLAS_", "TORCH_", "PYTORCH_", "GLOO_")


def settings_in(environ: Mapping[str, str]) -> dict[str, str]:
    """Those variables, in the order of their names. A value may still be a secret."""
    settings = {name: value for name, value in environ.items() if name.startswith(PREFIXES)}
    return dict(sorted(settings.items()))
