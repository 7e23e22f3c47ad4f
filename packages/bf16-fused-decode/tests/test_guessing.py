"""Steps start on guessed tokens. A sure guess is right, and a wrong one changes no result."""

import pytest
import torch

from bf16_fused_decode import accelerate
from bf16_fused_decode._engine import sampler
from bf16_fused_decode._engine.call import Call
from bf16_fused_decode._ops.guess import guess_op
from kernel_testing import assert_same_bits

transformers = pytest.importorskip("transformers")
from kernel_testing.inputs.models import (  # noqa: E402
    cache_of,
    generate_eagerly,
    generate_with_logits,
    small_model,
)

pytestmark = pytest.mark.filterwarnings("ignore:these ops run eagerly")


def guessed(logits, noise, **settings):
    call = sampler.call_for(logits, settings)
    call.noise = noise
    for _ in range(2):  # the second finds the counts as the first left them
        guess_op.run(call)
    return call.tokens[:, 0], call.uncertain


def transformers_choice(logits, noise, temperature, top_k=None, top_p=None):
    scores = logits / temperature
    if top_k:
        scores = transformers.TopKLogitsWarper(top_k)(None, scores)
    if top_p:
        scores = transformers.TopPLogitsWarper(top_p)(None, scores)
    return (scores.softmax(-1) / noise).argmax(-1)


@pytest.mark.parametrize(
    "filters",
    [{}, {"top_k": 20}, {"top_p": 0.8}, {"top_k": 50, "top_p": 0.9}, {"top_k": 1}],
    ids=str,
)
@pytest.mark.parametrize(("centre", "spread"), [(0, 1), (12, 3), (-100, 8)])
def test_sure_guesses_are_right_and_most_are_sure(device, filters, centre, spread):
    rows, vocabulary = (12, 3000) if device.type == "cpu" else (2000, 50_001)
    logits = (centre + spread * torch.randn(rows, vocabulary, device=device)).bfloat16().float()
    noise = torch.empty_like(logits).exponential_()
    tokens, uncertain = guessed(logits, noise, temperature=0.7, **filters)
    assert torch.equal(
        tokens[~uncertain], transformers_choice(logits, noise, 0.7, **filters)[~uncertain]
    )
    assert uncertain.sum() <= rows // 4


@pytest.mark.parametrize(
    ("logits", "noise", "filters"),
    [
        ([1.0, 1.0, 0.0], [1.0, 1.000001, 1.0], {}),
        ([1.0, 1.0, 1.0], [1.0, 0.1, 1.0], {"top_p": 0.5}),
        ([1.0, 0.0, -90.0], [1.0, 0.01, 1.0], {"top_p": 0.73105}),
        ([2.0**-30, 2.0**-31, -1.0], [1.0, 0.1, 1.0], {"top_k": 1}),
        ([4096.0, 2048.0, 0.0], [1.0, 0.1, 1.0], {"top_k": 1}),
        ([1.0, torch.nan, 0.0], [1.0, 1.0, 1.0], {}),
        ([1.0, torch.nan, 0.0], [1.0, 1.0, 1.0], {"top_k": 2}),
    ],
)
def test_what_a_rounding_or_a_tie_could_change_is_in_doubt(device, logits, noise, filters):
    noise = torch.tensor([noise], device=device)
    tokens, uncertain = guessed(torch.tensor([logits], device=device), noise, **filters)
    assert uncertain.item() and 0 <= tokens.item() < 3


def test_a_doubtful_guess_keeps_the_last_of_equal_tokens(device):
    tied = torch.tensor([5, 2100, 4200, 6300], device=device)
    logits = torch.full((4, 6400), -40.0, device=device).index_fill_(1, tied, 1.0)
    noise = torch.ones_like(logits).index_fill_(1, tied[2:3], 0.5)
    noise[torch.arange(4), tied] = 0.1
    tokens, uncertain = guessed(logits, noise, top_p=0.4)
    assert tokens.tolist() == [4200, 4200, 4200, 6300] and uncertain.all()


def test_greedy_guesses_take_the_first_maximum_or_the_padding(device):
    logits = torch.randn(6, 4500, device=device)
    logits[0, [7, 9, 4400]], logits[1, 4499], logits[5] = 9, 9, -torch.inf
    logits[3:5, [5, 2100]], logits[3, [2200, 4400]] = torch.inf, torch.nan
    call = sampler.call_for(logits, {})
    call.running, call.padding = torch.arange(6, device=device) != 2, 3
    guess_op.run(call)
    assert (call.tokens[:, 0].tolist(), call.uncertain.any()) == ([7, 4499, 3, 2200, 5, 0], False)


def test_only_warpers_that_work_as_we_think_are_guessed(device, monkeypatch):
    like, cold = (
        torch.zeros(1, 9, device=device).bfloat16(),
        transformers.TemperatureLogitsWarper(0.5),
    )
    top_p = transformers.TopPLogitsWarper

    def serves(*processors, like=like):
        monkeypatch.setattr(sampler, "_proven", {})
        return sampler.guessable(like, processors, True) is not None

    assert serves() and serves(cold, top_p(0.9))
    assert not serves(top_p(0.9), cold)
    assert not serves(top_p(0.9, min_tokens_to_keep=2))
    assert not serves(top_p(0.9), like=like.half())
    assert not serves(lambda _, scores: scores)
    monkeypatch.setattr(top_p, "__call__", lambda self, _, scores: scores)
    assert not serves(top_p(0.9))


@pytest.fixture
def events(captures, monkeypatch):
    """The names of a call's launches and steps, as they begin. A late launch follows its step."""
    names = []
    for method in (Call.launch, Call.step):
        monkeypatch.setattr(
            Call,
            method.__name__,
            lambda *given, method=method: (names.append(method.__name__), method(*given))[1],
        )
    return names


def checked_model(family, device, events, **sizes):
    model = accelerate(small_model(family, device, **sizes))
    model.generate(torch.ones(1, 1, dtype=torch.long, device=device), max_new_tokens=1)
    events.clear()
    return model


def assert_like_the_untouched_model(model, **options):
    prompt, results = torch.randint(1, 300, (2, 10), device=model.device), []
    for generate in (generate_with_logits, lambda *a, **k: generate_eagerly(*a, 256, **k)):
        torch.manual_seed(2)
        results.append(generate(model, prompt, **options))
        results.append(torch.rand(1, device=model.device))
    ours, our_draw, theirs, their_draw = results
    assert_same_bits(torch.stack(ours.logits), torch.stack(theirs.logits))
    assert torch.equal(ours.sequences, theirs.sequences) and torch.equal(our_draw, their_draw)
    return cache_of(ours), cache_of(theirs)


@pytest.mark.usefixtures("_exact_ops")
@pytest.mark.parametrize(
    "options",
    [{}, {"do_sample": True, "top_k": 0}, {"do_sample": True, "temperature": 0.7, "top_p": 0.9}],
    ids=["greedy", "sampled", "filtered"],
)
def test_nearly_all_steps_start_on_a_right_guess(device, events, options):
    model = checked_model("llama", device, events)
    assert_like_the_untouched_model(model, max_new_tokens=16, **options)
    assert (events[-1], events.count("step")) == ("step", 15)  # all but the prefill
    assert 15 <= events.count("launch") <= 16


@pytest.mark.usefixtures("_exact_ops")
def test_steps_are_launched_ahead_with_other_processors_too(device, events):
    model = checked_model("llama", device, events)
    assert_like_the_untouched_model(model, max_new_tokens=10, repetition_penalty=1.5)
    assert events == ["launch", "step"] * 9  # all but the prefill


@pytest.mark.usefixtures("_exact_ops")
def test_wrong_guesses_are_taken_back(device, events, monkeypatch):
    guess = sampler.Sampler.guess

    def spoiled(self, *given):
        tokens, sure = guess(self, *given)
        if events.count("step") % 2:
            tokens.bitwise_xor_(1)
            self._call.uncertain.fill_(True)
        return tokens, sure

    model = checked_model("gemma2", device, events, sliding_window=8)
    monkeypatch.setattr(sampler.Sampler, "guess", spoiled)
    assert_like_the_untouched_model(model, max_new_tokens=11, do_sample=True, top_k=0)
    assert events == ["launch", "step", "launch", "launch", "step"] * 5


@pytest.mark.usefixtures("_exact_ops")
def test_a_step_that_is_never_asked_for_leaves_no_trace_in_the_cache(device, events):
    model = checked_model("qwen2", device, events)

    def at_14(text, _):
        return torch.full((2,), text.shape[1] == 14, device=device)

    ours, theirs = assert_like_the_untouched_model(
        model, max_new_tokens=20, stopping_criteria=[at_14], eos_token_id=list(range(1, 20))
    )
    tokens = int(theirs.get_seq_length())
    assert events.count("launch") == tokens - 9
    for our_layer, their_layer in zip(ours.layers, theirs.layers, strict=True):
        assert_same_bits(our_layer.keys, their_layer.keys[:, :, :tokens])
