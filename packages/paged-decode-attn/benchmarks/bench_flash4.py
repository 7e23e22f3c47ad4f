"""Prompts and chunks beside FlashAttention-4, which `pip install --pre flash-attn-4` gives."""

import functools
import importlib.metadata
from typing import Any

from bench_prompts import PREFILL
from kernel_testing.inputs.paged import PagedInputs
from paged_cases import measure, ours
from runner import Contenders, Tables, run


def flash_attention_4(inputs: PagedInputs) -> Any:
    """With its own choice of splits."""
    from flash_attn.cute import flash_attn_varlen_func

    query, keys, values, table, lengths = inputs.tensors
    bounds = inputs.options.get("cu_seqlens_q")
    attend = functools.partial(
        flash_attn_varlen_func, query, keys, values, cu_seqlens_q=bounds, seqused_k=lengths,
        max_seqlen_q=query.shape[1] if bounds is None else int(bounds.diff().max()),
        max_seqlen_k=int(lengths.max()), page_table=table, causal=True, num_splits=0,
    )  # fmt: skip
    return lambda: attend()[0]


def tables(with_vllm: bool) -> Tables:
    """Pages of 128 are its tiles of keys, which it loads through the tensor memory accelerator."""
    both: Contenders = {"ours": ours, "fa4": flash_attention_4}
    return {f"pages-{size}": (PREFILL, both, {"page_size": size}) for size in (16, 128)}


if __name__ == "__main__":
    run(__doc__, tables, measure, fa4=importlib.metadata.version("flash-attn-4"))
