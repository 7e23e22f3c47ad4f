"""A platform on which vLLM's wheel for CUDA runs without a GPU, and without its own libraries."""

from typing import Any


def platform() -> str:
    return f"{__name__}.Platform"


def __getattr__(name: str) -> Any:
    """vLLM asks for the platform's name while it is still being imported."""
    if name != "Platform":
        raise AttributeError(name)
    from .vllm_cpu_platform import Platform

    return Platform
