"""`output_logprobs`, `token_logprobs`, and the invariant mode's noise."""

import pickle

import pytest
import torch

from bf16_fused_decode import accelerate, logprobs, token_logprobs
from bf16_fused_decode._engine import sampler
from bf16_fused_decode._ops.guess import guess_op
from bf16_fused_decode._ops.logprobs import logprobs_of
from kernel_testing import assert_same_bits

transformers = pytest.importorskip("transformers")
from kernel_testing.inputs.models import small_model  # noqa: E402

pytestmark = [
    pytest.mark.filterwarnings("ignore:these ops run eagerly"),
    pytest.mark.usefixtures("_plain_norms_and_rotary", "_plain_sums", "_exact_ops"),
]
ASKED = {"return_dict_in_generate": True, "output_logprobs": True}


def prompts(device):
    tokens = torch.randint(1, 300, (3, 9), device=device)
    tokens[0, :4] = 0
    return tokens, (tokens != 0).long()


@pytest.mark.parametrize("vocabulary", [5, 9001])
def test_the_kernel_is_right_and_ignores_the_layout(device, vocabulary):
    logits = (8 * torch.randn(4, vocabulary, device=device)).bfloat16()
    tokens = torch.randint(vocabulary, (4,), device=device)
    found = logprobs_of(logits, tokens, 0.7)
    exact = (logits.double() / 0.7).log_softmax(-1).gather(1, tokens[:, None])[:, 0]
    torch.testing.assert_close(found.double(), exact, rtol=1e-6, atol=1e-5)
    entropies, logits[0, 1] = torch.empty_like(found), -torch.inf
    found = logprobs_of(logits, tokens, 0.7, entropies)
    exact = torch.special.entr((logits.double() / 0.7).softmax(-1)).sum(-1)
    torch.testing.assert_close(entropies.double(), exact, rtol=1e-5, atol=1e-5)
    shifted = torch.nn.functional.pad(logits.float(), (1, 0))[2:3, 1:]
    assert_same_bits(logprobs_of(shifted, tokens[2:3], 0.7), found[2:3])
    assert logprobs_of(logits, tokens.new_tensor([-1, vocabulary] * 2), 1.0).isnan().all()


@pytest.mark.filterwarnings("ignore:generate runs unaccelerated")
@pytest.mark.parametrize("served", ["fused", "own step", "untouched"])
@pytest.mark.parametrize("sampled", [False, True])
def test_they_come_before_top_k_and_are_zero_after_the_end(device, served, sampled):
    model = accelerate(small_model("cohere" if served == "own step" else "llama", device))
    if served == "untouched":
        model.lm_head.register_forward_hook(lambda *_: None)
    tokens, mask = prompts(device)
    options = {"do_sample": True, "temperature": 0.6, "min_p": 0.2} if sampled else {}
    ends = tokens.new_tensor([11, 14, 10])
    result = model.generate(
        tokens, attention_mask=mask, max_new_tokens=5, eos_token_id=0, suppress_tokens=[0],
        stopping_criteria=[lambda text, _: text.shape[1] >= ends], output_logits=True, **ASKED, **options,
    )  # fmt: skip
    scores = (torch.stack(result.logits, 1) / options.get("temperature", 1)).log_softmax(-1)
    chosen = result.sequences[:, 9:]
    expected = scores.gather(2, chosen[:, :, None])[:, :, 0] * (chosen != 0)
    torch.testing.assert_close(result.logprobs, expected, rtol=1e-5, atol=1e-5)
    assert list(result) == ["sequences", "logits", "logprobs"]
    assert torch.equal(pickle.loads(pickle.dumps(result)).logprobs, result.logprobs)


@pytest.mark.filterwarnings("ignore:generate runs unaccelerated")
def test_calls_that_cannot_give_them(device):
    model, tokens = accelerate(small_model("llama", device)), prompts(device)[0][1:]
    with pytest.raises(ValueError, match="needs return_dict_in_generate"):
        model.generate(tokens, max_new_tokens=1, output_logprobs=True)
    with pytest.raises(ValueError, match="output_logprobs cannot be served: beam search"):
        model.generate(tokens, max_new_tokens=1, num_beams=2, **ASKED)


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "granite"])
def test_a_trainer_gets_the_samplers_bits(device, monkeypatch, family):
    monkeypatch.setattr(logprobs, "LOGITS_AT_ONCE", 0)
    model, (tokens, mask) = accelerate(small_model(family, device), invariant=True), prompts(device)
    options = {"do_sample": True, "temperature": 0.8, "top_k": 0, "max_new_tokens": 4}
    result = model.generate(tokens, attention_mask=mask, **options, **ASKED)
    mask = torch.nn.functional.pad(mask, (0, 4), value=1)
    found = token_logprobs(model, result.sequences, mask, temperature=0.8, last=4)
    assert found.requires_grad
    assert_same_bits(found.detach(), result.logprobs)


@pytest.mark.parametrize("family", ["llama", "cohere"])
def test_any_model_gets_the_values_and_gradients_of_a_log_softmax(device, monkeypatch, family):
    monkeypatch.setattr(logprobs, "LOGITS_AT_ONCE", 0)
    model, tokens = small_model(family, device, torch.float32), torch.randint(1, 300, (3, 120))
    tokens[0, :7] = tokens[1, -5:] = 0
    tokens, weights = tokens.to(device), torch.randn(3, 119, device=device)
    mask = tokens != 0
    scores = (model(tokens, attention_mask=mask).logits[:, :-1] / 2).log_softmax(-1)
    expected = scores.gather(2, tokens[:, 1:, None])[:, :, 0] * (mask[:, 1:] & mask[:, :-1])
    found = token_logprobs(model, tokens, mask, temperature=2)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    ours, theirs = (torch.autograd.grad(x, model.parameters(), weights) for x in (found, expected))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)
    assert token_logprobs(model, tokens, last=0).shape == (3, 0)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"last": 9}, "last is 9; expected less"),
        ({"temperature": 0}, "temperature"),
        ({"attention_mask": torch.ones(3, 8)}, r"attention_mask has shape \[3, 8\]"),
        ({"labels": None}, "got labels"),
    ],
)
def test_bad_arguments_are_named(device, given, cause):
    with pytest.raises(ValueError, match=cause):
        token_logprobs(small_model("llama", device), prompts(device)[0], **given)


def keyed_tokens(logits, seed, count):
    call = sampler.call_for(logits, {})
    call.key = torch.tensor([seed, count], device=logits.device)
    guess_op.run(call)
    return call.tokens[:, 0]


def test_keyed_noise_samples_the_softmax(device):
    rows, steps = (150, 2) if device.type == "cpu" else (20_000, 50)
    logits = torch.full((2100,), -torch.inf, device=device)
    logits[[0, 1, 2, 3, 2050]] = torch.tensor([0.1, 0.2, 0.05, 0.25, 0.4], device=device).log()
    drawn = torch.stack([keyed_tokens(logits.repeat(rows, 1), 7, n) for n in range(steps)])
    shares = drawn.flatten().bincount(minlength=2100) / drawn.numel()
    assert (shares - logits.exp()).abs().max() < 2 / drawn.numel() ** 0.5
    agree = (drawn[0] == drawn[1]).float().mean()
    assert abs(agree - logits.exp().square().sum()) < 2 / rows**0.5, "steps are independent"
    assert torch.equal(keyed_tokens(logits.repeat(9, 1), 7, 1), drawn[1, :9])
    assert not torch.equal(keyed_tokens(logits.repeat(20, 1), 7 + (1 << 40), 1), drawn[1, :20])


@pytest.mark.parametrize("filters", [{"top_k": 0}, {"top_k": 9, "top_p": 0.8}], ids=str)
def test_an_invariant_sample_follows_from_the_seed_and_its_row(device, filters):
    model, (tokens, mask) = (
        accelerate(small_model("llama", device), invariant=True),
        prompts(device),
    )

    def sample(rows, seed=1, **more):
        torch.manual_seed(seed)
        options = {"do_sample": True, "temperature": 1.3, "max_new_tokens": 5, **filters, **more}
        return model.generate(tokens[rows], attention_mask=mask[rows], **options)

    together = sample([0, 1, 1])
    assert torch.equal(sample([2, 1])[1], together[1])
    assert torch.equal(sample([0, 1, 1], logits_processor=[lambda _, scores: scores]), together)
    assert not torch.equal(together[1], together[2])
    assert not torch.equal(sample([0, 1, 1], seed=2), together)
    with pytest.raises(RuntimeError, match="scores held NaN"):
        sample([0], logits_processor=[lambda _, scores: scores * torch.nan])


@pytest.mark.parametrize("invariant", [False, True])
def test_a_compiled_model_is_scored_anew_in_each_call(device, invariant):
    model = small_model("llama", device, num_hidden_layers=1)
    compiled = torch.compile(accelerate(model, invariant=invariant), backend="eager")
    compiled(prompts(device)[0], use_cache=False)
    for _ in range(3):
        tokens, mask = prompts(device)
        found, expected = (token_logprobs(x, tokens, mask).detach() for x in (compiled, model))
        torch.testing.assert_close(found, expected, rtol=0, atol=0 if invariant else 0.05)
