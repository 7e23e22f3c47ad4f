"""The second tier, which puts any model's own step in a graph, and PEFT's layers in either tier."""

import pytest
import torch

from bf16_fused_decode import Run, accelerate, last_run, restore, verify
from bf16_fused_decode._compat import compat
from bf16_fused_decode._model import attending
from kernel_testing import assert_same_bits

transformers = pytest.importorskip("transformers")
from kernel_testing.inputs.models import (  # noqa: E402
    LLAMA_SHAPES,
    assert_chat_is_eager,
    generate_eagerly,
    generate_with_logits,
    random_model,
    small_model,
)
from kernel_testing.inputs.tiny_models import tiny_model  # noqa: E402

pytestmark = [
    pytest.mark.filterwarnings("ignore:these ops run eagerly"),
    pytest.mark.filterwarnings("error:generate runs unaccelerated"),
    pytest.mark.usefixtures("_exact_ops"),
]


def assert_ran(model, tier):
    assert (last_run(model).tier, last_run(model).graphed) == (tier, model.device.type == "cuda")


def assert_promise(model, tokens=None, **options):
    tokens = torch.randint(1, 200, (2, 9), device=model.device) if tokens is None else tokens
    ours = generate_with_logits(model, tokens, max_new_tokens=12, **options)
    plain = model.generate(
        tokens, attention_mask=(tokens != 0).long(), max_new_tokens=12, **options
    )
    theirs = generate_eagerly(model, tokens, 256, max_new_tokens=12, **options)
    assert_same_bits(torch.stack(ours.logits), torch.stack(theirs.logits))
    assert torch.equal(plain, theirs.sequences)  # which launched its steps ahead


def assert_untouched(model, cause):
    tokens = torch.randint(1, 200, (1, 9), device=model.device)
    for _ in range(2):
        with pytest.warns(UserWarning, match=f"unaccelerated: .*{cause}"):
            result = accelerate(model).generate(tokens, max_new_tokens=20)
    assert last_run(model).tier is None
    assert torch.equal(result, restore(model).generate(tokens, max_new_tokens=20))


@pytest.mark.parametrize(
    "model_type",
    ["gpt2", "qwen3_5_text", "exaone4", "deepseek_v3", "deepseek_v32", "falcon_h1", "mamba2",
     "nemotron_h", "mllama", pytest.param("inkling_text", marks=pytest.mark.slow)],
)  # fmt: skip
def test_other_architectures_chat_past_their_windows(device, model_type):
    model = accelerate(tiny_model(model_type, device))
    assert_chat_is_eager(model)
    assert_ran(model, "own step")
    assert verify(model, steps=3)


@pytest.mark.parametrize("model_type", ["cohere2", "exaone4", "stablelm"])
def test_long_prompt_of_another_architecture_may_take_our_kernel(device, monkeypatch, model_type):
    monkeypatch.setattr(attending, "EAGER_BYTES", 0)
    tokens = torch.randint(1, 200, (2, 152), device=device)
    tokens[0, :5] = 0
    described, causal = [], attending.Causal.__init__
    monkeypatch.setattr(
        attending.Causal, "__init__", lambda *given: described.append(causal(*given))
    )
    assert_promise(accelerate(tiny_model(model_type, device)), tokens)
    assert described


def test_vision_language_model_with_an_image(device):
    text = small_model("gemma3_text", "meta").config
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4, image_token_index=300
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.model.multi_modal_projector.mm_input_projection_weight.data.normal_()
    tokens = torch.tensor([[5, 300, 300, 300, 300, 7, 9]], device=device)
    for _ in range(2):
        assert_promise(
            accelerate(model.to(device).eval()),
            tokens,
            pixel_values=torch.randn(1, 3, 28, 28, device=device, dtype=model.dtype),
            token_type_ids=(tokens == 300).long(),
            suppress_tokens=[300],
        )
        assert_ran(model, "own step")


GAIN = [1.0]


class Int8Linear(torch.nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.scale = torch.nn.Buffer(linear.weight.detach().abs().amax() / 127)
        self.codes = torch.nn.Buffer((linear.weight.detach() / self.scale).round().to(torch.int8))

    def forward(self, states):
        return states @ (self.codes * self.scale).T * GAIN[0]


@pytest.mark.usefixtures("_checked_anywhere")
def test_quantised_layer_and_the_global_that_it_reads(device):
    model = small_model("llama", device)
    for layer in model.model.layers:
        layer.mlp.down_proj = Int8Linear(layer.mlp.down_proj)
    for GAIN[0] in (2.0, 1.0):
        assert_promise(accelerate(model))
        assert_ran(model, "own step")
    assert "down_proj is a" in last_run(model).eager_ops[0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_autocast_follows_weights_that_train(device, dtype):
    if dtype == torch.float32 and compat.version() < (5, 25):
        pytest.skip("its static cache cannot hold fp32 keys beside bf16 values")
    model = accelerate(small_model("llama", device, dtype))
    for _ in range(2):
        with torch.autocast(device.type, torch.bfloat16):
            assert_promise(model)
        assert_ran(model, "own step")
        model.model.layers[0].mlp.up_proj.weight.data.mul_(-1)
    assert_promise(model)
    assert_ran(model, "fused" if dtype == torch.bfloat16 else "own step")


def test_model_that_a_trainer_has_prepared(device):
    library = pytest.importorskip("accelerate")
    trainer = library.Accelerator(mixed_precision="bf16", cpu=device.type == "cpu")
    model = trainer.prepare_model(small_model("qwen3", device))
    assert "forward" in vars(model)
    assert_promise(accelerate(model))
    assert_ran(model, "own step")


class Branching(torch.nn.Module):
    def __init__(self, change):
        super().__init__()
        self.change, self.steps, self.total = change, 0, torch.nn.Buffer(torch.zeros(()))

    def forward(self, states):
        return self.change(self, states)


def on_a_value(_, states):
    return states if states.sum() > 0 else -states


def on_a_count(module, states):
    module.steps = module.steps + 1 if states.shape[1] == 1 else 0
    return states if module.steps < 10 else -states


def on_a_buffer(module, states):
    module.total.add_(1) if states.shape[1] == 1 else module.total.zero_()
    return states * module.total.cos().to(states.dtype)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (on_a_value, "waits for the host, at item"),
        (lambda _, x: x * x[x > 0].mean(), "waits for the host, at index"),
        (on_a_count, "changes Branching.steps"),
        (on_a_buffer, "changes one of its own tensors"),
        (lambda _, x: x + 0 * torch.rand_like(x), "random numbers"),
    ],
)
def test_step_that_a_graph_would_freeze_runs_untouched(device, change, cause):
    model = small_model("llama", device)
    model.model.layers[0].mlp.act_fn = Branching(change).to(device)
    assert_untouched(model, cause)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "change",
    [
        lambda _, x: x[..., list(range(192))],
        lambda _, x: (torch.cuda.current_stream().record_event().synchronize(), x)[1],
    ],
)
def test_step_that_cannot_be_captured_leaves_the_card_usable(device, change):
    model = small_model("llama", device)
    model.model.layers[0].mlp.act_fn = Branching(change).to(device)
    assert_untouched(model, "cannot capture|waits for the host")
    assert_promise(accelerate(small_model("llama", device)))  # which draws numbers, and captures


def test_step_that_branches_on_a_windows_count_runs_untouched(device, monkeypatch):
    model = small_model("mistral", device, torch.float32)
    layer_class = type(model.model.layers[0].self_attn)
    usual = layer_class.forward

    def louder_when_long(self, hidden_states, **given):
        cache = given.get("past_key_values") or given["cache"]
        return usual(
            self, hidden_states * (2 if cache.get_seq_length(self.layer_idx) > 20 else 1), **given
        )

    monkeypatch.setattr(layer_class, "forward", louder_when_long)
    assert_untouched(model, "waits for the host")


def test_rope_switch_and_a_model_without_a_static_cache_run_untouched(device):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = small_model(
        "llama", device, torch.float32, rope_parameters=rope, max_position_embeddings=16
    )
    assert_untouched(model, "rotary tables change")
    if compat.version() < (5, 26):
        cause = "fails with eager attention and a static cache"
        assert_untouched(tiny_model("deepseek_v4", device), cause)


def assert_graphed_unless_a_cache_is_kept(model, state):
    accelerate(model)
    for length in (9, 20):  # the second call fills the first one's cache anew
        tokens = torch.randint(1, 200, (2, length), device=model.device)
        tokens[0, :3] = 0
        ours = generate_with_logits(model, tokens, max_new_tokens=10, output_logprobs=True)
        assert_ran(model, "own step")
        theirs = generate_eagerly(model, tokens, 256, max_new_tokens=10)
        assert_same_bits(torch.stack(ours.logits), torch.stack(theirs.logits))
    assert verify(model, steps=3)
    for options in ({"return_dict_in_generate": True}, {"logits_processor": [lambda _, x: x]}):
        with pytest.warns(UserWarning, match=f"the {state} of the model's cache cannot be carried"):
            model.generate(tokens, max_new_tokens=3, **options)


@pytest.mark.parametrize("model_type", ["deepseek_v4", "qwen4_exp_text"])
def test_compressed_keys(device, model_type):
    if compat.version() < (5, 26):
        pytest.skip("it has no static cache for them")
    assert_graphed_unless_a_cache_is_kept(tiny_model(model_type, device), "compressed_states")


def test_an_unknown_state_in_the_cache(device, monkeypatch):
    model = small_model("llama", device, torch.float32)
    layer_class = type(model.model.layers[0].self_attn)
    usual = layer_class.forward

    def remembering(self, hidden_states, **given):
        result = usual(self, hidden_states, **given)
        cache = given["cache"] if "cache" in given else given["past_key_values"]
        state = vars(cache.layers[self.layer_idx])
        total = state.setdefault("total", hidden_states.new_zeros(())).add_(hidden_states.mean())
        return result[0] + total, *result[1:]

    monkeypatch.setattr(layer_class, "forward", remembering)
    assert_graphed_unless_a_cache_is_kept(model, "total")


def with_lora(model, **settings):
    peft = pytest.importorskip("peft")
    cast = settings.pop("autocast_adapter_dtype", True)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=24, **settings)
    wrapper = peft.get_peft_model(model, config, autocast_adapter_dtype=cast).eval()
    for name, parameter in wrapper.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.1)
    return wrapper


@pytest.mark.parametrize(
    ("family", "settings", "tier"),
    [
        ("llama", {}, "fused"),
        ("qwen2", {"target_modules": "all-linear"}, "fused"),
        ("phi3", {"target_modules": "all-linear", "autocast_adapter_dtype": False}, "fused"),
        ("llama", {"use_dora": True}, "own step"),
    ],
)
def test_lora_active_disabled_and_merged(device, family, settings, tier):
    model = small_model(family, device)
    wrapper, tokens = (
        accelerate(with_lora(model, **settings)),
        torch.randint(1, 200, (2, 9), device=device),
    )

    def logits():
        ours = generate_with_logits(wrapper, tokens, max_new_tokens=5).logits
        theirs = generate_eagerly(model, tokens, 256, max_new_tokens=5).logits
        assert_same_bits(torch.stack(ours), torch.stack(theirs))
        return ours[-1]

    adapted = logits()
    assert_ran(model, tier)
    with wrapper.disable_adapter():
        assert not torch.equal(logits(), adapted)
    assert torch.equal(logits(), adapted)
    assert verify(wrapper, steps=2)
    wrapper.merge_adapter()
    logits()
    assert_ran(model, tier)


@pytest.mark.parametrize("cast", [True, False], ids=["fp32", "bf16"])
@pytest.mark.parametrize("moved", [False, True], ids=["in place", "prepared on the CPU"])
def test_lora_that_is_prepared_for_swaps(device, cast, moved):
    model = small_model("llama", "cpu" if moved else device)
    wrapper = with_lora(model, target_modules="all-linear", autocast_adapter_dtype=cast)
    from peft.utils.hotswap import prepare_model_for_compiled_hotswap

    prepare_model_for_compiled_hotswap(wrapper, target_rank=32)
    accelerate(wrapper.to(device).eval())
    for scaling in (1.37, 0.21):
        for layer in model.model.layers:
            layer.mlp.up_proj.scaling["default"].fill_(scaling)
        assert_promise(model)
        assert_ran(model, "fused")


def test_prompt_tuning_runs_untouched(device):
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    wrapper = peft.get_peft_model(small_model("llama", device), config).eval()
    given = {"input_ids": torch.ones(1, 4, dtype=torch.long, device=device), "max_new_tokens": 4}
    expected = wrapper.generate(**given)
    with pytest.warns(UserWarning, match="replaced prepare_inputs_for_generation"):
        assert torch.equal(accelerate(wrapper).generate(**given), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"target_modules": "all-linear"}], ids=str)
def test_lora_costs_no_kernel_on_a_real_shape(device, settings):
    model = random_model("llama", device, **{**LLAMA_SHAPES["1B"], "num_hidden_layers": 2})
    accelerate(with_lora(model, **settings))
    assert_promise(model)
    assert last_run(model) == Run(256, True, (), "fused")


def test_fp32_weights_under_autocast_get_the_dynamic_caches_logits(device):
    model = small_model("mistral", device, torch.float32)
    tokens, options = torch.randint(1, 300, (2, 14), device=device), {"max_new_tokens": 5}
    options["logits_processor"] = [lambda _, scores: torch.ones_like(scores).cumsum(1)]
    with torch.autocast(device.type, torch.bfloat16):
        expected = generate_with_logits(model, tokens, **options).logits
        found = generate_with_logits(accelerate(model), tokens, **options).logits
    assert_ran(model, "own step")
    torch.testing.assert_close(found, expected, rtol=0, atol=0.15)
