"""More rows than fit: they wait their turn or start again, and get the results of an uncapped call."""

import gc
import itertools
import random
import warnings

import pytest
import torch

from bf16_fused_decode import accelerate, last_run
from bf16_fused_decode._engine import cache, continuous, payoff, residents, runner, scheduler
from kernel_testing import assert_same_bits
from kernel_testing.slow import slow_but

transformers = pytest.importorskip("transformers")
from kernel_testing.inputs.models import (  # noqa: E402
    REAL_SHAPES,
    assert_generates_its_forward_pass,
    random_model,
    small_model,
)

pytestmark = [
    pytest.mark.usefixtures("_plain_invariant_ops"),
    pytest.mark.filterwarnings("error:generate"),
]
PAGE_BYTES = 2 * 16 * 2 * 64 * 2  # of a small model's two layers


def invariant(device, family="llama"):
    return accelerate(small_model(family, device, vocab_size=64), invariant=True)


def prompts(device, lengths, words=64):
    """They begin alike, so that some share pages."""
    stem = random.choices(range(2, words), k=20)
    rows = [(stem + random.choices(range(2, words), k=n))[:n] for n in lengths]
    return torch.tensor([[0] * (max(lengths) - len(x)) + x for x in rows], device=device)


def rollout(model, text, **options):
    torch.manual_seed(3)
    options = {"attention_mask": (text != 0).long(), "do_sample": True, "top_k": 0, **options}
    result = model.generate(text, return_dict_in_generate=True, output_logprobs=True, **options)
    return result.sequences, result.logprobs


def assert_same(found, expected):
    assert torch.equal(found[0], expected[0])
    assert_same_bits(found[1], expected[1])


@pytest.fixture
def starts(monkeypatch):
    """The index of each row that takes a seat."""
    indices, seat = [], continuous.ContinuousCall._seat

    def noting(self, rows):
        indices.append([row.index for row in rows])
        seat(self, rows)

    monkeypatch.setattr(continuous.ContinuousCall, "_seat", noting)
    return indices


@pytest.mark.usefixtures("captures")
@pytest.mark.parametrize("family", slow_but(["llama", "gemma2", "mistral", "qwen3_moe"], "llama"))
def test_rows_give_up_their_pages_and_get_the_same_bits(
    device, monkeypatch, leave_free, starts, family
):
    monkeypatch.setattr(continuous, "_SPARE_PAGES", 0)
    model, text = invariant(device, family), prompts(device, [30, 29, 1, 31, 14, 27])
    options = {"max_new_tokens": 8, "eos_token_id": [1, 2, 3]}
    expected = rollout(model, text, **options)
    leave_free(8 * PAGE_BYTES)
    assert_same(rollout(model, text, **options), expected)
    assert len(starts) > 1 and sum(map(len, starts)) > len(text)


@pytest.mark.parametrize("seed", slow_but(range(24), 0))
def test_any_cap_keeps_the_results(device, monkeypatch, leave_free, starts, seed):
    draw = random.Random(seed)
    warnings.filterwarnings("ignore", "generate makes no more drafts")
    family = ["qwen3_5_text", "llama", "gemma2", "gemma4_text", "mistral", "gpt_oss"][seed % 6]
    monkeypatch.setattr(scheduler, "WINDOW_MARGIN", 2)
    monkeypatch.setattr(continuous, "_SPARE_PAGES", draw.choice([0, 1]))
    monkeypatch.setattr(payoff, "best_width", lambda _, times: draw.choice([1, *times]))
    scale = 1 if device.type == "cpu" else 6
    model = invariant(device, family)
    text = prompts(device, [draw.randint(1, 60 * scale) for _ in range(3 * scale)])
    options = {"max_new_tokens": draw.randint(4, 12) * scale, "eos_token_id": [1, 2]}
    options |= {
        "num_return_sequences": 2,
        **draw.choice([{"top_p": 0.9}, {}, {"min_p": 0.1}][: 1 + 2 * bool(seed)]),
    }
    expected = rollout(model, text, **options)
    if seed % 6:
        assistant = small_model("llama", device, vocab_size=64, num_hidden_layers=1)
        options |= draw.choice(
            [{}, {"prompt_lookup_num_tokens": 3}, {"assistant_model": assistant}]
        )
    leave_free(room := draw.randint(16, 20) * scale * PAGE_BYTES)
    held, grow = {}, cache.PagedCache.grow

    def growing(self, *given):
        grow(self, *given)
        held[self] = sum(
            x.nbytes for own in (self.layers, self.states) for y in own.values() for x in y[:2]
        )

    monkeypatch.setattr(cache.PagedCache, "grow", growing)
    assert_same(rollout(model, text, **options), expected)
    assert starts and sum(held.values()) <= room


def test_a_row_that_cannot_fit_says_how_much_it_needs(device, leave_free):
    model, text = invariant(device), prompts(device, [3, 100])
    expected = rollout(model, text[:1], max_new_tokens=2)
    leave_free(4 * PAGE_BYTES)
    message = "row 1 does not fit the card alone: its cache needs 56 KiB for its 100 tokens, and 88 KiB if"
    with pytest.raises(torch.OutOfMemoryError, match=message):
        rollout(model, text, max_new_tokens=60)
    with pytest.raises(torch.OutOfMemoryError, match="row 0 does not fit"):
        rollout(model, text[:, -28:], max_new_tokens=60)
    assert_same(rollout(model, text[:1], max_new_tokens=2), expected)


def test_a_row_that_fits_only_without_drafts_gives_them_up(device, leave_free):
    model, text = invariant(device), prompts(device, [28])
    expected = rollout(model, text, max_new_tokens=2)
    leave_free(4 * PAGE_BYTES)
    with pytest.warns(UserWarning, match="makes no more drafts: row 0"):
        assert_same(rollout(model, text, max_new_tokens=2, prompt_lookup_num_tokens=15), expected)


def test_a_call_goes_on_in_less_room_after_running_out(device, monkeypatch, leave_free, starts):
    model, text = invariant(device), prompts(device, [20, 9])
    expected = rollout(model, text, max_new_tokens=6)
    calls, launch = iter(range(99)), residents.Residents.launch

    def failing(*given):
        if next(calls) in (0, 4):
            raise torch.OutOfMemoryError
        return launch(*given)

    monkeypatch.setattr(residents.Residents, "launch", failing)
    monkeypatch.setattr("bf16_fused_decode._hf.pacing.may_not_fit", lambda *_: True)
    leave_free(15 * PAGE_BYTES)
    assert_same(rollout(model, text, max_new_tokens=6), expected)
    assert len(starts) >= 3


@pytest.mark.usefixtures("captures")
@pytest.mark.parametrize("passes", slow_but([0, 3], 3))
def test_rows_that_seemed_to_fit_start_again_with_their_seed(device, monkeypatch, starts, passes):
    model, text = invariant(device), prompts(device, [5, 3])
    expected, drawn = rollout(model, text, max_new_tokens=4), torch.rand(1, device=device)
    calls, launch = itertools.count(), runner.Runner.launch

    def failing(*given):
        if next(calls) == passes:
            raise torch.OutOfMemoryError
        return launch(*given)

    monkeypatch.setattr(runner.Runner, "launch", failing)
    assert_same(rollout(model, text, max_new_tokens=4), expected)
    assert starts == [[0, 1]] and torch.rand(1, device=device) == drawn


def test_rows_in_step_say_why_they_cannot_wait(device, monkeypatch):
    model, text = invariant(device), prompts(device, [20, 9])
    rollout(model, text, max_new_tokens=1)

    def failing(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(cache.PagedCache, "grow", failing)
    with pytest.raises(torch.OutOfMemoryError, match=r"need up to .*iB together.*returns a cache"):
        model.generate(text, max_new_tokens=2, return_dict_in_generate=True)
    with pytest.raises(torch.OutOfMemoryError, match="its cache needs 16 KiB for its 20 tokens"):
        model.generate(text[:1], max_new_tokens=2)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_a_step_of_many_rows_has_the_bits_of_a_forward_pass(device, family):
    sizes = {**REAL_SHAPES["Qwen3-1.7B"][1], "num_hidden_layers": 2, "vocab_size": 512}
    model = (
        random_model(family, device, **sizes) if family == "qwen3" else small_model(family, device)
    )
    text = prompts(device, [random.randint(1, 700) for _ in range(130)])
    assert_generates_its_forward_pass(accelerate(model, invariant=True), text)


@pytest.mark.gpu
def test_4096_prompts_run_under_a_cap_that_holds_a_tenth(device, monkeypatch, starts):
    kind, sizes = REAL_SHAPES["Qwen3-1.7B"]
    sizes = {**sizes, "num_hidden_layers": 2, "vocab_size": 8192}
    model = accelerate(random_model(kind, device, **sizes), invariant=True)
    lengths = [random.randint(1, 200) for _ in range(4096)]
    text, options = prompts(device, lengths, 8192), {"max_new_tokens": 60}
    options |= {"eos_token_id": list(range(1, 200)), "top_k": 50, "top_p": 0.9}
    with monkeypatch.context() as patch:
        patch.setattr("bf16_fused_decode._hf.pacing.may_not_fit", lambda *_: False)
        expected = rollout(model, text, **options)
    gc.collect()
    torch.cuda.empty_cache()
    need, before = (
        (sum(lengths) + 30 * 4096) * 2 * 4096,
        torch.cuda.get_per_process_memory_fraction(),
    )
    cap = torch.cuda.memory_reserved() + need // 10
    torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    try:
        found = rollout(model, text, **options)
        with pytest.raises(torch.OutOfMemoryError, match=r"7\.6\d* GiB for its 1000000 tokens"):
            model.generate(text.new_ones(2, 1_000_000), max_new_tokens=1)
    finally:
        torch.cuda.set_per_process_memory_fraction(before)
    assert_same(found, expected)
    assert last_run(model).graphed and len(starts) > 10
