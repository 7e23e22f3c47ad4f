import dataclasses

import pytest
import torch

from kernel_testing import assert_same_bits, poisoned
from kernel_testing.inputs.paged import make_paged_inputs
from paged_decode_attn import paged_decode_attention

SMALL = {"heads": 4, "kv_heads": 2, "head_dim": 32}


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("query", lambda q: q.tolist(), TypeError, "query is a list"),
        ("query", lambda q: q[0], ValueError, "query has shape .* 3 or 4 axes"),
        ("query", lambda q: q.float(), TypeError, "query has dtype torch.float32"),
        ("query", lambda q: q[:, :3], ValueError, "query has 3 heads"),
        ("query", lambda q: q[..., :16], ValueError, r"expected \[B, Hq, 32\]"),
        ("query", lambda q: q.repeat(1, 1, 2)[..., ::2], ValueError, "last stride of 2"),
        ("query", lambda q: q.requires_grad_(), ValueError, "query requires a gradient"),
        ("key_cache", lambda k: k.half(), TypeError, "key_cache has dtype torch.float16"),
        ("key_cache", lambda k: k[..., :12], ValueError, "key_cache has a head size of 12"),
        ("key_cache", lambda k: k.to("meta"), ValueError, "key_cache is on meta"),
        ("value_cache", lambda v: v[1:], ValueError, "value_cache has shape"),
        ("block_table", lambda t: None, TypeError, "block_table is None"),
        ("block_table", lambda t: t.float(), TypeError, "block_table has dtype"),
        ("block_table", lambda t: t[0], ValueError, r"expected \[2, width\]"),
        ("seq_lens", lambda n: n[:1], ValueError, r"seq_lens has shape \[1\]; expected \[2\]"),
        ("out", lambda o: o.half(), TypeError, "out has dtype"),
        ("out", lambda o: o[:1].expand_as(o), ValueError, "out has strides"),
        ("window", lambda _: 0, ValueError, "window is 0; expected 1 or more"),
        ("window", lambda _: (4, 0), TypeError, "window is a tuple"),
        ("softcap", lambda _: 0.0, ValueError, "softcap is 0.0"),
        ("scale", lambda _: float("nan"), ValueError, "scale is nan"),
        ("k_scale", lambda _: "1", TypeError, "k_scale is a str"),
    ],
)
def test_bad_arguments_are_named(device, name, spoil, error, message):
    arguments = dataclasses.asdict(make_paged_inputs([20, 5], device, **SMALL))
    del arguments["options"]
    out = arguments["out"] = poisoned((2, 4, 32), torch.bfloat16, device)
    arguments[name] = spoil(arguments.get(name))
    with pytest.raises(error, match=message):
        paged_decode_attention(**arguments)
    assert out.isnan().all()


@pytest.mark.parametrize("name", ["sinks", "alibi_slopes", "k_scale", "v_scale"])
def test_tensors_by_head_must_fit_the_heads(device, name):
    inputs = make_paged_inputs([20], device, **SMALL)
    with pytest.raises(ValueError, match=rf"{name} has shape \[3\]"):
        paged_decode_attention(*inputs.tensors, **{name: torch.ones(3, device=device)})


def test_overlap_is_checked_at_every_call(device):
    inputs = make_paged_inputs([20], device, **SMALL)
    paged_decode_attention(*inputs.tensors, out=torch.empty_like(inputs.query))
    with pytest.raises(ValueError, match="out overlaps query"):
        paged_decode_attention(*inputs.tensors, out=inputs.query)


def test_empty_inputs(device):
    inputs = make_paged_inputs([], device, **SMALL)
    out, lse = paged_decode_attention(*inputs.tensors, return_lse=True)
    assert (out.shape, lse.shape) == ((0, 4, 32), (0, 4))
    query, keys, values, table, lengths = make_paged_inputs([0, 3], device, **SMALL).tensors
    out = paged_decode_attention(query, keys[:0], values[:0], table, lengths)
    assert not out[0].any()
    assert out[1].isnan().all()


@pytest.mark.parametrize("flat_table", [False, True])
@pytest.mark.parametrize(
    ("fault", "value"),
    [
        ("block_table", -1),
        ("block_table", 10**6),
        ("block_table", 2**32),
        ("seq_lens", 900),
        ("seq_lens", 2**40),
    ],
)
def test_bad_indices_give_nan_in_their_row_alone(device, check, fault, value, flat_table):
    inputs = make_paged_inputs(
        [70, 600, 30], device, index_dtype=torch.int64, flat_table=flat_table, **SMALL
    )
    getattr(inputs, fault)[1 if fault == "seq_lens" else 35 if flat_table else (1, 30)] = value
    out, _ = check(inputs)
    assert out.isnan().all(-1).all(-1).tolist() == [False, True, False]
    with pytest.raises(ValueError, match=f"{fault} .*{value} in row 1"):
        paged_decode_attention(*inputs.tensors, **inputs.options, validate=True)


@pytest.mark.parametrize("name", ["cu_seqlens_q", "page_indptr"])
@pytest.mark.parametrize(("place", "value"), [(0, -7), (-1, 2**31 - 1)])
def test_bad_bounds_give_nan_in_their_row_alone(device, check, name, place, value):
    inputs = make_paged_inputs([70, 40, 30], device, tokens=[1, 1, 1], flat_table=True, **SMALL)
    inputs.options[name][place] = value
    out, _ = check(inputs)
    assert out[place].isnan().all()
    assert out.isnan().sum() == out[place].numel()
    with pytest.raises(ValueError, match=f"{name} gives row {place % 3}"):
        paged_decode_attention(*inputs.tensors, **inputs.options, validate=True)


@pytest.mark.parametrize("cache", ["key_cache", "value_cache"])
def test_nan_in_a_live_key_reaches_its_heads_alone(device, cache):
    inputs = make_paged_inputs([600, 30], device, **SMALL)
    expected = paged_decode_attention(*inputs.tensors)
    getattr(inputs, cache)[inputs.block_table[0, 20], 3, 1] = torch.nan
    expected[0, 2:] = torch.nan
    assert_same_bits(paged_decode_attention(*inputs.tensors), expected, any_nan=True)
