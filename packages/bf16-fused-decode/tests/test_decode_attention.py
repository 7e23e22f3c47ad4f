import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bf16_fused_decode import decode_attention, reference
from bf16_fused_decode._ops import heuristics
from bf16_fused_decode._ops.orders.cancelling import cancel_along
from bf16_fused_decode._ops.softmax import Softmax, softmax_op
from bf16_fused_decode._runtime.hardware import hardware_for
from bf16_fused_decode._runtime.operator import forget_plans
from kernel_testing import assert_same_bits, sparse_view


@pytest.fixture(params=["short rows", "many rows", "three launches"])
def length(request, monkeypatch):
    """With it, the call takes each of attention's plans in turn."""
    monkeypatch.setattr(heuristics, "fills_card", lambda *_: request.param == "many rows")
    forget_plans()
    yield 200 if request.param == "short rows" else 1032
    forget_plans()


def make(device, length, rows=2, heads=8, kv_heads=2, dims=(64, 64), dtype=torch.bfloat16):
    """Caches are views of longer buffers, with NaN past the length."""
    query = torch.randn(rows, 1, heads, dims[0], device=device).to(dtype).transpose(1, 2)
    caches = [torch.randn(rows, kv_heads, length + 3, dim, device=device).to(dtype) for dim in dims]
    for cache in caches:
        cache[:, :, length:] = torch.nan
    return query, *(cache[:, :, :length] for cache in caches)


def both(*arguments, **options):
    return (op(*arguments, **options) for op in (decode_attention, reference.decode_attention))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("length", [128, 256, 512, 1000, 2048, 2056, 9224, 13000])
def test_lengths(device, assert_like_eager, length, dtype):
    heads = 32 if device.type == "cuda" else 8
    assert_like_eager(*both(*make(device, length, 1, heads, heads // 4, (128, 128), dtype)))


@given(
    length=st.one_of(st.integers(1, 140), st.integers(500, 700)),
    group=st.sampled_from([1, 7, 20]),
    dims=st.sampled_from([(192, 128), (40, 24)]),
    many=st.booleans(),
    seed=st.integers(0, 2**31),
)
def test_odd_shapes(device, assert_like_eager, length, group, dims, many, seed):
    torch.manual_seed(seed)
    rows = hardware_for(device).multiprocessors // 2 if many else 1
    inputs = make(device, length, rows, heads=2 * group, dims=dims)
    assert_like_eager(*both(*inputs), known_order=False)


@pytest.mark.parametrize("form", ["shared", "by row", "four axes", "additive"])
def test_masks(device, assert_like_eager, length, form):
    allowed = torch.rand(2, length, device=device) < 0.7
    additive = torch.where(allowed, 0, torch.finfo(torch.bfloat16).min).bfloat16()
    masks = {"shared": allowed[1], "by row": allowed, "four axes": allowed[:, None, None]}
    assert_like_eager(*both(*make(device, length), masks.get(form, additive[:, None, None])))


def test_row_with_nothing_allowed(device, length):
    query, keys, values = make(device, length, heads=2)
    nothing = torch.zeros(length, dtype=torch.bool, device=device)
    mean = decode_attention(query, keys, values, nothing)
    torch.testing.assert_close(mean, values.mean(2, keepdim=True), atol=2e-3, rtol=1e-2)
    assert not decode_attention(query, keys, values, nothing, query.new_zeros(2)).any()


@pytest.mark.parametrize("sink_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("round_shifted_scores", [False, True])
def test_sinks(device, assert_like_eager, length, sink_dtype, round_shifted_scores):
    sink = (3 + torch.randn(8, device=device)).to(sink_dtype)
    results = both(*make(device, length), None, sink, round_shifted_scores=round_shifted_scores)
    assert_like_eager(*results)


def test_scales_and_softcap(device, assert_like_eager, length):
    assert_like_eager(*both(*make(device, length), value_scale=0.707, scale=0.3, softcap=5.0))


def test_offsets_past_32_bits(device):
    query, keys, values = make(device, 40, rows=3)
    far = sparse_view(keys, 2**30 + 1024)
    assert_same_bits(decode_attention(query, far, values), decode_attention(query, keys, values))


@pytest.mark.gpu
@pytest.mark.parametrize("extra", ["nothing", "mask", "sink", "sink and rounded shift"])
@pytest.mark.parametrize(("rows", "length"), [(1, 128), (1, 256), (1, 1024), (32, 256), (32, 768)])
@pytest.mark.parametrize("axis", [2, 3], ids=["over keys", "over channels"])
def test_sums_run_in_cublas_order(device, rows, length, extra, axis):
    query, keys, values = make(device, length, rows, 32, 8, (128, 128))
    pair = (keys, values) if axis == 2 else (query.mul_(512), keys.mul_(512))
    cancel_along(axis, *pair)
    allowed = torch.ones(length, dtype=torch.bool, device=device) if extra == "mask" else None
    sink = torch.randn(32, device=device).bfloat16() if "sink" in extra else None
    assert_same_bits(
        *both(query, keys, values, allowed, sink, round_shifted_scores="shift" in extra)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("with_sink", [False, True])
@pytest.mark.parametrize("length", [1024, 2048, 5000, 9216, 10000, 12256, 20000, 32768])
def test_fp32_softmax_is_atens(device, length, with_sink, dtype):
    padded = -(-length // 64) * 64
    scores = torch.randn(32, padded, device=device).to(dtype)
    scores[:, length:] = -torch.inf
    sink = torch.randn(32, device=device).to(dtype) if with_sink else None
    weights = torch.empty(32, padded, device=device)
    softmax_op.run(Softmax(scores[None], sink, weights[None], length, round_shifted=False))
    row = torch.cat([scores[:, :length], *([sink[:, None]] if with_sink else [])], 1)
    assert_same_bits(weights[:, :length], row.softmax(-1, dtype=torch.float32)[:, :length])


@pytest.mark.parametrize("length", [5, 264])
def test_heads_of_512(device, assert_like_eager, length):
    query = torch.randn(1, 4, 1, 512, device=device).bfloat16()
    keys, values = torch.randn(2, 1, 1, length, 512, device=device).bfloat16()
    expected = reference.decode_attention(query, keys, values)
    assert_like_eager(decode_attention(query, keys, values), expected, known_order=length % 8 == 0)
