"""What happens between two steps of a call: the caller's code changes the model, or fp16 overflows."""

import copy

import pytest
import torch

from bf16_fused_decode import accelerate, last_run
from kernel_testing import assert_same_bits

transformers = pytest.importorskip("transformers")
from kernel_testing.inputs.models import (  # noqa: E402
    cache_of,
    generate_eagerly,
    generate_with_logits,
    small_model,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore:these ops run eagerly"),
    pytest.mark.filterwarnings("error:generate (runs|goes on) unaccelerated"),
    pytest.mark.usefixtures("_exact_ops"),
]
TIERS = pytest.mark.parametrize("kind", ["llama", "cohere"], ids=["fused", "own step"])
PROMPT, STEPS = 6, 7


def words(device):
    prompt = torch.randint(2, 300, (2, PROMPT), device=device)
    prompt[0, :2] = 0
    return prompt


def calling(change, place):
    """Options of `generate` with which `change` runs once, while the third token is chosen."""
    calls = []

    def count(result):
        calls.append(change() if len(calls) == 2 + (place == "streamer") else None)
        return result

    class Streamer:
        put, end = staticmethod(count), staticmethod(lambda: None)

    return {
        "processor": {"logits_processor": [lambda _, scores: count(scores)]},
        "criterion": {"stopping_criteria": [lambda text, _: count(text[:, 0] < 0)]},
        "streamer": {"streamer": Streamer()},
    }[place] | {"max_new_tokens": STEPS, "suppress_tokens": [0]}


def negate_a_weight(model):
    model.model.layers[1].mlp.down_proj.weight.data.neg_()


def halve_the_angles(model):
    model.model.rotary_emb.inv_freq.mul_(0.5)


@TIERS
@pytest.mark.parametrize("place", ["processor", "criterion", "streamer"])
@pytest.mark.parametrize("change", [negate_a_weight, halve_the_angles])
def test_a_change_in_place_shows_in_the_very_next_step(device, kind, place, change):
    untouched, prompt = small_model(kind, device), words(device)
    model = accelerate(copy.deepcopy(untouched))
    ours = model.generate(
        prompt, attention_mask=(prompt != 0).long(), **calling(lambda: change(model), place)
    )
    theirs = generate_eagerly(untouched, prompt, 256, **calling(lambda: change(untouched), place))
    assert torch.equal(ours, theirs.sequences)
    assert last_run(model).tier and last_run(model).graphed == (device.type == "cuda")


def replace_a_weight(model):
    model.lm_head.weight = torch.nn.Parameter(-model.lm_head.weight)


def change_a_number(model):
    model.model.layers[1].self_attn.scaling = 3.0


def add_a_hook(model):
    model.model.layers[0].mlp.register_forward_hook(lambda *call: -call[2])


@TIERS
@pytest.mark.parametrize("change", [replace_a_weight, change_a_number, add_a_hook])
def test_after_any_other_change_the_model_itself_goes_on(device, kind, change):
    untouched, prompt = small_model(kind, device), words(device)
    untouched.set_attn_implementation("eager")
    model, cache = (
        accelerate(copy.deepcopy(untouched)),
        transformers.StaticCache(untouched.config, 256),
    )
    with pytest.warns(UserWarning, match="has changed during the call"):
        options = calling(lambda: change(model), "criterion")
        ours = generate_with_logits(model, prompt, past_key_values=cache, **options)
    options = calling(lambda: change(untouched), "criterion")
    theirs = generate_eagerly(untouched, prompt, 256, **options)
    assert_same_bits(torch.stack(ours.logits), torch.stack(theirs.logits))
    assert_same_bits(cache.layers[1].keys, cache_of(theirs).layers[1].keys)
    assert last_run(model).tier is None


GAIN = [1.0]


class Steered(torch.nn.SiLU):
    def forward(self, states):
        return super().forward(states) * GAIN[0]


@pytest.mark.parametrize("patched", [False, True], ids=["own module", "patched class"])
def test_a_global_that_the_users_code_reads_is_followed(device, monkeypatch, patched):
    model, prompt, results = small_model("llama", device), words(device), []
    mlp = model.model.layers[0].mlp
    if patched:
        usual = type(mlp).forward
        monkeypatch.setattr(type(mlp), "forward", lambda self, x: usual(self, x) * GAIN[0])
    else:
        mlp.act_fn = Steered()
    for generate in (generate_with_logits, lambda *a, **k: generate_eagerly(*a, 256, **k)):
        GAIN[0] = 1.0
        options = calling(lambda: GAIN.__setitem__(0, -2.0), "processor")
        with pytest.warns(match="outside a graph") if not results else torch.no_grad():
            results.append(torch.stack(generate(accelerate(model), prompt, **options).logits))
    assert_same_bits(*results)


def overflowing_at_token_1(kind, device):
    """That token alone has a channel that the first layer's queries and keys magnify."""
    model = small_model(kind, device, torch.float16, tie_word_embeddings=False)
    embeddings, layer = model.model.embed_tokens.weight.data, model.model.layers[0].self_attn
    embeddings[:, 0] = 0
    embeddings -= embeddings.mean(1, keepdim=True) * (torch.arange(128, device=device) > 0)
    embeddings[1, 0] = 50
    layer.q_proj.weight.data[:, 0] = layer.k_proj.weight.data[:, 0] = 20
    return model


@TIERS
@pytest.mark.parametrize("at", [PROMPT - 1, PROMPT + 3])
@pytest.mark.parametrize("sampled", [False, True])
def test_the_untouched_model_takes_over_where_fp16_overflows(device, kind, at, sampled):
    model, prompt, streamed = overflowing_at_token_1(kind, device), words(device), []
    if at < PROMPT:
        prompt[1, at] = 1

    def allowed(_, so_far):
        return [1] if len(so_far) == at else [len(so_far), *range(20, 20 + 50 * (len(so_far) > at))]

    class Streamer:
        put, end = streamed.append, staticmethod(lambda: None)

    options = {"max_new_tokens": STEPS, "prefix_allowed_tokens_fn": allowed, "do_sample": sampled}
    torch.manual_seed(1)
    expected = generate_with_logits(model, prompt, **options)
    torch.manual_seed(1)
    with pytest.warns(UserWarning, match="overflows fp16"):
        result = generate_with_logits(accelerate(model), prompt, streamer=Streamer(), **options)
    later = slice(at + 1 - PROMPT, None)
    assert_same_bits(torch.stack(result.logits[later]), torch.stack(expected.logits[later]))
    assert torch.stack(result.logits).isfinite().all()
    assert torch.equal(result.sequences, expected.sequences)
    assert_same_bits(cache_of(result).layers[1].keys, cache_of(expected).layers[1].keys)
    assert (len(streamed), last_run(model).tier) == (1 + STEPS, None)


@pytest.mark.parametrize("sampled", [False, True])
def test_an_overflow_under_a_guessed_step(device, sampled):
    model, prompt = overflowing_at_token_1("llama", device), words(device)
    with torch.no_grad():  # so that token 1 is the first one chosen
        last = model.model(prompt[1:]).last_hidden_state[0, -1]
        model.lm_head.weight[1] = 100 * last / last.norm() ** 2
    options, results = {"max_new_tokens": 4, "do_sample": sampled}, []
    for _ in range(2):
        torch.manual_seed(1)
        with pytest.warns(match="overflows fp16") if results else torch.no_grad():
            results.append(model.generate(prompt[1:], **options))
        accelerate(model)
    assert results[0][0, PROMPT] == 1 and torch.equal(*results)
