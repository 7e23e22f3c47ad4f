"""FlashAttention's options, through `paged_decode_attention`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from .._paged.attention import paged_decode_attention
from .._paged.checks import LONGEST_ROW, has_head_sizes
from .._runtime.arguments import finite, integer, require_tensor
from .._runtime.integers import ceil_div
from .._runtime.spec import FP8_DTYPES
from .descales import descale, scaled
from .rows import Rows, in_pieces, require_by_row

Tensor = torch.Tensor
# These tune FlashAttention's kernels and do not change what is computed.
_HINTS = {"scheduler_metadata", "num_splits", "pack_gqa", "sm_margin", "deterministic", "ver"}


class Options(NamedTuple):
    softmax_scale: float | None = None
    causal: bool = False
    window_size: Sequence[int | Tensor] | Tensor = (-1, -1)
    softcap: float = 0.0
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    qv: Tensor | None = None
    q_descale: Tensor | None = None
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None
    attention_chunk: int = 0
    seqused_q: Tensor | None = None
    return_softmax_lse: bool = False
    out: Tensor | None = None

    @property
    def sides(self) -> tuple[int, int]:
        left, right = (host_integer("window_size", side, -1) for side in self.window_size)
        return left, 0 if self.causal else right


def options_from(**given: Any) -> Options:
    for name, value in given.items():
        if value is not None and name not in Options._fields and name not in _HINTS:
            raise ValueError(f"{name} is not supported by this adapter; expected None")
    return Options(**{n: x for n, x in given.items() if n in Options._fields and x is not None})


def host_integer(name: str, value: object, least: int) -> int:
    return integer(name, value.item() if isinstance(value, Tensor) else value, least)


def widened(heads: Tensor) -> Tensor:
    """FlashAttention-3 answers FP8 queries in bf16."""
    return heads.bfloat16() if heads.dtype in FP8_DTYPES else heads


def attend(q: Tensor, keys: Tensor, values: Tensor, rows: Rows, given: Options) -> Any:
    require_tensor("v_cache", values, 4)
    require_by_row(len(rows.seq_lens), seqused_q=given.seqused_q)
    query, channels, (left, right) = widened(q), values.shape[3], given.sides
    by_head = len(rows.seq_lens), keys.shape[2]
    q_scale = descale("q_descale", given.q_descale, by_head, q)
    k_scale = descale("k_descale", given.k_descale, by_head, keys)
    v_scale = descale("v_descale", given.v_descale, by_head, values)
    if given.qv is not None:
        qv = _latent_query(q, given.qv, values, rows, k_scale, v_scale)
        query, keys, values = _with_latent_query(query, qv, keys, values)
    scale = query.shape[-1] ** -0.5 if given.softmax_scale is None else given.softmax_scale
    if q_scale is not None:
        k_scale = q_scale if k_scale is None else q_scale * k_scale
    if k_scale is not None and k_scale.dim() == 2:
        query, k_scale = scaled(query, k_scale, rows.cu_seqlens_q).to(query.dtype), None
    by_row = v_scale is not None and v_scale.dim() == 2
    if not has_head_sizes(keys.shape[3], channels):
        query, keys, values = _padded(query, keys, values)

    pieces, leading = rows, query.shape[:-1]
    chunk = host_integer("attention_chunk", given.attention_chunk, 0)
    if len(rows.seq_lens) and (chunk or given.seqused_q is not None):
        pieces, query = in_pieces(rows, query, given.seqused_q, chunk), query.flatten(0, -3)
    direct = not by_row and pieces is rows and values.shape[3] == channels
    lse = (
        query.new_empty(query.shape[:-1], dtype=torch.float32) if given.return_softmax_lse else None
    )
    out = paged_decode_attention(
        query, keys, values, **pieces._asdict(), scale=scale,
        window=None if left < 0 else left + 1, lookahead=LONGEST_ROW if right < 0 else right,
        softcap=finite("softcap", given.softcap) or None, sinks=given.sinks,
        alibi_slopes=given.alibi_slopes, k_scale=k_scale, v_scale=None if by_row else v_scale,
        lse_out=lse, out=given.out if direct else None,
    )  # fmt: skip
    if not direct:
        out = out[..., :channels].reshape(*leading, channels)
        if by_row and v_scale is not None:
            out = scaled(out, v_scale, rows.cu_seqlens_q).to(out.dtype)
        out = out.contiguous() if given.out is None else given.out.copy_(out)
    return out if lse is None else (out, lse.view(leading).transpose(-1, -2).contiguous())


def _latent_query(
    q: Tensor,
    qv: Tensor,
    values: Tensor,
    rows: Rows,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
) -> Tensor:
    """The scores take the keys' descale, so `qv` makes up the difference to the values'."""
    shape = (*q.shape[:-1], values.shape[3])
    if (qv.shape, qv.dtype) != (shape, q.dtype):
        raise ValueError(f"qv is a {qv.dtype} {list(qv.shape)}; expected a {q.dtype} {list(shape)}")
    qv = widened(qv)
    if k_scale is not None:
        v_scale = k_scale.reciprocal() if v_scale is None else v_scale / k_scale
    return qv if v_scale is None else scaled(qv, v_scale, rows.cu_seqlens_q).to(qv.dtype)


def _with_latent_query(
    query: Tensor, qv: Tensor, keys: Tensor, values: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """`qv` meets the values, which so become the keys' first channels."""
    latent = values.shape[3]
    one_pool = (
        not torch.compiler.is_compiling()
        and (keys.shape[:3], keys.stride()) == (values.shape[:3], values.stride())
        and keys.untyped_storage().data_ptr() == values.untyped_storage().data_ptr()
        and keys.storage_offset() == values.storage_offset() + latent
    )
    if one_pool:
        pool = values.as_strided((*values.shape[:3], latent + keys.shape[3]), values.stride())
    else:
        pool = torch.cat([values, keys], -1)
    return torch.cat([qv, query], -1), pool, pool[..., :latent]


def _padded(query: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Copies with head sizes that the kernels have, as FlashAttention makes too."""
    sizes = [ceil_div(cache.shape[3], 8) * 8 for cache in (keys, values)]
    if max(sizes) > 256:
        sizes = [max(size, 512) for size in sizes]
    more = sizes[0] - keys.shape[3], sizes[1] - values.shape[3]
    return pad(query, (0, more[0])), pad(keys, (0, more[0])), pad(values, (0, more[1]))
