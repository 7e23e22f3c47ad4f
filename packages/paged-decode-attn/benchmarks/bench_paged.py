"""Paged attention beside FlashAttention-3, FlashMLA and FlashInfer, where they are to be had."""

import ast
import functools
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import vllm_peers
from kernel_testing.bench import Benchmark, Contender, argument_parser
from kernel_testing.inputs.paged import PagedInputs, assert_attention_close, make_paged_inputs
from paged_decode_attn import paged_decode_attention, reference
from paged_decode_attn._attention.choice import FAMILIES, forced

try:
    import flashinfer
except ImportError:
    flashinfer = None

Case = tuple[str, Sequence[int], dict[str, Any]]
Contenders = dict[str, Contender | list[Contender]]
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
    ("1 x 65536 with 63 x 256", [65536] + [256] * 63, {}),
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
MANY_HEADS = [even(32, 4096, f"{heads} heads", **{**MLA, "heads": heads}) for heads in (64, 128)]
PREFILL = [even(rows, length, tokens=length) for rows, length in ((1, 1024), (1, 8192), (8, 2048))]
CHUNKS = [even(1, 32768, f"{tokens} new", tokens=tokens) for tokens in (16, 64, 512)]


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


def after_plain_kernel(contender: Contender | list[Contender]) -> Any:
    """An ordinary kernel before each call, included in the time, so that calls cannot overlap."""
    if isinstance(contender, list):
        return [after_plain_kernel(setting) for setting in contender]

    def build(inputs: PagedInputs) -> Any:
        call, counter = contender(inputs), torch.zeros(1, device="cuda")
        return lambda: (counter.add_(1), call())[1]

    return build


def measure(
    benchmark: Benchmark, table: str, case: Case, contenders: Contenders, **more: Any
) -> None:
    label, lengths, shape = case
    shape = {"poison": False, **shape, **more}
    _, keys, values, *_ = make_paged_inputs([1], "cpu", **shape).tensors
    key_bytes = keys[0, 0].nbytes + (shape.get("layout") != "mla") * values[0, 0].nbytes
    rows = sorted({0, len(lengths) // 3, len(lengths) // 2, len(lengths) - 1})
    exact: Any = None

    def check(name: str, inputs: PagedInputs, result: torch.Tensor) -> float:
        """The relative error against float64, on at most four rows."""
        nonlocal exact
        if exact is None:
            query, keys, values, table, lengths = inputs.tensors
            exact = reference.paged_decode_attention(
                query[rows].double(), keys, values, table[rows], lengths[rows]
            )
        assert_attention_close(result[rows], exact)
        return float((result[rows] - exact).norm() / exact.norm())

    make = functools.partial(make_paged_inputs, lengths, "cuda", **shape)
    benchmark.measure(table, label, sum(lengths) * key_bytes, make, contenders, check)


def tables(with_vllm: bool) -> dict[str, tuple[list[Case], Contenders, dict[str, Any]]]:
    mine: Contenders = {"ours": ours}
    with_fa3: Contenders = {**mine, "fa3": vllm_peers.FLASH_ATTENTION_3} if with_vllm else mine
    latent: Contenders = {**with_fa3, "flashmla": vllm_peers.flash_mla} if with_vllm else mine
    everyone: Contenders = {**with_fa3, "fa2": fa2, "xqa": xqa} if flashinfer else with_fa3
    separated = {name: after_plain_kernel(contender) for name, contender in everyone.items()}
    invariant: Contenders = {"ours": functools.partial(ours, batch_invariant=True)}
    return {
        "decode": (MAIN, everyone, {}),
        "other-shapes": (OTHER_SHAPES, everyone, {}),
        "separated": ([MAIN[index] for index in (0, 1, 4, 6, 7)], separated, {}),
        "fp8": (LARGE, mine, {"cache_dtype": torch.float8_e4m3fn}),
        "four-tokens": (LARGE, mine, {"tokens": 4}),
        "batch-invariant": (LARGE, invariant, {}),
        "mla": (LATENT + MANY_HEADS, latent, {}),
        "mla-fp8": (LATENT, mine, {"cache_dtype": torch.float8_e4m3fn}),
        "prefill": (PREFILL, {**with_fa3, "sdpa-flash": sdpa_flash}, {}),
        "chunks": (CHUNKS, with_fa3, {}),
    }


def setting(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    return name, ast.literal_eval(value)


def main() -> None:
    parser = argument_parser(__doc__, list(tables(with_vllm=False)))
    parser.add_argument("--vllm", type=Path, help=f"vLLM {vllm_peers.WHEEL}'s wheel, unpacked")
    parser.add_argument("--family", choices=FAMILIES, help="give it every row")
    parser.add_argument("--tiling", nargs="+", type=setting, default=[], metavar="FIELD=VALUE")
    options = parser.parse_args()
    if options.vllm:
        vllm_peers.load(options.vllm)
    else:
        print("Without --vllm, FlashAttention-3 and FlashMLA are left out.")
    if not flashinfer:
        print("FlashInfer is not installed, so it is left out.")
    benchmark = Benchmark(options.output, **({"vllm": vllm_peers.WHEEL} if options.vllm else {}))
    for table in options.tables:
        cases, contenders, shape = tables(bool(options.vllm))[table]
        with forced(options.family, **dict(options.tiling)):
            for case in cases:
                measure(benchmark, table, case, contenders, **shape)
        rows = [row.device_us for row in benchmark.rows if row.table == table]
        if all(len(times) > 1 for times in rows):
            gains = [
                min(time for name, time in times.items() if name != "ours") / times["ours"]
                for times in rows
            ]
            print(f"{statistics.geometric_mean(gains):.2f}x each row's best peer (geometric mean)")


if __name__ == "__main__":
    main()
