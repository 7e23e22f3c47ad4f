"""`accelerate` keeps its promise.

On a GPU the fused step must give equal logits. In the interpreter it runs too, but its sums are
numpy's, so it is held to a tolerance; the tests of the loop around it then run its eager twin,
whose bits must be equal on a CPU as well.
"""

import copy

import pytest
import torch

from bf16_fused_decode import accelerate, last_run, restore, verify
from kernel_testing import assert_same_bits
from kernel_testing.slow import slow_but

transformers = pytest.importorskip("transformers")
from kernel_testing.inputs.models import (  # noqa: E402
    LLAMA_SHAPES,
    SMALL_MODELS,
    cache_of,
    generate_eagerly,
    generate_with_logits,
    random_model,
    small_model,
)

pytestmark = pytest.mark.filterwarnings("ignore:these ops run eagerly")


def prompt(device, rows=2, length=12):
    """The first of several rows is padded on the left."""
    tokens = torch.randint(1, 300, (rows, length), device=device)
    tokens[0, : 3 * (rows > 1)] = 0
    return tokens


def watch(seen):
    return [lambda _, scores: (seen.append(scores.clone()), scores)[1]]


def assert_promise(model, tokens, **options):
    torch.manual_seed(1)
    ours = generate_with_logits(model, tokens, **options)
    # A call that returns no cache launches more steps ahead, so its scores come from a processor.
    our_scores, their_scores, mask = [], [], (tokens != 0).long()
    torch.manual_seed(1)
    model.generate(tokens, attention_mask=mask, logits_processor=watch(our_scores), **options)
    options.pop("cache_implementation", None)
    options["logits_processor"] = watch(their_scores)
    torch.manual_seed(1)
    theirs = generate_eagerly(model, tokens, last_run(model).cache_length, **options)
    assert_same_bits(torch.stack(ours.logits), torch.stack(theirs.logits))
    assert_same_bits(torch.stack(our_scores), torch.stack(their_scores))
    assert torch.equal(ours.sequences, theirs.sequences)
    return ours, theirs


def assert_same_caches(ours, theirs):
    """`theirs` is static. A dynamic layer holds the latest of its keys. Short prompts keep their padding."""
    tokens = int(theirs.get_seq_length())
    assert int(ours.get_seq_length()) == tokens
    for our_layer, their_layer in zip(ours.layers, theirs.layers, strict=True):
        if getattr(their_layer, "keys", None) is None:  # it reads an earlier layer's
            continue
        live = slice(None)
        if type(ours) is transformers.DynamicCache:
            end = min(tokens, their_layer.max_cache_len)
            live = slice(
                max(end + 1 - our_layer.sliding_window, 0) if our_layer.is_sliding else 0, end
            )
        assert_same_bits(our_layer.keys, their_layer.keys[:, :, live])
        assert_same_bits(our_layer.values, their_layer.values[:, :, live])


@pytest.mark.usefixtures("_exact_ops")
@pytest.mark.parametrize("family", SMALL_MODELS)
def test_families_give_equal_logits_past_their_windows(device, family):
    model = accelerate(small_model(family, device))
    for length in (12, 21):
        ours, theirs = assert_promise(model, prompt(device, length=length), max_new_tokens=24)
        assert_same_caches(cache_of(ours), cache_of(theirs))
    run = last_run(model)
    assert run.cache_length == (16 if family == "mistral" else 256)  # its layers all slide
    assert (run.tier, run.graphed) == ("fused", device.type == "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("family", SMALL_MODELS)
def test_families_run_our_kernels(device, family):
    model = accelerate(small_model(family, device))
    model.generate(prompt(device), max_new_tokens=2)
    # cuBLAS has kernels of its own for such tiny matrices; the other ops must all be ours.
    assert [op for op in last_run(model).eager_ops if "linear of" not in op] == []


@pytest.mark.gpu
@pytest.mark.parametrize("experts", ["eager", "batched_mm", "grouped_mm"])
def test_experts_are_graphed_unless_they_wait_for_the_host(device, experts):
    model = accelerate(small_model("qwen3_moe", device))
    model.set_experts_implementation(experts)
    assert_promise(model, prompt(device), max_new_tokens=6)
    assert verify(model, steps=3)
    if experts != "grouped_mm":
        assert last_run(model).graphed == (experts == "batched_mm")


@pytest.mark.parametrize("family", slow_but(SMALL_MODELS, "qwen3", "gemma2", "phi3", "gpt_oss"))
def test_fused_step_follows_the_model(device, family):
    model, tokens = accelerate(small_model(family, device)), prompt(device, length=15)

    def forced(_, so_far):
        return [len(so_far)]

    options = {"max_new_tokens": 4, "prefix_allowed_tokens_fn": forced}
    ours = torch.stack(generate_with_logits(model, tokens, **options).logits)
    theirs = torch.stack(generate_eagerly(model, tokens, 256, **options).logits)
    assert (ours - theirs).norm() <= 0.02 * theirs.norm()


@pytest.mark.usefixtures("_exact_ops")
@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_p": 0.9, "temperature": 2.0, "num_return_sequences": 2},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "eos_token_id": list(range(1, 60))},
        {"cache_implementation": "static"},
        {"prefill_chunk_size": 5},
        {"guidance_scale": 1.5},
    ],
    ids=lambda options: next(iter(options)),
)
def test_generation_options(device, options):
    model = accelerate(small_model("llama", device))
    assert_promise(
        model,
        prompt(device, rows=1 if "guidance_scale" in options else 2),
        max_new_tokens=12,
        **options,
    )
    assert last_run(model).cache_length == (23 if "cache_implementation" in options else 256)


@pytest.mark.usefixtures("_exact_ops")
@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 2.0},
        {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [3.0] * 16, "factor": 2.0,
         "original_max_position_embeddings": 16},
    ],
    ids=lambda rope: rope["rope_type"],
)  # fmt: skip
def test_rotary_that_changes_with_the_length(device, rope):
    sizes = {"rope_parameters": {**rope, "rope_theta": 1e4}, "max_position_embeddings": 16}
    assert_promise(
        accelerate(small_model("llama", device, **sizes)), prompt(device), max_new_tokens=12
    )


@pytest.mark.usefixtures("_exact_ops")
def test_fp16_large_batch_and_one_token_prompt(device):
    model = accelerate(small_model("qwen2", device, torch.float16))
    assert_promise(model, torch.randint(1, 300, (17, 1), device=device), max_new_tokens=5)


@pytest.mark.usefixtures("_exact_ops")
def test_streamer_and_stopping_criteria(device):
    model, tokens, streamed = accelerate(small_model("llama", device)), prompt(device, rows=1), []

    class Streamer:
        put = staticmethod(lambda ids: streamed.extend(ids.flatten().tolist()))
        end = staticmethod(lambda: streamed.append("end"))

    def at_17(so_far, scores):
        return torch.full((1,), so_far.shape[1] == 17, device=device)

    result = model.generate(
        tokens, max_new_tokens=30, streamer=Streamer(), stopping_criteria=[at_17]
    )
    assert streamed == [*result[0].tolist(), "end"]
    assert torch.equal(result, generate_eagerly(model, tokens, 256, max_new_tokens=5).sequences)


@pytest.mark.usefixtures("_exact_ops")
def test_callers_cache_carries_a_conversation(device):
    model, tokens = accelerate(small_model("gemma3_text", device)), prompt(device)
    caches = [transformers.StaticCache(model.config, 64) for _ in range(2)]
    for _ in range(3):
        ours = generate_with_logits(model, tokens, max_new_tokens=6, past_key_values=caches[0])
        theirs = generate_eagerly(model, tokens, 64, max_new_tokens=6, past_key_values=caches[1])
        assert_same_bits(torch.stack(ours.logits), torch.stack(theirs.logits))
        generate_with_logits(
            model,
            prompt(device),
            max_new_tokens=3,
            past_key_values=transformers.StaticCache(model.config, 64),
        )
        assert_same_caches(*caches)
        tokens = torch.cat([ours.sequences, tokens[:, 4:8]], 1)
    with pytest.raises(ValueError, match="static cache is full at 64"):
        model.generate(tokens, max_new_tokens=50, past_key_values=caches[0])


@pytest.mark.usefixtures("_exact_ops")
def test_changed_weights_are_followed(device):
    model, tokens = accelerate(small_model("llama", device)), prompt(device)
    with torch.inference_mode():
        assert_promise(model, tokens, max_new_tokens=4)
    mlp = model.model.layers[0].mlp
    mlp.down_proj.weight.data.mul_(-1)
    assert_promise(model, tokens, max_new_tokens=4)
    mlp.up_proj.weight = torch.nn.Parameter(2 * mlp.up_proj.weight)
    assert_promise(model, tokens, max_new_tokens=4)
    twin = copy.deepcopy(model)
    twin.lm_head.weight.data.mul_(-1)
    assert_promise(twin, tokens, max_new_tokens=4)


@pytest.mark.usefixtures("_exact_ops")
def test_restore_leaves_no_trace(device):
    model, tokens = small_model("llama", device), prompt(device)
    expected, names = generate_with_logits(model, tokens, max_new_tokens=3), set(vars(model))
    accelerate(accelerate(model)).generate(tokens, max_new_tokens=3)
    result = generate_with_logits(restore(model), tokens, max_new_tokens=3)
    assert (set(vars(model)), model.config._attn_implementation, last_run(model)) == (
        names,
        "sdpa",
        None,
    )
    assert_same_bits(torch.stack(result.logits), torch.stack(expected.logits))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", LLAMA_SHAPES)
def test_1000_steps_of_the_benchmark_shapes(device, shape):
    model = random_model("llama", device, **LLAMA_SHAPES[shape])
    weights = torch.cuda.memory_allocated()
    tokens = prompt(device, rows=1, length=128)
    accelerate(model).generate(tokens, max_new_tokens=1000)
    assert torch.cuda.memory_allocated() - weights < 0.5e9, "no second copy of the weights"
    assert_promise(model, tokens, max_new_tokens=1000)
    assert last_run(model).eager_ops == ()
