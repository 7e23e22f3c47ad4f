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


@pytest.mark.parametrize(
    "family",
    [
        "llama",
        "gemma2",
        "gpt_oss",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("mistral", "phi3")),
    ],
)
def test_small_models_in_mixed_batches(device, family, monkeypatch):
    """The prompts come in chunks, beside other rows' decode steps, and pass the windows of 16."""
    prompts = [torch.randint(1, 300, (length,)).tolist() for length in (3, 41, 14, 22)]
    model = small_model(family, device, torch.float16).half()
    if family == "gpt_oss":
        model.set_experts_implementation("batched_mm")  # the one that a graph can capture
    assert_follows_generate(model, prompts, 5, monkeypatch, max_batch_tokens=24)


@pytest.mark.slow
def test_smollm(device, monkeypatch):
    model, tokenizer = load_smollm()
    prompts = [tokenizer(text).input_ids for text in (PROMPT, "One, two, three,")]
    assert_follows_generate(model.to(device), prompts, 3, monkeypatch, max_batch_tokens=32)


def test_the_window_is_the_masks_where_the_cache_keeps_more(device, monkeypatch):
    model = small_model("mistral", device, torch.float16, layer_types=["full_attention"] * 2)
    prompts = [torch.randint(1, 300, (40,)).tolist()]
    assert_follows_generate(model.half(), prompts, 3, monkeypatch, max_batch_tokens=24)


def test_a_cache_that_keeps_less_than_the_mask_shows_is_refused(device):
    model = hf.enable(small_model("llama", device, sliding_window=8))
    settings = transformers.GenerationConfig(max_new_tokens=1, eos_token_id=-1)
    config = transformers.ContinuousBatchingConfig(
        block_size=8, num_blocks=64, max_batch_tokens=24, use_cuda_graph=False
    )
    with model.continuous_batching_context_manager(
        settings, continuous_batching_config=config, warmup=False
    ) as manager:
        manager.add_request(list(range(1, 20)))
        assert "sees all keys, but its cache keeps 8" in manager.get_result(timeout=120).error


@pytest.mark.host
@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("doge", {}, "passes a mask of its own"),
        ("llama", {"is_causal": False}, "a mask that is not causal"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "a mask that is not causal"),
        ("llama4_text", {"intermediate_size_mlp": 64, "num_local_experts": 2}, "a chunked mask"),
        ("diffllama", {}, "layer 0 attends twice"),
        ("llama", {"attention_dropout": 0.5}, "passes dropout"),
    ],
)
def test_other_attention_is_refused_before_a_manager_starts(family, changes, message):
    model = small_model(family, "cpu", **changes).train("attention_dropout" in changes)
    usual = model.config._attn_implementation
    with pytest.raises(ValueError, match=message):
        hf.enable(model).generate_batch([[5, 6, 7]])
    assert model.config._attn_implementation == usual


@pytest.mark.host
@pytest.mark.parametrize(
    "given",
    [
        {"indices": torch.zeros(1)},
        {"block_table": torch.zeros(1)},
        {"is_causal": False},
        {"new": 3},
    ],
    ids=lambda given: next(iter(given)),
)
def test_a_step_refuses_what_it_does_not_know(given):
    heads = torch.zeros(1, 2, 3, 32)
    with pytest.raises(ValueError, match=f"passes {next(iter(given))}"):
        continuous_batching.attention(None, heads, heads, heads, None, paged_step=object(), **given)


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
