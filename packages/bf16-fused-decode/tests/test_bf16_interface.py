"""The rules that every op follows: serving, empty inputs and refusals."""

import pytest
import torch

import bf16_fused_decode as ops
from kernel_testing import assert_same_bits, assert_serves, stand_in_card
from kernel_testing.inputs.dense import normal


def arguments(name, device, rows=2, length=24):
    norm = {"states": normal(device, rows, 64), "weight": normal(device, 64), "eps": 1e-6}
    heads = {"query": normal(device, rows, 4, 1, 32)}
    return {
        "rmsnorm": norm,
        "add_rmsnorm": {**norm, "residual": normal(device, rows, 64)},
        "rotary_pair": {
            **heads,
            "key": normal(device, rows, 2, 1, 32),
            "position": torch.arange(rows, device=device),
            "cos": normal(device, 9, 32),
            "sin": normal(device, 9, 32),
        },
        "decode_attention": {
            **heads,
            "keys": normal(device, rows, 2, length, 32),
            "values": normal(device, rows, 2, length, 32),
        },
        "gated_activation": {"gate": normal(device, rows, 64), "up": normal(device, rows, 64)},
        "linear": {
            "states": normal(device, rows, 64),
            "weight": normal(device, 48, 64),
            "splits": 1,
        },
    }[name]


NAMES = ["rmsnorm", "add_rmsnorm", "rotary_pair", "decode_attention", "gated_activation", "linear"]


def first(result):
    return result if isinstance(result, torch.Tensor) else result[0]


@pytest.mark.parametrize(
    ("name", "length"), [*((name, 24) for name in NAMES), ("decode_attention", 600)]
)
def test_serves(device, name, length):
    op, given = getattr(ops, name), arguments(name, device, length=length)
    assert_serves(lambda: op(**given), device)


@pytest.mark.host
@pytest.mark.parametrize("name", NAMES)
def test_cpu_tensors_run_the_reference(name):
    given = arguments(name, "cpu")
    with stand_in_card(None):
        assert_same_bits(
            first(getattr(ops, name)(**given)), first(getattr(ops.reference, name)(**given))
        )


@pytest.mark.parametrize("name", NAMES)
def test_empty_batch(device, name):
    assert len(first(getattr(ops, name)(**arguments(name, device, rows=0)))) == 0


def test_attention_over_no_keys_gives_zeros(device):
    assert not ops.decode_attention(**arguments("decode_attention", device, length=0)).any()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "spoil",
    [
        lambda tensor: tensor.double(),
        lambda tensor: tensor.tolist(),
        lambda tensor: (
            tensor.repeat_interleave(2, -1)[..., ::2]
            if tensor.is_floating_point()
            else tensor[None, None]
        ),
        lambda tensor: tensor.requires_grad_() if tensor.is_floating_point() else None,
    ],
    ids=["dtype", "type", "stride", "gradient"],
)
def test_each_bad_tensor_is_named(device, name, spoil):
    for argument, value in arguments(name, device).items():
        if isinstance(value, torch.Tensor):
            with pytest.raises((ValueError, TypeError), match=f"^{argument} .*expected"):
                getattr(ops, name)(**{**arguments(name, device), argument: spoil(value)})


@pytest.mark.parametrize(
    ("name", "argument", "value", "message"),
    [
        ("rmsnorm", "style", "t5", "style is 't5'"),
        ("rmsnorm", "eps", None, "eps is a NoneType"),
        ("rmsnorm", "weight", (63,), r"weight has shape \[63\]; expected \[64\]"),
        ("add_rmsnorm", "residual", (1, 64), "residual has shape"),
        ("rotary_pair", "sin", (9, 16), "sin has shape"),
        ("rotary_pair", "key", (2, 2, 3, 32), "key has shape"),
        ("decode_attention", "query", (2, 4, 2, 32), r"expected \[B, Hq, 1, D\]"),
        ("decode_attention", "query", (2, 3, 1, 32), "query has 3 heads"),
        ("decode_attention", "values", (2, 2, 24, 520), "head size of 520"),
        ("decode_attention", "allowed", (2, 23), "allowed has shape"),
        ("decode_attention", "sink", (2,), "sink has shape"),
        ("decode_attention", "softcap", 0, "softcap is 0"),
        ("gated_activation", "activation", "relu", "activation is 'relu'"),
        ("linear", "states", (129, 64), "129 rows; expected at most 128"),
        ("linear", "splits", 0, "splits is 0"),
    ],
)
def test_limits_are_refused_by_name(device, name, argument, value, message):
    given = torch.zeros(value, device=device).bfloat16() if isinstance(value, tuple) else value
    with pytest.raises((ValueError, TypeError), match=message):
        getattr(ops, name)(**{**arguments(name, device), argument: given})
