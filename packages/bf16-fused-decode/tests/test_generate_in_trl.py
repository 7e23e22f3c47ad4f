"""Real steps of TRL's GRPO, through the example's trainer."""

import runpy
from pathlib import Path

import pytest
import torch

from bf16_fused_decode import accelerate, last_run, restore

trl = pytest.importorskip("trl")
from kernel_testing.inputs.models import small_model  # noqa: E402

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples/grpo.py"))
pytestmark = pytest.mark.usefixtures(
    "_chained_dots", "_plain_norms_and_rotary", "_plain_sums", "_exact_ops"
)


@pytest.fixture(autouse=True)
def _cpu_by_default():
    """TRL's data sampler fails under any other default device."""
    with torch.device("cpu"):
        yield


def word_tokenizer():
    import tokenizers
    import transformers

    words = dict.fromkeys(["<pad>", "<end>", *" ".join(EXAMPLE["PROMPTS"]).split()])
    numbers = {word: number for number, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<end>"
    )


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize(
    ("lora", "checkpointing"),
    [(False, True), (True, False), pytest.param(True, True, marks=pytest.mark.slow)],
)
def test_both_modes_engage(device, tmp_path, monkeypatch, invariant, lora, checkpointing):
    import peft

    if not invariant:  # TRL's own scores, as a user of the default mode has them
        monkeypatch.delattr(EXAMPLE["ExactTrainer"], "_get_per_token_logps_and_entropies")
    tokenizer = word_tokenizer()
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    model = small_model("llama", device, vocab_size=len(tokenizer), **sizes)
    trainer = EXAMPLE["make_trainer"](
        accelerate(model, invariant=invariant), tokenizer, str(tmp_path),
        peft.LoraConfig(r=4, task_type="CAUSAL_LM") if lora else None,
        use_cpu=device.type == "cpu", gradient_checkpointing=checkpointing, learning_rate=0.01,
        max_steps=2, max_completion_length=3, per_device_train_batch_size=4,
    )  # fmt: skip
    before = [weight.clone() for weight in model.parameters()]
    trainer.train()
    assert not all(map(torch.equal, before, model.parameters()))
    # The trainer puts autocast around the outermost model, whose own generate PEFT skips.
    assert last_run(model).tier == ("fused" if invariant or lora else "own step")
    if invariant:
        assert trainer.largest_gap(EXAMPLE["PROMPTS"][:2]) == 0
        assert last_run(model).tier == "fused"
        assert restore(trainer.model) is trainer.model and last_run(model) is None
