"""`tree_mask`, `shared_prefix`, `max_query_len`, `table_rows` and `lse_out`."""

import pytest
import torch

from kernel_testing import assert_same_bits, assert_serves, poisoned
from kernel_testing.inputs.paged import (
    assert_attention_close,
    make_paged_inputs,
    random_tree,
    share_prefixes,
)
from paged_decode_attn import paged_decode_attention, reference

SMALL = {"heads": 4, "kv_heads": 2, "head_dim": 32}


@pytest.mark.parametrize("tokens", [5, 40, 64])
def test_each_token_of_a_tree_is_a_plain_row_of_its_ancestors(device, tokens):
    """This owes nothing to the reference's own reading of the mask."""
    inputs = make_paged_inputs([300], device, tokens=tokens, page_size=1, **SMALL)
    query, keys, values, table, _ = inputs.tensors
    mask, options = (
        random_tree(tokens, device),
        {"window": 20, "alibi_slopes": torch.rand(4, device=device)},
    )
    out = paged_decode_attention(*inputs.tensors, tree_mask=mask, **options)
    for token, branch in enumerate(mask):
        path = torch.cat([table[0, :-tokens], table[0, -tokens:][branch]])[None]
        length = torch.tensor([path.shape[1]], device=device)
        exact = reference.paged_decode_attention(
            query[:, token].double(), keys, values, path, length, **options
        )
        assert_attention_close(out[:, token], exact)


@pytest.mark.parametrize("tokens", [1, 7, 33])
def test_any_mask_for_each_row(device, check, tokens):
    mask = (torch.rand(tokens, 3, tokens, device=device) < 0.5).transpose(0, 1)
    check(make_paged_inputs([600, tokens, 2], device, tokens=tokens, **SMALL), tree_mask=mask)


def test_ragged_trees_ignore_their_unused_columns_and_too_wide_rows_give_nan(device, check):
    inputs = make_paged_inputs([600, 90, 70, 40], device, tokens=[3, 40, 41, 1], **SMALL)
    options = {"tree_mask": torch.rand(85, 40, device=device) < 0.6, "window": 100}
    out, _ = check(inputs, **options)
    assert out.isnan().all(-1).all(-1).tolist() == [43 <= token < 84 for token in range(85)]
    with pytest.raises(ValueError, match="row 2 41 tokens; expected at most tree_mask's 40"):
        check(inputs, **options, validate=True)


@pytest.mark.parametrize("tokens", [None, 3, [1, 20, 0, 2, 1, 1, 40, 1]], ids=str)
@pytest.mark.parametrize("flat_table", [False, True])
def test_shared_prefixes_of_any_length(device, check, tokens, flat_table):
    lengths = [50, 700, 620, 0, 601, 90, 300, 80]
    inputs = make_paged_inputs(lengths, device, tokens=tokens, flat_table=flat_table, **SMALL)
    share_prefixes(inputs, [1, 5, 5, 7, 8], [583, 9, 40, 0])
    check(inputs, sinks=torch.randn(4, device=device), v_scale=0.5, validate=True)


def test_shared_keys_are_read_through_one_row_alone(device):
    inputs = make_paged_inputs([400] * 70, device, **SMALL)
    share_prefixes(inputs, [0, 70], [384])
    exact = reference.paged_decode_attention(inputs.query.double(), *inputs.tensors[1:])
    inputs.block_table[1:, :24] = -1
    assert_attention_close(paged_decode_attention(*inputs.tensors, **inputs.options), exact)


@pytest.mark.parametrize(
    ("bounds", "lengths"), [([-5, 9], [20]), ([0, 3], [-4]), ([0, 3], [2**31 - 1])]
)
def test_wild_groups_are_not_followed(device, check, bounds, lengths):
    inputs = make_paged_inputs([40, 50, 60], device, **SMALL)
    share_prefixes(inputs, [0, 3], [32])
    inputs.options["shared_prefix"] = tuple(
        torch.tensor(x, device=device) for x in (bounds, lengths)
    )
    check(inputs)


def test_validate_finds_a_broken_promise(device, check):
    inputs = make_paged_inputs([40, 50], device, **SMALL)
    groups = torch.tensor([0, 2], device=device), torch.tensor([17], device=device)
    with pytest.raises(ValueError, match="other pages in row 1 than in row 0"):
        check(inputs, shared_prefix=groups, validate=True)


def test_tree_over_a_shared_prefix_serves(device):
    inputs = make_paged_inputs([300, 280], device, tokens=4, **SMALL)
    share_prefixes(inputs, [0, 2], [260])
    options, tensors = {**inputs.options, "tree_mask": random_tree(4, device)}, inputs.tensors
    assert_serves(lambda: paged_decode_attention(*tensors, **options, return_lse=True), device)


@pytest.mark.parametrize("most", [1, 3, 16, 17])
def test_max_query_len_that_is_kept_or_broken(device, check, most):
    tokens = [most, 0, 1, *[1] * 40, most + 1, 50]
    inputs = make_paged_inputs([500, 9, *[3] * 41, 70, 0], device, tokens=tokens, **SMALL)
    inputs.query = torch.nn.functional.pad(inputs.query, (0, 0, 0, 0, 0, 30))
    expected, expected_lse = check(inputs)
    out, lse = paged_decode_attention(
        *inputs.tensors, **inputs.options, max_query_len=most, return_lse=True
    )
    broken = slice(most + 41, 2 * most + 42)
    if lse[broken].isnan().any():
        expected[broken], expected_lse[broken] = torch.nan, torch.nan
    torch.testing.assert_close(
        (out, lse), (expected, expected_lse), equal_nan=True, atol=0.02, rtol=0
    )
    with pytest.raises(
        ValueError, match=f"row 43 {most + 1} tokens; expected at most max_query_len"
    ):
        check(inputs, max_query_len=most, validate=True)


def test_max_query_len_keeps_a_batch_invariant_rows_bits(device, check):
    inputs = make_paged_inputs([1300, 40], device, tokens=[1, 1], **SMALL)
    results = [check(inputs, batch_invariant=True, max_query_len=n)[0] for n in (None, 1, 100)]
    assert_same_bits(torch.stack(results), results[0].expand(3, -1, -1, -1))


@pytest.mark.parametrize("flat_table", [False, True])
def test_table_rows(device, check, flat_table):
    inputs = make_paged_inputs([300, 20, 70], device, flat_table=flat_table, **SMALL)
    expected = paged_decode_attention(*inputs.tensors, **inputs.options, batch_invariant=True)
    rows = torch.tensor([2, 0, 2, 3, -1], device=device)
    inputs.query, inputs.seq_lens = inputs.query[rows % 3], inputs.seq_lens[rows % 3]
    out, _ = check(inputs, table_rows=rows, batch_invariant=True)
    assert_same_bits(out[:3], expected[rows[:3]])
    assert out[3:].isnan().all()
    with pytest.raises(ValueError, match="table_rows is 3 in row 3"):
        check(inputs, table_rows=rows, validate=True)


def test_lse_out(device):
    inputs, lse = (
        make_paged_inputs([300, 20], device, **SMALL),
        poisoned((2, 4), torch.float32, device),
    )
    out, expected = paged_decode_attention(*inputs.tensors, return_lse=True)
    assert_same_bits(paged_decode_attention(*inputs.tensors, lse_out=lse), out)
    assert_same_bits(lse, expected)
    assert paged_decode_attention(*inputs.tensors, lse_out=lse, return_lse=True)[1] is lse


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (lambda new: {"tree_mask": new(3, 3)}, TypeError, "tree_mask has dtype"),
        (
            lambda new: {"tree_mask": new(2, 2).bool()},
            ValueError,
            r"expected \[3, 3\] or \[2, 3, 3\]",
        ),
        (lambda new: {"tree_mask": new(3, 3).bool(), "lookahead": 1}, ValueError, "lookahead is 1"),
        (lambda new: {"shared_prefix": new(2)}, TypeError, "shared_prefix is a Tensor"),
        (lambda new: {"shared_prefix": (new(2).int(), None)}, TypeError, "prefix_lens is a None"),
        (
            lambda new: {"shared_prefix": (new(2).int(), new(2).int())},
            ValueError,
            "group_bounds has shape",
        ),
        (lambda new: {"max_query_len": 2}, ValueError, "max_query_len is 2; expected at least"),
        (lambda new: {"max_query_len": new(1)}, TypeError, "max_query_len is a Tensor"),
        (lambda new: {"table_rows": new(3).int()}, ValueError, "table_rows has shape"),
        (lambda new: {"lse_out": new(2, 3, 4).half()}, TypeError, "lse_out has dtype"),
        (lambda new: {"lse_out": new(2, 6, 4)[:, :3]}, ValueError, "lse_out has strides"),
    ],
)
def test_bad_options_are_named(device, options, error, message):
    inputs = make_paged_inputs([20, 5], device, tokens=3, **SMALL)
    out = poisoned(inputs.query.shape, torch.bfloat16, device)
    with pytest.raises(error, match=message):
        paged_decode_attention(
            *inputs.tensors, out=out, **options(lambda *shape: torch.zeros(shape, device=device))
        )
    assert out.isnan().all()
