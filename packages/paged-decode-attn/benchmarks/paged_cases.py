"""How a case of paged attention is described, built, checked and timed."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from kernel_testing.bench import Benchmark
from kernel_testing.inputs.paged import (
    PagedInputs,
    assert_attention_close,
    assert_fp8_dots_close,
    make_paged_inputs,
    random_tree,
    share_prefixes,
)
from paged_decode_attn import paged_decode_attention, reference
from runner import Contenders

Case = tuple[str, Sequence[int], dict[str, Any]]


def even(rows: int, length: int, note: str = "", **shape: Any) -> Case:
    return f"{rows} x {length}{note and ', '}{note}", [length] * rows, shape


def ours(inputs: PagedInputs, **options: Any) -> Any:
    """A ragged call gets `max_query_len`, as FlashAttention-3 does."""
    channels = inputs.value_cache.shape[3] * (2 if "block_scales" in inputs.options else 1)
    dtype = torch.bfloat16 if inputs.query.itemsize == 1 else None
    out = inputs.query.new_empty(*inputs.query.shape[:-1], channels, dtype=dtype)
    if "cu_seqlens_q" in inputs.options:
        options.setdefault("max_query_len", int(inputs.options["cu_seqlens_q"].diff().max()))
    return functools.partial(
        paged_decode_attention, *inputs.tensors, out=out, **{**inputs.options, **options}
    )


def measure(
    benchmark: Benchmark, table: str, case: Case, contenders: Contenders, **more: Any
) -> None:
    label, lengths, shape = case
    shape = {"poison": False, **shape, **more}
    groups, prefix, tree = (shape.pop(name, None) for name in ("groups", "prefix", "tree"))
    fp8_query = shape.pop("fp8_query", False)
    one_key: dict[str, Any] = {**shape, "tokens": None}
    sample = make_paged_inputs([1], "cpu", **one_key)
    stored = sample.key_cache, sample.value_cache, *sample.options.get("block_scales", ())
    key_bytes = sum(tensor[0, 0].nbytes for tensor in stored)
    rows = sorted({0, len(lengths) // 3, len(lengths) // 2, len(lengths) - 1})

    def make() -> PagedInputs:
        inputs = make_paged_inputs(lengths, "cuda", **shape)
        if fp8_query:
            inputs.query = inputs.query.to(torch.float8_e4m3fn)
        if groups:
            share_prefixes(
                inputs, range(0, len(lengths) + 1, len(lengths) // groups), [prefix] * groups
            )
        if tree:
            inputs.options["tree_mask"] = random_tree(shape["tokens"], "cuda")
        return inputs

    exact: dict[bool, Any] = {}

    def check(name: str, inputs: PagedInputs, result: torch.Tensor) -> float:
        """The relative error against float64, on at most four rows unless they are ragged."""
        query, keys, values, table, lengths = inputs.tensors
        some = slice(None) if "cu_seqlens_q" in inputs.options else rows
        if (causal := name == "causal") not in exact:
            options = {**inputs.options, "tree_mask": None} if causal else inputs.options
            exact[causal] = reference.paged_decode_attention(
                query.double()[some], keys, values, table[some], lengths[some], **options
            )
        assert_close = assert_fp8_dots_close if fp8_query else assert_attention_close
        assert_close(result[some], exact[causal])
        return float((result[some] - exact[causal]).norm() / exact[causal].norm())

    distinct = sum(lengths) - (prefix * (len(lengths) - groups) if groups else 0)
    benchmark.measure(table, label, distinct * key_bytes, make, contenders, check)
