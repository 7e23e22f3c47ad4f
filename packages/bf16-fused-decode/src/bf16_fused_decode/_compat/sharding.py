"""FSDP2, which gives a module a subclass and hooks, and leaves it a shard of each weight."""

import contextlib
from collections.abc import Iterator
from typing import Any

from .._runtime.internals import forward_hooks
from .._runtime.wrappers import class_of


def is_sharded(module: Any) -> bool:
    return class_of(module) is not type(module)


def is_shard(weight: Any) -> bool:
    """Tensor parallelism's are not: they need collectives in every step."""
    mesh = getattr(weight, "device_mesh", None)
    return mesh is not None and "tp" not in (mesh.mesh_dim_names or ())


def own_hooks(module: Any) -> list[Any]:
    """Its forward hooks, without FSDP's."""
    return [hook for hook in forward_hooks(module) if not _is_fsdps(hook)]


def _is_fsdps(hook: Any) -> bool:
    home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return home.startswith("torch.distributed.fsdp")


def make_plain(copied: Any) -> None:
    """Take FSDP off a shallow copy."""
    if is_sharded(copied):
        copied.__class__ = class_of(copied)
        for register in (copied.register_forward_pre_hook, copied.register_forward_hook):
            with register(lambda *_: None) as handle:  # a handle knows its neighbours
                hooks = handle.hooks_dict_ref()
                for key in [key for key, hook in hooks.items() if _is_fsdps(hook)]:
                    del hooks[key]


def reshard(model: Any) -> None:
    """A pass may leave some weights gathered. This takes no collective."""
    for module in filter(is_sharded, model.modules()):
        module.reshard()


@contextlib.contextmanager
def gathered(unit: Any | None) -> Iterator[None]:
    """The weights of one `fully_shard` call, as its forward pass would see them."""
    if unit is not None:
        unit.unshard()
    try:
        yield
    finally:
        if unit is not None:
            unit.reshard()
