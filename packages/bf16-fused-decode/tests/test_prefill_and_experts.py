"""The kernels that only `accelerate` uses, against transformers' own code."""

import types

import pytest
import torch

from bf16_fused_decode._model import attending
from bf16_fused_decode._model.attending import AttentionOptions, Causal, Window
from bf16_fused_decode._model.base_ops import FusedOps
from bf16_fused_decode._model.families import Family
from bf16_fused_decode._ops.lora import add_updates
from bf16_fused_decode._ops.routing import choose_experts

transformers = pytest.importorskip("transformers")
from transformers.integrations.moe import batched_mm_experts_forward  # noqa: E402
from transformers.models.gemma2.modeling_gemma2 import eager_attention_forward  # noqa: E402

from kernel_testing.inputs.models import small_model  # noqa: E402


def gemma_options(group, dim, softcap=None):
    layer = types.SimpleNamespace(num_key_value_groups=group, training=False, head_dim=dim)

    def own(*tensors):
        return eager_attention_forward(layer, *tensors, scaling=dim**-0.5, softcap=softcap)[0]

    return AttentionOptions(own, dim**-0.5, softcap, None, False, type(layer))


def whole_square(options, query, cache, causal):
    """With a mask that owes nothing to ours."""
    places = torch.arange(causal.length, device=query.device)
    own = places[causal.past : causal.past + query.shape[2], None]
    real = (
        torch.nn.functional.pad(causal.is_token, (0, causal.length - causal.is_token.shape[1])) == 1
    )
    visible = real[:, None, None] & (places <= own) & (places > own - causal.window)
    mask = torch.where(visible, 0, torch.finfo(query.dtype).min).to(query.dtype)
    missing = (0, 0, 0, causal.length - cache[0].shape[2])
    return options.own(query, *[torch.nn.functional.pad(part, missing) for part in cache], mask)


def prompt_inputs(device, dtype, heads, dim, tokens, past, window, length):
    like = {"device": device, "dtype": dtype}
    query = (2 * torch.randn(2, tokens, heads, dim, **like)).transpose(1, 2)
    cache = tuple(torch.randn(2, 2, heads // 2, past + tokens, dim, **like))
    real = torch.ones(2, past + tokens, dtype=torch.long, device=device)
    real[0, : past + tokens // 3] = 0  # so that some queries see nothing
    real[1, past + tokens // 2] = 0
    return query, cache, Causal(real, past, window or length, length)


PROMPTS = [
    (torch.bfloat16, 2, 32, 70, 0, None, 256, None),
    (torch.bfloat16, 2, 32, 130, 90, 40, 2304, 5.0),
    (torch.float16, 2, 48, 66, 7, None, 1280, None),
    (torch.bfloat16, 2, 16, 30, 150, None, 13312, None),
]
LARGE_PROMPTS = [
    (torch.bfloat16, 8, 64, 2047, 0, None, 2048, None),
    (torch.bfloat16, 8, 128, 1500, 3001, None, 4608, None),
    (torch.bfloat16, 8, 128, 3000, 1000, 1024, 9216, 30.0),
    (torch.bfloat16, 4, 256, 700, 9000, None, 10240, None),
    (torch.bfloat16, 8, 64, 1000, 17000, 6000, 18432, None),
    (torch.float16, 8, 128, 900, 3500, None, 4608, None),
    (torch.float16, 4, 64, 500, 26000, None, 26624, None),
]


@pytest.mark.parametrize(
    "case", [*PROMPTS, *[pytest.param(x, marks=pytest.mark.gpu) for x in LARGE_PROMPTS]], ids=str
)
@pytest.mark.parametrize("attend", [attending.fused_prompt, attending.eager_prompt])
def test_prompt_has_the_bits_of_the_whole_square(
    device, assert_like_eager, monkeypatch, attend, case
):
    *sizes, softcap = case
    monkeypatch.setattr(attending, "EAGER_BYTES", 0)
    options, given = gemma_options(2, sizes[2], softcap), prompt_inputs(device, *sizes)
    assert_like_eager(attend(options, *given), whole_square(options, *given))


@pytest.mark.parametrize("length", [256, 1024, 4608])
@pytest.mark.parametrize("filled", [1, 200, 257])
def test_token_stops_at_the_live_keys(device, assert_like_eager, length, filled):
    like = {"device": device, "dtype": torch.bfloat16}
    options, query = gemma_options(4, 64), 2 * torch.randn(2, 8, 1, 64, **like)
    cache = tuple(torch.randn(2, 2, 2, length, 64, **like))
    allowed = (torch.arange(length, device=device) < filled).repeat(2, 1)
    window = Window(allowed, torch.tensor([filled], device=device))
    expected = attending.eager_token(options, query, cache, window)
    if length > 256:  # a shorter row is read whole
        cache[1][:, :, filled:] = torch.nan
    assert_like_eager(attending.fused_token(options, query, cache, window), expected)


EXPERTS = [
    ("qwen3_moe", {}, torch.bfloat16),
    ("mixtral", {"intermediate_size": 200}, torch.float32),
    ("gpt_oss", {"intermediate_size": 72}, torch.bfloat16),
]
LARGE_EXPERTS = [
    ("qwen3_moe", {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 16,
                   "num_experts_per_tok": 8}, torch.bfloat16),
    ("mixtral", {"hidden_size": 4096, "intermediate_size": 14336}, torch.float32),
    ("gpt_oss", {"hidden_size": 2880, "intermediate_size": 2880, "num_experts_per_tok": 4}, torch.bfloat16),
]  # fmt: skip


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize(
    ("family", "sizes", "weight_dtype"),
    [*EXPERTS, *[pytest.param(*x, marks=pytest.mark.gpu) for x in LARGE_EXPERTS]],
)
@torch.no_grad()
def test_experts_have_the_batched_products_bits(
    device, assert_like_eager, family, sizes, weight_dtype, rows
):
    model = small_model(family, device, **sizes)
    experts, top = model.model.layers[0].mlp.experts, model.config.num_experts_per_tok
    for name, parameter in experts.named_parameters():
        parameter.normal_(std=0.3 if "bias" in name else model.config.hidden_size**-0.5)
    states = torch.randn(rows, model.config.hidden_size, device=device, dtype=model.dtype)
    weights, chosen = torch.rand(rows, experts.num_experts, device=device).topk(top)
    given = experts, states, chosen, weights.to(weight_dtype)
    assert_like_eager(FusedOps(model, Family()).experts(*given), batched_mm_experts_forward(*given))


@pytest.mark.parametrize(("experts", "top"), [(8, 2), (128, 8), (60, 4), (4, 4)])
@pytest.mark.parametrize("distinct", [3, 40])
def test_choice_of_experts_breaks_ties_as_topk_does(device, experts, top, distinct):
    rows = 512 if device.type == "cuda" else 3
    logits = (torch.randint(distinct, (rows, experts), device=device) / 8).bfloat16()
    weights, chosen = choose_experts(logits, top, True, torch.float32)
    expected, indices = logits.softmax(-1, dtype=torch.float32).topk(top)
    assert torch.equal(logits.gather(1, chosen), logits.gather(1, indices))
    assert (chosen.sort().values.diff() > 0).all()
    torch.testing.assert_close(weights, expected / expected.sum(-1, keepdim=True))
    if device.type == "cuda":  # a CPU's topk has an order of its own
        assert torch.equal(chosen, indices)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_lora_updates_round_as_peft_does(device, assert_like_eager, dtype, activation):
    widths = [300, 300] if activation else [300, 40, 17]
    base = torch.randn(3, 1, sum(widths), device=device).bfloat16()
    updates = [
        (None if n == 1 else torch.randn(3, 1, width, device=device).to(dtype), 1.7)
        for n, width in enumerate(widths)
    ]
    parts = [
        part if update is None else (part + update * scaling).bfloat16()
        for part, (update, scaling) in zip(base.split(widths, -1), updates, strict=True)
    ]
    expected = torch.nn.functional.silu(parts[0]) * parts[1] if activation else torch.cat(parts, -1)
    assert_like_eager(add_updates(base, widths, updates, activation), expected)
