"""DeepSeek V4's decode and sparse prefill through `flash_mla`, beside FlashMLA itself."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from kernel_testing.bench import Benchmark
from kernel_testing.inputs.latent import make_latent_inputs, random_selection
from kernel_testing.inputs.paged import assert_attention_close
from paged_decode_attn import flash_mla, reference
from runner import Contenders, Tables, run

Given = dict[str, Any]  # `sparse_mla_attention`'s arguments
WINDOW, SCALE = 128, 0.04
# Tokens, heads and the keys that each chooses: from the extra cache, or in prefill from all.
DECODE = [(n, *model) for model in ((64, 512), (128, 1024)) for n in (1, 32, 128, 512)]
PREFILL = [(4096, 64, 640, 512), (4096, 128, 1152, 512), (4096, 128, 2048, 576)]


def decode_inputs(tokens: int, heads: int, topk: int, layout: str, extra_layout: str) -> Given:
    window, extra = (
        make_latent_inputs([keys] * tokens, "cuda", heads=heads, storage=storage, poison=False)
        for keys, storage in ((WINDOW, layout), (2 * topk, extra_layout))
    )
    return {
        "query": window.query,
        "cache": window.key_cache[:, :, 0],
        "slots": random_selection(window, WINDOW),
        "layout": layout,
        "extra_cache": extra.key_cache[:, :, 0],
        "extra_slots": random_selection(extra, topk),
        "extra_layout": extra_layout,
        "sinks": torch.randn(heads, device="cuda"),
    }


def prefill_inputs(tokens: int, heads: int, topk: int, channels: int) -> Given:
    keys = 4 * tokens
    return {
        "query": torch.randn(tokens, heads, channels, dtype=torch.bfloat16, device="cuda"),
        "cache": torch.randn(keys, 1, channels, dtype=torch.bfloat16, device="cuda"),
        "slots": torch.rand(tokens, keys, device="cuda").topk(topk).indices.int(),
        "sinks": torch.randn(heads, device="cuda"),
    }


def _decode_tensors(given: Given) -> list[torch.Tensor]:
    """With FlashMLA's axes for a row's tokens and for the caches' heads."""
    names = ("query", "cache", "slots", "extra_cache", "extra_slots")
    return [given[name].unsqueeze(-2 if "cache" in name else 1) for name in names]


def our_decode(given: Given) -> Callable[[], torch.Tensor]:
    query, cache, slots, extra, extra_slots = _decode_tensors(given)
    attend = functools.partial(
        flash_mla.flash_mla_with_kvcache, query, cache, None, None, 512, None, None, SCALE, False,
        True, slots, given["sinks"], extra, extra_slots, out=torch.empty_like(query),
    )  # fmt: skip
    return lambda: attend()[0][:, 0]


def their_decode(given: Given) -> Callable[[], torch.Tensor]:
    """Its first call returns its plan."""
    query, cache, slots, *extra = _decode_tensors(given)
    out, op = torch.empty_like(query), torch.ops._flashmla_C.sparse_decode_fwd  # noqa: SLF001

    def attend(*plan: torch.Tensor | None) -> Any:
        return op(query, cache, slots, None, given["sinks"], *plan, *extra, None, 512, SCALE, out)

    plan = attend(None, None)[2:]
    return lambda: attend(*plan)[0][:, 0]


def prefill(given: Given, op: Any = flash_mla.flash_mla_sparse_fwd) -> Callable[[], torch.Tensor]:
    query, slots = given["query"], given["slots"][:, None]
    out = query.new_empty(*query.shape[:2], 512)
    return lambda: op(query, given["cache"], slots, SCALE, 512, given["sinks"], None, out)[0]


def their_prefill(given: Given) -> Callable[[], torch.Tensor]:
    return prefill(given, torch.ops._flashmla_C.sparse_prefill_fwd)  # noqa: SLF001


def check(name: str, given: Given, result: torch.Tensor) -> float:
    """The relative error against float64, on the first token and the last."""
    some = {field: given[field][[0, -1]] for field in given if field.endswith("slots")}
    some["query"] = given["query"][[0, -1]].double()
    exact = reference.sparse_mla_attention(**{**given, **some}, scale=SCALE)
    assert_attention_close(result[[0, -1]], exact)
    return float((result[[0, -1]] - exact).norm() / exact.norm())


def measure(
    benchmark: Benchmark,
    table: str,
    case: tuple[int, ...],
    contenders: Contenders,
    make: Callable[..., Given],
) -> None:
    (tokens, heads, topk, *_), given = case, make(*case)
    size = 2 * given["query"].nbytes + given["cache"].nbytes
    if "extra_cache" in given:
        size += tokens * topk * given["extra_cache"].shape[2]
    keys = f"{WINDOW} + {topk}" if "extra_cache" in given else f"{topk} x {case[3]}"
    label = f"{tokens} tokens, {heads} heads, {keys}"
    benchmark.measure(table, label, size, lambda: make(*case), contenders, check)


def tables(with_vllm: bool) -> Tables:
    def decode(layout: str, extra_layout: str) -> dict[str, Any]:
        return {"make": functools.partial(decode_inputs, layout=layout, extra_layout=extra_layout)}

    ours: Contenders = {"ours": our_decode}
    both, prefills = dict(ours), dict[str, Any](ours=prefill)
    if with_vllm:  # on Hopper, FlashMLA has no kernel for V4.1
        both.update(flashmla=their_decode)
        prefills.update(flashmla=their_prefill)
    return {
        "v4": (DECODE, both, decode("v4", "v4")),
        "v4.1": (DECODE, ours, decode("v4.1", "v4.1")),
        "v4.1-fp4": (DECODE, ours, decode("v4.1", "v4.1-fp4")),
        "prefill": (PREFILL, prefills, {"make": prefill_inputs}),
    }


if __name__ == "__main__":
    run(__doc__, tables, measure)
