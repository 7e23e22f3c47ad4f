"""The kernels compile and fit shared memory on every supported card. No GPU is needed."""

import re

import pytest
import torch

import bf16_fused_decode as ops
from bf16_fused_decode._engine import sampler
from bf16_fused_decode._model import attending
from bf16_fused_decode._model.attention_trials import as_layer
from bf16_fused_decode._model.batch import StateLayer
from bf16_fused_decode._model.delta_net import mix
from bf16_fused_decode._ops.delta_net import Moves, States
from bf16_fused_decode._ops.experts import expert_linear
from bf16_fused_decode._ops.guess import guess_op
from bf16_fused_decode._ops.joint_linear import joint_linear
from bf16_fused_decode._ops.logprobs import logprobs_of
from bf16_fused_decode._ops.lora import add_low_rank, add_updates
from bf16_fused_decode._ops.matmul import chained_matmul
from bf16_fused_decode._ops.pages import read_pages
from bf16_fused_decode._ops.routing import choose_experts, sum_experts
from kernel_testing import compile_without_gpu

pytestmark = pytest.mark.host


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


def every_kernel():
    ops.add_rmsnorm(zeros(1, 4096), zeros(1, 4096), zeros(4096), 1e-6, style="gemma")
    for key, interleaved in ((None, True), (zeros(1, 8, 1, 128), False)):
        tables = zeros(2, 9, 64)
        ops.rotary_pair(
            zeros(1, 32, 1, 128), key, torch.tensor(0), *tables, interleaved=interleaved
        )
    ops.gated_activation(zeros(1, 4096), zeros(1, 4096), activation="gelu_tanh")
    for length in (128, 20000):
        cache, allowed = zeros(1, 2, length, 256), torch.ones(length, dtype=torch.bool)
        ops.decode_attention(
            zeros(1, 32, 1, 256), cache, cache, allowed, zeros(32), 0.7, softcap=9.0
        )
    ops.decode_attention(zeros(1, 32, 1, 128), *zeros(2, 1, 8, 1024, 128))
    for dim, group in ((64, 4), (128, 2), (256, 16)):
        cache, allowed = zeros(1, 2, 512, dim).expand(128, -1, -1, -1), zeros(128, 512).bool()
        ops.decode_attention(zeros(128, 2 * group, 1, dim), cache, cache, allowed)
    joint_linear(zeros(1, 1024), zeros(3, 512, 1024), zeros(3, 512), [1, 2, 3])
    for rows, width in ((16, 16384), (1, 9216)):
        joint_linear(zeros(rows, 1024), zeros(2, width, 1024), [None, None], [1, 1], "silu")
    for rows, splits in ((1, 4), (8, 3), (32, 1), (128, 2)):
        joint_linear(zeros(rows, 8192), [zeros(2048, 8192)], [None], [splits])
    joint_linear(zeros(128, 1024), zeros(2, 16384, 1024), [None, None], [1, 1], "silu")
    guess = sampler.call_for(zeros(2, 151936).float(), {"top_k": 50})
    guess.noise, guess.running = zeros(2, 151936).float(), zeros(2).bool()
    guess_op.run(guess)
    guess.logits, guess.noise, guess.key = zeros(1, 151936), None, zeros(2).long()
    guess.sources = zeros(2).int()
    guess_op.run(guess)
    logprobs_of(zeros(2, 151936), zeros(2).long(), 0.7, zeros(2).float())
    chosen = torch.zeros(4, dtype=torch.long)
    expert_linear(zeros(1, 2048), zeros(2, 1536, 2048), None, chosen, activation="silu")
    expert_linear(zeros(4, 768), zeros(2, 2048, 768), None, chosen, factors=zeros(4))
    expert_linear(zeros(1, 2880), zeros(2, 2880, 2880).mT, zeros(2, 2880), chosen)
    choose_experts(zeros(1, 128), 8, True, torch.bfloat16)
    sum_experts(zeros(1, 8, 2048), torch.bfloat16)
    add_updates(zeros(1, 1024), [512, 512], [(zeros(1, 512).float(), 2.0)] * 2, "silu")
    joint_linear(
        zeros(1, 1024), zeros(3, 512, 1024), zeros(3, 512), [1] * 3, downs=[*zeros(2, 16, 1024)]
    )
    add_low_rank(zeros(1, 1024 + 32), [512, 512], [(zeros(512, 16), 2.0)] * 2, "silu")
    add_low_rank(zeros(40, 1024 + 256), [512, 512], [(None, 1.0), (zeros(512, 256), 2.0)])
    cache = zeros(1, 2, 2048, 512)
    for rows in (1, 128):
        ops.decode_attention(zeros(rows, 8, 1, 512), *[cache.expand(rows, -1, -1, -1)] * 2)
    states = States(zeros(2, 512, 4), zeros(2, 2, 128, 128).float(), zeros(2).long())
    for bounds in (None, zeros(2).int()):
        inputs = *zeros(2, 1, 1, 128), *zeros(2, 1, 1, 2, 128), *zeros(2, 1, 1, 2)
        layer = StateLayer(states, Moves(zeros(1).int(), zeros(1).int(), bounds))
        mix(inputs, [zeros(512, 4), zeros(2), zeros(2), zeros(128)], 1e-6, layer)
    options = attending.AttentionOptions(None, 0.1, None, None, False, object)
    for dim, length in ((64, 18432), (128, 4608), (256, 2048)):
        causal = attending.Causal(torch.ones(1, 99, dtype=torch.long), 0, length, length)
        attending.fused_prompt(options, zeros(1, 8, 99, dim), zeros(2, 1, 2, 99, dim), causal)
    for rows, length, dim in ((1, 256, 64), (1, 18432, 128), (128, 2048, 128), (128, 2560, 256)):
        layer = as_layer(zeros(2, 1, 2, length, dim), zeros(rows, length).bool())
        attending.paged_token(options, zeros(rows, 8, 1, dim), layer, length)
    keys, values, is_token = read_pages(layer.pages, layer.rows, 99)
    ragged = layer.rows._replace(bounds=layer.rows.holes), 0, 99
    causal = attending.Causal(is_token, 0, 4608, 4608)
    attending.fused_prompt(options, zeros(1, 8, 99, 256), (keys, values), causal, ragged)
    for rows, weight in ((32, zeros(2048, 2048)), (4096, zeros(2048, 2048)), (32, zeros(64, 64).T)):
        chained_matmul(zeros(rows, weight.shape[1]), weight, zeros(len(weight)), torch.bfloat16)


def test_compiles_for(arch):
    kernels = compile_without_gpu(every_kernel, arch)
    assert len({kernel.name for kernel in kernels}) == 25
    for kernel in kernels:
        if (
            kernel.name == "attend_prompt"
        ):  # an ordinary launch, whose widest heads use every register
            assert kernel.spilled_bytes <= 128
        else:
            assert ("griddepcontrol.wait" in kernel.ptx) == (arch >= 90)
            assert kernel.spilled_bytes <= (0 if arch == 90 else 16), kernel.name
        widths = set(re.findall(r"kWidth = (\d+)", kernel.ttgir))
        assert widths <= {"2"}, f"{kernel.name}: a wider operand layout reorders the dot's sum"
        if kernel.name in ("rms_norm", "rotary"):
            # sm_80 spells a plain bf16 sum or product as an fma.
            assert ("fma.rn.f32" if arch < 90 else "fma.") not in kernel.ptx, (
                "a fused multiply-add skips a rounding"
            )


def widest_heads():
    options = attending.AttentionOptions(None, 1.0, None, None, False, object)
    cache, table = zeros(2, 64, 16, 2, 512), zeros(4, 16).int()
    attending.invariant_attention(
        options, None, zeros(400, 8, 512), *cache, table, zeros(4).int(), None, zeros(5).int()
    )


def test_gemma4s_heads_fit_the_smallest_card():
    assert "prompt_attention" in {kernel.name for kernel in compile_without_gpu(widest_heads, 86)}


def growing_cache():
    keys, values = zeros(2, 1, 2, 1100, 64)
    for length in range(1, 1100):
        allowed = torch.ones(1, length, dtype=torch.bool)
        cache = keys[:, :, :length].contiguous(), values[:, :, :length].contiguous()
        ops.decode_attention(zeros(1, 8, 1, 64), *cache, allowed, scale=1 / length)


def test_growing_cache_compiles_a_few_variants():
    assert len(compile_without_gpu(growing_cache, 90)) <= 6  # three short blocks, three launches


def sliding_step():
    from kernel_testing.inputs.models import small_model

    model = ops.accelerate(small_model("gemma2", "cpu", sliding_window=512))
    model.generate(
        torch.ones(1, 2, dtype=torch.long),
        max_new_tokens=2,
        max_cache_len=1024,
        cache_implementation="static",
    )
    model.generate(torch.ones(1, 2, dtype=torch.long), max_new_tokens=2)
    model = ops.accelerate(small_model("qwen3", "cpu", head_dim=128))
    model.generate(torch.ones(1, 64, dtype=torch.long), max_new_tokens=2)


def test_fused_step_compiles():
    pytest.importorskip("transformers")
    kernels = compile_without_gpu(sliding_step, 90)
    names = {kernel.name for kernel in kernels}
    assert max(k.spilled_bytes for k in kernels if k.name in ("rotate_and_cache", "rms_norm")) == 0
    assert {"rotate_and_cache", "attend_short_rows", "mix_values", "linear"} <= names
