"""What trainers do to a model's weights: fp32 masters, adapters, and trainable copies."""

import copy

import pytest
import torch

from bf16_fused_decode import accelerate, last_run, token_logprobs
from bf16_fused_decode._hf import working_weights
from kernel_testing import assert_same_bits

peft = pytest.importorskip("peft")
from kernel_testing.inputs.models import (  # noqa: E402
    generate_eagerly,
    generate_with_logits,
    small_model,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore:these ops run eagerly"),
    pytest.mark.filterwarnings("error:generate runs unaccelerated"),
    pytest.mark.usefixtures("_plain_norms_and_rotary", "_plain_sums", "_exact_ops"),
]
SEVEN = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


def prompts(device):
    tokens = torch.randint(1, 300, (3, 9), device=device)
    tokens[0, :4] = 0
    return tokens, (tokens != 0).long()


def assert_sampler_is_trainer(model, **options):
    tokens, mask = prompts(model.device)
    result = model.generate(
        input_ids=tokens, attention_mask=mask, do_sample=True, max_new_tokens=5,
        return_dict_in_generate=True, output_logprobs=True, **options,
    )  # fmt: skip
    assert last_run(model).tier == "fused"
    mask = torch.nn.functional.pad(mask, (0, 5), value=1)
    assert_same_bits(
        token_logprobs(model, result.sequences, mask, last=5).detach(), result.logprobs
    )


def rounded(model):
    twin = copy.deepcopy(model)
    for weight in twin.parameters():
        weight.data = weight.data.bfloat16()
    return twin


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_moe", "gpt_oss", "olmo2"])
def test_fp32_weights_compute_as_their_rounding_and_get_fp32_gradients(device, family):
    model, (tokens, mask) = small_model(family, device, torch.float32), prompts(device)
    twin = accelerate(rounded(model), invariant=True)
    expected = token_logprobs(twin, tokens, mask)
    accelerate(model, invariant=True)
    for dtype in (None, torch.bfloat16, torch.float16):
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            found = token_logprobs(model, tokens, mask)
        assert_same_bits(found.detach(), expected.detach())
    (found + expected).sum().backward()
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert ours.grad.dtype == torch.float32
        assert (ours.grad - theirs.grad).norm() <= 0.02 * ours.grad.norm()
    assert_sampler_is_trainer(model)


def test_the_copy_is_never_stale_and_is_freed(device, captures):
    model = accelerate(small_model("llama", device, torch.float32), invariant=True)
    taken = []
    for _ in range(3):
        assert_sampler_is_trainer(model)
        copied = model._fused_decode._runners.copy.model
        assert not any(weight.numel() for weight in copied.parameters())
        taken.append(
            [torch.full_like(x, torch.nan, dtype=torch.bfloat16) for x in model.parameters()]
        )
        for weight in model.parameters():
            weight.data += 0.01 * torch.randn_like(weight)
    assert captures


@pytest.mark.parametrize("through", ["criterion", "processor"])
def test_a_master_weight_that_a_callback_changes_is_seen_at_once(device, through):
    model, (tokens, _) = small_model("llama", device, torch.float32), prompts(device)

    def logits(model):
        alias = model.model.layers[0].mlp.down_proj.weight.data

        def change(text, scores):
            if text.shape[1] == 11:
                alias.mul_(2)
            return scores if through == "processor" else text[:, 0] < 0

        name = "logits_processor" if through == "processor" else "stopping_criteria"
        accelerate(model, invariant=True)
        return torch.stack(
            generate_with_logits(model, tokens, max_new_tokens=6, **{name: [change]}).logits
        )

    twin = rounded(model)
    assert_same_bits(logits(model), logits(twin))


def test_a_copy_that_does_not_fit_leaves_the_promise_and_the_next_call(device, monkeypatch):
    model, (tokens, _) = small_model("llama", device, torch.float32), prompts(device)
    expected = generate_with_logits(accelerate(model, invariant=True), tokens, max_new_tokens=3)

    def fail(*_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="does not fit"):
        patch.setattr(working_weights, "copy_all", fail)
        found = generate_with_logits(model, tokens, max_new_tokens=3)
    assert_same_bits(torch.stack(found.logits), torch.stack(expected.logits))
    assert_sampler_is_trainer(model)


def adapted(family, device, dtype=torch.bfloat16, **settings):
    config = peft.LoraConfig(r=4, init_lora_weights=False, task_type="CAUSAL_LM", **settings)
    model = peft.get_peft_model(small_model(family, device, dtype), config).eval()
    for name, weight in model.named_parameters():
        if "modules_to_save" in name:
            weight.data += 0.05 * torch.randn_like(weight)
    return model


ADAPTED = {
    "all linears": ("qwen3_moe", {"target_modules": "all-linear"}),
    "seven names": ("qwen3_moe", {"target_modules": SEVEN}),
    "saved": ("llama", {"modules_to_save": ["lm_head", "embed_tokens", "input_layernorm"]}),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("case", ADAPTED)
def test_adapters_in_the_invariant_mode(device, case, dtype):
    model = accelerate(adapted(ADAPTED[case][0], device, dtype, **ADAPTED[case][1]), invariant=True)
    kinds = {type(module).__name__ for module in model.modules()}
    assert kinds & {"ParamWrapper", "ModulesToSaveWrapper"}
    assert_sampler_is_trainer(model)
    token_logprobs(model, *prompts(device)).sum().backward()
    for weight in model.parameters():
        if weight.requires_grad:
            assert weight.grad.any()
            weight.data -= 0.01 * weight.grad.sign()
    assert_sampler_is_trainer(model)
    with model.disable_adapter():
        assert_sampler_is_trainer(model)


@pytest.mark.parametrize("case", ADAPTED)
def test_adapters_in_the_default_mode(device, case):
    model = accelerate(adapted(ADAPTED[case][0], device, **ADAPTED[case][1])).get_base_model()
    for _ in range(2):
        tokens, _ = prompts(device)
        ours = generate_with_logits(model, tokens, max_new_tokens=4)
        assert last_run(model).tier == "fused"
        theirs = generate_eagerly(model, tokens, last_run(model).cache_length, max_new_tokens=4)
        assert_same_bits(torch.stack(ours.logits), torch.stack(theirs.logits))
        for weight in model.parameters():
            weight.data *= 1.0 + 0.1 * weight.requires_grad


def test_a_pipeline_is_accelerated_and_returned(device):
    from transformers import pipeline

    from kernel_testing.inputs.models import word_tokenizer

    tokenizer = word_tokenizer(["one two three"])
    model = small_model("llama", device, vocab_size=len(tokenizer))
    pipe = pipeline("text-generation", model, tokenizer=tokenizer, device=device)
    assert accelerate(pipe) is pipe
    pipe("one two", max_new_tokens=3)
    assert last_run(pipe).tier == last_run(model).tier == "fused"
