"""The kernels against transformers' own Llama code, on what SmolLM2's layers really see."""

import types

import pytest
import torch

from bf16_fused_decode import decode_attention, rmsnorm, rotary_pair
from kernel_testing import assert_same_bits
from kernel_testing.inputs.pretrained import smollm_activations

llama = pytest.importorskip("transformers.models.llama.modeling_llama")


@torch.no_grad()
def test_smollm_layers(device, assert_like_eager):
    for recorded in smollm_activations():
        layer = {name: tensor.to(device) for name, tensor in recorded.items()}
        norm = llama.LlamaRMSNorm(576, eps=1e-5)
        norm.weight.data = layer["weight"]
        for states in (layer["states"], layer["states"][:, :1], layer["states"][:, -1:]):
            assert_like_eager(rmsnorm(states, norm.weight, 1e-5), norm(states))

        tables, positions = (layer["cos"], layer["sin"]), torch.arange(72, device=device)[None]
        query, keys = llama.apply_rotary_pos_emb(
            layer["query"], layer["key"], *(t[None] for t in tables)
        )
        turned = rotary_pair(layer["query"], layer["key"], positions, *tables)
        assert_same_bits(turned[0], query)
        assert_same_bits(turned[1], keys)

        module = types.SimpleNamespace(num_key_value_groups=3, training=False)
        for token in (0, 30, 71):
            mask = torch.where(positions <= token, 0, torch.finfo(query.dtype).min).to(query.dtype)[
                :, None, None
            ]
            inputs = (query[:, :, token : token + 1], keys, layer["value"], mask)
            expected, _ = llama.eager_attention_forward(module, *inputs, scaling=0.125)
            assert_like_eager(decode_attention(*inputs), expected.transpose(1, 2))
