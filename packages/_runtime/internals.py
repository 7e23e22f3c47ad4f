"""Every use of a private part of torch or Triton.

Each runs only with the versions that are known to have it, and has a slower, public twin.
`DECODE_KERNELS_PUBLIC_API=1` takes the twins with any version.
"""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

DispatchMode: Any = TorchDispatchMode  # private only by its path: torch's manual teaches it
pytree: Any = _pytree  # the same
ENABLED = os.environ.get("DECODE_KERNELS_PUBLIC_API") != "1"
_TORCH_VERSIONS = [f"2.{minor}" for minor in range(10, 17)]
_TRITON_VERSIONS = ["3.6", "3.7", "3.8", "3.9"]


def _release(version: str) -> str:
    return ".".join(version.split(".")[:2])


_KNOWN_TORCH = ENABLED and _release(torch.__version__) in _TORCH_VERSIONS
_KNOWN_CUDA = _KNOWN_TORCH and torch.version.cuda is not None
_C: Any = torch._C

# The public functions check more, such as that CUDA is initialised, which a CUDA tensor has proved.
current_cuda_index = _C._cuda_getDevice if _KNOWN_CUDA else torch.cuda.current_device
bump_versions = _C._increment_version if _KNOWN_TORCH else torch.autograd.graph.increment_version
# Memory for one stream, at a third of a tensor's cost. Only direct launches can take it.
allocate_raw: Any = _C._cuda_cudaCachingAllocator_raw_alloc if _KNOWN_CUDA else None
free_raw: Any = _C._cuda_cudaCachingAllocator_raw_delete if _KNOWN_CUDA else None
# A graph's own memory, for the versions whose `CUDAGraph` gets in the way of other threads' draws.
DRIVER_GRAPHS = _KNOWN_CUDA and _release(torch.__version__) in ("2.10", "2.11")
begin_pool: Any = _C._cuda_beginAllocateCurrentThreadToPool if DRIVER_GRAPHS else None
end_pool: Any = _C._cuda_endAllocateToPool if DRIVER_GRAPHS else None
release_pool: Any = _C._cuda_releasePool if DRIVER_GRAPHS else None
# The public `varlen_attn` calls it, but takes other arguments in each version. Its twin is SDPA.
varlen_flash_attention: Any = torch.ops.aten._flash_attention_forward if _KNOWN_CUDA else None


def layout_test(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A function that is true only of tensors with these shapes, strides, dtypes and devices.

    It keeps no tensor. It may be false of such tensors too: in another autograd mode, with a tensor
    given twice, or always, where `torch.compile`'s own guards are not known.
    """
    if not _KNOWN_TORCH:
        return lambda *_: False
    return _C._dynamo.guards.TensorGuards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    ).check


def zero_all(tensors: list[torch.Tensor]) -> None:
    if _KNOWN_TORCH and tensors:
        torch._foreach_zero_(tensors)
    else:
        for tensor in tensors:
            tensor.zero_()


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    if _KNOWN_TORCH and targets:
        torch._foreach_copy_(targets, sources)
    else:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


def own_parameters(module: torch.nn.Module) -> list[torch.Tensor]:
    if _KNOWN_TORCH:
        return [weight for weight in module._parameters.values() if weight is not None]
    return list(module.parameters(recurse=False))


def forward_hooks(module: torch.nn.Module | None) -> list[Any]:
    """The hooks before and after `module`'s forward pass or, with None, those of all modules."""
    shared = torch.nn.modules.module
    if _KNOWN_TORCH and module is None:
        return [*shared._global_forward_pre_hooks.values(), *shared._global_forward_hooks.values()]
    if _KNOWN_TORCH and module is not None:
        return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]

    registrars: list[Any] = (
        [shared.register_module_forward_pre_hook, shared.register_module_forward_hook]
        if module is None
        else [module.register_forward_pre_hook, module.register_forward_hook]
    )
    hooks: list[Any] = []
    for register in registrars:
        with register(lambda *_: None) as handle:  # a handle knows its neighbours
            hooks += [hook for key, hook in handle.hooks_dict_ref().items() if key != handle.id]
    return hooks


class DirectLaunch(NamedTuple):
    """A compiled kernel without Triton's search for it, which costs several times the launch.

    Call `run(*grid, stream, *handles, *arguments)`. An address may stand for a tensor.
    """

    run: Callable[..., None]
    handles: tuple[Any, ...]
    current_stream: Callable[[], int]
    profiler_hooks: list[Any]  # a direct launch would skip them


def direct_launch(compiled: Any) -> DirectLaunch | None:
    """For what a launch through Triton returned, which in the interpreter is None."""
    if compiled is None or not _known_triton():
        return None
    import triton

    hooks = getattr(triton.knobs.runtime.launch_enter_hook, "calls", None)
    if hooks is None:
        return None
    driver, run, flags = triton.runtime.driver.active, compiled.run, []
    bare = _release(triton.__version__) == "3.6" and hasattr(run, "launch")
    if bare and not (run.global_scratch_size or run.profile_scratch_size):
        # The Python around this function only allocates Triton's own scratch.
        run, flags = run.launch, [run.launch_cooperative_grid, run.launch_pdl, None, None]
    handles = (compiled.function, *flags, compiled.packed_metadata, None, None, None)
    stream = functools.partial(driver.get_current_stream, driver.get_current_device())
    return DirectLaunch(run, handles, stream, hooks)


def specialisation(kernel: Any, name: str, value: Any) -> object:
    """What a compiled kernel knows of its integer `name`, or of a tuple of integers."""
    if isinstance(value, tuple):
        return [specialisation(kernel, name, part) for part in value]
    wide = value >= 1 << 31
    if not _known_triton() or name in getattr(kernel, "do_not_specialize", ()):
        return wide  # without direct launches, Triton looks for itself at each call
    return wide, value == 1, value % 16 == 0


def _known_triton() -> bool:
    import triton

    return ENABLED and _release(triton.__version__) in _TRITON_VERSIONS
