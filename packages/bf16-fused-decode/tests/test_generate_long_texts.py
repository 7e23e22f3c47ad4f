"""What a call costs follows its text, not its `max_new_tokens` nor the square of its prompt."""

import functools
import math
import random
import sys

import pytest
import torch

from bf16_fused_decode import accelerate, last_run, restore
from bf16_fused_decode._compat.caches import rounded_length
from bf16_fused_decode._model import attending, op_checks
from kernel_testing import assert_same_bits

transformers = pytest.importorskip("transformers")
from kernel_testing.inputs.models import (  # noqa: E402
    LLAMA_SHAPES,
    REAL_SHAPES,
    cache_of,
    generate_eagerly,
    generate_with_logits,
    random_model,
    small_model,
)

pytestmark = pytest.mark.filterwarnings("ignore:these ops run eagerly")


def stop_at(length):
    return [lambda text, _: torch.full((len(text),), text.shape[1] >= length, device=text.device)]


@pytest.mark.usefixtures("_exact_ops")
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize(
    ("family", "sizes"),
    [pytest.param("llama", {}, marks=pytest.mark.slow), ("gemma2", {"sliding_window": 264})],
)
def test_a_long_static_cache_costs_only_its_text(device, family, sizes, static):
    model = accelerate(small_model(family, device, **sizes))
    for length in (250, 520):
        tokens = torch.randint(1, 300, (2, length), device=device)
        tokens[0, :7] = 0
        options = {"max_new_tokens": 2550 - length, "stopping_criteria": stop_at(length + 20)}
        given = {"past_key_values": transformers.StaticCache(model.config, 2560)} if static else {}
        ours = generate_with_logits(model, tokens, **options, **given)
        theirs = generate_eagerly(model, tokens, 2560, **options)
        assert_same_bits(torch.stack(ours.logits), torch.stack(theirs.logits))
        our_keys, their_keys = (cache_of(x).layers[1].keys for x in (ours, theirs))
        assert_same_bits(our_keys[:, :, 7:], their_keys[:, :, 7 : our_keys.shape[2]])
    assert last_run(model).cache_length == 2560
    assert last_run(model).graphed == (device.type == "cuda")


@pytest.mark.usefixtures("_exact_ops")
@pytest.mark.parametrize(("rows", "precision"), [(1, "ieee"), (1, "tf32"), (3, "tf32")])
def test_rotary_tables_keep_their_bits_with_tf32(device, request, rows, precision):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(
        functools.partial(setattr, matmul, "fp32_precision", matmul.fp32_precision)
    )
    matmul.fp32_precision = precision
    model = accelerate(small_model("gemma3_text", device))
    tokens = torch.randint(1, 300, (rows, 5), device=device)
    options = {"max_new_tokens": 9, "position_ids": 9000 + torch.ones_like(tokens).cumsum(1)}
    ours = generate_with_logits(model, tokens, **options)
    theirs = generate_eagerly(model, tokens, 256, **options)
    assert_same_bits(torch.stack(ours.logits), torch.stack(theirs.logits))
    assert last_run(model).tier == "fused"


@pytest.mark.usefixtures("_plain_norms_and_rotary")
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_prefill_kernel_follows_the_model(device, monkeypatch, family):
    monkeypatch.setattr(attending, "EAGER_BYTES", 0)
    calls, fused = [], attending.fused_prompt
    monkeypatch.setattr(
        attending,
        "fused_prompt",
        lambda *given: (calls.append(given[1].shape[2]), fused(*given))[1],
    )
    model, tokens = (
        accelerate(small_model(family, device)),
        torch.randint(1, 300, (2, 72), device=device),
    )
    tokens[0, :5] = 0
    (ours,) = generate_with_logits(model, tokens, max_new_tokens=1).logits
    (theirs,) = generate_eagerly(model, tokens, 256, max_new_tokens=1).logits
    assert calls.count(72) == 2
    assert (ours - theirs).norm() <= (0.02 * theirs.norm() if device.type == "cpu" else 0)


def peak_bytes(model, tokens, **options):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "length", "most"), [(1, 24576, 8), (1, 2048, 32768), (1, 16, 32768), (16, 256, 16384)]
)
def test_peak_memory_is_near_the_untouched_models(device, rows, length, most):
    model = random_model("llama", device, **LLAMA_SHAPES["1B"])
    tokens = torch.randint(1, 300, (rows, length), device=device)
    options = {"max_new_tokens": most, "stopping_criteria": stop_at(length + 8)}
    model.generate(tokens[:, :8], max_new_tokens=2)  # cuBLAS takes its workspace
    ours = peak_bytes(accelerate(model), tokens, **options)
    assert (last_run(model).graphed, last_run(model).eager_ops) == (True, ())
    assert ours <= 2 * peak_bytes(restore(model), tokens, **options) + 200e6


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "length", "most"), [(1, 3001, 8), (1, 128, 16384), (5, 333, 4000), (1, 3, 32768)]
)
def test_long_calls_have_equal_logits_on_a_real_shape(device, rows, length, most):
    model = accelerate(
        random_model("llama", device, **{**LLAMA_SHAPES["1B"], "num_hidden_layers": 3})
    )
    tokens = torch.randint(1, 300, (rows, length), device=device)
    tokens[1:2, :100] = 0
    options = {"max_new_tokens": most, "stopping_criteria": stop_at(length + 8)}
    ours = generate_with_logits(model, tokens, **options)
    assert last_run(model).eager_ops == ()
    theirs = generate_eagerly(model, tokens, last_run(model).cache_length, **options)
    assert_same_bits(torch.stack(ours.logits), torch.stack(theirs.logits))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", ["Llama 1B", "Qwen3-1.7B"])
def test_prompts_of_any_length_have_equal_logits(device, shape):
    kind, sizes = REAL_SHAPES[shape]
    model = accelerate(random_model(kind, device, **{**sizes, "num_hidden_layers": 2}))
    for length in (*range(1, 20), *range(60, 255, 7)):
        tokens = torch.randint(1, 300, (1, length), device=device)
        ours = generate_with_logits(model, tokens, max_new_tokens=2)
        theirs = generate_eagerly(model, tokens, 256, max_new_tokens=2)
        assert_same_bits(torch.stack(ours.logits), torch.stack(theirs.logits))
    assert last_run(model).eager_ops == ()


def queries_seen_by_eager_attention(model, monkeypatch, most=math.inf):
    """It runs out of memory for more than the `most`."""
    modeling, counts = sys.modules[type(model).__module__], []
    usual = modeling.eager_attention_forward

    def counting(module, query, *rest, **keywords):
        if query.shape[2] > most:
            raise torch.OutOfMemoryError
        counts.append(query.shape[2])
        return usual(module, query, *rest, **keywords)

    monkeypatch.setattr(modeling, "eager_attention_forward", counting)
    monkeypatch.setattr(attending, "EAGER_BYTES", 0)
    return counts


@pytest.mark.usefixtures("_exact_ops")
@pytest.mark.parametrize("family", ["mistral", "gpt_oss"])
def test_a_prompt_that_no_kernel_serves_is_cut_only_if_it_does_not_fit(device, monkeypatch, family):
    model, tokens = (
        accelerate(small_model(family, device)),
        torch.randint(1, 300, (2, 151), device=device),
    )
    counts = queries_seen_by_eager_attention(model, monkeypatch)
    (whole,) = generate_with_logits(model, tokens, max_new_tokens=1).logits
    assert [count for count in counts if count > 4] == [151, 151]  # the self-check has 4
    queries_seen_by_eager_attention(model, monkeypatch, most=150)
    with pytest.warns(UserWarning, match="out of memory on 2 x 151 tokens"):
        (cut,) = generate_with_logits(model, tokens, max_new_tokens=1).logits
    assert (cut - whole).norm() <= 0.02 * whole.norm()


@pytest.mark.usefixtures("_checked_anywhere", "_plain_norms_and_rotary")
def test_a_kernel_that_matches_only_a_sample_of_the_prompt_is_not_trusted(device, monkeypatch):
    monkeypatch.setattr(op_checks, "same_attention", lambda *given: given[2].shape[2] > 1)
    monkeypatch.setattr(op_checks.OpChecks, "_agree", lambda *_: False)
    monkeypatch.setattr(op_checks, "same_products", lambda *_: False)
    model, tokens = (
        accelerate(small_model("llama", device)),
        torch.randint(1, 300, (1, 99), device=device),
    )
    with pytest.warns(UserWarning, match=r"prompt attention of \[1, 4, 99, 32\].*its bits differ"):
        model.generate(tokens, max_new_tokens=1)


# Real windows, heads and head sizes.
WINDOWED = {
    "mistral": (4096, 32, 8, 128),
    "gemma2": (4096, 8, 4, 256),
    "gemma3_text": (512, 4, 1, 256),
    "olmo3": (4096, 32, 32, 128),
    "gpt_oss": (128, 64, 8, 64),
    "cohere2": (128, 32, 8, 128),
    "phi3": (2047, 32, 32, 96),
}


@pytest.mark.gpu
@pytest.mark.parametrize("family", WINDOWED)
def test_prompts_of_any_length_past_a_real_window_have_equal_logits(device, family):
    window, heads, key_heads, dim = WINDOWED[family]
    sizes = {"num_attention_heads": heads, "num_key_value_heads": key_heads, "head_dim": dim}
    sizes |= {"hidden_size": heads * dim, "initializer_range": 0.02, "sliding_window": window}
    if family == "cohere2":
        sizes["layer_types"] = ["sliding_attention", "full_attention"]
    if family == "phi3":
        sizes |= {"max_position_embeddings": 8192, "original_max_position_embeddings": 8192}
    model = accelerate(small_model(family, device, **sizes))
    shapes = [(1, 4573), (1, 4576), (1, 2049), (16 if window == 128 else 2, 1001)]
    shapes += [
        (random.randint(1, 1 + 1024 // window), window + random.randint(-9, 700)) for _ in range(8)
    ]
    for rows, length in shapes:
        tokens = torch.randint(1, 300, (rows, length), device=device)
        tokens[1:2, : random.randrange(length)] = 0
        ours = generate_with_logits(model, tokens, max_new_tokens=3)
        theirs = generate_eagerly(model, tokens, rounded_length(length + 2), max_new_tokens=3)
        assert all(map(torch.equal, ours.logits, theirs.logits)), (rows, length)
        assert last_run(model).graphed
