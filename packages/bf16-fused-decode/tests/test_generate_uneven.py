"""Uneven batches: padding, shared prompts and finished rows cost nothing, and change no bit."""

import gc
import itertools
import random

import pytest
import torch

from bf16_fused_decode import accelerate, last_run
from bf16_fused_decode._engine import cache, call, layout, runner, scheduler
from bf16_fused_decode._model import op_checks
from bf16_fused_decode._model.families import Family
from bf16_fused_decode._ops.logprobs import logprobs_of
from kernel_testing import assert_same_bits

transformers = pytest.importorskip("transformers")
from kernel_testing.inputs.models import (  # noqa: E402
    REAL_SHAPES,
    SMALL_MODELS,
    cache_of,
    generate_eagerly,
    generate_with_logits,
    random_model,
    small_model,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore:these ops run eagerly"),
    pytest.mark.filterwarnings("error:generate (runs|goes on) unaccelerated"),
    pytest.mark.filterwarnings("error:a whole fused step"),
    pytest.mark.usefixtures("_plain_norms_and_rotary"),
]
MODES = pytest.mark.parametrize("invariant", [False, True], ids=["exact", "invariant"])
END = 1 << 20  # which no row draws


def uneven(device, lengths, copies=1, words=300):
    tokens = torch.randint(2, words, (len(lengths), max(lengths)), device=device)
    tokens *= (
        torch.arange(max(lengths), 0, -1, device=device) <= tokens.new_tensor(lengths)[:, None]
    )
    return tokens.repeat_interleave(copies, 0)


def ending(tokens, counts):
    """Each row ends after so many new tokens."""
    ends = tokens.new_tensor(counts) + tokens.shape[1]
    return {
        "stopping_criteria": [lambda text, _: text.shape[1] >= ends],
        "max_new_tokens": max(counts),
        "eos_token_id": END,
        "attention_mask": (tokens != 0).long(),
    }


@pytest.fixture
def passes(monkeypatch):
    """The tokens that each pass computes, without its idle ones."""
    counts, pack = [], layout.Layout.pack

    def counting(self, chunks, *given):
        counts.append(sum(chunk.end - chunk.begin for chunk in filter(None, chunks)))
        return pack(self, chunks, *given)

    monkeypatch.setattr(layout.Layout, "pack", counting)
    return counts


@pytest.fixture
def model_of(device, request):
    def make(family, invariant, **sizes):
        if invariant:
            request.getfixturevalue("_plain_sums")
        model = accelerate(small_model(family, device, **sizes), invariant=invariant)
        model.generate(uneven(device, [2]), max_new_tokens=1)  # the self-check
        return model

    return make


@pytest.mark.usefixtures("_chained_dots")
@pytest.mark.parametrize("family", ["qwen3", pytest.param("gemma2", marks=pytest.mark.slow)])
def test_exact_kernels_give_flat_and_padded_passes_the_same_bits(
    device, monkeypatch, passes, family
):
    """In the interpreter too, where there are no bits of eager's to match."""
    if device.type == "cuda":
        pytest.skip("here the reference is the eager model")
    sizes = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 48}
    if family == "gemma2":
        sizes |= {"sliding_window": 24, "layer_types": ["sliding_attention"]}
    model = accelerate(small_model(family, device, **sizes))
    monkeypatch.setattr("bf16_fused_decode._model.attending.EAGER_BYTES", 0)
    monkeypatch.setattr("bf16_fused_decode._model.exact.PromptOps._own_linear", kernel_linear)
    monkeypatch.setattr(call, "CHUNK_TOKENS", 50)
    tokens, results = uneven(device, [64, 20], copies=2, words=48), []
    options = {**ending(tokens, [5, 1, 2, 4]), "return_dict_in_generate": True, "do_sample": True}
    for least, more in ((10**6, {"output_logits": True}), (0, {})):
        monkeypatch.setattr(call, "LEAST_FLAT_TOKENS", least)
        passes.clear()
        torch.manual_seed(0)
        results.append(model.generate(tokens, **options, **more, output_logprobs=True, top_k=0))
    assert passes == [50, 50, 16, 4, 3, 2, 2]  # a step starts before it is known who goes on
    assert torch.equal(results[0].sequences, results[1].sequences)
    assert_same_bits(results[0].logprobs, results[1].logprobs)


def kernel_linear(ops, module, states):
    return ops.many_rows([module], states.contiguous())[0]


@pytest.mark.usefixtures("_exact_ops")
@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("sampling", [{}, {"top_k": 0, "temperature": 0.8}, {"top_k": 20}], ids=str)
def test_rows_that_end_early_leave_eagers_tokens_to_the_others(device, family, sampling):
    model, tokens = accelerate(small_model(family, device)), uneven(device, [140, 3, 77], copies=2)
    options, results = (
        {**ending(tokens, [1, 24, 3, 9, 2, 5]), "do_sample": bool(sampling), **sampling},
        [],
    )
    for generate in (
        model.generate,
        lambda *a, **k: generate_eagerly(model, *a, 256, **k).sequences,
    ):
        torch.manual_seed(1)
        results += generate(tokens, **options), torch.rand(1, device=device)
    assert torch.equal(results[0], results[2]) and results[1] == results[3]


@pytest.mark.usefixtures("_exact_ops")
@pytest.mark.parametrize("sampled", [False, True])
def test_end_tokens_drop_their_rows(device, model_of, passes, sampled):
    model, tokens = model_of("llama", False), uneven(device, [9, 3, 7], copies=3)
    options = {"max_new_tokens": 30, "eos_token_id": list(range(1, 30)), "do_sample": sampled}
    torch.manual_seed(1)
    ours = model.generate(tokens, attention_mask=(tokens != 0).long(), **options)
    assert passes[-1] < len(tokens)
    torch.manual_seed(1)
    assert torch.equal(ours, generate_eagerly(model, tokens, 256, **options).sequences)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "lengths", "copies", "most"),
    [
        ("Qwen3-1.7B", [700, 31, 250, 333], 8, 2048),
        ("Qwen3-1.7B", [200, 17] * 17, 4, 40),
        ("Llama 1B", [3000, 20, 901], 1, 40),
        ("Llama 1B", [9001], 1, 8000),
    ],
    ids=str,
)
def test_real_shapes_keep_eagers_bits(device, passes, shape, lengths, copies, most):
    kind, sizes = REAL_SHAPES[shape]
    model = accelerate(random_model(kind, device, **{**sizes, "num_hidden_layers": 2}))
    model.generate(uneven(device, [2]), max_new_tokens=1)
    passes.clear()
    tokens = uneven(device, lengths, copies)
    counts = [40, *(random.randint(1, 25) for _ in tokens[1:])]
    options = {**ending(tokens, counts), "max_new_tokens": most, "do_sample": True, "top_k": 0}
    torch.manual_seed(1)
    ours = model.generate(tokens, **options, return_dict_in_generate=True, output_logprobs=True)
    assert sum(passes) <= sum(lengths) + sum(counts) + 19 * len(tokens)
    torch.manual_seed(1)
    theirs = generate_eagerly(model, tokens, last_run(model).cache_length, **options)
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_logprobs_of(ours, theirs.logits)


def assert_logprobs_of(result, logits):
    """Equal bits here need equal logits."""
    chosen = result.sequences[:, -len(logits) :].unbind(1)
    expected = torch.stack([logprobs_of(*x, 1.0) for x in zip(logits, chosen, strict=True)], 1)
    assert_same_bits(result.logprobs, expected.masked_fill(result.logprobs == 0, 0))


@pytest.mark.gpu
@pytest.mark.parametrize("family", SMALL_MODELS)
def test_long_chats_of_uneven_rows_keep_eagers_bits(device, monkeypatch, family):
    monkeypatch.setattr(call, "CHUNK_TOKENS", 512)
    sizes = {"sliding_window": 128} if "sliding_window" in SMALL_MODELS[family] else {}
    model, text = accelerate(small_model(family, device, **sizes)), uneven(device, [640, 9, 300], 2)
    ours, theirs = None, transformers.StaticCache(model.config, 1024)
    for _ in range(2):
        options = {"max_new_tokens": 9, "suppress_tokens": [0]}
        ours = ours or transformers.StaticCache(model.config, 1024)
        result = generate_with_logits(model, text, past_key_values=ours, **options)
        expected = generate_eagerly(model, text, 1024, past_key_values=theirs, **options)
        assert_same_bits(torch.stack(result.logits), torch.stack(expected.logits))
        text = torch.cat([result.sequences, uneven(device, [200, 8, 77], 2)], 1)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_invariant_rows_get_their_own_logits_in_any_schedule(
    device, monkeypatch, model_of, passes, family
):
    monkeypatch.setattr(call, "CHUNK_TOKENS", 100)
    monkeypatch.setattr(scheduler, "WINDOW_MARGIN", 0)
    model, tokens = model_of(family, True), uneven(device, [170, 3, 40], copies=2)
    tokens[2:4, -2] = 0
    counts, results = [1, 19, 3, 9, 2, 5], []
    options = {**ending(tokens, counts), "return_dict_in_generate": True, "output_logprobs": True}
    for more in ({}, {"output_logits": True}):
        passes.clear()
        torch.manual_seed(1)
        results.append(model.generate(tokens, **options, **more, do_sample=True, top_k=0))
        if not more:
            assert sum(passes) <= 170 + 3 + 40 + sum(counts) + 16 * len(tokens)
    assert torch.equal(results[0].sequences, results[1].sequences)
    assert_same_bits(results[0].logprobs, results[1].logprobs)
    for row, (prompt, count) in enumerate(zip(tokens, counts, strict=True)):
        text = torch.cat([prompt[prompt != 0], results[1].sequences[row, 170 : 169 + count]])
        with torch.no_grad():
            alone = model(text[None], logits_to_keep=count).logits[0].float()
        assert_same_bits(torch.stack(results[1].logits[:count])[:, row], alone)


@pytest.mark.parametrize("static", [False, True])
def test_an_invariant_chat_outlasts_the_pages_of_its_window(device, monkeypatch, model_of, static):
    monkeypatch.setattr(scheduler, "WINDOW_MARGIN", 16)
    model, text = model_of("gemma2", True), uneven(device, [90, 3, 60])
    kept = transformers.StaticCache(model.config, 256) if static else None
    for _ in range(3):
        result = generate_with_logits(
            model, text, max_new_tokens=20, suppress_tokens=[0], past_key_values=kept
        )
        kept, text = cache_of(result), result.sequences
        with torch.no_grad():
            whole = model(text[:, :-1], attention_mask=text[:, :-1] != 0, logits_to_keep=20).logits
        assert_same_bits(torch.stack(result.logits, 1), whole.float())
        text = torch.cat([text, uneven(device, [37] * 3)], 1)


@pytest.mark.usefixtures("_checked_anywhere")
def test_a_trial_that_runs_out_of_memory_proves_nothing(device, monkeypatch):
    def short_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(op_checks, "cublas_has_one_chain", short_of_memory)
    model = small_model("llama", device)
    assert not op_checks.OpChecks(model, Family()).one_chain(model.lm_head, 512)


def test_a_row_that_ends_in_padding_takes_the_models_own_step(device):
    model, tokens = accelerate(small_model("llama", device)), uneven(device, [9, 4]).flip(1)
    (ours,) = generate_with_logits(model, tokens, max_new_tokens=1).logits
    assert_same_bits(ours, generate_eagerly(model, tokens, 256, max_new_tokens=1).logits[0])
    assert last_run(model).tier == "own step"


@pytest.mark.usefixtures("_exact_ops")
def test_calls_of_new_sizes_soon_make_no_graph(device, model_of, captures):
    model = model_of("llama", True, num_hidden_layers=1)
    sizes = [(rows, length) for rows in (1, 2, 4) for length in (16, 32, 64)]
    for number, (rows, length) in enumerate([*sizes, (3, 21), (1, 40), (2, 5), (4, 63), (3, 9)]):
        if number == len(sizes):
            captures.clear()
        model.generate(uneven(device, [length] * rows), max_new_tokens=2 + number % 3)
    assert not captures


@MODES
@pytest.mark.usefixtures("_exact_ops", "captures")
@pytest.mark.parametrize("failure", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_a_failure_at_any_point_leaves_the_next_call_right(
    device, monkeypatch, model_of, invariant, failure
):
    model, tokens = model_of("gemma2", invariant), uneven(device, [30, 5])
    expected = torch.stack(generate_with_logits(model, tokens, max_new_tokens=4).logits)
    places = (cache.PagedCache, "grow"), (cache.PagedCache, "take"), (runner.Runner, "join")
    for (owner, name), fatal in itertools.product([*places, (runner, "CudaGraph")], range(3)):
        calls, usual = itertools.count(), getattr(owner, name)

        def failing(*given, calls=calls, usual=usual, fatal=fatal):
            result = usual(*given)
            if next(calls) == fatal:
                raise failure
            return result

        with monkeypatch.context() as patch, pytest.raises((failure, LookupError)):
            patch.setattr(owner, name, failing)
            generate_with_logits(model, uneven(device, [15] * (3 + fatal)), max_new_tokens=4)
            raise LookupError  # the call had no such point
        found = generate_with_logits(model, tokens, max_new_tokens=4).logits
        assert_same_bits(torch.stack(found), expected)


@MODES
@pytest.mark.usefixtures("_exact_ops")
def test_pages_move_as_the_text_outgrows_them(device, monkeypatch, model_of, invariant):
    model, tokens = model_of("qwen2", invariant), uneven(device, [14, 5, 9])
    expected, grown = generate_with_logits(model, tokens, max_new_tokens=40), []
    grow = cache.PagedCache.grow
    monkeypatch.setattr(call, "with_room", lambda pages: pages)
    monkeypatch.setattr(cache.PagedCache, "grow", lambda *x: (grown.append(x[2]), grow(*x)))
    found = generate_with_logits(model, tokens, max_new_tokens=40)
    assert len(grown) > 4
    assert_same_bits(torch.stack(found.logits), torch.stack(expected.logits))
    assert_same_bits(cache_of(found).layers[1].values, cache_of(expected).layers[1].values)


@MODES
@pytest.mark.gpu
def test_memory_goes_back_when_the_call_ends(device, model_of, invariant):
    model, tokens = model_of("llama", invariant), uneven(device, [4000, 900, 2000], copies=2)
    model.generate(tokens[:, -3:], max_new_tokens=4)
    gc.collect()
    before = torch.cuda.memory_allocated()
    model.generate(tokens, attention_mask=(tokens != 0).long(), max_new_tokens=4)
    assert torch.cuda.memory_allocated() - before < 1 << 20  # its keys and values took 3.5 MB
