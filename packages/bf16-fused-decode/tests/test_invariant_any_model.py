"""The invariant mode outside the fused families: the model's own code, with our orders."""

import copy

import pytest
import torch
from torch.nn import functional

from bf16_fused_decode import accelerate, last_run, reference, restore, token_logprobs, verify
from bf16_fused_decode._compat.masks import windows_of
from bf16_fused_decode._hf import self_check
from bf16_fused_decode._model import base_ops
from bf16_fused_decode._model.training import experts
from bf16_fused_decode._model.training.orders import in_fixed_orders
from bf16_fused_decode._ops.row_sum import row_sum, row_sum_op
from kernel_testing import assert_same_bits, compile_without_gpu

transformers = pytest.importorskip("transformers")
from kernel_testing.inputs.invariance import (  # noqa: E402
    assert_chat_is_invariant,
    error_ratios,
    logits_and_gradients,
)
from kernel_testing.inputs.models import generate_with_logits, small_model  # noqa: E402
from kernel_testing.inputs.tiny_models import tiny_model  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:generate")
NARROW = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 48, "num_hidden_layers": 1}


@pytest.fixture
def _plain(device, monkeypatch, _plain_sums, _plain_norms_and_rotary, _checked_anywhere):
    """In float64, the order of a sum does not show."""

    def add(terms, dtype):
        return terms.double().sum(1).to(dtype)

    def product(states, weight, bias, chosen, activation=None, factors=None):
        rows = states.repeat_interleave(len(chosen) // len(states), 0).double()
        out = (weight[chosen].double() @ rows[..., None])[..., 0].to(states.dtype)
        out = out if bias is None else out + bias[chosen]
        if activation:
            return reference.gated_activation(*out.chunk(2, -1), activation=activation)
        return out if factors is None else out * factors[:, None]

    if device.type == "cpu":
        monkeypatch.setattr(row_sum_op, "run", lambda x: x.out.copy_(x.terms.double().sum(1)))
        monkeypatch.setattr(base_ops, "expert_linear", product)
        for module in (base_ops, experts):
            monkeypatch.setattr(module, "sum_experts", add)
        monkeypatch.setattr(self_check, "_SEGMENT", 8)


PLAIN = pytest.mark.usefixtures("_plain")


def tokens(device, *shape):
    return torch.randint(1, NARROW["vocab_size"], shape, device=device)


def assert_served(model):
    assert_chat_is_invariant(model, token_logprobs)
    assert (last_run(model).tier, last_run(model).graphed) == (
        "own step",
        model.device.type == "cuda",
    )


@pytest.mark.parametrize(
    "kind", ["glm4", "deepseek_v3", "olmoe", "cohere2", "gpt2", "opt", "got_ocr2"]
)
@PLAIN
def test_generate_has_the_bits_of_any_forward_pass(device, kind):
    assert_served(accelerate(tiny_model(kind, device), invariant=True))


@PLAIN
def test_layers_that_share_keys(device):
    model = small_model(
        "gemma4_text", device, num_hidden_layers=4, num_kv_shared_layers=2, global_head_dim=32,
        layer_types=["sliding_attention", "full_attention"] * 2, sliding_window=16,
        vocab_size_per_layer_input=304, hidden_size_per_layer_input=16, enable_moe_block=True,
        num_experts=4, top_k_experts=2, moe_intermediate_size=64,
    )  # fmt: skip
    assert windows_of(model.model) == [16, None, 16, None]
    assert_chat_is_invariant(accelerate(model, invariant=True), token_logprobs)
    assert last_run(model).tier


def test_a_layer_with_no_mask_has_no_window(device):
    assert windows_of(tiny_model("qwen3_5_text", device).model) == [None] * 4


@pytest.mark.usefixtures("_chained_dots", "_plain_norms_and_rotary")
def test_the_same_with_every_kernel(device, monkeypatch):
    if device.type == "cpu":  # the interpreter would take a minute for the proof
        monkeypatch.setattr("bf16_fused_decode._hf.runners.require_proof", lambda _: None)
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "num_attention_heads": 2, "head_dim": 32}
    model = small_model("olmoe", device, **NARROW, **sizes, num_key_value_heads=2)
    prompt = tokens(device, 2, 3)
    prompt[0, 0] = 0
    accelerate(model, invariant=True)
    result = generate_with_logits(model, prompt, max_new_tokens=3, suppress_tokens=[0])
    text = result.sequences[:, :-1]
    expected = model(text, attention_mask=text != 0, logits_to_keep=3).logits
    assert_same_bits(torch.stack(result.logits, 1), expected.detach().float())


@pytest.mark.parametrize("kind", ["cohere2", "gpt2", "nanochat"])
@PLAIN
def test_as_close_to_fp32_as_the_untouched_model(device, kind):
    model, text = tiny_model(kind, device), tokens(device, 2, 24)
    exact = logits_and_gradients(copy.deepcopy(model).float(), text)
    usual = logits_and_gradients(model, text)
    ours = logits_and_gradients(accelerate(model, invariant=True), text)
    assert max(error_ratios(exact, usual, ours)) < 1.4


@pytest.mark.parametrize("kind", ["cohere2", "glm4_moe"])
@PLAIN
def test_master_weights_and_checkpointing_change_no_bit(device, kind):
    master, text = tiny_model(kind, device, torch.float32), tokens(device, 2, 9)
    rounded = copy.deepcopy(master)
    for weight in rounded.parameters():
        weight.data = weight.data.bfloat16()
    expected = logits_and_gradients(accelerate(rounded, invariant=True), text)
    assert_served(accelerate(master, invariant=True))
    master.train().gradient_checkpointing_enable()
    with torch.autocast(device.type, torch.bfloat16):
        found = logits_and_gradients(master, text)
    assert_same_bits(found[0], expected[0])
    assert (found[1] - expected[1]).norm() < 0.02 * expected[1].norm()


@PLAIN
def test_an_adapter_that_comes_later(device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model, text = accelerate(tiny_model("glm4", device), invariant=True), tokens(device, 1, 5)
    before, adapted = model(text).logits, peft.get_peft_model(model, config)
    assert not torch.equal(adapted(text).logits, before)
    assert_served(model)
    assert verify(adapted, steps=2)


@PLAIN
def test_an_adapter_on_a_router_and_its_experts(device):
    peft = pytest.importorskip("peft")
    targets = {"target_modules": [], "target_parameters": ["gate.weight", "experts.down_proj"]}
    model = tiny_model("glm4_moe", device, torch.float32)
    peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, **targets))
    assert_served(accelerate(model, invariant=True))


@PLAIN
def test_text_through_a_multimodal_class(device):
    model, text = tiny_model("gemma3", device), tokens(device, 1, 5)
    untouched, types = model(text).logits, torch.zeros_like(text)
    accelerate(model, invariant=True)
    result = generate_with_logits(model, text, token_type_ids=types, max_new_tokens=3)
    assert_same_bits(result.logits[0], model(text, token_type_ids=types).logits[:, -1].float())
    with pytest.raises(ValueError, match="does not know pixel_values"):
        model(text, pixel_values=torch.zeros(1, 3, 8, 8, device=device))
    with pytest.raises(ValueError, match="token_type_ids marks an image"):
        model(text, token_type_ids=types + 1)
    assert_same_bits(restore(model)(text).logits, untouched)


@PLAIN
def test_padding_inside_a_text(device):
    model, prompt = accelerate(tiny_model("glm4", device), invariant=True), tokens(device, 2, 7)
    prompt[0, 2:4] = 0
    result = generate_with_logits(model, prompt, max_new_tokens=4, suppress_tokens=[0])
    text = result.sequences[0, :-1]
    expected = model(text[text != 0][None], logits_to_keep=4).logits[0]
    assert_same_bits(torch.stack(result.logits)[:, 0], expected.float())


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("mamba", r"backbone\.layers\.0\.mixer \(MambaMixer\) runs convolution"),
        ("bart", "counts the tokens itself"),
        ("roberta", "positions do not count a text's tokens from 0"),
        ("bloom", r"self_attention \(BloomAttention\), the model reads its mask itself"),
        ("llama4_text", "masks to be causal or windows"),
        ("deepseek_v32", r"in model\.layers\.0\.self_attn.* \(DeepseekV32"),
    ],
)
@PLAIN
def test_models_that_are_refused(device, kind, cause):
    model = tiny_model(kind, device)
    with pytest.raises(ValueError, match=f"cannot be invariant: .*{cause}"):
        accelerate(model, invariant=True)
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        # Each of the first three has the same bits in any sample.
        (lambda x: 0 * x.cumsum(-1), r"mlp \(Glm4MLP\) runs cumsum"),
        (
            lambda x: (torch.arange(x.shape[1], device=x.device) > 9000)[:, None],
            "counts the tokens",
        ),
        (lambda x: x.data_ptr() * 0, "a kernel from outside PyTorch"),
        (lambda x: x.roll(1, 1), "tokens mix outside attention"),
        (lambda x: x.mean(1, keepdim=True), "tokens mix outside attention"),
        (lambda x: (x.cumsum(-1), 0)[1], None),  # it feeds no logit
    ],
)
@PLAIN
def test_a_module_is_judged_by_its_ops(device, monkeypatch, extra, cause):
    model = small_model("glm4", device, **NARROW)
    kind = type(model.model.layers[0].mlp)
    monkeypatch.setattr(kind, "forward", lambda mlp, x, own=kind.forward: own(mlp, x) + extra(x))
    if cause is None:
        assert verify(accelerate(model, invariant=True), steps=2)
        return
    with pytest.raises(ValueError, match=cause):
        accelerate(model, invariant=True)


@PLAIN
def test_another_attention_function_is_refused(device, monkeypatch):
    model, code = small_model("glm4", device, **NARROW), transformers.models.glm4.modeling_glm4
    own = code.eager_attention_forward

    def capped(module, query, *others, **keywords):
        return own(module, query.clamp(-30, 30), *others, **keywords)

    monkeypatch.setattr(code, "eager_attention_forward", capped)
    with pytest.raises(ValueError, match="not the one that our kernels compute"):
        accelerate(model, invariant=True)


@PLAIN
def test_quantised_weights_and_dropout_are_refused(device):
    model = accelerate(tiny_model("opt", device), invariant=True)
    with pytest.raises(ValueError, match="training mode with dropout"):
        model.train()(tokens(device, 1, 3))
    restore(model.eval()).is_quantized = True
    with pytest.raises(ValueError, match="it is quantised"):
        accelerate(model, invariant=True)


@pytest.mark.parametrize(
    "code",
    [
        lambda x: x.sum((0, 2), keepdim=True),
        lambda x: x.mean(1),
        lambda x: x.var(-1, unbiased=False),
        lambda x: x.norm(dim=-1),
        lambda x: functional.normalize(x, dim=-1),
        lambda x: functional.layer_norm(x, (5, 40), x[0], x[1]),
        lambda x: functional.rms_norm(x, (40,), eps=0.1),
        lambda x: x.softmax(1),
        lambda x: x.topk(3, largest=False).values,
        lambda x: torch.view_as_real(torch.complex(x[0], x[1]) * torch.complex(x[1], x[2])),
    ],
)
def test_a_fixed_order_computes_what_pytorch_does(device, code):
    module = type("Module", (), {"forward": lambda _, x: code(x)})()
    states = torch.randn(3, 5, 40, device=device, requires_grad=True)
    found, expected = in_fixed_orders(module, states), code(states)
    direction = torch.randn_like(expected)
    gradients = [torch.autograd.grad(x, states, direction) for x in (found, expected)]
    torch.testing.assert_close(
        (found, gradients[0]), (expected, gradients[1]), atol=2e-5, rtol=1e-4
    )


@pytest.mark.parametrize("size", [1, 6, 200, 2500])
def test_a_rows_sum_has_one_order(device, size):
    terms = torch.randn(35, size, device=device)
    expected = sum(functional.pad(terms, (0, -size % 1024)).split(1024, 1))
    while expected.shape[1] > 1:
        expected = torch.add(*expected.chunk(2, 1))
    assert_same_bits(row_sum(terms), expected[:, 0])
    assert_same_bits(row_sum(terms[-1]), expected[-1, 0])


def row_sums():
    for rows, size in ((1, 1), (32, 8), (1, 128), (7, 4096), (64, 1025)):
        row_sum(torch.zeros(rows, size))


@pytest.mark.host
def test_the_row_sum_compiles_for(arch):
    kernels = compile_without_gpu(row_sums, arch)
    assert [kernel.spilled_bytes for kernel in kernels] == [0] * 3
