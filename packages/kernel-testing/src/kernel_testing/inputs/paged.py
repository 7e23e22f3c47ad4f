"""Paged attention inputs: shuffled pages, NaN in all unused memory, wild ids in unused slots."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from ..compare import assert_close_to_float64
from ..memory import Device, poisoned

LAYOUTS = ("token-major", "head-major", "combined", "side-by-side")
_WILD_IDS = (-1, 2**31 - 1, -(2**31), 123_456_789)


@dataclasses.dataclass
class PagedInputs:
    query: torch.Tensor
    key_cache: torch.Tensor
    value_cache: torch.Tensor
    block_table: torch.Tensor
    seq_lens: torch.Tensor
    options: dict[str, Any]  # the keywords that the layout needs

    @property
    def tensors(self) -> tuple[torch.Tensor, ...]:
        return self.query, self.key_cache, self.value_cache, self.block_table, self.seq_lens


def make_paged_inputs(
    lengths: Sequence[int],
    device: Device,
    *,
    heads: int = 32,
    kv_heads: int = 8,
    head_dim: int = 128,
    value_dim: int | None = None,
    page_size: int = 16,
    tokens: int | Sequence[int] | None = None,
    dtype: torch.dtype = torch.bfloat16,
    cache_dtype: torch.dtype | None = None,
    index_dtype: torch.dtype = torch.int32,
    layout: str = "token-major",
    flat_table: bool = False,
    window: int | None = None,
    table_width: int = 0,
    poison: bool = True,
) -> PagedInputs:
    """`tokens` is None for `[B, Hq, D]`, an int for `[B, T, Hq, D]`, or each ragged row's count.

    `layout` is one of `LAYOUTS`, or "mla" for values that are the keys' first channels. Peers that
    read past a row's end need `poison=False`. A `cache_dtype` of uint8 gives NVFP4.
    """
    rows = len(lengths)
    row_tokens = list(tokens) if isinstance(tokens, Sequence) else [tokens or 1] * rows
    row_pages = [math.ceil(max(length, 0) / page_size) for length in lengths]
    width = max([table_width, *row_pages])
    pool_pages = sum(row_pages) + 2
    columns = torch.arange(width)
    owned = columns < torch.tensor(row_pages, dtype=torch.long)[:, None]
    table = torch.zeros(rows, width, dtype=torch.long)
    table[owned] = torch.randperm(pool_pages)[: sum(row_pages)]

    shape = (pool_pages, page_size, kv_heads)
    dims, nvfp4 = (head_dim, value_dim or head_dim), cache_dtype == torch.uint8
    if nvfp4:
        caches = _caches(layout, shape, dims[0] // 2, dims[1] // 2, torch.uint8, device)
        scales = _caches(layout, shape, dims[0] // 16, dims[1] // 16, torch.float8_e4m3fn, device)
        for codes in caches:
            codes.random_(256)
    else:
        caches = scales = _caches(layout, shape, *dims, cache_dtype or dtype, device)
    live = torch.full((pool_pages, page_size), not poison)
    if poison:
        ends = torch.tensor(lengths, dtype=torch.long)[:, None, None]
        new = torch.tensor(row_tokens, dtype=torch.long)[:, None, None]
        positions = columns[:, None] * page_size + torch.arange(page_size)
        seen = (positions < ends) & (positions > (ends - new - window if window else -1))
        live[table[owned]] = seen[owned]
        unused = ~seen.any(-1)
        table[unused] = torch.tensor(_WILD_IDS)[torch.randint(4, (int(unused.sum()),))]
    for cache in scales[:1] if layout == "mla" else scales:
        numbers = torch.randn(cache.shape, dtype=dtype, device=device)
        cache.copy_(numbers.abs() / 3 if nvfp4 else numbers)  # either way, values of about 1
        if poison:
            cache.view(torch.int8).masked_fill_(~live.to(device)[..., None, None], -1)

    def indices(values: Any) -> torch.Tensor:
        return torch.as_tensor(values).to(device, index_dtype)

    options: dict[str, Any] = {} if window is None else {"window": window}
    if nvfp4:
        options["block_scales"] = scales
    leading = (rows,) if tokens is None else (rows, tokens)
    if isinstance(tokens, Sequence):
        leading = (sum(tokens),)
        options["cu_seqlens_q"] = indices([0, *itertools.accumulate(tokens)])
    if flat_table:
        table = table[owned]
        options["page_indptr"] = indices([0, *itertools.accumulate(row_pages)])
    query = torch.randn(*leading, heads, head_dim, dtype=dtype, device=device)
    return PagedInputs(query, *caches, indices(table), indices(list(lengths)), options)


def random_tree(tokens: int, device: Device) -> torch.Tensor:
    """A mask in which each token sees itself and its ancestors."""
    mask = torch.eye(tokens, dtype=torch.bool, device="cpu")
    for token in range(1, tokens):
        mask[token] |= mask[int(torch.randint(token, ()))]
    return mask.to(device)


def share_prefixes(inputs: PagedInputs, bounds: Sequence[int], lengths: Sequence[int]) -> None:
    """Give each group's rows the pages of its longest one for a prefix, and add the option."""
    table, indptr = inputs.block_table, inputs.options.get("page_indptr")
    rows = list(table) if indptr is None else table.tensor_split(indptr[1:-1].tolist())
    for (first, end), length in zip(itertools.pairwise(bounds), lengths, strict=True):
        if first < end:
            source = rows[first + int(inputs.seq_lens[first:end].argmax())]
            pages = source[: math.ceil(length / inputs.key_cache.shape[1])].clone()
            for row in rows[first:end]:
                row[: len(pages)] = pages[: len(row)]
    inputs.options["shared_prefix"] = tuple(table.new_tensor(list(x)) for x in (bounds, lengths))


def assert_attention_close(
    actual: torch.Tensor, exact: torch.Tensor, value_size: float = 1
) -> None:
    """One rounding of the result, plus that of the weights, for values of about `value_size`.

    Each weight is off by at most eps / 2 of itself, and a weighted mean of normal values stays
    within 3 of the result.
    """
    atol = 1.5 * torch.finfo(actual.dtype).eps * value_size
    assert_close_to_float64(actual, exact, ulps=0.5, atol=atol)
    # Long rows have small outputs, where only a relative bound would notice a missed key.
    error, size = (actual - exact).nan_to_num().norm(dim=-1), exact.nan_to_num().norm(dim=-1)
    limits = torch.finfo(actual.dtype)
    allowed = 2 * limits.eps * size + limits.eps * limits.tiny * math.sqrt(actual.shape[-1])
    if (error > allowed).any():
        place = (error > allowed).nonzero()[0].tolist()
        share = float((error / size)[tuple(place)])
        raise AssertionError(f"the head at {place} is off by {share:.2g} of its norm")


def assert_fp8_dots_close(actual: torch.Tensor, exact: torch.Tensor) -> None:
    """A weight in e4m3 is off by up to 1/16 of itself, and by 2.7% on the mean."""
    if not torch.equal(actual.isnan(), exact.isnan()):
        raise AssertionError("the results have NaN in different places")
    error, size = (actual - exact).nan_to_num().norm(dim=-1), exact.nan_to_num().norm(dim=-1)
    if (error > size / 16).any() or error.norm() > 0.03 * size.norm():
        worst, whole = float((error / size).nan_to_num().max()), float(error.norm() / size.norm())
        raise AssertionError(f"a head is off by {worst:.2g} of its norm, and all by {whole:.2g}")


def _caches(
    layout: str,
    shape: tuple[int, int, int],
    dim: int,
    value_dim: int,
    dtype: torch.dtype,
    device: Device,
) -> tuple[torch.Tensor, torch.Tensor]:
    pages, page_size, heads = shape
    if layout == "token-major":
        return poisoned((*shape, dim), dtype, device), poisoned((*shape, value_dim), dtype, device)
    if layout == "mla":
        keys = poisoned((*shape, dim), dtype, device)
        return keys, keys[..., :value_dim]
    if layout == "combined":
        pool = poisoned((pages, 2, page_size, heads, max(dim, value_dim)), dtype, device)
        return pool[:, 0, ..., :dim], pool[:, 1, ..., :value_dim]
    if layout == "side-by-side":
        pool = poisoned((pages, heads, page_size, dim + value_dim), dtype, device).transpose(1, 2)
        return pool[..., :dim], pool[..., dim:]
    if layout == "head-major":
        keys, values = (
            poisoned((pages, heads, page_size, n), dtype, device) for n in (dim, value_dim)
        )
        return keys.transpose(1, 2), values.transpose(1, 2)
    raise ValueError(f"layout is {layout!r}; expected one of {(*LAYOUTS, 'mla')}")
