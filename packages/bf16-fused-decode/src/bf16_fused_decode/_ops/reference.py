"""The ops in eager PyTorch, with the same signatures. CPU tensors run these."""

import torch
from torch.nn import functional

Tensor = torch.Tensor


def rmsnorm(states: Tensor, weight: Tensor, eps: float, *, style: str = "llama") -> Tensor:
    wide = states.float().contiguous()
    normed = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)
    if style == "llama":
        return weight * normed.to(states.dtype)
    gains = 1.0 + weight.float() if style == "gemma" else weight
    return (normed * gains).to(states.dtype)


def add_rmsnorm(
    states: Tensor, residual: Tensor, weight: Tensor, eps: float, *, style: str = "llama"
) -> tuple[Tensor, Tensor]:
    total = states + residual
    return rmsnorm(total, weight, eps, style=style), total


def rotary_pair(
    query: Tensor,
    key: Tensor | None,
    position: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
) -> tuple[Tensor, Tensor | None]:
    index = position[:, None] if position.dim() == 2 else position.reshape(-1, 1, 1)
    unknown = (index < 0) | (index >= len(cos))
    if len(cos) == 0:
        cos = sin = cos.new_zeros(1, cos.shape[1])
    index = index.masked_fill(unknown, 0)
    cosines, sines, rotated = cos[index], sin[index], cos.shape[1]

    def rotate(heads: Tensor) -> Tensor:
        turning = heads[..., :rotated]
        pair_axis = -1 if interleaved else -2
        pairs = (rotated // 2, 2) if interleaved else (2, rotated // 2)
        leading, trailing = turning.unflatten(-1, pairs).unbind(pair_axis)
        partners = torch.stack((-trailing, leading), pair_axis).flatten(-2)
        turned = (turning * cosines + partners * sines).to(heads.dtype)
        if rotated < heads.shape[-1]:
            turned = torch.cat((turned, heads[..., rotated:]), -1)
        return turned.masked_fill(unknown[..., None], torch.nan)

    return rotate(query), None if key is None else rotate(key)


def repeat_heads(cache: Tensor, heads: int) -> Tensor:
    """Give each of `heads` query heads a copy of its KV head."""
    return cache[:, :, None].expand(-1, -1, heads // cache.shape[1], -1, -1).flatten(1, 2)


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
    (rows, heads, _, head_dim), length = query.shape, keys.shape[2]
    if value_scale is not None:
        values = values * value_scale
    keys, values = repeat_heads(keys, heads), repeat_heads(values, heads)
    scores = (query @ keys.mT) * (head_dim**-0.5 if scale is None else scale)
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    if allowed is not None:
        if allowed.dtype == torch.bool:
            lowest = torch.finfo(query.dtype).min
            allowed = torch.full_like(allowed, lowest, dtype=query.dtype).masked_fill(allowed, 0)
        scores = scores + (allowed[:, None, None] if allowed.dim() == 2 else allowed)
    if sink is not None:
        scores = torch.cat((scores, sink[:, None, None].expand(rows, -1, -1, -1)), -1)
    if round_shifted_scores:
        weights = functional.softmax(scores - scores.amax(-1, keepdim=True), -1)
    else:
        weights = functional.softmax(scores, -1, dtype=torch.float32)
    return weights[..., :length].to(query.dtype) @ values


def gated_activation(gate: Tensor, up: Tensor, *, activation: str = "silu") -> Tensor:
    silu = activation == "silu"
    return (functional.silu(gate) if silu else functional.gelu(gate, approximate="tanh")) * up


def linear(
    states: Tensor, weight: Tensor, bias: Tensor | None = None, *, splits: int | None = None
) -> Tensor:
    return functional.linear(states, weight, bias)
