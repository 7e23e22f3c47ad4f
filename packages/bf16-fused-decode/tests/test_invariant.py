"""With `invariant=True`, a token has the same logits wherever and however it is computed."""

import copy
import pickle
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bf16_fused_decode import accelerate, last_run, restore, verify
from bf16_fused_decode._model.training.texts import find_texts
from bf16_fused_decode._ops.chained_linear import linear
from kernel_testing import assert_close_to_float64, assert_same_bits, stand_in_card
from kernel_testing.slow import slow_but

transformers = pytest.importorskip("transformers")
from kernel_testing.inputs.models import (  # noqa: E402
    SMALL_MODELS,
    assert_generates_its_forward_pass,
    cache_of,
    generate_with_logits,
    small_model,
)

pytestmark = [
    pytest.mark.usefixtures("_chained_dots", "_plain_norms_and_rotary"),
    pytest.mark.filterwarnings("error:generate"),
]
PLAIN_SUMS = pytest.mark.usefixtures("_plain_sums")
NARROW = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 48}


def invariant(kind, device, **changes):
    return accelerate(small_model(kind, device, **{**NARROW, **changes}), invariant=True)


def tokens(device, *shape):
    return torch.randint(1, NARROW["vocab_size"], shape, device=device)


@pytest.mark.parametrize("kind", SMALL_MODELS)
@PLAIN_SUMS
def test_generate_has_the_bits_of_a_forward_pass(device, kind):
    model, prompt = invariant(kind, device), tokens(device, 2, 19)
    prompt[0, :4] = 0  # this row's steps pass the window's edge
    assert_generates_its_forward_pass(model, prompt)
    assert (last_run(model).tier, last_run(model).graphed) == ("fused", device.type == "cuda")


@pytest.mark.parametrize(
    "kind",
    slow_but(SMALL_MODELS, "qwen3_moe"),
)
def test_the_same_with_every_kernel(device, monkeypatch, kind):
    monkeypatch.undo()
    prompt = tokens(device, 2, 5)
    prompt[0, :2] = 0
    assert_generates_its_forward_pass(invariant(kind, device), prompt, steps=2)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"sliding_window": 6}),
        ("llama", {"attention_chunk_size": 6}),
        (
            "smollm3",
            {"sliding_window": 6, "layer_types": ["sliding_attention"], "no_rope_layers": [1]},
        ),
        ("mistral", {"sliding_window": 6, "layer_types": ["full_attention"]}),
    ],
    ids=str,
)
@PLAIN_SUMS
def test_the_window_is_that_of_the_untouched_models_mask(device, kind, changes):
    model = small_model(kind, device, **NARROW, num_hidden_layers=1, **changes)
    prompt = tokens(device, 1, 14)
    expected = model(prompt, use_cache=False).logits
    found = accelerate(model, invariant=True)(prompt).logits
    assert (found - expected).norm() < 0.03 * expected.norm()
    assert_generates_its_forward_pass(model, prompt)


@PLAIN_SUMS
def test_a_cache_that_drops_what_the_mask_shows_is_refused(device):
    model = invariant("llama", device, num_hidden_layers=1, sliding_window=6)
    first = generate_with_logits(model, tokens(device, 1, 9), max_new_tokens=1)
    cache, text = cache_of(first), first.sequences
    with pytest.raises(ValueError, match="keeps 6 keys, but the model's mask shows all"):
        model.generate(text, past_key_values=cache, max_new_tokens=2)
    with pytest.raises(ValueError, match="keeps 6 keys, but the model's mask shows all"):
        model(text[:, -1:], past_key_values=cache)
    assert cache.get_seq_length() == 9


@PLAIN_SUMS
def test_bounds_keep_packed_texts_apart(device):
    model, text = invariant("llama", device, num_hidden_layers=1), tokens(device, 2, 7)
    bounds = text.new_tensor([0, 3, 3, 7, 8, 14], dtype=torch.int32)
    texts = [part for part in text.flatten().split(bounds.diff().tolist()) if len(part)]
    expected = torch.cat([model(part[None]).logits[0] for part in texts]).unflatten(0, (2, 7))
    numbers = torch.repeat_interleave(bounds.diff()).view(2, 7)
    for packing in (
        {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": 6, "max_length_k": 6},
        {"cu_seq_lens_q": bounds, "position_ids": torch.arange(7, device=device)[None]},
        {"seq_idx": numbers, "is_causal": True},
    ):
        assert_same_bits(model(text, **packing).logits, expected)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"is_causal": False}, "is_causal is False"),
        ({"softcap": 1.0, "block_sequence_ids": [0]}, "does not know block_sequence_ids, softcap"),
        ({"cu_seq_lens_q": [0, 3]}, "through each row's ends"),
        ({"cu_seq_lens_q": [0, 3, 2, 4]}, "to ascend"),
        ({"cu_seq_lens_q": [0, 4, 9]}, "from 0 to 4"),
        ({"cu_seq_lens_q": [0, 4], "cu_seq_lens_k": [0, 6]}, "cu_seq_lens_k to equal"),
        ({"cu_seq_lens_q": [0, 4], "position_ids": [[0, 1, 0, 1]]}, "position_ids that count"),
        ({"cu_seq_lens_q": [0, 4], "seq_idx": [[0, 0, 1, 1]]}, "mark the same texts"),
        ({"seq_idx": [0, 0, 1, 1]}, "seq_idx has shape"),
    ],
)
def test_inputs_that_could_change_attention_are_refused_by_name(device, given, cause):
    model, text = invariant("llama", device), tokens(device, 1, 4)
    given = {name: text.new_tensor(x) if isinstance(x, list) else x for name, x in given.items()}
    with pytest.raises(ValueError, match=cause):
        model(text, **given)


@PLAIN_SUMS
@pytest.mark.usefixtures("_checked_anywhere")
def test_a_weight_that_is_nan_is_named(device):
    model = invariant("llama", device, num_hidden_layers=1)
    model.model.layers[0].mlp.up_proj.weight.data[3, 5] = torch.nan
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.up_proj\.weight holds NaN"):
        model.generate(tokens(device, 1, 2), max_new_tokens=2)


@pytest.mark.parametrize("kind", ["qwen2", "mixtral"])
@PLAIN_SUMS
def test_padding_packing_gradients_and_autocast_change_no_bit(device, kind):
    model, long, short = invariant(kind, device), tokens(device, 21), tokens(device, 6)
    with torch.no_grad():
        expected = torch.cat([model(text[None]).logits[0] for text in (long, short)])
    for places in (range(6), range(15, 21), [1, 2, 7, 8, 9, 11]):
        batch = torch.stack([long, torch.zeros_like(long)])
        batch[1, list(places)] = short
        assert_same_bits(model(batch, attention_mask=batch != 0).logits[batch != 0], expected)
    positions = torch.cat([torch.arange(21), torch.arange(6)]).to(device)
    with torch.autocast(device.type, torch.bfloat16):
        packed = model(torch.cat([long, short])[None], position_ids=positions[None]).logits[0]
    assert_same_bits(packed, expected)


@pytest.mark.parametrize("static", [False, True])
@PLAIN_SUMS
def test_a_cache_goes_on_in_generate_and_in_a_forward_pass(device, static):
    model, prompt = invariant("qwen2", device), tokens(device, 2, 15)
    prompt[1, :9] = 0
    options = {"past_key_values": transformers.StaticCache(model.config, 64)} if static else {}
    first = assert_generates_its_forward_pass(model, prompt, **options)
    text = torch.cat([first.sequences, tokens(device, 2, 2)], 1)
    second = assert_generates_its_forward_pass(model, text, past_key_values=cache_of(first))
    text = second.sequences
    with torch.no_grad():
        step = model(text[:, -1:], attention_mask=text != 0, past_key_values=cache_of(second))
        assert_same_bits(
            step.logits, model(text, attention_mask=text != 0, logits_to_keep=1).logits
        )


def test_more_rows_than_the_fused_linears_take(device, monkeypatch):
    most = 128 if device.type == "cuda" else 16  # the interpreter would take minutes
    for module in ("_model.base_ops", "_ops.chained_linear"):
        monkeypatch.setattr(f"bf16_fused_decode.{module}.MOST_ROWS", most)
    model = invariant("llama", device, num_hidden_layers=1, num_attention_heads=2)
    prompt = tokens(device, most + 1, 2)
    together = generate_with_logits(model, prompt, max_new_tokens=2).logits
    alone = generate_with_logits(model, prompt[-1:], max_new_tokens=2).logits
    assert_same_bits(torch.stack(together)[:, -1:], torch.stack(alone))


@pytest.mark.parametrize("kind", ["qwen2", "gpt_oss"])
@pytest.mark.parametrize(
    "length", [255, *(pytest.param(n, marks=pytest.mark.gpu) for n in (2047, 9215, 17000))]
)
@PLAIN_SUMS
def test_lengths_where_eager_changes_its_order(device, kind, length):
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1} if device.type == "cpu" else {}
    prompt = tokens(device, 2, length)
    prompt[1, : length - 37] = 0
    assert_generates_its_forward_pass(invariant(kind, device, **heads), prompt, steps=4)


def test_adapters_that_come_later(device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        r=4, lora_alpha=6, target_modules="all-linear", init_lora_weights=False
    )
    model = peft.get_peft_model(invariant("llama", device, num_hidden_layers=1), config)
    assert_generates_its_forward_pass(model.get_base_model(), tokens(device, 1, 18))
    assert verify(model, tokens(device, 1, 3), steps=1)


def test_adapters_that_are_swapped_in_place(device):
    peft = pytest.importorskip("peft")
    from peft.utils.hotswap import prepare_model_for_compiled_hotswap

    model, config = invariant("llama", device, num_hidden_layers=1), peft.LoraConfig(r=4)
    config.init_lora_weights = False
    prepare_model_for_compiled_hotswap(peft.get_peft_model(model, config))
    for scaling in (1.37, 5.1):
        model.model.layers[0].self_attn.v_proj.scaling["default"].fill_(scaling)
        assert_generates_its_forward_pass(model, tokens(device, 1, 3))
        assert last_run(model).tier == "fused"


@PLAIN_SUMS
def test_a_processor_that_replaces_a_weight_keeps_the_promise(device):
    model, prompt = invariant("llama", device, num_hidden_layers=1), tokens(device, 1, 5)
    head = model.lm_head

    def negate_once(text, scores):
        if text.shape[1] == 6:
            head.weight = torch.nn.Parameter(-head.weight)
        return scores

    with pytest.warns(UserWarning, match="has changed during the call"):
        result = generate_with_logits(
            model, prompt, max_new_tokens=4, logits_processor=[negate_once], suppress_tokens=[0]
        )
    expected = model(result.sequences[:, :-1], logits_to_keep=2).logits
    assert_same_bits(torch.stack(result.logits[2:], 1), expected.float())


@PLAIN_SUMS
def test_verify_finds_a_layer_with_another_order(device):
    model = invariant("llama", device, num_hidden_layers=1)
    assert verify(model, steps=1)
    model.lm_head.forward._function = lambda head, states: states @ head.weight.T * 1.01
    assert "the prefill, logits" in str(verify(model, steps=1))


def test_a_compiled_model_keeps_its_bits(device):
    model, text = invariant("llama", device, num_hidden_layers=1), tokens(device, 1, 5)
    assert_same_bits(torch.compile(model)(text).logits, model(text).logits)


@PLAIN_SUMS
def test_restore_and_copies(device):
    untouched, text = small_model("llama", device, **NARROW), tokens(device, 1, 5)
    model = accelerate(copy.deepcopy(untouched), invariant=True)
    copies, expected = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))], model(text).logits
    assert_same_bits(restore(model)(text).logits, untouched(text).logits)
    assert not any("forward" in vars(module) for module in model.modules())
    for other in copies:
        assert_same_bits(other(text).logits, expected)
    weight = weakref.ref(copies[0].lm_head.weight)
    del copies[0]
    assert weight() is None


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("llama", {"dtype": torch.float16}, "in torch.float16, not in bfloat16"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rotary tables"),
    ],
)
def test_models_that_cannot_be_invariant(device, kind, changes, cause):
    model = small_model(kind, device, **changes)
    with pytest.raises(ValueError, match=cause):
        accelerate(model, invariant=True)
    assert not any("forward" in vars(module) for module in model.modules())


def test_calls_that_cannot_be_invariant(device):
    model, text = invariant("llama", device, attention_dropout=0.1), tokens(device, 1, 4)
    with pytest.raises(ValueError, match=r"attention_mask of shape \[1, 4\]"):
        model(text, attention_mask=text.new_ones(1, 1, 4, 4))
    with pytest.raises(ValueError, match="position_ids that count"):
        model(text, position_ids=text.new_tensor([[0, 1, 5, 6]]))
    with pytest.raises(ValueError, match="training mode with dropout"):
        model.train()(text)
    with stand_in_card(None), pytest.raises(ValueError, match="on the CPU"):
        model.eval().cpu()(text.cpu())


@pytest.mark.parametrize(("width", "depth"), [(40, 72), (300, 520)])
def test_a_rows_product_does_not_depend_on_the_others(device, width, depth):
    rows = 140 if device.type == "cpu" else 9000
    states, weight, bias = (
        torch.randn(shape, device=device).bfloat16()
        for shape in ((rows, depth), (width, depth), width)
    )
    whole = linear(states, weight, bias)
    exact = torch.nn.functional.linear(states.double(), weight.double(), bias.double())
    assert_close_to_float64(whole, exact, ulps=1, atol=0.1)
    for count in (1, 16, 17, 128, 129):
        assert_same_bits(linear(states[-count:], weight, bias), whole[-count:])
    assert_same_bits(linear(states, weight.T.contiguous().T, bias), whole)


@pytest.mark.host
@settings(max_examples=200)
@given(
    st.lists(st.lists(st.booleans(), min_size=7, max_size=7), min_size=1, max_size=4),
    st.integers(0, 6),
)
def test_each_new_token_is_served_once_and_sees_its_own_text(mask, past):
    real = torch.tensor(mask)
    texts = find_texts(real[:, past:], past, real, None)
    assert torch.equal(texts.positions, ((real.cumsum(1) - 1) * real)[:, past:])
    runs, numbers = texts.runs(), torch.arange(real.numel()).view_as(real) + 1
    new, whole = runs.new_tokens(numbers[:, past:]), runs.all_tokens(numbers, 0)
    assert torch.equal(runs.padded(new), (numbers * real)[:, past:])
    expected = [
        numbers[row, : slot + 1][real[row, : slot + 1]].tolist()
        for row, slot in real.nonzero().tolist()
        if slot >= past
    ]
    by_bounds = zip(whole.split(runs.lengths.tolist()), runs.bounds.diff().tolist(), strict=True)
    groups, sources = runs.groups
    by_groups = [(whole[keys], group.tokens.shape[1]) for group in groups for keys in group.keys]
    for found, order in ((by_bounds, range(len(new))), (by_groups, sources)):
        seen = [x[: len(x) - n + 1 + i].tolist() for x, n in found for i in range(n)]
        assert [seen[place] for place in order] == expected
