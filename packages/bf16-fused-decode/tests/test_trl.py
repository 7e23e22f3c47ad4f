"""Real steps of TRL's stock trainers."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bf16_fused_decode import accelerate, last_run, restore
from kernel_testing import assert_same_bits

trl = pytest.importorskip("trl")
import peft  # noqa: E402
from datasets import Dataset  # noqa: E402

from kernel_testing.inputs.models import small_model, word_tokenizer  # noqa: E402

EXAMPLE_PATH = Path(__file__).parents[1] / "examples/grpo.py"
EXAMPLE = runpy.run_path(str(EXAMPLE_PATH))
logged = EXAMPLE["logged"]
pytestmark = [
    pytest.mark.filterwarnings("error:generate runs unaccelerated"),
    pytest.mark.usefixtures("_plain_norms_and_rotary", "_plain_sums", "_exact_ops"),
]


@pytest.fixture(autouse=True)
def _cpu_by_default(monkeypatch):
    """TRL's data sampler fails under any other default device."""
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")  # which would be fetched
    with torch.device("cpu"):
        yield


def saved_model(folder, family="llama", **changes):
    tokenizer = word_tokenizer(EXAMPLE["PROMPTS"])
    small_model(family, "cpu", vocab_size=len(tokenizer), **changes).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def make(device, tmp_path):
    def make(kind="GRPO", family="llama", adapter=None, sizes=None, **changes):
        if not (folder := tmp_path / "model").exists():
            saved_model(folder, family, **(sizes or {}))
        settings = {
            **{"max_steps": 2, "num_generations": 2, "per_device_train_batch_size": 2},
            **{"gradient_accumulation_steps": 2, "max_completion_length": 5, "temperature": 0.9},
            **{"beta": 0.1, "learning_rate": 0.01, "logging_steps": 1, "save_strategy": "no"},
            **{"use_cpu": device.type == "cpu", "bf16": True, "report_to": [], **changes},
        }
        config = getattr(trl, f"{kind}Config")(str(tmp_path / "run"), **settings)
        data = Dataset.from_dict({"prompt": EXAMPLE["PROMPTS"]})
        reward = EXAMPLE["vowels"]
        return getattr(trl, f"{kind}Trainer")(
            str(folder), reward, config, data, peft_config=adapter
        )

    return make


def lora(**settings):
    return peft.LoraConfig(r=4, task_type="CAUSAL_LM", **settings)


FP32_HEAD = {"cast_lm_head_to_fp32": True}
IN_BF16 = {"model_init_kwargs": {"dtype": "bfloat16"}}
TIED = {"sizes": {"tie_word_embeddings": True}}
RUNS = {
    "GRPO": {},
    "RLOO": {"kind": "RLOO"},
    "experts": {"family": "qwen3_moe", "adapter": lora(target_modules="all-linear")},
    "fp32 head": {"family": "gemma2", **FP32_HEAD},
    "tied fp32 head": {**FP32_HEAD, **IN_BF16, **TIED},
    "saved fp32 head": {"adapter": lora(modules_to_save=["lm_head"]), **FP32_HEAD, **IN_BF16},
}


@pytest.mark.parametrize("run", RUNS)
def test_the_sampler_the_trainer_and_the_reference_agree(make, run):
    trainer = make(**RUNS[run])
    assert accelerate(trainer, invariant=True) is trainer
    before = [weight.clone() for weight in trainer.model.parameters()]
    trainer.train()
    assert last_run(trainer).tier == "fused"
    assert not all(map(torch.equal, before, trainer.model.parameters()))
    first, second = logged(trainer, "kl")
    assert first == 0 != second
    assert len(logged(trainer, "entropy")) == 2
    assert len(logged(trainer, "aux_loss")) == 2 * (run == "experts")
    assert EXAMPLE["largest_gap"](trainer) == 0


@pytest.mark.parametrize("kind", ["GRPO", pytest.param("RLOO", marks=pytest.mark.slow)])
def test_continuous_batching_keeps_the_bits_and_the_master_weights(make, kind):
    trainer = make(kind, use_transformers_continuous_batching=True)
    with pytest.raises(ValueError, match="only the invariant mode serves generate_batch"):
        accelerate(trainer)
    accelerate(trainer, invariant=True).train()
    assert last_run(trainer).tier == "fused" and trainer.args.bf16
    assert {weight.dtype for weight in trainer.model.parameters()} == {torch.float32}
    first, second = logged(trainer, "kl")
    assert first == 0 != second
    assert EXAMPLE["largest_gap"](trainer) == 0


@pytest.mark.parametrize("run", ["GRPO", "RLOO", "experts", "tied fp32 head"])
def test_the_default_mode_gets_a_graph(make, device, run):
    trainer = accelerate(make(**RUNS[run]))
    trainer.train()
    assert last_run(trainer).tier == "own step"
    assert last_run(trainer).graphed == (device.type == "cuda")


def test_scores_and_gradients_are_trls_own_but_for_rounding(make):
    trainer = make(family="qwen3_moe", bf16=False)
    model, results = trainer.model, []
    tokens = torch.randint(2, 9, (4, 12), device=model.device)
    tokens[0, :5] = tokens[1, -3:] = tokens[2, -6:] = 0
    for step in (lambda x: accelerate(x, invariant=True), restore):
        score = step(trainer)._get_per_token_logps_and_entropies
        found = score(model, tokens, (tokens > 0).long(), 6, 3, True, True)
        gradients = [
            torch.autograd.grad(x.sum(), model.model.layers[0].mlp.gate.weight, retain_graph=True)[
                0
            ]
            for x in found
        ]
        results.append([*found, *gradients])
    for ours, theirs in zip(*results, strict=True):
        assert 0 < (ours - theirs).norm() < 0.15 * theirs.norm()


def test_an_fp32_head_keeps_its_precision(make):
    trainer = make(**FP32_HEAD)
    head = trainer.model.lm_head
    head.weight.data.normal_()
    hidden = torch.randn(3, head.in_features, device=head.weight.device).bfloat16()
    untouched = head(hidden)
    accelerate(trainer, invariant=True)
    assert (head(hidden) - hidden.double() @ head.weight.double().T).abs().max() < 1e-3
    restore(trainer)
    assert_same_bits(head(hidden).detach(), untouched.detach())
    assert type(head) is torch.nn.Linear and last_run(trainer) is None


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_a_saved_run_resumes(make, tmp_path, kind):
    whole = accelerate(make(kind, save_strategy="steps", save_steps=1), invariant=True)
    whole.train()
    resumed = accelerate(make(kind), invariant=True)
    resumed.train(str(tmp_path / "run/checkpoint-1"))
    assert resumed.state.global_step == 2
    for name in ("reward", "kl"):
        assert logged(resumed, name) == logged(whole, name)


def test_the_model_alone_may_be_accelerated(make):
    trainer = make(**IN_BF16)
    accelerate(trainer.model, invariant=True)
    trainer.train()
    assert last_run(trainer).tier == "fused"


def test_a_users_forward_under_the_trainers_wrappers_is_seen(make):
    trainer = make()
    model = trainer.model
    usual = model.forward
    model.forward = lambda *given, **named: usual(*given, **named)
    trl.trainer.utils.add_fused_lm_head(model)
    with pytest.raises(ValueError, match="has a replaced forward"):
        accelerate(trainer)


CONVOLVED = {"layer_types": ["conv", "full_attention"]}


@pytest.mark.parametrize(
    ("changes", "remedy"),
    [
        ({"adapter": lora(lora_dropout=0.1)}, "set disable_dropout=True"),
        ({"sizes": {"attention_dropout": 0.1}}, "'attention_dropout': 0.0"),
        ({"model_init_kwargs": {"dtype": "float16"}}, "'dtype': 'float32'"),
        ({"neftune_noise_alpha": 5}, "neftune_noise_alpha=None"),
        ({"generation_kwargs": {"temperature": 0.5}}, "set temperature instead"),
        ({"family": "lfm2", "sizes": CONVOLVED, **FP32_HEAD}, "runs convolution"),
    ],
)
def test_what_is_not_served_is_refused_before_training(make, changes, remedy):
    trainer = make(**changes)
    callbacks = list(trainer.callback_handler.callbacks)
    with pytest.raises(ValueError, match=remedy):
        accelerate(trainer, invariant=True)
    assert trainer.callback_handler.callbacks == callbacks
    assert "generate" not in vars(trainer.model) and type(trainer.model.lm_head) is torch.nn.Linear


def test_other_trainers_are_named(make, tmp_path):
    from transformers import Trainer, TrainingArguments

    trainer = make()
    with pytest.raises(TypeError, match="got a Trainer; expected TRL's GRPOTrainer"):
        accelerate(Trainer(trainer.model, TrainingArguments(str(tmp_path))))
    trainer.is_deepspeed_enabled = True
    with pytest.raises(ValueError, match="DeepSpeed is not supported"):
        accelerate(trainer)


def test_a_trl_that_scores_otherwise_is_no_silent_gap(make, monkeypatch):
    trainer, name = make(), "_get_per_token_logps_and_entropies"
    usual = getattr(trl.GRPOTrainer, name)
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="does not ask the model"):
        patch.setattr(trl.GRPOTrainer, name, lambda _, model, tokens, *a, **k: model(tokens).logits)
        accelerate(trainer, invariant=True)
    setattr(accelerate(trainer, invariant=True), name, usual.__get__(trainer))
    with pytest.raises(RuntimeError, match="in a way that accelerate does not know"):
        trainer.train()


@pytest.mark.gpu
def test_the_example_learns(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", saved_model(tmp_path), "--learning-rate=0.003"])
    EXAMPLE["main"]()
    stock, ours, rewards = capsys.readouterr().out.splitlines()[-3:]
    print(stock, ours, rewards, sep="\n")
    assert "largest gap 0," not in stock
    assert ours == "invariant: largest gap 0, first step's KL 0"
    first, last = map(float, re.findall(r"\d\.\d+", rewards))
    assert last > first + 0.1


@pytest.mark.gpu
def test_the_trainers_own_fsdp(tmp_path):
    """A trainer's distributed state lasts for its process."""
    model = saved_model(tmp_path, "qwen3", tie_word_embeddings=True)
    script = f"""if True:
        import runpy
        from bf16_fused_decode import accelerate, last_run
        example = runpy.run_path({str(EXAMPLE_PATH)!r})
        trainer = example["make_trainer"](
            {model!r}, {str(tmp_path)!r}, max_steps=2, learning_rate=0.01,
            fsdp=True, fsdp_config={{"version": 2}},
        )
        accelerate(trainer, invariant=True).train()
        assert all(hasattr(weight, "full_tensor") for weight in trainer.model.parameters())
        first, second = example["logged"](trainer, "kl")
        assert first == 0 != second and example["largest_gap"](trainer) == 0
        assert last_run(trainer).tier == "fused"
    """
    (tmp_path / "script.py").write_text(script)
    launch = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [sys.executable, *launch, "--local-addr=127.0.0.1", str(tmp_path / "script.py")]
    loopback = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    assert subprocess.run(command, env={**os.environ, **loopback}).returncode == 0
