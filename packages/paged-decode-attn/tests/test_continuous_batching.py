import functools
import pickle

import pytest
import torch

from kernel_testing.inputs.pretrained import PROMPT, load_smollm
from paged_decode_attn import hf, paged_decode_attention
from paged_decode_attn._engines import continuous_batching

transformers = pytest.importorskip("transformers")
from kernel_testing.inputs.models import small_model  # noqa: E402


def assert_follows_generate(model, prompts, new_tokens, monkeypatch, **batching):
    """Each token is the eager model's choice, or so nearly tied with it that rounding may decide."""
    calls = []

    def recording(query, keys, values, *arguments, **keywords):
        calls.append((keys.stride(), values.stride()))
        return paged_decode_attention(query, keys, values, *arguments, **keywords)

    monkeypatch.setattr(continuous_batching, "paged_decode_attention", recording)
    model.set_attn_implementation("eager")
    settings = transformers.GenerationConfig(
        max_new_tokens=new_tokens, do_sample=False, eos_token_id=-1
    )
    config = transformers.ContinuousBatchingConfig(
        block_size=8, num_blocks=64, use_cuda_graph=model.device.type == "cuda", **batching
    )
    results = hf.enable(model).generate_batch(prompts, settings, config)
    assert 1 <= len(set(calls)) <= 2, "each layout of the keys is a kernel of its own"
    assert model.config._attn_implementation == "eager"
    equal = 0
    for prompt, result in zip(prompts, results.values(), strict=True):
        assert (result.error, len(result.generated_tokens)) == (None, new_tokens)
        text = torch.tensor([prompt + result.generated_tokens], device=model.device)
        with torch.no_grad():
            logits = model(text).logits[0, len(prompt) - 1 : -1].float()
        chosen = logits.gather(1, text[0, len(prompt) :, None])[:, 0]
        assert (logits.amax(1) - chosen <= 0.05 * logits.std(1)).all()
        greedy = model.generate(text[:, : len(prompt)], max_new_tokens=new_tokens, do_sample=False)
        equal += torch.equal(greedy, text)
    assert equal >= len(prompts) / 2


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss", "phi3"])
def test_small_models_in_mixed_batches(device, family, monkeypatch):
    """The prompts come in chunks, beside other rows' decode steps, and pass the windows of 16."""
    prompts = [torch.randint(1, 300, (length,)).tolist() for length in (3, 41, 14, 22)]
    model = small_model(family, device, torch.float16).half()
    if family == "gpt_oss":
        model.set_experts_implementation("batched_mm")  # the one that a graph can capture
    assert_follows_generate(model, prompts, 5, monkeypatch, max_batch_tokens=24)


def test_smollm(device, monkeypatch):
    model, tokenizer = load_smollm()
    prompts = [tokenizer(text).input_ids for text in (PROMPT, "One, two, three,")]
    assert_follows_generate(model.to(device), prompts, 3, monkeypatch, max_batch_tokens=32)


def test_a_pickled_model_needs_no_second_enable(device, monkeypatch):
    """The pickle has the first release's form, and nothing of ours is registered when it opens."""
    model = small_model("llama", device, torch.float16).half()
    model.init_continuous_batching = functools.partial(hf._init_continuous_batching, model)
    for name in (hf.IMPLEMENTATION, hf._FLASH_LIKE):
        monkeypatch.delitem(transformers.AttentionInterface._global_mapping, name, raising=False)
    monkeypatch.setattr(hf, "enable", lambda model: model)
    loaded = pickle.loads(pickle.dumps(model))
    assert_follows_generate(loaded, [[5, 6, 7]], 2, monkeypatch, max_batch_tokens=24)


@pytest.mark.host
def test_refusals_and_disable():
    with pytest.raises(TypeError, match="model is a Linear"):
        hf.enable(torch.nn.Linear(1, 1))
    with pytest.raises(TypeError, match=r"dtype torch\.float32"):
        hf.enable(small_model("llama", "cpu", torch.float32))
    model = small_model("llama", "cpu")
    before = set(vars(model))
    assert set(vars(hf.disable(hf.enable(model)))) == before


@pytest.mark.host
def test_older_transformers_versions_are_refused(monkeypatch):
    model = small_model("llama", "cpu")
    monkeypatch.setattr("transformers.__version__", "5.16.1")
    with pytest.raises(RuntimeError, match=r"transformers is 5\.16\.1; hf\.enable expects 5\.17"):
        hf.enable(model)
    assert "init_continuous_batching" not in vars(model)


@pytest.mark.host
def test_wrappers_are_unwrapped():
    model = small_model("llama", "cpu")
    wrapper = torch.compile(model)
    assert hf.enable(wrapper) is wrapper
    assert "init_continuous_batching" in vars(model)
    assert "init_continuous_batching" not in vars(next(hf.disable(wrapper).children()))
