"""`write_latent_cache` and `gather_latent_cache`."""

import dataclasses
from typing import NamedTuple

import torch

from . import reference
from ._cache_checks import require_cache, require_new_rows, validate_sequences
from ._heuristics import cache_blocking
from ._runtime.arguments import (
    Scale,
    integer,
    join_scale,
    require_choice,
    require_scale,
    require_tensor,
    split_scale,
)
from ._runtime.call import Call, T, Written
from ._runtime.formats import LAYOUTS, cache_format, row_channels
from ._runtime.hardware import Hardware
from ._runtime.integers import ceil_div, power_of_two_above, power_of_two_below
from ._runtime.launch import Kernel, Launch
from ._runtime.operator import Operator
from ._runtime.plan import Plan, Step
from ._runtime.slots import validate_slots
from ._runtime.spec import HALF_DTYPES, INDEX_DTYPES, Spec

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
        latent: `[s, 512]`, or any width in the flat layout. V4's and V4.1's rows come whole, or as
            `[s, 448]` beside their rope.
        k_pe: `[s, rope]` or `[s, 1, rope]`; None or a width of 0 for a model with no rope.
        cache: `[pages, page_size, row]`, in FP8, uint8 or, if flat, the latent's dtype.
        slots: `page * page_size + offset` for each token. One outside the cache is skipped.
        layout: "flat" stores `x / scale`. "tiled" is FlashMLA's row of 656 bytes, or of 528
            without its rope. "v4", "v4.1" and "v4.1-fp4" are DeepSeek's rows of 584, 528 and 288.
        scale: A float or an fp32 scalar tensor, for the flat layout.
        validate: Sync, and raise for a slot past the cache's end.
    """
    require_tensor("latent", latent, 2)
    require_choice("layout", layout, LAYOUTS)
    call = _Write(latent=latent, k_pe=k_pe, cache=cache, slots=slots, layout=layout)
    call.scale, call.factor = split_scale("scale", scale)
    call.scaled = layout != "flat" and (call.scale is not None or call.factor != 1)
    call.validate = bool(validate)
    _write.run(call)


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
    if out is None:
        width = row_channels(cache.shape[2], layout)
        out = cache.new_empty(size=(tokens, width), dtype=dtype)
    call = _Gather(
        cache=cache, block_table=block_table, cu_seqlens=cu_seqlens, starts=starts, out=out,
        tokens=tokens, dtype=dtype, layout=layout,
    )  # fmt: skip
    call.scale, call.factor = split_scale("scale", scale)
    call.scaled = layout != "flat" and (call.scale is not None or call.factor != 1)
    call.validate = bool(validate)
    _gather.run(call)
    return out


@dataclasses.dataclass(slots=True)
class _Write(Call[T]):
    latent: T
    k_pe: T | None
    cache: Written[T]
    slots: T
    layout: str
    scale: T | None = None
    factor: float = 1.0
    scaled: bool = False
    validate: bool = False


@dataclasses.dataclass(slots=True)
class _Gather(Call[T]):
    cache: T
    block_table: T
    cu_seqlens: T
    starts: T | None
    out: Written[T]
    tokens: int
    dtype: torch.dtype
    layout: str
    scale: T | None = None
    factor: float = 1.0
    scaled: bool = False
    validate: bool = False


class _Parts(NamedTuple):
    """A row's values are moved as a main block and a tail."""

    main: int
    tail: int
    main_block: int
    tail_block: int


def _launch(
    kernel: Kernel,
    card: Hardware,
    call: _Write[Spec] | _Gather[Spec],
    main: int,
    tail: int,
    count: int,
    **fixed: int,
) -> Launch:
    parts = _Parts(main, tail, power_of_two_above(main), tail and power_of_two_above(tail))
    blocking = cache_blocking(card, count, parts.main_block + parts.tail_block)
    return Launch(
        kernel,
        (ceil_div(count, blocking.rows),),
        count=count,
        **fixed,
        F=cache_format(card, call.cache, call.scale, call.layout),
        PARTS=parts,
        BLOCK=blocking.rows,
        DEPENDENT=card.dependent_launch,
        launch_pdl=card.dependent_launch,
        num_warps=blocking.warps,
    )


def _plan_write(card: Hardware | None, call: _Write[Spec]) -> Plan:
    latent, k_pe, cache, slots = call.latent, call.k_pe, call.cache, call.slots
    require_cache(cache, call.layout, call.scaled)
    rank, rope = latent.shape[1], require_new_rows(latent, k_pe, cache, slots, call.layout)
    require_scale(call.scale)
    if slots.empty:
        return Plan()

    write: Step = _write_reference
    if card is not None:
        write = _launch(
            _WRITE_ROWS, card, call, rank, rope, slots.shape[0],
            capacity=cache.shape[0] * cache.shape[1],
            latent_stride=latent.stride(0),
            rope_stride=k_pe.stride(0) if k_pe else 0,
        )  # fmt: skip
    return Plan([_validate_write, write] if call.validate else [write])


def _validate_write(call: _Write[Tensor]) -> None:
    validate_slots(call.slots, call.cache)


def _write_reference(call: _Write[Tensor]) -> None:
    scale = join_scale(call.scale, call.factor)
    reference.write_latent_cache(
        call.latent, call.k_pe, call.cache, call.slots, layout=call.layout, scale=scale
    )


def _plan_gather(card: Hardware | None, call: _Gather[Spec]) -> Plan:
    cache, block_table = call.cache, call.block_table
    require_cache(cache, call.layout, call.scaled)
    block_table.require_rows(INDEX_DTYPES, ("B", "width"))
    sequences, width = block_table.shape[0], row_channels(cache.shape[2], call.layout)
    call.cu_seqlens.require_rows(INDEX_DTYPES, (sequences + 1,))
    if call.starts:
        call.starts.require_rows(INDEX_DTYPES, (sequences,))
    require_scale(call.scale)
    call.out.require_rows((call.dtype,), (call.tokens, width))
    if call.tokens == 0:
        return Plan()
    if sequences == 0:
        return Plan([lambda call: call.out.zero_()])

    gather: Step = _gather_reference
    if card is not None:
        main, first_step = power_of_two_below(width), 1
        while first_step * 32 < sequences:
            first_step *= 32
        gather = _launch(
            _GATHER_ROWS, card, call, main, width - main, call.tokens,
            sequences=sequences,
            first_step=first_step,
            pages=cache.shape[0],
            table_stride=block_table.stride(0),
            table_width=block_table.shape[1],
            out_stride=call.out.stride(0),
        )  # fmt: skip
    return Plan([_validate_gather, gather] if call.validate else [gather])


def _validate_gather(call: _Gather[Tensor]) -> None:
    validate_sequences(call.tokens, call.cache, call.block_table, call.cu_seqlens, call.starts)


def _gather_reference(call: _Gather[Tensor]) -> None:
    reference.gather_latent_cache(
        call.cache, call.block_table, call.cu_seqlens, call.tokens, layout=call.layout,
        scale=join_scale(call.scale, call.factor), starts=call.starts, out=call.out,
    )  # fmt: skip


_WRITE_ROWS = Kernel("._kernels.latent_cache", "write_rows", __package__)
_GATHER_ROWS = Kernel("._kernels.latent_cache", "gather_rows", __package__)
_write = Operator("write_latent_cache", _Write, _plan_write)
_gather = Operator("gather_latent_cache", _Gather, _plan_gather)
