"""Gluon under names that hold in each version of `family.KNOWN_TRITON`."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.nvidia import hopper as host


def _first_of(module: Any, *names: str) -> Any:
    return next(getattr(module, name) for name in names if hasattr(module, name))


gl: Any = language
jit: Any = gluon.jit
constexpr_function: Any = gluon.constexpr_function
mbarrier: Any = hopper.mbarrier
start_dot: Any = hopper.warpgroup_mma
await_dots: Any = hopper.warpgroup_mma_wait
publish_stores: Any = hopper.fence_async_shared  # to the tensor cores
arrive_after_copies: Any = hopper.async_copy.mbarrier_arrive
start_copy = _first_of(hopper.async_copy, "async_load", "async_copy_global_to_shared")
group_barrier = _first_of(language, "barrier", "thread_barrier")
start_box = _first_of(hopper.tma, "async_load", "async_copy_global_to_shared")
reinterpret = _first_of(language.shared_memory_descriptor, "reinterpret", "_reinterpret")
TensorDescriptor: Any = host.TensorDescriptor
