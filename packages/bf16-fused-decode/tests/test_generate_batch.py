"""transformers' `generate_batch`, which the invariant mode serves on the engine."""

import copy
import dataclasses

import pytest
import torch

from bf16_fused_decode import accelerate, last_run, restore

transformers = pytest.importorskip("transformers")
from kernel_testing.inputs.models import small_model  # noqa: E402

pytestmark = [
    pytest.mark.usefixtures("_plain_invariant_ops"),
    pytest.mark.filterwarnings("error:generate"),
]
Settings, Batching = transformers.GenerationConfig, transformers.ContinuousBatchingConfig
PROMPTS = [[5, 6, 7], list(range(2, 22)), [9]]
SMALL = {"num_blocks": 16, "max_batch_tokens": 64, "use_cuda_graph": False}


def invariant(device, family="llama", **changes):
    model = small_model(family, device, **{"vocab_size": 24, "num_hidden_layers": 1, **changes})
    return accelerate(model, invariant=True)


def padded(device, prompts):
    text = torch.tensor([[0] * (20 - len(x)) + x for x in prompts], device=device)
    return {"inputs": text, "attention_mask": (text != 0).long()}


def answers(results):
    return [result.generated_tokens for result in results.values()]


def test_it_gives_the_tokens_and_log_probabilities_of_generate(device, capsys):
    model = invariant(device)
    settings = Settings(
        max_new_tokens=5, do_sample=True, temperature=0.7, top_k=0, num_return_sequences=2,
        eos_token_id=[1, 2, 3], pad_token_id=0,
    )  # fmt: skip
    batching = Batching(return_logprobs=True, seed=4, max_requests_per_batch=4)
    results = model.generate_batch(PROMPTS, settings, batching, True, True)
    assert "6/6" in capsys.readouterr().err and last_run(model).tier == "fused"
    assert list(results) == [f"req_{n}{end}" for n in range(3) for end in ("__child#0", "")]
    torch.manual_seed(4)
    settings.return_dict_in_generate = True
    whole = model.generate(
        **padded(device, PROMPTS), generation_config=settings, output_logprobs=True
    )
    for row, result in enumerate(results.values()):
        count = int(whole.logprobs[row].count_nonzero())
        assert result.prompt_ids == PROMPTS[row // 2] and result.is_finished()
        assert result.generated_tokens == whole.sequences[row, 20 : 20 + count].tolist()
        assert result.logprobs == whole.logprobs[row, :count].tolist()
        assert len(result.timestamps) == count and result.created_time < result.lifespan[0]


def test_its_results_are_those_of_transformers_own(device):
    """So peaked a choice that other roundings change no token."""
    model = invariant(device)
    settings = Settings(max_new_tokens=3, do_sample=True, top_k=1, eos_token_id=4)
    batching = Batching(**SMALL, return_logprobs=True)
    ours = model.generate_batch(PROMPTS, settings, batching)
    accelerate(restore(model).float())
    with pytest.warns(UserWarning, match="generate_batch runs untouched"):
        theirs = model.generate_batch(PROMPTS, settings, batching, warmup=False)
    assert last_run(model).tier is None and list(ours) == list(theirs)
    for name in ours:
        times = {"created_time": 0, "lifespan": 0}
        assert dataclasses.replace(ours[name], **times) == dataclasses.replace(
            theirs[name], **times
        )
    assert "generate_batch" not in vars(restore(model))


def test_each_prompt_may_have_its_own_limit_and_drafts(device):
    model = copy.deepcopy(invariant(device))
    whole = answers(model.generate_batch(PROMPTS, max_new_tokens=6))
    settings = Settings(prompt_lookup_num_tokens=2)
    found = answers(model.generate_batch(PROMPTS, settings, max_new_tokens=torch.tensor([6, 1, 3])))
    assert found == [whole[0], whole[1][:1], whole[2][:3]]
    text = torch.tensor(PROMPTS[:1], device=device)
    paged = model.generate(text, max_new_tokens=2, cache_implementation="paged")
    assert paged.flatten().tolist() == PROMPTS[0] + whole[0][:2]


@pytest.mark.slow
def test_transformers_own_manager_is_refused(device, caplog):
    manager = invariant(device).continuous_batching_context_manager(
        Settings(max_new_tokens=2), continuous_batching_config=Batching(**SMALL), warmup=False
    )
    with manager as running:
        running.add_request(PROMPTS[0])
        running.get_result(timeout=10)
    assert "ValueError" in caplog.text and "the invariant mode" in caplog.text


def test_a_prompt_that_cannot_fit_fails_alone(device, leave_free):
    model = invariant(device)
    expected = answers(model.generate_batch(PROMPTS[:1], max_new_tokens=2))
    leave_free(30_000)
    with pytest.warns(UserWarning, match="1 of the requests failed: row 0 .* its 200 tokens"):
        results = model.generate_batch([[3] * 200, PROMPTS[0]], max_new_tokens=2)
    assert results["req_0"].status.name == "FAILED" and "KiB" in results["req_0"].error
    assert answers(results) == [[], *expected]


def test_it_drops_the_processors_that_transformers_drops(device):
    model, settings = invariant(device), Settings(max_new_tokens=3, repetition_penalty=50.0)
    with pytest.warns(UserWarning, match="drops RepetitionPenaltyLogitsProcessor"):
        dropped = model.generate_batch(PROMPTS[1:2], settings)
    assert answers(dropped) == answers(model.generate_batch(PROMPTS[1:2], max_new_tokens=3))
    kept = model.generate_batch(PROMPTS[1:2], settings, Batching(drop_unsupported_processors=False))
    expected = model.generate(**padded(device, PROMPTS[1:2]), generation_config=settings)
    assert answers(kept) == expected[:, 20:].tolist() != answers(dropped)


def test_a_model_off_the_engine_runs_padded_batches(device):
    model, batching = invariant(device), Batching(return_logprobs=True)
    model.generation_config.update(repetition_penalty=9.0, max_new_tokens=9)
    settings = Settings(do_sample=True, top_k=1, eos_token_id=4)
    expected = model.generate_batch(PROMPTS, settings, batching, max_new_tokens=[3, 1, 2])
    model.lm_head.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="lm_head has forward hooks") as caught:
        found = model.generate_batch(PROMPTS, settings, batching, max_new_tokens=[3, 1, 2])
    assert "padded batches in turn" in str(caught[0].message)
    assert answers(found) == answers(expected)
    assert [x.logprobs for x in found.values()] == [x.logprobs for x in expected.values()]


@pytest.mark.slow
def test_a_model_outside_the_fused_families_is_served_too(device):
    model = invariant(device, "ministral")
    with pytest.warns(UserWarning, match="padded batches in turn"):
        found = model.generate_batch(PROMPTS, max_new_tokens=2)
    with pytest.warns(UserWarning, match="makes no drafts: the model is outside"):
        expected = model.generate(
            **padded(device, PROMPTS), max_new_tokens=2, prompt_lookup_num_tokens=2
        )
    assert answers(found) == expected[:, 20:].tolist() and last_run(model).tier == "own step"


@pytest.mark.parametrize(
    ("prompts", "limit", "error", "message"),
    [
        ([[1], []], 2, ValueError, r"inputs\[1\] is empty"),
        ([[24]], 2, ValueError, "tokens from 24 to 24; expected some tokens from 0 to 23"),
        (["words"], 2, TypeError, r"inputs\[0\] is no list of integers"),
        ([[1]], [2, 2], ValueError, "one for each of the 1 prompts"),
        ([[1]], 0, ValueError, "max_new_tokens is 0"),
        ([[1]], [2.5], TypeError, "max_new_tokens is a float"),
    ],
)
def test_bad_arguments_are_named(device, prompts, limit, error, message):
    model = invariant(device)
    assert model.generate_batch([]) == {}
    with pytest.raises(error, match=message):
        model.generate_batch(prompts, max_new_tokens=limit)


@pytest.mark.parametrize(
    ("name", "value"), [("max_memory_percent", 90), ("max_requests_per_batch", -1)]
)
def test_bad_settings_are_named(device, name, value):
    with pytest.raises(ValueError, match=f"{name} is {value}; expected"):
        invariant(device).generate_batch(PROMPTS, None, Batching(**{name: value}))
