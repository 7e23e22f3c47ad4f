"""Run a call the ways that an engine does: from a CUDA graph, and under `torch.compile`."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from .compare import assert_same_bits

Result = TypeVar("Result")


def capture(call: Callable[[], Result]) -> tuple[torch.cuda.CUDAGraph, Result]:
    """Warm `call` up and capture it. Each replay refills the returned result."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result


def assert_serves(call: Callable[[], Any], device: torch.device) -> None:
    """`call` gives the same bits compiled, and whatever torch's default device and dtype are.

    On a GPU it does so unsynced, captured and from threads too. `call` returns a tensor or a
    tuple of them, and may be repeated.
    """
    expected = [result.clone() for result in _tensors(call())]

    def assert_expected(results: Any) -> None:
        for result, wanted in zip(_tensors(results), expected, strict=True):
            assert_same_bits(result, wanted)

    assert_expected(compile_whole(call, device)())
    with unusual_defaults():
        results = call()
    assert_expected(results)
    if device.type != "cuda":
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = call()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_expected(results)

    graph, results = capture(call)
    graph.replay()
    assert_expected(results)

    with ThreadPoolExecutor(1) as new_thread:  # which has no CUDA context yet
        assert_expected(new_thread.submit(call).result())

    def on_own_stream(_: int) -> None:
        with torch.cuda.stream(torch.cuda.Stream()):
            for results in [call() for _ in range(20)]:
                assert_expected(results)

    torch.cuda.synchronize()
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(on_own_stream, range(3)))


@contextlib.contextmanager
def unusual_defaults() -> Iterator[None]:
    """Break any code that makes a tensor without naming its device, or that expects fp32."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"):
            yield
    finally:
        torch.set_default_dtype(before)


def _tensors(results: Any) -> tuple[torch.Tensor, ...]:
    return (results,) if isinstance(results, torch.Tensor) else tuple(results)


def compile_whole(function: Callable[..., Result], device: torch.device) -> Callable[..., Result]:
    """`torch.compile(fullgraph=True)`, failing unless the graph holds exactly one custom op."""

    def backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        targets = [node.target for node in graph.graph.nodes]
        custom = [t for t in targets if getattr(t, "namespace", "aten") != "aten"]
        if len(custom) != 1:
            raise AssertionError(f"the graph holds the custom ops {custom}; expected one")
        # Inductor's CPU code needs a C++ compiler and tests nothing of ours.
        name = "inductor" if device.type == "cuda" else "aot_eager"
        return torch._dynamo.lookup_backend(name)(graph, inputs)

    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend)
