"""Two packages hold `_paged`, and neither copy notices the other."""

import ast
import importlib
import importlib.util
from pathlib import Path

import pytest
import torch

from kernel_testing import assert_same_bits
from kernel_testing.inputs.paged import make_paged_inputs

PACKAGES = Path(__file__).resolve().parent.parent / "packages"


@pytest.mark.host
def test_paged_imports_only_itself_and_the_runtime():
    for path in (PACKAGES / "_paged").rglob("*.py"):
        package = ".".join(["holder", *path.relative_to(PACKAGES).parent.parts])
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                name = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                assert not name.startswith(("paged_decode_attn", "bf16_fused_decode")), path
                assert not node.level or name.startswith(("holder._paged", "holder._runtime")), path


def test_both_copies_run_in_one_compiled_function(device):
    first, second = (
        importlib.import_module(f"{holder}._paged.attention").paged_decode_attention
        for holder in ("paged_decode_attn", "bf16_fused_decode")
    )
    inputs, called = make_paged_inputs([70], device, heads=2, kv_heads=1, head_dim=32), []

    def note_ops(graph, _):
        called.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    def both(*tensors):
        return first(*tensors, batch_invariant=True), second(*tensors, batch_invariant=True)

    assert_same_bits(*torch.compile(both, backend=note_ops, fullgraph=True)(*inputs.tensors))
    assert {f"{name}.attention.default" for name in ("paged_decode_attn", "bf16_fused_decode")} <= {
        *called
    }
