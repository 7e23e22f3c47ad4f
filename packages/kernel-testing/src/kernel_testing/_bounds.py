"""A memory checker for the interpreter: each access must fall inside a tensor of the launch."""

import threading
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

_spans: list[tuple[int, int]] = []
_one_launch = threading.Lock()  # the interpreter keeps its state in globals


def check_accesses(modules: str) -> None:
    launch = GridExecutor.__call__
    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store

    def checked_launch(executor: Any, *arguments: Any, **keywords: Any) -> Any:
        # Lanes that are masked off may overflow or divide by zero, as they do on a GPU.
        with _one_launch, np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "All-NaN")
            checked = executor.fn.__module__.startswith(modules)
            _spans[:] = _spans_of([*arguments, *keywords.values()]) if checked else [(0, 1 << 63)]
            return launch(executor, *arguments, **keywords)

    def checked_load(builder: Any, pointers: Any, mask: Any, *rest: Any, **keywords: Any) -> Any:
        _require_inside(pointers, mask, "load")
        return load(builder, pointers, mask, *rest, **keywords)

    def checked_store(builder: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        _require_inside(pointers, mask, "store")
        return store(builder, pointers, value, mask, *rest)

    GridExecutor.__call__ = checked_launch
    # Everything is on the CPU already. Copying it back would touch each page of a sparse view.
    GridExecutor._restore_args_dev = lambda *_: None
    GridExecutor._init_args_hst = lambda _, arguments, keywords: (arguments, keywords)
    InterpreterBuilder.create_masked_load = checked_load
    InterpreterBuilder.create_masked_store = checked_store


def _spans_of(arguments: Iterable[Any]) -> Iterator[tuple[int, int]]:
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from _spans_of(argument)
            continue
        tensor = argument if isinstance(argument, torch.Tensor) else getattr(argument, "base", None)
        if isinstance(tensor, torch.Tensor) and tensor.numel():
            if tensor.device.type != "cpu":
                raise ValueError(f"a tensor is on {tensor.device}; the interpreter expects the CPU")
            steps = zip(tensor.shape, tensor.stride(), strict=True)
            last = sum((size - 1) * stride for size, stride in steps) * tensor.itemsize
            yield tensor.data_ptr(), tensor.data_ptr() + last + tensor.itemsize - 1


def _require_inside(pointers: Any, mask: Any, access: str) -> None:
    addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    if addresses.size == 0:
        return
    lowest, highest = int(addresses.min()), int(addresses.max())
    if any(first <= lowest and highest <= last for first, last in _spans):
        return
    for first, last in _spans:
        addresses = addresses[(addresses < first) | (addresses > last)]
    if addresses.size:
        raise IndexError(f"a {access} at {int(addresses[0]):#x} lies outside the launch's tensors")
