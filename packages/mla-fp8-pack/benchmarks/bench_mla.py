"""The FP8 data path beside eager PyTorch, `torch.compile` and a copy of as many bytes."""

import functools
from collections.abc import Callable
from typing import Any

import torch

import mla_fp8_pack as ours
from kernel_testing import share_differing
from kernel_testing.bench import Benchmark, Contender, argument_parser
from kernel_testing.inputs.mla import MODELS, MlaDims, make_latents, make_pack_inputs, make_paging
from mla_fp8_pack import reference

DEEPSEEK = MODELS["DeepSeek V3"]
PACK = [(16, 64), (16, 1024), (16, 8192), (128, 16), (128, 256), (128, 16384)]
SWEEP = [(heads, tokens) for heads in (5, 12, 20, 40, 128) for tokens in (100, 500, 3000, 20000)]
PAGE_SIZE = 64
# A row's bytes and its latent's channels, beside a rope of 64.
ROWS = {"flat": (576, 512), "tiled": (656, 512), "v4": (584, 448), "v4.1": (528, 448)}
ROWS["v4.1-fp4"] = (288, 448)
REORDERED = {"project": 0.05, "rotate": 1e-4}  # bytes that a sum in another order may change
Call = Callable[[Any, Any], Any]  # of a module of ops and a set of inputs


def measure(
    benchmark: Benchmark,
    table: str,
    label: str,
    size: int,
    make: Callable[[], Any],
    call: Call,
    **peers: Contender,
) -> None:
    def check(name: str, inputs: Any, results: Any) -> float:
        """The share of bytes unlike the reference's. Compiled code may round otherwise."""
        if name == "copy":
            return 0.0
        results = [result.clone() for result in results]
        share = max(map(share_differing, results, call(reference, inputs)))
        if share > (0.05 if name == "compiled" else REORDERED.get(table, 0)):
            raise AssertionError(f"{share:.2g} of the bytes differ from the reference")
        return share

    def copy(_: Any) -> Any:
        source = torch.randint(255, (size // 2,), dtype=torch.uint8, device="cuda")
        return functools.partial(
            torch.neg, source.view(torch.int32), out=torch.empty_like(source).view(torch.int32)
        )

    contenders: dict[str, Contender] = {
        "ours": lambda inputs: functools.partial(call, ours, inputs),
        **peers,
    }
    if table != "project":
        contenders.update(
            eager=lambda inputs: functools.partial(call, reference, inputs), copy=copy
        )
    benchmark.measure(table, label, size, make, contenders, check)


def packed_outputs(tokens: int, dims: MlaDims) -> dict[str, torch.Tensor]:
    widths = {"k_out": dims.nope + dims.rope, "v_out": dims.value}
    return {
        name: torch.empty(tokens, dims.heads, width, dtype=torch.float8_e4m3fn, device="cuda")
        for name, width in widths.items()
    }


def compiled(call: Call) -> Contender:
    torch.compiler.reset()
    function = torch.compile(call, dynamic=False)
    return lambda inputs: functools.partial(function, reference, inputs)


def pack(
    benchmark: Benchmark, table: str, label: str, tokens: int, dims: MlaDims, with_compiled: bool
) -> None:
    def call(ops: Any, inputs: Any) -> Any:
        return ops.mla_kv_pack_quantize_fp8(
            *inputs[0], 0.5, 2.0, **(inputs[1] if ops is ours else {})
        )

    def make() -> Any:
        return make_pack_inputs(tokens, dims, "cuda"), packed_outputs(tokens, dims)

    size = tokens * (dims.heads * (3 * (dims.nope + dims.value) + dims.rope) + 2 * dims.rope)
    measure(
        benchmark,
        table,
        label,
        size,
        make,
        call,
        **({"compiled": compiled(call)} if with_compiled else {}),
    )


def cache_ops(
    benchmark: Benchmark, table: str, tokens: int, layout: str, with_compiled: bool
) -> None:
    row, rank = ROWS[layout]

    def make() -> Any:
        paging = make_paging([tokens // 8] * 8, PAGE_SIZE, "cuda")
        cache = torch.zeros(paging.pages, PAGE_SIZE, row, dtype=torch.uint8, device="cuda")
        latents = make_latents(tokens, DEEPSEEK._replace(latent=rank), "cuda")
        if table == "gather":
            ours.write_latent_cache(*latents, cache, paging.slots, layout=layout)
        return latents, cache, torch.zeros_like(cache), paging, torch.cat(latents, 1)

    def write(ops: Any, inputs: Any) -> Any:
        latents, our_cache, other_cache, paging, _ = inputs
        cache = our_cache if ops is ours else other_cache
        ops.write_latent_cache(*latents, cache, paging.slots, layout=layout)
        return (cache,)

    def gather(ops: Any, inputs: Any) -> Any:
        _, cache, _, paging, out = inputs
        sequences = (paging.block_table, paging.cu_seqlens, tokens)
        return (
            ops.gather_latent_cache(
                cache, *sequences, layout=layout, out=out if ops is ours else None
            ),
        )

    call = write if table == "write" else gather
    peers = {"compiled": compiled(call)} if with_compiled else {}
    measure(
        benchmark,
        table,
        f"{tokens} tokens, {layout}",
        tokens * (2 * (rank + 64) + row),
        make,
        call,
        **peers,
    )


def rotate(benchmark: Benchmark, tokens: int, heads: int, layout: str) -> None:
    row = 576 if layout == "flat" else 656
    cos_sin, weight = (
        torch.rand(4096, 64, device="cuda"),
        torch.randn(512, device="cuda").bfloat16(),
    )

    def make() -> Any:
        paging = make_paging([tokens // 8] * 8, PAGE_SIZE, "cuda")
        caches = torch.zeros(2, paging.pages, PAGE_SIZE, row, dtype=torch.uint8, device="cuda")
        q_pe = torch.randn(tokens, heads, 64, dtype=torch.bfloat16, device="cuda")
        positions = torch.arange(tokens, device="cuda") % len(cos_sin)
        given = q_pe, *make_latents(tokens, DEEPSEEK, "cuda"), positions, cos_sin
        return given, caches.unbind(), paging.slots, torch.empty_like(q_pe)

    def call(ops: Any, inputs: Any) -> Any:
        given, caches, slots, out = inputs
        cache, out = (caches[0], out) if ops is ours else (caches[1], None)
        options = {"norm_weight": weight, "layout": layout, "out": out}
        return ops.rotate_and_write_latent(*given, cache, slots, **options), cache

    size = tokens * (2 * 576 + row + 4 * 64 * heads)
    measure(benchmark, "rotate", f"{heads} x {tokens}, {layout}", size, make, call)


def project(benchmark: Benchmark, tokens: int, dims: MlaDims) -> None:
    columns = dims.heads * (dims.nope + dims.value)

    def make() -> Any:
        latent, k_pe = make_latents(tokens, dims, "cuda")
        weight = torch.randn(columns, dims.latent, dtype=torch.bfloat16, device="cuda") / 16
        return (latent, weight, k_pe), packed_outputs(tokens, dims)

    def call(ops: Any, inputs: Any) -> Any:
        outputs = inputs[1] if ops is ours else {}
        return ops.project_pack_fp8(*inputs[0], num_heads=dims.heads, nope_dim=dims.nope, **outputs)

    def two_steps(inputs: Any) -> Any:
        (latent, weight, k_pe), outputs = inputs
        k_nope, v = (
            (latent @ weight.T).view(tokens, dims.heads, -1).split([dims.nope, dims.value], -1)
        )
        return ours.mla_kv_pack_quantize_fp8(k_nope, k_pe, v, **outputs)

    size = tokens * (columns + dims.heads * dims.rope + 2 * 576) + 2 * columns * dims.latent
    peers: dict[str, Contender] = {
        "cublas-then-pack": lambda inputs: functools.partial(two_steps, inputs)
    }
    measure(benchmark, "project", f"{dims.heads} x {tokens}", size, make, call, **peers)


def main() -> None:
    parser = argument_parser(
        __doc__, ["pack", "pack-sweep", "write", "gather", "rotate", "project"]
    )
    parser.add_argument(
        "--no-compile", action="store_true", help="leave out torch.compile, which is slow to start"
    )
    options = parser.parse_args()
    benchmark, with_compiled = Benchmark(options.output), not options.no_compile
    if "pack" in options.tables:
        for heads, tokens in PACK:
            pack(
                benchmark,
                "pack",
                f"{heads} x {tokens}",
                tokens,
                DEEPSEEK._replace(heads=heads),
                with_compiled,
            )
        for model in ("GLM-4.7-Flash", "GLM-5", "GLM-5.3-Flash"):
            tokens = 2**20 // MODELS[model].heads
            pack(
                benchmark, "pack", f"{model} x {tokens}", tokens, MODELS[model], with_compiled=False
            )
    for heads, tokens in SWEEP if "pack-sweep" in options.tables else ():
        dims = DEEPSEEK._replace(heads=heads)
        pack(benchmark, "pack-sweep", f"{heads} x {tokens}", tokens, dims, with_compiled=False)
    for table in ("write", "gather"):
        for layout in ROWS if table in options.tables else ():
            for tokens in (64, 65536, 524288):
                cache_ops(benchmark, table, tokens, layout, with_compiled and tokens == 65536)
    for heads, layout in ((16, "flat"), (16, "tiled"), (128, "tiled")):
        for tokens in (64, 65536) if "rotate" in options.tables else ():
            rotate(benchmark, tokens, heads, layout)
    if "project" in options.tables:
        for heads, tokens in ((16, 4096), (16, 32768), (128, 4096), (128, 16384)):
            project(benchmark, tokens, DEEPSEEK._replace(heads=heads))


if __name__ == "__main__":
    main()
