"""`decode_attention`."""

import torch

from .._runtime.arguments import finite, positive, require_tensor
from .attention import Attention, attention_op

Tensor = torch.Tensor


def decode_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    allowed: Tensor | None = None,
    sink: Tensor | None = None,
    value_scale: float | None = None,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    round_shifted_scores: bool = False,
) -> Tensor:
    """transformers' eager attention for one token: `r(r(softmax(r(r(q . k) * scale))) . v)`.

    Args:
        query: `[B, Hq, 1, D]`.
        keys: `[B, Hkv, L, D]`.
        values: `[B, Hkv, L, Dv]`. The result is `[B, Hq, 1, Dv]`.
        allowed: `[L]`, `[B, L]` or `[B, 1, 1, L]`; boolean, or additive in the query's dtype.
        sink: `[Hq]`, one more logit at the row's end, dropped after the softmax.
        value_scale: The values become `r(values * value_scale)` first.
        scale: `D ** -0.5` by default.
        softcap: Gemma2's `r(r(tanh(r(score / softcap))) * softcap)`.
        round_shifted_scores: Round `score - max` before the softmax, as GPT-OSS and MiMo do.
            With a sink, the last product then runs through cuBLAS, to keep eager's bits.
    """
    require_tensor("query", query, 4)
    require_tensor("values", values, 4)
    out = query.new_empty(size=(*query.shape[:3], values.shape[3]))
    cap = 1.0 if softcap is None else positive("softcap", softcap)
    call = Attention(
        query=query,
        keys=keys,
        values=values,
        allowed=allowed,
        sink=sink,
        out=out,
        scale=max(query.shape[3], 1) ** -0.5 if scale is None else finite("scale", scale),
        softcap=cap,
        softcap_inverse=1 / cap,
        capped=softcap is not None,
        round_shifted=bool(round_shifted_scores),
        value_scale=1.0 if value_scale is None else finite("value_scale", value_scale),
        scaled_values=value_scale is not None,
    )
    attention_op.run(call)
    return out
