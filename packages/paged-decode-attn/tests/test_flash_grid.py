"""Random points of the grids of FlashAttention's options, against its definition in float64."""

import itertools
import random

import pytest
import torch

import paged_decode_attn as flash2
from kernel_testing import assert_same_bits, stand_in_card
from kernel_testing.inputs.paged import assert_attention_close
from paged_decode_attn import flash3

E4M3 = torch.float8_e4m3fn
ROWS, CAPACITY = 3, 48


def pick(*choices):
    return random.choice(choices)


def normal(device, dtype, *shape):
    return torch.randn(shape, device=device).to(dtype)


def integers(device, values):
    return torch.tensor(list(values), dtype=torch.int32, device=device)


def bounds_of(device, counts):
    return integers(device, [0, *itertools.accumulate(counts)])


def joined(rows):
    return torch.cat([row.float() for row in rows]).to(rows[0].dtype)


def defined(row, query, keys, values, options):
    """One row's output and LSE. The last query lines up with the last key."""
    query, keys, values = (x.double() for x in (query, keys, values))
    group = query.shape[1] // keys.shape[1]
    if "k_descale" in options:
        keys = keys * (options["q_descale"] * options["k_descale"])[row, :, None]
        values = values * options["v_descale"][row, :, None]
    keys, values = (x.repeat_interleave(group, 1) for x in (keys, values))
    scores = torch.einsum("thd,khd->htk", query, keys) / query.shape[-1] ** 0.5
    if options["softcap"]:
        scores = options["softcap"] * torch.tanh(scores / options["softcap"])
    columns = torch.arange(len(keys), device=keys.device)
    places = torch.arange(len(keys) - len(query), len(keys), device=keys.device)[:, None]
    if "alibi_slopes" in options:
        scores -= options["alibi_slopes"][row, :, None, None] * (places - columns).abs()
    left, right = (int(side) if side >= 0 else 10**6 for side in options["window_size"])
    seen = (columns >= places - left) & (columns <= places + (0 if options["causal"] else right))
    if chunk := options.get("attention_chunk"):
        seen &= columns // chunk == places // chunk
    scores = scores.masked_fill(~seen, -torch.inf)
    return torch.einsum("htk,khd->thd", scores.softmax(-1).nan_to_num(), values), scores.logsumexp(
        -1
    )


def rotated(heads, positions, options):
    if "rotary_cos" not in options:
        return heads
    turns = torch.complex(
        *(options[f"rotary_{f}"][positions, None].float() for f in ("cos", "sin"))
    )
    channels, result = torch.arange(2 * turns.shape[-1], device=heads.device), heads.float().clone()
    real, imaginary = (
        channels.view(-1, 2).T if options["rotary_interleaved"] else channels.view(2, -1)
    )
    x, y = result[..., real], result[..., imaginary]
    result[..., real] = x * turns.real - y * turns.imag
    result[..., imaginary] = y * turns.real + x * turns.imag
    return result.to(heads.dtype)


def common_options(device, version, kv_heads):
    dtype = pick(torch.bfloat16, torch.float16, *[E4M3] * (version is flash3))
    options = {
        "causal": pick(False, True),
        "window_size": pick((-1, -1), torch.randint(20, (2,), device="cpu")),
        "softcap": pick(0.0, 0.0, 5.0),
    }
    if version is flash3:
        options["attention_chunk"] = pick(0, 0, 7)
    elif pick(False, True):
        options["alibi_slopes"] = torch.rand(ROWS, 4, device=device) / 4
    for name in "qkv" if dtype == E4M3 else "":
        scales = torch.rand(pick(1, ROWS), kv_heads, device=device) / 2 + 0.5
        options[f"{name}_descale"] = scales.expand(ROWS, -1)
    return dtype, options


def assert_row(out, lse, expected, options):
    # Scales that differ between rows cost the query and the result a rounding each.
    rounded = "k_descale" in options
    if rounded:
        torch.testing.assert_close(out.double(), expected[0], atol=0.02, rtol=0.01)
    else:
        assert_attention_close(out, expected[0])
    torch.testing.assert_close(lse.double(), expected[1], atol=0.01 if rounded else 1e-4, rtol=0)


def kvcache_case(device, version):
    kv_heads, third = pick(4, 2, 1), version is flash3
    dtype, options = common_options(device, version, kv_heads)
    dim, value_dim = pick((32, 32), (27, 27), *[(32, 256)] * (third and dtype != E4M3))
    ragged, appends, most = third and pick(False, True), pick(False, True, True), pick(1, 3, 20)
    tokens = [random.randint(0, most) if ragged else most for _ in range(ROWS)]
    added = [random.randint(0, most) for _ in range(ROWS)] if ragged else [pick(1, most)] * ROWS
    added = added if appends else [0] * ROWS
    lengths = [random.randint(0, CAPACITY - most) for _ in range(ROWS)]
    pads = [random.randint(0, length) for length in lengths] if pick(False, True) else None
    sources = random.sample(range(2 * ROWS), ROWS) if pick(False, True) else None
    height, page = 2 * ROWS if sources else ROWS, pick(CAPACITY, 1, 16)

    pool = normal(device, dtype, height * CAPACITY // page, page, kv_heads, value_dim + dim)
    caches = [
        part.clone() if pick(False, True) else part for part in pool.split([value_dim, dim], -1)
    ]
    table = torch.arange(len(pool), device=device).view(height, -1)
    if page != CAPACITY:
        table = torch.randperm(len(pool), device=device).int().view(height, -1)
        options["page_table" if third else "block_table"] = table
    latent = value_dim * (value_dim != dim)
    queries = [normal(device, dtype, count, 4, latent + dim) for count in tokens]
    new = [normal(device, dtype, count, kv_heads, value_dim + dim) for count in added]
    query, both = (
        joined(rows) if ragged else joined([row[None] for row in rows]) for rows in (queries, new)
    )
    if latent:
        options["qv"] = query[..., :latent]
    if ragged:
        options.update(cu_seqlens_q=bounds_of(device, tokens), max_seqlen_q=most, ver=3)
        options["cu_seqlens_k_new"] = bounds_of(device, added if appends else lengths)
    if appends:
        options.update(v=both[..., :value_dim], k=both[..., value_dim:])
    if appends and pick(False, True):
        angles = torch.rand(CAPACITY, 8, device=device) * 7
        options.update(rotary_cos=angles.cos().to(dtype), rotary_sin=angles.sin().to(dtype))
        options["rotary_interleaved"] = pick(False, True)
    expected = pool.float().clone()
    out, lse = version.flash_attn_with_kvcache(
        query[..., latent:], caches[1], caches[0], cache_seqlens=integers(device, lengths),
        cache_batch_idx=sources and integers(device, sources),
        cache_leftpad=pads and integers(device, pads), return_softmax_lse=True, **options,
    )  # fmt: skip

    assert (lse.is_contiguous(), out.is_contiguous()) == (True, True)
    outs, lses = (out.split(tokens), lse.split(tokens, 1)) if ragged else (out, lse)
    moves = options["causal"] or options["window_size"][0] >= 0 or options.get("attention_chunk")
    for row, length in enumerate(lengths):
        places = torch.arange(CAPACITY, device=device)
        slots = table[sources[row] if sources else row][places // page] * page + places % page
        new[row][..., value_dim:] = rotated(
            new[row][..., value_dim:], places[length:][: added[row]], options
        )
        expected.flatten(0, 1)[slots[length:][: added[row]]] = new[row].float()
        keys = expected.flatten(0, 1)[slots[pads[row] if pads else 0 : length + added[row]]]
        query, positions = queries[row].clone(), length + places[: tokens[row]] * bool(moves)
        query[..., latent:] = rotated(query[..., latent:], positions, options)
        exact = defined(row, query, keys[..., value_dim - latent :], keys[..., :value_dim], options)
        assert_row(outs[row], lses[row], exact, options)
    assert_same_bits(torch.cat([cache.float() for cache in caches], -1), expected)


def varlen_case(device, version):
    kv_heads, dim = pick(4, 1), pick(32, 27)
    dtype, options = common_options(device, version, kv_heads)
    tokens, lengths = ([random.randint(0, 40) for _ in range(ROWS)] for _ in range(2))
    query, used, seen = normal(device, dtype, sum(tokens), 4, dim), tokens, lengths
    pools = normal(device, dtype, 2, ROWS, CAPACITY, kv_heads, dim)
    caches = [joined([pool[row, :n] for row, n in enumerate(lengths)]) for pool in pools]
    if pick(False, True):
        table = torch.arange(3 * ROWS, device=device).int().view(ROWS, 3)
        options["page_table" if version is flash3 else "block_table"] = table
        caches = pools.view(2, -1, 16, kv_heads, dim)
    if version is flash3 and pick(False, True):
        used, seen = ([random.randint(0, n) for n in counts] for counts in (tokens, lengths))
        options.update(seqused_q=integers(device, used), seqused_k=integers(device, seen))
    out, lse, *_ = version.flash_attn_varlen_func(
        query, *caches, bounds_of(device, tokens), bounds_of(device, lengths), max(tokens),
        max(lengths), return_attn_probs=True, **options,
    )  # fmt: skip
    rows = zip(query.split(tokens), out.split(tokens), lse.split(tokens, 1), strict=True)
    for row, (own, result, own_lse) in enumerate(rows):
        exact = defined(row, own[: used[row]], *pools[:, row, : seen[row]], options)
        assert_row(result[: used[row]], own_lse[:, : used[row]], exact, options)
        assert not result[used[row] :].any()


@pytest.mark.parametrize("case", [kvcache_case, varlen_case])
@pytest.mark.parametrize("version", [flash2, flash3], ids=["2", "3"])
class TestGrid:
    def test_on_the_kernels(self, device, case, version):
        for _ in range(4):
            case(device, version)

    @pytest.mark.host
    def test_widely_on_the_reference(self, case, version):
        """The adapters' own arithmetic needs no kernel, so many more points are quick."""
        with stand_in_card(None):
            for _ in range(150):
                case("cpu", version)


def append_case(device, new_dtype, cache_dtype):
    """Appended tokens keep their real values, whichever side is FP8."""
    tokens = [random.randint(1, 3) for _ in range(ROWS)] if pick(False, True) else None
    counts = tokens or [2] * ROWS
    dtype = cache_dtype if new_dtype == E4M3 else new_dtype
    # Powers of two, so that only the cache's own rounding remains.
    scales = 2.0 ** torch.randint(-7, 3, (2, pick(1, ROWS), 2), device=device)
    scales = scales.expand(2, ROWS, 2)
    factors = scales.repeat_interleave(integers(device, counts), 1)[..., None]
    stored = normal(device, E4M3, 2, sum(counts), 2, 32)
    real = stored.float() * factors
    new, query = (
        stored if new_dtype == E4M3 else real.to(dtype),
        normal(device, dtype, sum(counts), 4, 32),
    )
    caches = torch.zeros(2, ROWS, 8, 2, 32, device=device).to(cache_dtype)
    bounds = tokens and bounds_of(device, tokens)
    out = flash3.flash_attn_with_kvcache(
        query if tokens else query.unflatten(0, (ROWS, 2)), *caches,
        *(new if tokens else new.unflatten(1, (ROWS, 2))), cache_seqlens=0, cu_seqlens_q=bounds,
        cu_seqlens_k_new=bounds, k_descale=scales[0], v_descale=scales[1], causal=True,
    )  # fmt: skip
    options = {"softcap": 0, "window_size": (-1, -1), "causal": True}
    kept = real if cache_dtype != E4M3 else stored.float()
    rows = zip(*(x.split(counts, -3) for x in (out.flatten(0, -3), query, real, kept)), strict=True)
    for row, (result, own, own_real, own_kept) in enumerate(rows):
        assert torch.equal(caches[:, row, : counts[row]].float(), own_kept)
        exact = defined(row, own, *own_real, options)[0]
        assert ((result - exact).norm(dim=-1) <= 0.03 * exact.norm(dim=-1)).all()


@pytest.mark.parametrize(
    ("new_dtype", "cache_dtype"),
    [(torch.bfloat16, E4M3), (torch.float16, E4M3), (E4M3, torch.float16)],
)
def test_an_append_follows_the_descales(device, new_dtype, cache_dtype):
    for _ in range(3):
        append_case(device, new_dtype, cache_dtype)
    with stand_in_card(None):
        for _ in range(20):
            append_case(device, new_dtype, cache_dtype)


def test_qv_meets_the_real_values_of_an_fp8_cache(device):
    query, pool = normal(device, torch.bfloat16, 1, 1, 4, 288), normal(device, E4M3, 1, 20, 1, 288)
    of_keys, of_values = torch.tensor([2.0, 0.25], device=device).view(2, 1, 1)
    out = flash3.flash_attn_with_kvcache(
        query[..., 256:], pool[..., 256:], pool[..., :256], qv=query[..., :256], k_descale=of_keys,
        v_descale=of_values,
    )  # fmt: skip
    real = torch.cat([pool[0, ..., :256].float() * 0.25, pool[0, ..., 256:].float() * 2], -1)
    options = {"softcap": 0, "window_size": (-1, -1), "causal": False}
    assert_attention_close(out[0], defined(0, query[0], real, real[..., :256], options)[0])


def test_version_3_has_its_own_positional_order(device):
    query, caches = (
        normal(device, torch.half, 2, 1, 4, 32),
        normal(device, torch.half, 2, 2, 20, 2, 32),
    )
    lengths = integers(device, [1, 7])
    assert_same_bits(
        flash3.flash_attn_with_kvcache(query, *caches, *[None] * 5, lengths),
        flash2.flash_attn_with_kvcache(query, *caches, *[None] * 4, lengths),
    )


def test_training_is_refused(device):
    heads, bounds = normal(device, torch.half, 2, 4, 32), integers(device, [0, 2])
    with pytest.raises(ValueError, match=r"dropout_p is 0\.1"):
        flash2.flash_attn_varlen_func(heads, heads, heads, bounds, bounds, 2, 2, 0.1)
    with pytest.raises(ValueError, match="requires a gradient"):
        flash3.flash_attn_varlen_func(heads.requires_grad_(), heads, heads, bounds, bounds, 2, 2)
