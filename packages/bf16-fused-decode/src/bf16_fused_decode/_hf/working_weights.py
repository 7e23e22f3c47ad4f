"""The weights that a call computes with, where the model does not hold them in that form.

They are roundings of master weights, gathered shards, and experts with their adapters merged. Each
call makes them anew, so they are never stale.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from .._any_model.rehearsal import tensors_in
from .._compat.request import Unsupported
from .._compat.sharding import gathered, is_shard
from .._ops.cuda_graph import wait_for_graphs
from .._runtime.internals import DispatchMode, copy_all

Tensor = torch.Tensor
Read = Callable[[Any, str], Tensor]
_KEPT_SHARE = 1 / 8  # of the model's bytes. Adapters take less, and so keep their graphs


class Source(NamedTuple):
    owner: Any
    name: str
    read: Read
    dtype: torch.dtype | None  # or that which is read


class WorkingWeights:
    def __init__(self, model: Any, autocast: contextlib.AbstractContextManager[Any]) -> None:
        self._autocast = autocast
        self._device, self._model_bytes = model.device, sum(x.nbytes for x in model.parameters())
        # By the path of the FSDP unit that holds them, or None.
        self._units: dict[str | None, list[tuple[Source, Tensor]]] = {}
        self._targets: dict[object, Tensor] = {}
        self.addresses: list[int] = []  # in the latest call; a graph is bound to them
        self._storages: set[int] = set()  # of the tensors that they are made from
        self.sharded = False

    def stand_in(self, source: Source, original: Tensor, unit: str | None) -> Tensor:
        """A parameter that has the source's values during each call. Tied weights share one."""
        if (key := (id(original), source.read, source.dtype)) not in self._targets:
            with torch.inference_mode(False):
                empty = torch.empty(0, dtype=source.dtype or original.dtype, device=self._device)
                self._targets[key] = torch.nn.Parameter(empty, original.requires_grad)
            self._units.setdefault(unit, []).append((source, self._targets[key]))
            self.sharded |= is_shard(original)
        return self._targets[key]

    @contextlib.contextmanager
    def filled(self, model: Any) -> Iterator[None]:
        try:
            try:
                self._fill(model)
            except torch.OutOfMemoryError:
                if self.sharded:  # the other ranks would not follow
                    raise
                raise Unsupported("a working copy of the weights does not fit the card") from None
            self.addresses = [target.data_ptr() for target in self._targets.values()]
            yield
        finally:
            self._free()

    @contextlib.contextmanager
    def following(self, model: Any) -> Iterator[None]:
        """Around code of the caller's, which may change a weight in place."""
        if self.sharded or not self._targets:
            yield
            return
        with _Touches(self._storages) as watch:
            yield
        if watch.touched:
            self._fill(model)

    def _fill(self, model: Any) -> None:
        self._storages.clear()
        with torch.inference_mode(False), torch.no_grad(), self._autocast:
            for path, entries in self._units.items():
                with gathered(None if path is None else model.get_submodule(path)):
                    self._copy(entries)

    def _copy(self, entries: list[tuple[Source, Tensor]]) -> None:
        targets, values = [], []
        for (owner, name, read, dtype), target in entries:
            value: Any = read(owner, name)
            if is_shard(value):  # of a unit outside the model, such as PEFT's wrapper
                value = value.full_tensor()
            if target.shape != value.shape:
                target.data = torch.empty_like(value, dtype=dtype, device=self._device)
            if read is getattr:
                targets.append(target)
                values.append(value)
            else:  # a computed one is freed at once
                target.copy_(value)
            if not self.sharded:
                inputs = [value] if read is getattr else owner.parameters()
                self._storages.update(map(_storage_of, inputs))
        copy_all(targets, values)

    def _free(self) -> None:
        if sum(x.nbytes for x in self._targets.values()) > _KEPT_SHARE * self._model_bytes:
            wait_for_graphs(self._device)
            with torch.inference_mode(False):
                for target in self._targets.values():
                    target.data = target.new_empty(0)


def _storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class _Touches(DispatchMode):
    """It sees a change through `.data` too, which a tensor's version does not count."""

    def __init__(self, storages: set[int]) -> None:
        super().__init__()
        self._storages, self.touched = storages, False

    def __torch_dispatch__(self, op: Any, _: Any, given: Any = (), keywords: Any = None) -> Any:
        for tensor in tensors_in((given, keywords)):
            plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
            self.touched |= plain and _storage_of(tensor) in self._storages
        return op(*given, **(keywords or {}))
