"""A whole decode step of a DeepSeek V3 attention layer on a tiled FP8 cache.

It needs `paged-decode-attn`, `mla-fp8-pack` and transformers.
"""

from typing import Any

import torch

from mla_fp8_pack import rotate_and_write_latent
from paged_decode_attn import mla_attention, sparse_mla_attention

Tensor = torch.Tensor


@torch.no_grad()
def decode_step(
    layer: Any,
    hidden: Tensor,
    cos_sin: Tensor,
    cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    selected: Tensor | None = None,
) -> Tensor:
    """`hidden` is `[B, width]`, and `seq_lens` counts its tokens too. `selected` makes it sparse."""
    query = layer.q_b_proj(layer.q_a_layernorm(layer.q_a_proj(hidden)))
    q_nope, q_pe = query.view(len(hidden), -1, 192).split([128, 64], -1)
    latent, k_pe = layer.kv_a_proj_with_mqa(hidden).split([512, 64], -1)

    positions, page_size, norm = seq_lens - 1, cache.shape[1], layer.kv_a_layernorm
    pages = block_table.gather(1, positions[:, None] // page_size)[:, 0]
    q_pe = rotate_and_write_latent(
        q_pe, latent, k_pe, positions, cos_sin, cache, pages * page_size + positions % page_size,
        norm_weight=norm.weight, eps=norm.variance_epsilon,
        interleaved=layer.config.rope_interleave, layout="tiled",
    )  # fmt: skip

    # The query and the output absorb kv_b_proj, so that attention reads the latents themselves.
    key_weight, value_weight = layer.kv_b_proj.weight.view(-1, 256, 512).split(128, 1)
    absorbed = (q_nope.transpose(0, 1) @ key_weight).transpose(0, 1), q_pe
    options: dict[str, Any] = {"scale": layer.scaling, "layout": "tiled"}
    if selected is None:
        mixed = mla_attention(absorbed, cache, block_table, seq_lens, **options)
    else:
        mixed = sparse_mla_attention(absorbed, cache, selected, **options)
    return layer.o_proj(torch.einsum("bhl,hvl->bhv", mixed, value_weight).flatten(1))


def main() -> None:
    from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek

    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = deepseek.DeepseekV3Config(hidden_size=256, num_attention_heads=16, q_lora_rank=64)
    layer = deepseek.DeepseekV3Attention(config, 0).to(device, torch.bfloat16)
    angles = torch.outer(torch.arange(128), 10000 ** -torch.arange(0, 1, 1 / 32)).to(device)
    cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
    cache = torch.zeros(4, 64, 656, dtype=torch.uint8, device=device)
    block_table = torch.tensor([[2, 0], [3, 1]], device=device)
    for length in range(1, 4):
        hidden = torch.randn(2, 256, dtype=torch.bfloat16, device=device)
        lengths = torch.full((2,), length, device=device)
        out = decode_step(layer, hidden, cos_sin, cache, block_table, lengths)
        print(f"token {length}: {list(out.shape)}, norm {out.norm():.2f}")


if __name__ == "__main__":
    main()
