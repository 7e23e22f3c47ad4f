"""Models with gated delta nets, in the invariant mode."""

import copy

import pytest
import torch

from bf16_fused_decode import accelerate, last_run, token_logprobs
from bf16_fused_decode._engine import call, sampler
from kernel_testing import assert_same_bits

transformers = pytest.importorskip("transformers")
from kernel_testing.inputs.models import (  # noqa: E402
    DELTA_MODELS,
    assert_generates_its_forward_pass,
    cache_of,
    generate_with_logits,
    small_model,
)

pytestmark = [
    pytest.mark.usefixtures("_plain_norms_and_rotary", "_plain_sums", "_plain_delta_nets"),
    pytest.mark.filterwarnings("error:generate"),
]
DENSE = "qwen3_5_text"


def invariant(device, kind=DENSE, **changes):
    return accelerate(small_model(kind, device, **changes), invariant=True)


def tokens(device, *shape):
    return torch.randint(1, 300, shape, device=device)


@pytest.mark.parametrize("kind", DELTA_MODELS)
def test_two_turns_have_the_bits_of_a_forward_pass(device, kind):
    model, prompt = invariant(device, kind), tokens(device, 3, 19)
    prompt[0, :4], prompt[1, :18] = 0, 0
    first = assert_generates_its_forward_pass(model, prompt)
    assert (last_run(model).tier, last_run(model).graphed) == ("fused", device.type == "cuda")
    text = torch.cat([first.sequences, tokens(device, 3, 5)], 1)
    text[2, -5:-3] = 0
    assert_generates_its_forward_pass(model, text, past_key_values=cache_of(first))


@pytest.mark.parametrize("kind", DELTA_MODELS)
def test_logits_and_gradients_are_as_near_to_fp32s_as_the_untouched_models(device, kind):
    model, text = small_model(kind, device), tokens(device, 3, 40)
    text[0, :25], text[1, 33:] = 0, 0

    def results(model, rows):
        found = torch.cat(
            [token_logprobs(model, x, x != 0)[x[:, :-1] * x[:, 1:] != 0] for x in rows]
        )
        net = list(model.model.layers[0].linear_attn.parameters())
        return found.detach(), *torch.autograd.grad(found.sum(), net)

    alone = [row[row != 0][None] for row in text]
    expected, untouched = results(copy.deepcopy(model).float(), alone), results(model, alone)
    ours = results(accelerate(model, invariant=True), [text])
    for found, usual, exact in zip(ours, untouched, expected, strict=True):
        assert (found - exact).norm() < 2 * (usual - exact).norm() + 0.05 * exact.norm()


def test_padded_packed_and_cached_passes_have_the_bits_of_a_text_alone(device):
    model, texts = invariant(device), [tokens(device, length) for length in (7, 1, 20)]
    with torch.no_grad():
        alone = [model(text[None]).logits[0] for text in texts]
        positions = torch.cat([torch.arange(len(text), device=device) for text in texts])
        packed = model(torch.cat(texts)[None], position_ids=positions[None]).logits[0]
        assert_same_bits(packed, torch.cat(alone))
        for side in ("left", "right"):
            padded = torch.nn.utils.rnn.pad_sequence(texts, True, padding_side=side)
            first = model(padded[:, :15], attention_mask=padded[:, :15] != 0, use_cache=True)
            rest = model(
                padded[:, 15:], attention_mask=padded != 0, past_key_values=cache_of(first)
            )
            assert_same_bits(
                torch.cat([first.logits, rest.logits], 1)[padded != 0], torch.cat(alone)
            )


def test_a_gradient_through_a_cached_state_is_refused(device):
    model, text = invariant(device), tokens(device, 1, 6)
    rest = model(text[:, 3:], past_key_values=cache_of(model(text[:, :3], use_cache=True)))
    with pytest.raises(ValueError, match="no gradient through a delta net's cached state"):
        rest.logits.sum().backward()


def test_rows_share_the_states_of_their_prefixes(device, monkeypatch, captures):
    model, prompt = invariant(device), tokens(device, 1, 70).repeat(5, 1)
    prompt[1, 40:], prompt[3, 20:], prompt[4, 33:] = prompt[1, :30] + 1, 1, 2
    model.generate(prompt[:, :2], max_new_tokens=1)  # and its self-check
    computed = []
    take = call.Scheduler._take
    monkeypatch.setattr(call, "CHUNK_TOKENS", 48)
    monkeypatch.setattr(
        call.Scheduler, "_take", lambda *given: (computed.append(given[3] - given[2]), take(*given))
    )
    assert_generates_its_forward_pass(model, prompt, steps=1)
    assert sum(computed) == 70 + (70 - 32) + (70 - 64) + (70 - 16) + (70 - 32)
    assert_generates_its_forward_pass(model, prompt)


def test_a_step_on_a_wrong_guess_leaves_no_trace(device, monkeypatch):
    guess = sampler.Sampler.guess
    monkeypatch.setattr(sampler.Sampler, "guess", lambda *given: (guess(*given)[0] // 2 + 1, False))
    monkeypatch.setattr(sampler.Sampler, "is_sure", lambda _: False)
    model, prompt = invariant(device), tokens(device, 2, 5)
    result = generate_with_logits(model, prompt, max_new_tokens=4)
    with torch.no_grad():
        whole = model(result.sequences[:, :-1], logits_to_keep=4).logits
    assert_same_bits(torch.stack(result.logits, 1), whole.float())


def test_a_returned_cache_lacks_the_step_that_nobody_asked_for(device):
    model, prompt = invariant(device), tokens(device, 2, 5)
    stop = [lambda text, _: text.new_full([2], text.shape[1] == 8, dtype=torch.bool)]
    first = generate_with_logits(
        model, prompt, max_new_tokens=9, stopping_criteria=stop, suppress_tokens=[0]
    )
    assert_generates_its_forward_pass(model, first.sequences, past_key_values=cache_of(first))


def test_rows_that_end_apart_keep_their_log_probabilities(device, captures):
    model, prompt = invariant(device), tokens(device, 2, 18).repeat(3, 1)
    ends = 18 + prompt.new_tensor([1, 12, 3, 7, 2, 9])
    result = model.generate(
        prompt, max_new_tokens=12, do_sample=True, top_k=0, eos_token_id=304, suppress_tokens=[0],
        stopping_criteria=[lambda text, _: text.shape[1] >= ends], return_dict_in_generate=True,
        output_logprobs=True,
    )  # fmt: skip
    text = result.sequences
    assert_same_bits(result.logprobs, token_logprobs(model, text, text != 0, last=12).detach())


def test_what_the_kernels_lack_is_refused_by_name(device):
    with pytest.raises(ValueError, match=r"layers\.0\.linear_attn has another activation"):
        invariant(device, hidden_act="relu")


@pytest.mark.usefixtures("_exact_ops")
def test_the_default_mode_runs_their_own_step(device):
    model = accelerate(small_model(DENSE, device))
    model.generate(tokens(device, 1, 4), max_new_tokens=3)
    assert last_run(model).tier == "own step"
