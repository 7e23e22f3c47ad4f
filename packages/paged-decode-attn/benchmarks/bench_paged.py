"""Paged attention beside FlashInfer's fa2 and XQA back ends, if FlashInfer is installed."""

import functools
import math
import statistics
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from kernel_testing.bench import Benchmark, Contender, argument_parser
from kernel_testing.inputs.paged import PagedInputs, assert_attention_close, make_paged_inputs
from paged_decode_attn import paged_decode_attention, reference

try:
    import flashinfer
except ImportError:
    flashinfer = None

Case = tuple[str, Sequence[int], dict[str, Any]]
SKEWED = "1 x 65536 with 63 x 256"
MLA: dict[str, Any] = {
    "heads": 16,
    "kv_heads": 1,
    "head_dim": 576,
    "value_dim": 512,
    "layout": "mla",
    "page_size": 64,
}


def even(rows: int, length: int, note: str = "", **shape: Any) -> Case:
    return f"{rows} x {length}{note and ', '}{note}", [length] * rows, shape


MAIN = [
    *(even(1, length) for length in (1024, 8192, 32768, 131072)),
    *(even(*size) for size in ((8, 512), (8, 4096), (32, 1024), (64, 4096), (256, 1024))),
    ("64 rows of 128i - 37", [128 * row - 37 for row in range(1, 65)], {}),
    (SKEWED, [65536] + [256] * 63, {}),
    even(32, 4096, "heads 8 and 1", heads=8, kv_heads=1),
]
OTHER_SHAPES = [
    even(4, 3001, "group 1", heads=32, kv_heads=32),
    even(13, 2777, "group 7", heads=28, kv_heads=4),
    even(24, 1531, "group 16", heads=64, kv_heads=4),
    even(19, 1999, "head size 64", head_dim=64),
    even(5, 4099, "head size 256", heads=16, head_dim=256),
    even(3, 333),
    even(1, 1024, "wide table", table_width=8192),
    even(32, 1024, "wide table", table_width=8192),
]
LARGE = [MAIN[index] for index in (2, 3, 5, 6, 7, 8, 9, 10)]
LATENT = [even(*size, **MLA) for size in ((1, 131072), (32, 4096), (128, 8192))]
PREFILL = [even(rows, length, tokens=length) for rows, length in ((1, 1024), (1, 8192), (8, 2048))]


def ours(inputs: PagedInputs, **options: Any) -> Any:
    out = inputs.query.new_empty(*inputs.query.shape[:-1], inputs.value_cache.shape[3])
    return functools.partial(
        paged_decode_attention, *inputs.tensors, out=out, **inputs.options, **options
    )


@functools.cache
def workspace(_: str) -> torch.Tensor:
    return torch.zeros(256 << 20, dtype=torch.uint8, device="cuda")


def fa2(inputs: PagedInputs) -> Any:
    query, keys, values, table, lengths = inputs.tensors
    _, page_size, kv_heads, head_dim = keys.shape
    pages = (lengths + page_size - 1) // page_size
    indptr = torch.nn.functional.pad(pages.cumsum(0), (1, 0)).int()
    ids = table[torch.arange(table.shape[1], device="cuda") < pages[:, None]]
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        workspace("fa2"), use_tensor_cores=True, backend="fa2"
    )
    wrapper.plan(
        indptr, ids, (lengths - 1) % page_size + 1, query.shape[1], kv_heads, head_dim, page_size,
        q_data_type=query.dtype, kv_data_type=keys.dtype,
    )  # fmt: skip
    return functools.partial(wrapper.run, query, (keys, values), out=torch.empty_like(query))


def xqa(inputs: PagedInputs) -> Any:
    query, keys, values, table, lengths = inputs.tensors
    return functools.partial(
        flashinfer.decode.xqa_batch_decode_with_kv_cache,
        query, (keys, values), workspace("xqa"), table, lengths.view(torch.uint32),
        table.shape[1] * keys.shape[1], bmm1_scale=query.shape[-1] ** -0.5, out=torch.empty_like(query),
    )  # fmt: skip


def sdpa_flash(inputs: PagedInputs) -> Any:
    """Not paged: it gets contiguous copies of the keys and values."""
    query, *caches, table, _ = inputs.tensors
    dense = [
        tensor.transpose(1, 2)
        for tensor in (query, *(cache[table].flatten(1, 2) for cache in caches))
    ]

    def call() -> torch.Tensor:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            out = torch.nn.functional.scaled_dot_product_attention(
                dense[0], dense[1], dense[2], is_causal=True, enable_gqa=True
            )
        return out.transpose(1, 2)

    return call


def after_plain_kernel(contender: Contender) -> Contender:
    """An ordinary kernel before each call, included in the time, so that calls cannot overlap."""
    counter = torch.zeros(1, device="cuda")

    def build(inputs: PagedInputs) -> Any:
        call = contender(inputs)
        return lambda: (counter.add_(1), call())[1]

    return build


def check(name: str, inputs: PagedInputs, result: torch.Tensor) -> float:
    """The relative error against float64, on at most four rows."""
    query, keys, values, table, lengths = inputs.tensors
    rows = sorted({0, len(lengths) // 3, len(lengths) // 2, len(lengths) - 1})
    exact: Any = reference.paged_decode_attention(
        query[rows].double(), keys, values, table[rows], lengths[rows]
    )
    assert_attention_close(result[rows], exact)
    return float((result[rows] - exact).norm() / exact.norm())


def measure(
    benchmark: Benchmark, table: str, case: Case, contenders: dict[str, Contender], **more: Any
) -> None:
    label, lengths, shape = case
    shape = {"poison": False, **shape, **more}
    _, keys, values, *_ = make_paged_inputs([1], "cpu", **shape).tensors
    key_bytes = keys[0, 0].nbytes + (shape.get("layout") != "mla") * values[0, 0].nbytes
    make = functools.partial(make_paged_inputs, lengths, "cuda", **shape)
    benchmark.measure(table, label, sum(lengths) * key_bytes, make, contenders, check)


def main() -> None:
    mine: dict[str, Contender] = {"ours": ours}
    everyone = {**mine, "fa2": fa2, "xqa": xqa} if flashinfer else mine
    separated = {name: after_plain_kernel(contender) for name, contender in everyone.items()}
    invariant: dict[str, Contender] = {"ours": functools.partial(ours, batch_invariant=True)}
    tables: dict[str, tuple[list[Case], dict[str, Contender], dict[str, Any]]] = {
        "decode": (MAIN, everyone, {}),
        "other-shapes": (OTHER_SHAPES, everyone, {}),
        "separated": ([MAIN[index] for index in (0, 1, 4, 6, 7)], separated, {}),
        "fp8": (LARGE, mine, {"cache_dtype": torch.float8_e4m3fn}),
        "four-tokens": (LARGE, mine, {"tokens": 4}),
        "batch-invariant": (LARGE, invariant, {}),
        "mla": (LATENT, mine, {}),
        "mla-fp8": (LATENT, mine, {"cache_dtype": torch.float8_e4m3fn}),
        "prefill": (PREFILL, {**mine, "sdpa-flash": sdpa_flash}, {}),
    }
    options = argument_parser(__doc__, list(tables)).parse_args()
    benchmark = Benchmark(options.output)
    if not flashinfer:
        print("FlashInfer is not installed, so it is left out.")
    for table in options.tables:
        cases, contenders, shape = tables[table]
        for case in cases:
            measure(benchmark, table, case, contenders, **shape)
        rows = [
            row.device_us for row in benchmark.rows if row.table == table and row.label != SKEWED
        ]
        gains = [
            min(times.get(peer, math.inf) for peer in ("fa2", "xqa")) / times["ours"]
            for times in rows
        ]
        if all(map(math.isfinite, gains)):
            print(
                f"{statistics.geometric_mean(gains):.2f}x FlashInfer's better back end (geometric mean)"
            )


if __name__ == "__main__":
    main()
