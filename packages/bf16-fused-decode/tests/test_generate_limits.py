"""What `accelerate` cannot do is refused or announced, and `verify` finds what differs."""

import functools
import itertools
import os
import subprocess
import sys

import pytest
import torch

from bf16_fused_decode import accelerate, last_run, restore, verify
from bf16_fused_decode.__main__ import main
from bf16_fused_decode._compat import compat
from bf16_fused_decode._model import attending, attention_trials, base_ops, exact, op_checks
from bf16_fused_decode._ops.orders.cancelling import cancel_along
from kernel_testing import assert_same_bits, stand_in_card, unusual_defaults

transformers = pytest.importorskip("transformers")
from kernel_testing.inputs.models import (  # noqa: E402
    LLAMA_SHAPES,
    SMALL_MODELS,
    generate_eagerly,
    generate_with_logits,
    random_model,
    small_model,
)

pytestmark = pytest.mark.filterwarnings("ignore:these ops run eagerly")


def spoil_with_hook(model):
    model.model.layers[1].mlp.register_forward_hook(lambda *call: 2 * call[2])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (spoil_with_hook, "model.layers.1.mlp has forward hooks"),
        (lambda model: setattr(model.model.norm, "forward", torch.abs), "has a replaced forward"),
        (lambda model: model.lm_head.to("meta"), "lm_head is on meta .* several devices"),
        (lambda model: setattr(model.config, "is_encoder_decoder", True), "an encoder and a"),
    ],
)
def test_unsupported_models_are_refused(device, spoil, cause):
    model = small_model("llama", device)
    spoil(model)
    with pytest.raises(ValueError, match=cause):
        accelerate(model)


def test_what_cannot_generate_is_refused(device):
    with pytest.raises(TypeError, match="LlamaModel; expected a transformers model that can gen"):
        accelerate(small_model("llama", device).model)


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("llama", {"num_beams": 2}, "beam search"),
        ("llama", {"use_cache": False}, "use_cache"),
        ("llama", {"output_hidden_states": True}, "output_hidden_states"),
        ("llama", {"prompt_lookup_num_tokens": 2}, "assisted generation"),
        ("llama", {}, "forward hooks"),
        ("phi3", {}, "pass 10 tokens"),
    ],
)
def test_unsupported_calls_run_as_before_with_a_warning(device, family, options, cause):
    model = accelerate(small_model(family, device, original_max_position_embeddings=10))
    if cause == "forward hooks":
        spoil_with_hook(model)
    tokens = torch.randint(1, 300, (1, 9), device=device)
    with pytest.warns(UserWarning, match=f"unaccelerated: .*{cause}"):
        result = generate_with_logits(model, tokens, max_new_tokens=4, **options)
    assert last_run(model).cache_length is None
    expected = generate_with_logits(restore(model), tokens, max_new_tokens=4, **options)
    assert_same_bits(torch.stack(result.logits), torch.stack(expected.logits))


@pytest.mark.host
def test_cpu_model_has_nothing_to_speed_up():
    model = small_model("llama", "cpu")
    with stand_in_card(None), pytest.warns(UserWarning, match="nothing to speed up"):
        assert accelerate(model).generate(torch.tensor([[5]]), max_new_tokens=2).shape == (1, 3)


def slightly_off(method):
    return functools.wraps(method)(lambda *given, **named: method(*given, **named) * 1.01)


def assert_equal_to_eager(model):
    tokens = torch.randint(1, 300, (1, 9), device=model.device)
    ours = generate_with_logits(accelerate(model), tokens, max_new_tokens=4)
    theirs = generate_eagerly(model, tokens, 256, max_new_tokens=4)
    assert_same_bits(torch.stack(ours.logits), torch.stack(theirs.logits))


@pytest.mark.usefixtures("_checked_anywhere")
def test_a_kernel_that_differs_costs_speed_not_bits(device, monkeypatch):
    monkeypatch.setattr(attending, "_token", slightly_off(attending._token))
    model = small_model("llama", device)
    with pytest.warns(UserWarning, match="run eagerly: .*attention of .*its bits differ"):
        assert_equal_to_eager(model)


@pytest.mark.usefixtures("_checked_anywhere")
def test_a_kernel_that_does_not_compile_costs_speed_too(device, monkeypatch):
    def fail(*_):
        """As a pass of the compiler does."""
        home = {"__name__": "triton.compiler.compiler"}
        exec('raise RuntimeError("PassManager::run failed")', home)

    monkeypatch.setattr(base_ops.FusedOps, "gate", fail)
    with pytest.warns(UserWarning, match="run eagerly: .*gated linear of .*PassManager"):
        assert_equal_to_eager(small_model("llama", device))


@pytest.mark.usefixtures("_checked_anywhere")
def test_a_bug_in_a_check_is_not_hidden(device, monkeypatch):
    def fail(*_):
        raise RuntimeError("Expected a 'cuda' device type for generator")

    monkeypatch.setattr(attention_trials, "cancel_along", fail)
    with pytest.raises(RuntimeError, match="device type for generator"):
        assert_equal_to_eager(small_model("llama", device))


@pytest.mark.usefixtures("_checked_anywhere")
@pytest.mark.parametrize("family", SMALL_MODELS)
def test_no_kernel_refuses_a_family(device, monkeypatch, family):
    """Each kernel runs and is then said to differ, since in the interpreter any of them may."""
    monkeypatch.setattr(op_checks.OpChecks, "_agree", runs_but_differs)
    monkeypatch.setattr(op_checks, "same_attention", attends_but_differs)
    model = accelerate(small_model(family, device))
    model.generate(torch.ones(1, 2, dtype=torch.long, device=device), max_new_tokens=2)
    names, causes = zip(*(op.split(": ", 1) for op in last_run(model).eager_ops), strict=True)
    assert {name.split(" of ")[0] for name in names} >= {"norm", "linear", "rotary", "attention"}
    assert {cause for cause in causes if "no order of summation" not in cause} == {
        "its bits differ"
    }


def attends_but_differs(ours, *given):
    return attention_trials.same_attention(lambda *tensors: ours(*tensors) + 1, *given)


def runs_but_differs(checked, run):
    run(checked._fused)
    return False


def test_trial_data_ignores_the_default_device(device):
    repeated, negated = torch.randn(2, 3, 65, device=device, dtype=torch.float64)
    with unusual_defaults():
        cancel_along(1, repeated, negated)
    assert (repeated * negated).sum(1).abs().max() < 1e-12


@pytest.mark.gpu
def test_cuda_as_the_default_device_costs_no_kernel(device):
    sizes = {**LLAMA_SHAPES["1B"], "num_hidden_layers": 1, "vocab_size": 4096}
    with torch.device("cuda"):
        model = accelerate(random_model("llama", device, **sizes))
        model.generate(torch.ones(3, 5, dtype=torch.long), max_new_tokens=3)
        assert (last_run(model).graphed, last_run(model).eager_ops) == (True, ())
        assert verify(model, steps=2) == (2, None, ())


@pytest.mark.usefixtures("_checked_anywhere")
def test_a_model_that_computes_something_else_runs_its_own_steps(device, monkeypatch):
    model = small_model("llama", device)
    mlp_class = type(model.model.layers[0].mlp)
    monkeypatch.setattr(mlp_class, "forward", slightly_off(mlp_class.forward))
    with pytest.warns(UserWarning, match="a whole fused step differs"):
        assert_equal_to_eager(model)
    assert last_run(model).tier == "own step"


@pytest.mark.usefixtures("_checked_anywhere")
def test_verify_names_the_first_op_that_differs(device, monkeypatch):
    model = small_model("gemma3_text", device)
    verdict = verify(model, steps=2)
    assert verdict
    assert str(verdict).startswith("no layer or op differs in 2 steps")
    attend, layers = exact.StepOps.attend, itertools.cycle([0, 1])

    def wrong_in_layer_1(self, *given):
        return attend(self, *given) * (1 + 0.01 * next(layers))

    monkeypatch.setattr(exact.StepOps, "attend", wrong_in_layer_1)
    verdict = verify(model)
    assert not verdict
    assert verdict.first_difference.startswith(
        "step 0, model.layers.1.self_attn (rotary and attention)"
    )


@pytest.mark.usefixtures("_checked_anywhere")
def test_command_on_a_folder(tmp_path, capsys):
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{n}": n for n in range(304)}, "w1")
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    small_model("llama", "cpu").save_pretrained(tmp_path)
    assert main([str(tmp_path), "--tokens", "3"]) == 0
    assert "verdict: the logits of all 3 steps are equal" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        main([str(tmp_path / "absent")])
    assert "absent" in capsys.readouterr().err


def test_verify_of_a_cpu_model_checks_nothing_but_knows_what_is_served():
    model = small_model("llama", "cpu")
    with stand_in_card(None):
        verdict = verify(model)
        spoil_with_hook(model)
        assert "has forward hooks" in str(verify(model))
    assert not verdict
    assert str(verdict) == "nothing was checked: the model is on the CPU"


@pytest.mark.usefixtures("_exact_ops")
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"cache_implementation": "hybrid"}, None),
        ({"cache_implementation": "dynamic"}, None),
        ({"num_beams": 2}, "beam search"),
        ({"use_cache": False}, "use_cache"),
        pytest.param({"cache_implementation": "offloaded"}, "offloaded", marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_verify_agrees_with_generate_on_a_checkpoints_settings(device, recwarn, settings, cause):
    model = accelerate(small_model("gemma3_text", device))
    model.generation_config.update(**settings)
    model.generate(torch.ones(1, 3, dtype=torch.long, device=device), max_new_tokens=3)
    verdict = verify(model, steps=1)
    assert (last_run(model).tier, bool(verdict)) == ((None, False) if cause else ("fused", True))
    assert cause is None or cause in str(verdict)


@pytest.mark.usefixtures("_exact_ops", "_checked_anywhere")
@pytest.mark.parametrize(
    ("dtype", "tier"), [(torch.bfloat16, "fused"), (torch.float32, "own step")]
)
def test_a_weight_that_is_nan_is_named_and_not_held_against_the_model(device, dtype, tier):
    model = accelerate(small_model("llama", device, dtype))
    weight = model.model.layers[1].mlp.up_proj.weight.data
    weight[3, 5] = torch.nan
    with pytest.warns(UserWarning, match=r"layers\.1\.mlp\.up_proj\.weight holds NaN"):
        model.generate(torch.ones(1, 3, dtype=torch.long, device=device), max_new_tokens=3)
    assert "holds NaN" in str(verify(model))
    weight[3, 5] = 0
    assert_equal_to_eager(model)
    assert last_run(model).tier == tier


WITHOUT_TOOLS = """
import sys, warnings
import torch
from bf16_fused_decode import accelerate, last_run, verify
from bf16_fused_decode._runtime import hardware
from kernel_testing.inputs.models import small_model

device, missing = sys.argv[1:]
model, prompt = small_model("llama", device), torch.ones(1, 3, dtype=torch.long, device=device)
expected = model.generate(prompt, max_new_tokens=3)
hardware.stand_in = hardware.Hardware(90, 4, 1 << 17)
if missing == "Triton":
    sys.modules.update(dict.fromkeys(["triton", *(n for n in sys.modules if n.startswith("triton."))]))
with warnings.catch_warnings(record=True) as warned:
    assert torch.equal(accelerate(model).generate(prompt, max_new_tokens=3), expected)
assert any(missing in str(warning.message) for warning in warned)
assert last_run(model).tier is None and missing in str(verify(model))
"""


@pytest.mark.parametrize("missing", ["Triton", pytest.param("C compiler", marks=pytest.mark.gpu)])
def test_a_machine_that_cannot_compile_runs_untouched(device, tmp_path, missing):
    variables = {n: x for n, x in os.environ.items() if n not in ("CC", "TRITON_INTERPRET")}
    variables |= {"PATH": str(tmp_path), "TRITON_CACHE_DIR": str(tmp_path)}
    variables["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, "-c", WITHOUT_TOOLS, device.type, missing]
    finished = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr


def store_swapped(cache, index, keys, values, tokens, store=compat.set_dynamic_layer):
    store(cache, index, values, keys, tokens)


@pytest.mark.usefixtures("_checked_anywhere")
@pytest.mark.parametrize(
    ("version", "name", "replacement", "cause"),
    [
        ("6.1.0", None, None, None),
        ("6.1.0", "mask_length", None, "6.1 failed a trial call .TypeError"),
        ("6.1.0", "set_static_length", lambda *_: None, "cumulative_length .* cannot be carried"),
        ("6.1.0", "set_dynamic_layer", store_swapped, "6.1 failed a trial call .its logits"),
        ("5.16.1", None, None, "older than 5.17"),
    ],
)
def test_untested_transformers_proves_itself_or_runs_untouched(
    device, monkeypatch, version, name, replacement, cause
):
    # The faults lie in the way of a model's own step, which fp32 takes.
    model = accelerate(small_model("llama", device, torch.float32 if name else torch.bfloat16))
    monkeypatch.setattr("transformers.__version__", version)
    if name:
        monkeypatch.setattr(compat, name, replacement)
    if cause is None:
        assert_equal_to_eager(model)
        return
    with pytest.warns(UserWarning, match=f"unaccelerated: .*{cause}"):
        generate_with_logits(
            model, torch.ones(1, 3, dtype=torch.long, device=device), max_new_tokens=2
        )
