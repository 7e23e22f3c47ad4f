"""Gemma 4's other shapes, and text through multimodal classes, fused in both modes."""

import pytest
import torch

from bf16_fused_decode import accelerate, last_run, verify

transformers = pytest.importorskip("transformers")
from kernel_testing.inputs.models import (  # noqa: E402
    assert_generates_its_forward_pass,
    cache_of,
    generate_eagerly,
    generate_with_logits,
    random_model,
    small_model,
    small_multimodal,
)

pytestmark = pytest.mark.filterwarnings("ignore:these ops run eagerly", "error:generate")
UNSHARED = {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0}
GEMMA4 = {
    "keys as values": {**UNSHARED, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "experts": {
        **{**UNSHARED, "enable_moe_block": True, "moe_intermediate_size": 64},
        **{"num_experts": 4, "top_k_experts": 2},
    },
    "heads of 512": {"head_dim": 256, "global_head_dim": 512, "num_key_value_heads": 1},
}
MULTIMODAL = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "llava": "granite",  # whose own class would scale the logits
    "mistral3": "mistral",
}
DELTA = {"qwen3_5": "qwen3_5_text", "qwen3_5_moe": "qwen3_5_moe_text"}
INVARIANT = pytest.mark.usefixtures("_plain_sums", "_plain_norms_and_rotary", "_plain_delta_nets")


def model_of(name, device):
    if name in GEMMA4:
        return small_model("gemma4_text", device, **GEMMA4[name])
    return small_multimodal(name, {**MULTIMODAL, **DELTA}[name], device)


def prompt(device):
    """With padding, and with placeholders that no image fills."""
    tokens = torch.randint(8, 300, (2, 19), device=device)
    tokens[0, :3], tokens[1, -3:] = 0, tokens.new_tensor([5, 6, 7])
    return tokens


@pytest.mark.parametrize("name", [*GEMMA4, *MULTIMODAL])
@pytest.mark.usefixtures("_exact_ops")
def test_the_default_mode_has_eagers_bits(device, name):
    model, tokens = accelerate(model_of(name, device)), prompt(device)
    ours = generate_with_logits(model, tokens, max_new_tokens=3).logits
    assert (last_run(model).tier, last_run(model).graphed) == ("fused", device.type == "cuda")
    assert all(
        map(torch.equal, ours, generate_eagerly(model, tokens, 256, max_new_tokens=3).logits)
    )


@pytest.mark.parametrize("name", [*GEMMA4, *MULTIMODAL, *DELTA])
@INVARIANT
def test_the_invariant_mode_has_a_forward_passes_bits(device, name):
    model = accelerate(model_of(name, device), invariant=True)
    first = assert_generates_its_forward_pass(model, prompt(device))
    text = torch.cat([first.sequences, prompt(device)[:, 3:7]], 1)
    assert_generates_its_forward_pass(model, text, past_key_values=cache_of(first))
    assert (last_run(model).tier, last_run(model).graphed) == ("fused", device.type == "cuda")


@pytest.mark.parametrize(
    ("name", "keyword"), [("gemma3", "token_type_ids"), ("gemma4", "mm_token_type_ids")]
)
@pytest.mark.usefixtures("_exact_ops")
def test_a_processors_token_types_are_fused_if_all_are_text(device, name, keyword):
    model, tokens = accelerate(model_of(name, device)), prompt(device)
    for tier, kinds in (("fused", torch.zeros_like(tokens)), ("own step", (tokens == 5).long())):
        given = {keyword: kinds, "max_new_tokens": 3}
        ours = generate_with_logits(model, tokens, **given).logits
        assert last_run(model).tier == tier
        assert all(map(torch.equal, ours, generate_eagerly(model, tokens, 256, **given).logits))


@pytest.mark.gpu
@pytest.mark.parametrize("invariant", [False, True])
def test_a_real_shape_of_gemma4_past_its_window(device, invariant):
    kinds = ["sliding_attention", "full_attention"] * 2
    sizes = {"num_hidden_layers": 4, "layer_types": kinds, "num_kv_shared_layers": 2}
    model = accelerate(random_model("gemma4_text", device, **sizes), invariant=invariant)
    verdict = verify(model, torch.randint(1, 9999, (2, 700), device=device))
    assert verdict, str(verdict)
    assert not [op for op in verdict.eager_ops if "linear of" not in op]
