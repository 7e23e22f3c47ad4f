"""The packages together serve transformers' DeepSeek V3 attention layer from an FP8 latent cache."""

from pathlib import Path
from runpy import run_path

import pytest
import torch

from bf16_fused_decode import rmsnorm
from kernel_testing.inputs.mla import make_paging
from mla_fp8_pack import (
    gather_latent_cache,
    mla_kv_pack_quantize_fp8,
    pack_query,
    project_pack_fp8,
    write_latent_cache,
)
from paged_decode_attn import paged_decode_attention

deepseek = pytest.importorskip("transformers.models.deepseek_v3.modeling_deepseek_v3")
HEADS, ROWS, TOKENS, CACHE_SCALE = 4, 2, 40, 0.02
# e4m3 rounds a value by 2.6% on average; keys and values pass through it up to twice.
FP8_ERROR = 0.08
EXAMPLE = str(Path(__file__).parent.parent / "examples" / "mla_decode_step.py")


def make_layer(device, tokens, interleaved):
    """With its input, its rotary tables, and a causal mask."""
    config = deepseek.DeepseekV3Config(
        hidden_size=256, num_attention_heads=HEADS, num_key_value_heads=HEADS, q_lora_rank=64,
        rope_interleave=interleaved, attn_implementation="eager",
    )  # fmt: skip
    layer = deepseek.DeepseekV3Attention(config, 0).to(device, torch.bfloat16).requires_grad_(False)
    layer.q_b_proj.weight *= 4  # so that attention is far from uniform
    layer.kv_a_layernorm.weight.uniform_(0.5, 1.5)
    hidden = torch.randn(ROWS, tokens, 256, device=device).bfloat16()
    tables = deepseek.DeepseekV3RotaryEmbedding(config).to(device)(
        hidden, torch.arange(tokens, device=device)[None]
    )
    causal = torch.full((ROWS, 1, tokens, tokens), -torch.inf, device=device).triu(1).bfloat16()
    return layer, hidden, tables, causal


@pytest.mark.parametrize("interleaved", [True, False])
def test_the_examples_steps_follow_the_layer_on_a_tiled_cache(device, interleaved):
    layer, hidden, tables, mask = make_layer(device, 7, interleaved)
    mask[0, 0, -1, [1, 2, 4]] = mask[1, 0, -1, :5] = -torch.inf  # the last token selects its keys
    paging = make_paging([7] * ROWS, 4, device)
    selected = paging.slots.view(ROWS, 7).masked_fill(mask[:, 0, -1].isinf(), -1)
    cache = torch.full((paging.pages, 4, 656), 255, dtype=torch.uint8, device=device)
    cos_sin, step = (
        torch.cat([table[0, :, :32] for table in tables], 1),
        run_path(EXAMPLE)["decode_step"],
    )
    for token, wanted in enumerate(layer(hidden, tables, mask)[0].unbind(1)):
        lengths = torch.full((ROWS,), token + 1, device=device)
        given = cos_sin, cache, paging.block_table, lengths, selected if token == 6 else None
        assert (step(layer, hidden[:, token], *given) - wanted).norm() < FP8_ERROR * wanted.norm()


def test_the_example_runs(capsys):
    run_path(EXAMPLE, run_name="__main__")
    assert "token 3: [2, 256]" in capsys.readouterr().out


def test_decode_and_prefill_follow_the_layer(device):
    layer, hidden, tables, causal = make_layer(device, TOKENS, interleaved=False)
    expected = layer(hidden, tables, causal)[0]

    def assert_follows(heads, wanted):
        assert (layer.o_proj(heads.flatten(-2)) - wanted).norm() < FP8_ERROR * wanted.norm()

    query = layer.q_b_proj(layer.q_a_layernorm(layer.q_a_proj(hidden))).view(
        ROWS, TOKENS, HEADS, -1
    )
    q_nope, q_pe = query.split([128, 64], -1)
    latent, k_pe = layer.kv_a_proj_with_mqa(hidden).split([512, 64], -1)
    latent = rmsnorm(latent, layer.kv_a_layernorm.weight, layer.kv_a_layernorm.variance_epsilon)
    q_pe, k_pe = deepseek.apply_rotary_pos_emb(q_pe, k_pe[:, :, None], *tables, unsqueeze_dim=2)

    paging, lengths = (
        make_paging([TOKENS] * ROWS, 16, device),
        torch.full((ROWS,), TOKENS, device=device),
    )
    cache = torch.zeros(paging.pages, 16, 576, device=device).to(torch.float8_e4m3fn)
    write_latent_cache(
        latent.flatten(0, 1), k_pe.flatten(0, 1), cache, paging.slots, scale=CACHE_SCALE
    )

    # Decode absorbs kv_b_proj into the query and the output, and attends to the latents themselves.
    key_weight, value_weight = layer.kv_b_proj.weight.view(HEADS, 256, 512).split(128, 1)
    absorbed = torch.cat([torch.einsum("bhn,hnl->bhl", q_nope[:, -1], key_weight), q_pe[:, -1]], -1)
    mixed = paged_decode_attention(
        absorbed, cache[:, :, None], cache[:, :, None, :512], paging.block_table, lengths,
        scale=layer.scaling, k_scale=CACHE_SCALE, v_scale=CACHE_SCALE,
    )  # fmt: skip
    assert_follows(torch.einsum("bhl,hvl->bhv", mixed, value_weight), expected[:, -1])

    # Prefill gathers the latents and expands them to FP8 keys and values, in two steps or in one.
    gathered = gather_latent_cache(
        cache, paging.block_table, paging.cu_seqlens, ROWS * TOKENS, scale=CACHE_SCALE
    )
    latent, k_pe = gathered.split([512, 64], -1)
    k_nope, v = layer.kv_b_proj(latent).view(-1, HEADS, 256).split(128, -1)
    queries = (
        pack_query(q_nope.flatten(0, 1), q_pe.flatten(0, 1)).bfloat16().unflatten(0, (ROWS, TOKENS))
    )
    for packed in (
        mla_kv_pack_quantize_fp8(k_nope, k_pe, v),
        project_pack_fp8(latent, layer.kv_b_proj.weight, k_pe, num_heads=HEADS, nope_dim=128),
    ):
        caches = [part.unflatten(0, (ROWS, TOKENS)) for part in packed]
        one_page_each = torch.arange(ROWS, device=device)[:, None]
        assert_follows(
            paged_decode_attention(queries, *caches, one_page_each, lengths, scale=layer.scaling),
            expected,
        )
