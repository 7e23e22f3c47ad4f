import pytest
import torch

from kernel_testing import assert_close_to_float64, assert_same_bits, assert_serves
from kernel_testing.inputs.dense import normal
from kernel_testing.inputs.paged import assert_attention_close
from paged_decode_attn import flash3, flash_attn_func, flash_attn_with_kvcache


def dense(query, keys, values, left, right):
    """One row by FlashAttention's definition: the last query lines up with the last key."""
    keys, values = (cache.double().repeat_interleave(2, 1) for cache in (keys, values))
    scores = torch.einsum("thd,khd->htk", query.double(), keys) / 32**0.5
    visible, diagonal = torch.ones_like(scores, dtype=torch.bool), len(keys) - len(query)
    visible = visible.triu(diagonal - left) if left >= 0 else visible
    visible = visible.tril(diagonal + right) if right >= 0 else visible
    scores = scores.masked_fill(~visible, -torch.inf)
    return torch.einsum("htk,khd->thd", scores.softmax(-1), values), scores.logsumexp(-1)


@pytest.mark.parametrize("table_name", ["block_table", "page_table", "cache_batch_idx", None])
@pytest.mark.parametrize(
    ("causal", "window"), [(False, (-1, -1)), (True, (-1, -1)), (True, (9, 5)), (False, (0, 1))]
)
def test_append_then_attend(device, table_name, causal, window):
    query, (key, value), rows = (
        normal(device, 2, 3, 4, 32),
        normal(device, 2, 2, 3, 2, 32),
        normal(device, 2, 2, 64, 2, 32),
    )
    lengths, caches, options = [30, 5], rows.clone(), {}
    if table_name == "cache_batch_idx":
        caches, options[table_name] = rows.flip(1), torch.tensor([1, 0], device=device)
    elif table_name:
        caches = rows.view(2, 8, 16, 2, 32).flip(1)
        options[table_name] = torch.arange(7, -1, -1, dtype=torch.int32, device=device).view(2, 4)
    before = torch.tensor(lengths, dtype=torch.int32, device=device)
    out, lse = flash_attn_with_kvcache(
        query, *caches, key, value, cache_seqlens=before, causal=causal, window_size=window,
        return_softmax_lse=True, num_splits=4, **options,
    )  # fmt: skip
    assert before.tolist() == lengths
    for row, length in enumerate(lengths):
        keys, values = (
            torch.cat([old[row, :length], new[row]])
            for old, new in zip(rows, (key, value), strict=True)
        )
        exact, exact_lse = dense(query[row], keys, values, window[0], 0 if causal else window[1])
        assert_attention_close(out[row], exact)
        assert_close_to_float64(lse[row], exact_lse, atol=1e-5)


@pytest.mark.parametrize("attend", [flash_attn_func, flash3.flash_attn_func], ids=["2", "3"])
@pytest.mark.parametrize(("causal", "window"), [(False, (-1, -1)), (True, (9, 5)), (False, (0, 1))])
def test_a_batch_of_one_length(device, attend, causal, window):
    query, heads_first = normal(device, 2, 11, 4, 32), normal(device, 2, 2, 2, 27, 32)
    keys, values = heads_first.transpose(2, 3)
    out, lse, *_ = attend(
        query, keys, values, causal=causal, window_size=window, return_attn_probs=True
    )
    for row in range(2):
        exact = dense(query[row], keys[row], values[row], window[0], 0 if causal else window[1])
        assert_attention_close(out[row], exact[0])
        assert_close_to_float64(lse[row], exact[1], atol=1e-5)


@pytest.mark.slow
def test_a_batch_serves_and_refuses(device):
    query, (keys, values) = normal(device, 2, 3, 4, 32), normal(device, 2, 2, 5, 2, 32)
    assert_serves(lambda: flash_attn_func(query, keys, values), device)
    assert not flash_attn_func(query, keys[:, :0], values[:, :0]).any()
    with pytest.raises(ValueError, match="dropout_p"):
        flash_attn_func(query, keys, values, 0.1)
    with pytest.raises(ValueError, match="the same rows"):
        flash_attn_func(query[:1], keys, values)
    with pytest.raises(ValueError, match="gradient"):
        flash_attn_func(query, keys.clone().requires_grad_(), values)


@pytest.mark.parametrize(("cache_seqlens", "length"), [(None, 20), (7, 7)])
def test_one_length_for_all_rows(device, cache_seqlens, length):
    query, (keys, values) = normal(device, 1, 1, 4, 32), normal(device, 2, 1, 20, 2, 32)
    out = flash_attn_with_kvcache(query, keys, values, cache_seqlens=cache_seqlens)
    assert_attention_close(out[0], dense(query[0], keys[0, :length], values[0, :length], -1, -1)[0])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[(name, torch.ones(1)) for name in ("rotary_cos", "qv", "k_descale")],
        ("cache_leftpad", torch.ones(2, dtype=torch.int32)),
        ("attention_chunk", -8),
        ("score_mod", abs),
        ("alibi_slopes", torch.ones(3)),
        ("cache_seqlens", torch.ones(2, dtype=torch.int32)),
        ("softcap", -1.0),
    ],
)
def test_refusals_name_the_argument_and_write_nothing(device, name, value):
    query, new, caches = (
        normal(device, 1, 1, 4, 32),
        normal(device, 2, 1, 1, 2, 32),
        normal(device, 2, 1, 20, 2, 32),
    )
    before, given = caches.clone(), value.to(device) if isinstance(value, torch.Tensor) else value
    with pytest.raises(ValueError, match=name):
        flash_attn_with_kvcache(query, *caches, *new, **{"cache_seqlens": 3, name: given})
    assert_same_bits(caches, before)
