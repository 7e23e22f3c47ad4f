"""Drafts change no token and no log-probability, and are made only while they pay."""

import copy
import gc
import itertools
import random
import weakref

import pytest
import torch

from bf16_fused_decode import accelerate, last_run, verify
from bf16_fused_decode._engine import payoff, residents, row_sampler, scheduler
from bf16_fused_decode._engine.rows import Row
from kernel_testing import assert_same_bits
from kernel_testing.slow import slow_but

transformers = pytest.importorskip("transformers")
from kernel_testing.inputs.models import (  # noqa: E402
    REAL_SHAPES,
    SMALL_MODELS,
    cache_of,
    random_model,
    small_model,
)

pytestmark = [
    pytest.mark.usefixtures("_plain_invariant_ops"),
    pytest.mark.filterwarnings("error:generate"),
]
WORDS = 8  # so few that drafts are often right
LOOKUP = {"prompt_lookup_num_tokens": 3}
COLD = {"do_sample": True, "top_k": 0, "temperature": 0.5}
CASES = [f"{family}-{by}" for family in SMALL_MODELS for by in ("lookup", "assistant")]


def invariant(device, family="llama", **changes):
    return accelerate(small_model(family, device, vocab_size=WORDS, **changes), invariant=True)


def prompts(device, *lengths):
    rows = [[0] * (max(lengths) - n) + random.choices(range(2, WORDS), k=n) for n in lengths]
    return torch.tensor(rows, device=device)


def rollout(model, text, **options):
    torch.manual_seed(3)
    options = {"attention_mask": (text != 0).long(), "max_new_tokens": 10, **options}
    result = model.generate(text, return_dict_in_generate=True, output_logprobs=True, **options)
    return result.sequences, result.logprobs, torch.rand(1, device=text.device)


def assert_same_with(drafting, model, text, **options):
    expected = rollout(model, text, **options)
    found = rollout(model, text, **options, **drafting)
    assert torch.equal(found[0], expected[0]) and found[2] == expected[2]
    assert_same_bits(found[1], expected[1])
    return last_run(model)


def like(model, noise):
    """An untouched assistant that is often right."""
    assistant = type(model)(copy.deepcopy(model.config)).to(model.device).eval()
    assistant.load_state_dict(model.state_dict())
    with torch.no_grad():
        for weight in assistant.parameters():
            weight += noise * torch.randn_like(weight)
    return assistant


@pytest.fixture
def _any_widths(monkeypatch):
    """Whether they pay or not, with plain steps between."""
    monkeypatch.setattr(payoff, "best_width", lambda _, times: random.choice([1, *times, *times]))
    costs = (payoff.Cost(0.5**number, 0, 0) for number in itertools.count())
    monkeypatch.setattr(payoff.Cost, "of", lambda *_: next(costs))  # the assistant's comes second


@pytest.mark.usefixtures("_any_widths", "captures")
@pytest.mark.parametrize("case", slow_but(CASES, "mixtral-lookup", "mistral-assistant"))
def test_drafts_change_no_bit(device, monkeypatch, case):
    family, by = case.split("-")
    monkeypatch.setattr(scheduler, "WINDOW_MARGIN", 2)
    model = invariant(device, family)
    drafting = LOOKUP if by == "lookup" else {"assistant_model": like(model, 0.01)}
    text, tokens = prompts(device, 45, 1, 14), 14 if device.type == "cpu" else 300
    options = {**COLD, "max_new_tokens": tokens, "num_assistant_tokens": 3}
    run = assert_same_with(drafting, model, text, **options)
    assert run.tier == "fused" and 0 < run.accepted <= run.drafted


@pytest.mark.slow
@pytest.mark.usefixtures("_any_widths", "captures")
@pytest.mark.parametrize("rows", [2, 40])  # whose drafts are more than a step's linear kernel takes
def test_drafts_follow_master_weights_and_an_adapter(device, rows):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model = small_model("llama", device, torch.float32, vocab_size=WORDS, num_hidden_layers=1)
    model = accelerate(peft.get_peft_model(model, config), invariant=True)
    text = prompts(device, *(random.randint(3, 9) for _ in range(rows)))
    for _ in range(2):
        assert assert_same_with(LOOKUP, model, text, **COLD, max_new_tokens=8).drafted
        for weight in model.parameters():
            weight.data += 0.01 * torch.randn_like(weight)


SETTINGS = [
    {"eos_token_id": [1, 2]},
    {"do_sample": True, "top_k": 5, "top_p": 0.8, "eos_token_id": 1},
    {"repetition_penalty": 1.3, "min_new_tokens": 4, "eos_token_id": [1, 3, 4]},
    {**COLD, "num_return_sequences": 3},
    {**COLD, "min_p": 0.2, "typical_p": 0.9, "no_repeat_ngram_size": 4, "suppress_tokens": [0]},
    {"bad_words_ids": [[3, 4], [5]], "forced_eos_token_id": 1, "begin_suppress_tokens": [2, 3]},
    {"max_new_tokens": 1},
]


@pytest.mark.usefixtures("_any_widths")
@pytest.mark.parametrize("options", slow_but(SETTINGS, SETTINGS[2]), ids=str)
def test_transformers_own_settings_keep_their_results(device, options):
    assert_same_with(
        LOOKUP, invariant(device, num_hidden_layers=1), prompts(device, 17, 5), **options
    )


@pytest.mark.usefixtures("_any_widths")
def test_a_token_in_doubt_comes_from_the_processors(device, monkeypatch):
    guess = row_sampler.RowSampler.guess

    def doubting(*given):
        call = guess(*given)
        spoilt = call.uncertain.new_tensor([random.random() < 0.3 for _ in call.uncertain])
        call.uncertain |= spoilt
        call.tokens ^= spoilt[:, None]
        return call

    monkeypatch.setattr(row_sampler.RowSampler, "guess", doubting)
    model = invariant(device, num_hidden_layers=1)
    assert_same_with(LOOKUP, model, prompts(device, 9, 5), do_sample=True, top_k=3)


def letters():
    import tokenizers

    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE(dict(zip("_.abcdef", range(WORDS), strict=True)), [])
    )
    tokenizer.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


@pytest.mark.slow
@pytest.mark.usefixtures("_any_widths")
def test_stop_strings_and_a_streamer_see_the_same_text(device, capsys):
    model, tokenizer = invariant(device, num_hidden_layers=1), letters()
    options = {**COLD, "tokenizer": tokenizer, "suppress_tokens": [0, 1]}
    text = prompts(device, 3, 1)
    words = tokenizer.convert_ids_to_tokens(rollout(model, text, **options)[0][0, 6:8])
    options["stop_strings"] = "".join(words)
    assert_same_with(LOOKUP, model, text, **options, eos_token_id=1)
    assert rollout(model, text[:1], **options)[0].shape[1] <= 8
    assert_same_with(
        LOOKUP, model, text[:1], **options, streamer=transformers.TextStreamer(tokenizer)
    )
    plain, drafted = capsys.readouterr().out.splitlines()
    assert plain == drafted


@pytest.mark.usefixtures("_any_widths")
@pytest.mark.parametrize("by", slow_but(["lookup", "assistant"], "lookup"))
@pytest.mark.parametrize("family", slow_but(["gemma2", "llama", "gemma4_text"], "gemma2"))
def test_one_row_drafts_from_and_into_its_cache(device, monkeypatch, family, by):
    monkeypatch.setattr(scheduler, "WINDOW_MARGIN", 2)
    model, first, more = invariant(device, family), prompts(device, 50, 40)[1:], prompts(device, 3)
    drafting = LOOKUP if by == "lookup" else {"assistant_model": like(model, 0.01)}
    options = {"max_new_tokens": 6, "suppress_tokens": [0], "return_dict_in_generate": True}
    results, drafted = [], 0
    for given in ({}, drafting):
        text, cache = first, None
        for turn in range(3):
            fed = text[:, -4:] if turn == 2 else text
            mask = (text != 0).long()
            result = model.generate(
                fed, attention_mask=mask, past_key_values=cache, **options, **given
            )
            text, cache = torch.cat([text, result.sequences[:, -6:], more], 1), cache_of(result)
            drafted += last_run(model).drafted
        layers = [layer for layer in cache.layers if layer.keys is not None]  # or they share keys
        results.append([text, *(x for layer in layers for x in (layer.keys, layer.values))])
    assert drafted and all(map(torch.equal, *results))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"stopping_criteria": [lambda text, _: text[:, -1] == 3]}, "of your own"),
        ({"output_logits": True}, "logits or the scores"),
        ({"max_time": 1e6}, "MaxTimeCriteria"),
        ({"encoder_repetition_penalty": 1.5}, "EncoderRepetitionPenalty"),
    ],
)
def test_rows_that_must_be_in_step_give_up_their_drafts(device, options, cause):
    model = invariant(device, num_hidden_layers=1)
    with pytest.warns(UserWarning, match=f"makes no drafts: .*{cause}"):
        run = assert_same_with(LOOKUP, model, prompts(device, 4), **options, max_new_tokens=2)
    assert (run.tier, run.drafted) == ("fused", 0)


def test_what_cannot_draft_says_why(device):
    text, model = prompts(device, 4, 3), invariant(device, num_hidden_layers=1)
    with pytest.warns(UserWarning, match="makes no drafts: the state of a gated delta net"):
        assert_same_with(LOOKUP, invariant(device, "qwen3_5_text"), text, max_new_tokens=2)
    with pytest.warns(UserWarning, match="makes no drafts: the assistant .*float16"):
        drafting = {"assistant_model": like(model, 0).half()}
        assert_same_with(drafting, model, text, max_new_tokens=2)
    with pytest.raises(ValueError, match="vocabulary of 304 tokens; expected the model's 8"):
        model.generate(text, assistant_model=small_model("llama", device))
    with pytest.raises(ValueError, match="prompt_lookup_num_tokens is 0"):
        model.generate(text, prompt_lookup_num_tokens=0)
    for drafting in ({}, LOOKUP):
        with pytest.raises(ValueError, match=r"shape \[0, 4\]; expected one row or more"):
            model.generate(text[:0], max_new_tokens=2, **drafting)


def test_a_failed_row_raises_as_it_does_without_drafts(device):
    model = invariant(device, num_hidden_layers=1)
    with pytest.raises(RuntimeError, match="no token to sample"):
        rollout(model, prompts(device, 4), **COLD, **LOOKUP, suppress_tokens=list(range(WORDS)))


def test_a_generation_config_asks_for_drafts_and_a_loop_takes_them(device, monkeypatch):
    logged, model = [], invariant(device, num_hidden_layers=1)
    settings = transformers.GenerationConfig(
        prompt_lookup_num_tokens=7, sequence_bias=[[[5], 99.0]], max_new_tokens=24
    )
    model.generate(text := prompts(device, 4), max_new_tokens=1)
    monkeypatch.setattr(transformers.generation.utils.logger, "warning_once", logged.append)
    assert model.generate(text, settings)[0, 4:].tolist() == [5] * 24
    assert last_run(model).accepted >= 14
    assert settings.prompt_lookup_num_tokens == 7 and logged == []


def test_a_model_whose_own_config_asks_for_drafts_is_verified(device):
    model = invariant(device, num_hidden_layers=1)
    model.generation_config.prompt_lookup_num_tokens = 2
    assert verify(model, prompts(device, 3), steps=1)


@pytest.mark.usefixtures("_any_widths")
def test_an_assistant_is_followed_and_let_go(device):
    model = invariant(device, num_hidden_layers=4)
    assistant, text = (
        small_model("qwen3", device, vocab_size=WORDS, num_hidden_layers=1),
        prompts(device, 4),
    )
    for _ in range(2):
        assert assert_same_with(
            {"assistant_model": assistant}, model, text, max_new_tokens=8
        ).drafted
        assistant.lm_head.weight = torch.nn.Parameter(-assistant.lm_head.weight)
    assert "forward" not in vars(assistant.model)
    alive = weakref.ref(assistant.lm_head.weight)
    del assistant
    gc.collect()
    assert alive() is None


def rows_after(right, count=1):
    rows = [Row(0, [1], 1) for _ in range(count)]
    for row in rows * 20:
        payoff.note(row, right, 4, right + 1)
    return rows


@pytest.mark.host
def test_the_width_follows_the_recent_drafts_and_the_cost():
    cheap, dear = {2: 1.02, 4: 1.06, 8: 1.15}, {2: 1.6, 4: 2.9, 8: 5.5}
    assert [payoff.best_width(rows_after(right), cheap) for right in (0, 1, 4)] == [1, 4, 8]
    assert [payoff.best_width(rows_after(right), dear) for right in (0, 1, 4)] == [1, 1, 4]
    assert payoff.best_width(rows_after(4) + rows_after(0, 30), {2: 1.1, 4: 1.3}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("by", ["lookup", "assistant"])
def test_drafts_that_are_never_right_soon_stop(device, monkeypatch, by):
    launched, launch = [], residents.Residents.launch
    monkeypatch.setattr(
        residents.Residents, "launch", lambda *x: (launched.append(1), launch(*x))[1]
    )
    model = accelerate(small_model("llama", device, num_hidden_layers=4), invariant=True)
    assistant = small_model("llama", device, num_hidden_layers=1)
    assistant.lm_head.weight.data.zero_()  # so it drafts token 0
    drafting = LOOKUP if by == "lookup" else {"assistant_model": assistant}
    options = {"max_new_tokens": 90, "no_repeat_ngram_size": 1, "suppress_tokens": [0]}
    run = assert_same_with(drafting, model, prompts(device, 9), **options)
    assert (by == "assistant") <= run.drafted <= 6 and len(launched) <= 96


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 5, 40])
@pytest.mark.parametrize(
    "options",
    [{}, COLD, {"do_sample": True, "top_k": 20, "top_p": 0.9}],
    ids=["greedy", "cold", "filtered"],
)
@pytest.mark.usefixtures("_any_widths")
def test_a_real_shape_keeps_its_bits(device, rows, options):
    kind, sizes = REAL_SHAPES["Qwen3-1.7B"]
    model = accelerate(
        random_model(kind, device, **{**sizes, "num_hidden_layers": 2}), invariant=True
    )
    text = prompts(device, 230, *(random.randint(1, 1100) for _ in range(rows - 1)))
    for drafting in ({"prompt_lookup_num_tokens": 10}, {"assistant_model": model}):
        run = assert_same_with(drafting, model, text, **options, max_new_tokens=80)
    assert run.accepted > run.drafted / 2
