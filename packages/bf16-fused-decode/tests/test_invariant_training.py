"""The invariant forward pass trains, as closely to fp32 as the untouched bf16 model does."""

import copy
import os
import subprocess
import sys

import pytest
import torch

from bf16_fused_decode import accelerate
from bf16_fused_decode._model.attending import AttentionOptions
from bf16_fused_decode._model.training.attention_gradients import plain_attention
from bf16_fused_decode._model.training.texts import find_texts
from kernel_testing import assert_same_bits

pytest.importorskip("transformers")
from kernel_testing.inputs.models import small_model

pytestmark = pytest.mark.usefixtures("_plain_norms_and_rotary")
NARROW = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 48}


def batch(device):
    text = torch.randint(1, 48, (2, 24), device=device)
    text[0, :5] = 0
    return text


def logits_and_gradients(model, text):
    logits = model.train()(text, attention_mask=text != 0, use_cache=False).logits[:, 5:].float()
    torch.nn.functional.cross_entropy(logits[:, :-1].mT, text[:, 6:]).backward()
    gradients = {name: weight.grad.float() for name, weight in model.named_parameters()}
    model.zero_grad()
    return {"logits": logits.detach(), **gradients}


@pytest.mark.parametrize("kind", ["qwen3", "gemma2", "qwen3_moe", "gpt_oss", "mimo_v2_flash"])
@pytest.mark.usefixtures("_plain_sums")
def test_as_close_to_fp32_as_the_untouched_model(device, kind):
    # With every expert chosen, no rounding can change the choice.
    experts = {"num_experts_per_tok": 4} if kind not in ("qwen3", "gemma2") else {}
    model, text = small_model(kind, device, **NARROW, **experts), batch(device)
    model.set_attn_implementation("eager")
    exact = logits_and_gradients(copy.deepcopy(model).float(), text)
    usual = logits_and_gradients(model, text)
    ours = logits_and_gradients(accelerate(model, invariant=True), text)
    ratios = torch.stack([(ours[n] - x).norm() / (usual[n] - x).norm() for n, x in exact.items()])
    assert ratios[0] < 1.25
    assert ratios.median() < 1.25
    assert ratios.max() < 4  # the errors of a few sinks or biases scatter


def test_gradient_checkpointing_changes_nothing(device):
    model, text = accelerate(small_model("qwen2", device, **NARROW), invariant=True), batch(device)
    expected = logits_and_gradients(model, text)
    model.gradient_checkpointing_enable()
    found = logits_and_gradients(model, text)
    assert_same_bits(found.pop("logits"), expected.pop("logits"))
    torch.testing.assert_close(found, expected, rtol=0.02, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["qwen3", "gemma2"])
def test_memory_is_linear_in_the_text(device, kind):
    model = accelerate(small_model(kind, device, **NARROW), invariant=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    logits_and_gradients(model, torch.randint(1, 48, (1, 32768), device=device))
    assert torch.cuda.max_memory_allocated() - before < 1 << 30  # one head's scores are 2 GB


RANK = """
import sys, torch, torch.distributed as ranks
from kernel_testing import assert_same_bits, chained_dots, use_interpreter
use_interpreter()
from bf16_fused_decode import accelerate, restore, verify
from kernel_testing.inputs.models import small_model

rank = int(sys.argv[1])
ranks.init_process_group("gloo", init_method=sys.argv[2], rank=rank, world_size=2)
torch.manual_seed(0)
model = small_model("llama", "cpu", hidden_size=64, vocab_size=48, num_hidden_layers=1)
texts = torch.randint(1, 48, (2, 1, 6))
shared = accelerate(torch.nn.parallel.DistributedDataParallel(model), invariant=True)
with chained_dots():
    alone = [torch.autograd.grad(model(x, labels=x).loss, model.lm_head.weight)[0] for x in texts]
    shared(texts[rank], labels=texts[rank]).loss.backward()
    assert_same_bits(model.lm_head.weight.grad, alone[0] / 2 + alone[1] / 2)
    torch.optim.SGD(shared.parameters(), 0.1).step()
    assert verify(shared, texts[rank], steps=1)
assert "forward" not in vars(restore(shared).module.lm_head)
"""


@pytest.mark.host
def test_two_ranks(tmp_path):
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, "-c", RANK]
    ranks = [
        subprocess.Popen([*command, rank, f"file://{tmp_path / 'store'}"], env=environment)
        for rank in "01"
    ]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def test_a_routers_fp32_weight_keeps_its_precision(device):
    model = small_model("mimo_v2_flash", device, **NARROW)
    router = model.model.layers[1].mlp.gate.float()
    router.weight.data.normal_()
    accelerate(model, invariant=True)
    states = torch.randn(5, 64, device=device, dtype=torch.bfloat16)
    exact = states.double() @ router.weight.double().T
    assert (router(states)[0] - exact).abs().max() < 1e-3  # rounded to bf16, it is off by 0.03


@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("value_size", [32, 16])
@pytest.mark.parametrize("past", [0, 9])
@pytest.mark.parametrize("padding", [(0, 0, 0), (0, 11, 3), (20, 20, 20)])
def test_attentions_gradients_are_those_of_each_text_alone(
    device, window, value_size, past, padding
):
    real = torch.arange(20) >= torch.tensor(padding)[:, None]
    runs = find_texts(real[:, past:].to(device), past, real, None).runs()
    new, whole = runs.bounds.diff().tolist(), runs.lengths.tolist()
    shapes = (sum(new), 4, 32), (sum(whole), 2, 32), (sum(whole), 2, value_size)
    given = [torch.randn(x, device=device).bfloat16().requires_grad_() for x in shapes]
    options = AttentionOptions(None, 0.2, None, None, False, object)
    outs = [plain_attention(options, window, runs, *given, None) for _ in range(2)]
    weights = torch.randn_like(outs[0])
    layouts = weights, weights.repeat(1, 1, 2)[..., :value_size]  # a gradient may have any strides
    found = [
        x
        for pair in zip(outs, layouts, strict=True)
        for x in torch.autograd.grad(pair[0], given, pair[1])
    ]
    exact = [x.double() for x in given]
    total = sum(0 * x.sum() for x in exact)
    for query, key, value, weight in zip(
        exact[0].split(new), *[x.split(whole) for x in exact[1:]], weights.split(new), strict=True
    ):
        ages = torch.arange(len(key))[-len(query) :, None] - torch.arange(len(key))
        hidden = ((ages < 0) | (ages >= (window or 20))).to(device)
        scores = torch.einsum("qhd,khd->hqk", query, key.repeat_interleave(2, 1)) * 0.2
        shares = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        total += torch.einsum(
            "hqk,khd,qhd->", shares, value.repeat_interleave(2, 1), weight.double()
        )
    for ours, expected in zip(found, 2 * torch.autograd.grad(total, exact), strict=True):
        assert (ours - expected).norm() <= 0.02 * expected.norm()


def test_a_batch_of_padding_alone_gives_every_weight_a_gradient(device):
    """DistributedDataParallel would wait for a missing one."""
    model = accelerate(small_model("qwen3", device, **NARROW), invariant=True)
    assert (
        logits_and_gradients(model, 0 * batch(device))["model.layers.0.self_attn.k_proj.weight"]
        .eq(0)
        .all()
    )
