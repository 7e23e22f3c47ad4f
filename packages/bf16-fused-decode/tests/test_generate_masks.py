"""Each layer sees the keys that the untouched model's mask shows, whatever else its config says."""

import random

import pytest
import torch

from bf16_fused_decode import accelerate, last_run
from bf16_fused_decode._compat.masks import windows_of
from kernel_testing import assert_same_bits

pytest.importorskip("transformers")
from kernel_testing.inputs.models import (
    SMALL_MODELS,
    generate_eagerly,
    generate_with_logits,
    small_model,
)

pytestmark = pytest.mark.filterwarnings("ignore:these ops run eagerly")


@pytest.mark.host
@pytest.mark.parametrize("family", SMALL_MODELS)
def test_windows_are_those_of_the_real_masks(family):
    model, masks = small_model(family, "cpu"), []
    model.set_attn_implementation("eager")
    for layer in model.model.layers:
        layer.self_attn.register_forward_pre_hook(
            lambda _, __, given: masks.append(given["attention_mask"]), with_kwargs=True
        )
    for _ in range(4):
        config = model.config
        config.sliding_window, config.use_sliding_window = (
            random.randint(1, 9),
            random.random() < 0.5,
        )
        if family != "gemma4_text":  # whose kinds of layers differ in their heads
            config.layer_types = random.sample(
                getattr(config, "layer_types", ["full_attention"] * 2), 2
            )
        masks.clear()
        model(torch.ones(1, 12, dtype=torch.long, device="cpu"), use_cache=False)
        seen = [int((mask[0, 0, -1] == 0).sum()) for mask in masks]
        assert [window or 12 for window in windows_of(model.model)] == seen
    model.config.is_causal = False
    assert windows_of(model.model) is None


@pytest.mark.usefixtures("_exact_ops")
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"sliding_window": 8}),
        ("smollm3", {"sliding_window": 8, "layer_types": ["sliding_attention"] * 2}),
    ],
    ids=str,
)
def test_a_config_that_names_a_window_in_one_place_only(device, family, changes):
    model = small_model(family, device, **changes)
    prompt = torch.randint(1, 300, (2, 13), device=device)
    ours = generate_with_logits(accelerate(model), prompt, max_new_tokens=6)
    theirs = generate_eagerly(model, prompt, 256, max_new_tokens=6)
    assert_same_bits(torch.stack(ours.logits), torch.stack(theirs.logits))
    assert last_run(model).tier == "fused"


@pytest.mark.usefixtures("_exact_ops")
@pytest.mark.filterwarnings("ignore:generate runs unaccelerated")
def test_chunks_are_no_window(device):
    model = small_model("llama", device, attention_chunk_size=8)
    prompt = torch.randint(1, 300, (2, 13), device=device)
    expected = generate_with_logits(model, prompt, max_new_tokens=6)
    result = generate_with_logits(accelerate(model), prompt, max_new_tokens=6)
    if last_run(model).tier:  # older versions fail with a static cache
        expected = generate_eagerly(model, prompt, 256, max_new_tokens=6)
    assert_same_bits(torch.stack(result.logits), torch.stack(expected.logits))


def test_a_window_that_the_cache_does_not_know_runs_untouched(device):
    model, prompt = small_model("mistral", device), torch.randint(1, 300, (1, 21), device=device)
    model.config.layer_types = ["full_attention"] * 2
    expected = generate_with_logits(model, prompt, max_new_tokens=3)
    with pytest.warns(UserWarning, match="unaccelerated: .*static cache"):
        result = generate_with_logits(accelerate(model), prompt, max_new_tokens=3)
    assert_same_bits(torch.stack(result.logits), torch.stack(expected.logits))
