"""The rules that every op follows: serving, allocation, the CPU path and refusals."""

import pytest
import torch

import mla_fp8_pack as ops
from kernel_testing import assert_same_bits, assert_serves, poisoned, stand_in_card
from kernel_testing.inputs.mla import MODELS, make_latents, make_pack_inputs, make_paging

DIMS = MODELS["DeepSeek V3"]._replace(heads=2)
E4M3 = torch.float8_e4m3fn
OUTPUTS = {
    "mla_kv_pack_quantize_fp8": ["k_out", "v_out"],
    "pack_query": ["out"],
    "project_pack_fp8": ["k_out", "v_out"],
    "write_latent_cache": ["cache"],
    "gather_latent_cache": ["out"],
}


def arguments(name, device):
    k_nope, k_pe, v = make_pack_inputs(5, DIMS, device)
    latent, paging = make_latents(5, DIMS, device)[0].round(), make_paging([2, 3], 4, device)
    packed = {
        "k_out": poisoned((5, 2, 192), E4M3, device),
        "v_out": poisoned((5, 2, 128), E4M3, device),
    }
    cache = torch.randint(100, (paging.pages, 4, 576), dtype=torch.uint8, device=device)
    return {
        "mla_kv_pack_quantize_fp8": {"k_nope": k_nope, "k_pe": k_pe, "v": v, **packed},
        "pack_query": {"q_nope": k_nope, "q_pe": v[..., :64], "out": packed["k_out"]},
        "project_pack_fp8": {
            "latent": latent,
            "kv_b_weight": torch.randn(512, 512, device=device).round().bfloat16(),
            "k_pe": k_pe,
            "num_heads": 2,
            "nope_dim": 128,
            **packed,
        },
        "write_latent_cache": {
            "latent": latent,
            "k_pe": k_pe,
            "cache": cache.fill_(0xFF),
            "slots": paging.slots,
        },
        "gather_latent_cache": {
            "cache": torch.randint_like(cache, 100),
            "block_table": paging.block_table,
            "cu_seqlens": paging.cu_seqlens,
            "total_tokens": 5,
            "out": poisoned((5, 576), torch.bfloat16, device),
        },
    }[name]


@pytest.mark.parametrize("name", OUTPUTS)
def test_serves(device, name):
    op, given = getattr(ops, name), arguments(name, device)

    def call():
        fresh = {output: given[output].clone() for output in OUTPUTS[name]}
        op(**{**given, **fresh})
        return tuple(fresh.values())

    assert_serves(call, device)


@pytest.mark.gpu
@pytest.mark.parametrize("name", OUTPUTS)
def test_nothing_is_allocated_when_outputs_are_given(device, name):
    given = arguments(name, device)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    getattr(ops, name)(**given)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


@pytest.mark.parametrize("name", OUTPUTS)
def test_cpu_tensors_give_the_kernels_bytes(device, name):
    given = arguments(name, device)
    on_cpu = {
        key: x.to("cpu", copy=True) if isinstance(x, torch.Tensor) else x
        for key, x in given.items()
    }
    getattr(ops, name)(**given)
    with stand_in_card(None):
        getattr(ops, name)(**on_cpu)
    for output in OUTPUTS[name]:
        assert_same_bits(given[output].cpu(), on_cpu[output])


@pytest.mark.parametrize("name", OUTPUTS)
@pytest.mark.parametrize(
    "spoil",
    [
        lambda tensor: tensor.double(),
        lambda tensor: "a tensor",
        lambda tensor: tensor.new_zeros(*tensor.shape, 2)[..., 0],
        lambda tensor: tensor[None, None],
    ],
    ids=["dtype", "type", "stride", "axes"],
)
def test_each_bad_tensor_is_named_and_nothing_is_written(device, name, spoil):
    given = arguments(name, device)
    for argument, value in given.items():
        if isinstance(value, torch.Tensor):
            with pytest.raises((ValueError, TypeError), match=f"^{argument} .*expected"):
                getattr(ops, name)(**{**given, argument: spoil(value)})
    assert all((given[output].view(torch.uint8) == 0xFF).all() for output in OUTPUTS[name])


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (
            "mla_kv_pack_quantize_fp8",
            lambda g: {"fp8_dtype": torch.int8},
            "fp8_dtype is torch.int8",
        ),
        ("mla_kv_pack_quantize_fp8", lambda g: {"fp8_dtype": torch.float8_e5m2}, "k_out has dtype"),
        (
            "mla_kv_pack_quantize_fp8",
            lambda g: {"v_out": g["k_out"][..., :128]},
            "v_out overlaps k_out",
        ),
        ("mla_kv_pack_quantize_fp8", lambda g: {"k_pe": g["v"][..., :64]}, "k_pe has shape"),
        ("mla_kv_pack_quantize_fp8", lambda g: {"k_scale_inv": float("inf")}, "k_scale_inv is inf"),
        (
            "pack_query",
            lambda g: {"scale_inv": g["q_pe"].new_ones(3).float()},
            r"scale_inv has shape \[3\]",
        ),
        ("project_pack_fp8", lambda g: {"num_heads": 3}, "kv_b_weight has 512 rows"),
        ("write_latent_cache", lambda g: {"layout": "packed"}, "layout is 'packed'"),
        ("write_latent_cache", lambda g: {"layout": "tiled"}, "cache has shape .*656"),
        ("write_latent_cache", lambda g: {"scale": 0.0}, "scale is 0.0"),
        ("write_latent_cache", lambda g: {"slots": g["slots"].repeat(2)}, "slots has 10 entries"),
        (
            "write_latent_cache",
            lambda g: {"layout": "tiled", "scale": 2.0, "cache": g["cache"].new_zeros(1, 4, 656)},
            "scale was given",
        ),
        (
            "write_latent_cache",
            lambda g: {"layout": "tiled", "cache": g["cache"].new_zeros(1, 4, 657)[..., 1:]},
            "aligned rows",
        ),
        ("gather_latent_cache", lambda g: {"total_tokens": 4}, r"out has shape \[5, 576\]"),
    ],
)
def test_limits_are_refused_by_name(device, name, change, message):
    given = arguments(name, device)
    with pytest.raises((ValueError, TypeError), match=message):
        getattr(ops, name)(**{**given, **change(given)})
