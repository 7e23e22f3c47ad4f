"""`write_latent_cache` and `gather_latent_cache`."""

from typing import Any, NamedTuple

import torch

from . import heuristics, reference
from ._runtime.arguments import (
    Scale,
    integer,
    join_scale,
    require_choice,
    require_scale,
    require_tensor,
    split_scale,
)
from ._runtime.hardware import Hardware
from ._runtime.integers import ceil_div, power_of_two_above, power_of_two_below
from ._runtime.operator import Operator, Runner, do_nothing, preceded_by
from ._runtime.slots import validate_slots
from ._runtime.spec import HALF_DTYPES, INDEX_DTYPES, Spec
from ._sequences import validate_sequences
from .layouts import LAYOUTS, TILED_LATENT, TILED_ROPE, require_cache, row_values

Tensor = torch.Tensor
_GATHERED_DTYPES = (*HALF_DTYPES, torch.float32)


def write_latent_cache(
    latent: Tensor,
    k_pe: Tensor | None,
    cache: Tensor,
    slots: Tensor,
    *,
    layout: str = "flat",
    scale: Scale = 1.0,
    validate: bool = False,
) -> None:
    """Quantise the first `len(slots)` tokens into their rows of the cache.

    Args:
        latent: `[s, 512]`, or any width in the flat layout.
        k_pe: `[s, rope]` or `[s, 1, rope]`; None or a width of 0 for a model with no rope.
        cache: `[pages, page_size, row]`, in FP8 or uint8.
        slots: `page * page_size + offset` for each token. One outside the cache is skipped.
        layout: "flat" stores `x / scale` in FP8. "tiled" is FlashMLA's row of 656 bytes.
        scale: A float or an fp32 scalar tensor, for the flat layout.
        validate: Sync, and raise for a slot past the cache's end.
    """
    require_tensor("latent", latent, 2)
    require_choice("layout", layout, LAYOUTS)
    scales, factor = split_scale("scale", scale)
    scaled = layout == "tiled" and (scales is not None or factor != 1)
    _write_op(latent, k_pe, cache, slots, scales, factor, layout, scaled, bool(validate))


def gather_latent_cache(
    cache: Tensor,
    block_table: Tensor,
    cu_seqlens: Tensor,
    total_tokens: int,
    *,
    layout: str = "flat",
    scale: Scale = 1.0,
    starts: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
    validate: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Dequantise the sequences' rows, end to end, into `[total_tokens, latent + rope]`.

    Args:
        cache: `[pages, page_size, row]`.
        block_table: `[B, width]` page ids.
        cu_seqlens: `[B + 1]` ascending bounds of the sequences in the result.
        total_tokens: The result's rows. Those of no sequence become zeros.
        layout: As it was written.
        scale: As it was written.
        starts: `[B]`, the position from which each sequence is read; 0 by default.
        dtype: bf16, fp16 or fp32.
        validate: Sync, and raise for a bad bound, start or page id in place of giving NaN.
        out: Receives the result.
    """
    require_tensor("cache", cache, 3)
    require_choice("layout", layout, LAYOUTS)
    require_choice("dtype", dtype, _GATHERED_DTYPES)
    tokens = integer("total_tokens", total_tokens, 0)
    scales, factor = split_scale("scale", scale)
    if out is None:
        out = cache.new_empty((tokens, row_values(cache.shape[2], layout)), dtype=dtype)
    scaled = layout == "tiled" and (scales is not None or factor != 1)
    _gather_op(
        cache, block_table, cu_seqlens, starts, scales, out, factor,
        tokens, dtype, layout, scaled, bool(validate),
    )  # fmt: skip
    return out


class _RowFormat(NamedTuple):
    """A row's values are moved as a main block and a tail."""

    main: int
    tail: int
    main_block: int
    tail_block: int
    tiled: bool
    e5m2: bool
    native_fp8: bool
    page_size: int
    page_stride: int
    row_stride: int


def _launch(
    kernel: Any, card: Hardware, cache: Spec, layout: str, parts: tuple[int, int], **fixed: int
) -> Runner:
    from ._runtime.launch import Launch

    main, tail = parts
    row = _RowFormat(
        main, tail, power_of_two_above(main), tail and power_of_two_above(tail), layout == "tiled",
        cache.dtype == torch.float8_e5m2, card.exact_fp8_casts,
        cache.shape[1], cache.strides[0], cache.stride(1),
    )  # fmt: skip
    blocking = heuristics.cache_blocking(card, fixed["count"], row.main_block + row.tail_block)
    return Launch(
        kernel,
        (ceil_div(fixed["count"], blocking.rows),),
        **fixed,
        C=row,
        BLOCK=blocking.rows,
        DEPENDENT=card.dependent_launch,
        launch_pdl=card.dependent_launch,
        num_warps=blocking.warps,
    )


def _prepare_write(
    card: Hardware | None,
    latent: Spec,
    k_pe: Spec | None,
    cache: Spec,
    slots: Spec,
    scale: Spec | None,
    layout: str,
    scaled: bool,
    validate: bool,
) -> Runner:
    require_cache(cache, layout, scaled)
    tokens, rank = latent.shape
    latent.require_rows(HALF_DTYPES, (tokens, TILED_LATENT if layout == "tiled" else rank))
    if k_pe:
        k_pe.require_rows((latent.dtype,), (tokens, "rope"), (tokens, 1, "rope"))
    rope = k_pe.shape[-1] if k_pe else 0
    if layout == "flat":
        cache.require_shape(("pages", "page_size", rank + rope))
    elif rope not in (0, TILED_ROPE):
        raise ValueError(
            f'k_pe has {rope} channels; the "tiled" layout expects {TILED_ROPE} or none'
        )
    slots.require_rows(INDEX_DTYPES, ("tokens",))
    if slots.shape[0] > tokens:
        raise ValueError(
            f"slots has {slots.shape[0]} entries; expected at most latent's {tokens} rows"
        )
    require_scale(scale)
    if slots.empty:
        return do_nothing

    def run_reference(*arguments: Any) -> None:
        reference.write_latent_cache(
            *arguments[:4], layout=layout, scale=join_scale(*arguments[4:])
        )

    run: Runner = run_reference
    if card is not None:
        from .kernels.latent_cache import write_rows

        run = _launch(
            write_rows, card, cache, layout, (rank, rope),
            count=slots.shape[0],
            capacity=cache.shape[0] * cache.shape[1],
            latent_stride=latent.stride(0),
            rope_stride=k_pe.stride(0) if k_pe else 0,
        )  # fmt: skip
    return preceded_by(lambda *given: validate_slots(given[3], given[2]), run) if validate else run


def _prepare_gather(
    card: Hardware | None,
    cache: Spec,
    block_table: Spec,
    cu_seqlens: Spec,
    starts: Spec | None,
    scale: Spec | None,
    out: Spec,
    tokens: int,
    dtype: torch.dtype,
    layout: str,
    scaled: bool,
    validate: bool,
) -> Runner:
    require_cache(cache, layout, scaled)
    block_table.require_rows(INDEX_DTYPES, ("B", "width"))
    sequences, width = block_table.shape[0], row_values(cache.shape[2], layout)
    cu_seqlens.require_rows(INDEX_DTYPES, (sequences + 1,))
    if starts:
        starts.require_rows(INDEX_DTYPES, (sequences,))
    require_scale(scale)
    out.require_rows((dtype,), (tokens, width))
    if tokens == 0:
        return do_nothing
    if sequences == 0:
        return lambda *given: given[5].zero_()

    def run_reference(*arguments: Any) -> None:
        cache, table, bounds, starts, scales, out, factor = arguments
        reference.gather_latent_cache(
            cache,
            table,
            bounds,
            tokens,
            layout=layout,
            scale=join_scale(scales, factor),
            starts=starts,
            out=out,
        )

    run: Runner = run_reference
    if card is not None:
        from .kernels.latent_cache import gather_rows

        main, first_step = power_of_two_below(width), 1
        while first_step * 32 < sequences:
            first_step *= 32
        run = _launch(
            gather_rows, card, cache, layout, (main, width - main),
            count=tokens,
            sequences=sequences,
            first_step=first_step,
            pages=cache.shape[0],
            table_stride=block_table.stride(0),
            table_width=block_table.shape[1],
            out_stride=out.stride(0),
        )  # fmt: skip
    return (
        preceded_by(lambda *given: validate_sequences(tokens, *given[:4]), run) if validate else run
    )


_write_op = Operator(
    "mla_fp8_pack::write_latent_cache",
    "Tensor latent, Tensor? k_pe, Tensor(a!) cache, Tensor slots, Tensor? scale, float factor, "
    "str layout, bool scaled, bool validate",
    _prepare_write,
)
_gather_op = Operator(
    "mla_fp8_pack::gather_latent_cache",
    "Tensor cache, Tensor block_table, Tensor cu_seqlens, Tensor? starts, Tensor? scale, "
    "Tensor(a!) out, float factor, "
    "SymInt tokens, ScalarType dtype, str layout, bool scaled, bool validate",
    _prepare_gather,
)
