"""Run a call the ways that an engine does: from a CUDA graph, and under `torch.compile`."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")


def capture(call: Callable[[], Result]) -> tuple[torch.cuda.CUDAGraph, Result]:
    """Warm `call` up and capture it. Each replay refills the returned result."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result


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
