"""Rules of docs/rules.md that the shared host path must keep for every op of every package."""

import itertools

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import bf16_fused_decode as exact
import mla_fp8_pack as mla
import paged_decode_attn as paged
from kernel_testing import assert_same_bits, compile_without_gpu, record_launches
from kernel_testing.inputs.dense import normal

E4M3 = torch.float8_e4m3fn
WRITTEN = ("out", "k_out", "v_out")


def calls(device, n=2):
    """Each op with its tensors and other arguments, for `n` rows or tokens. Other axes have 2."""

    def new(*shape):
        return normal(device, *shape)

    def counting(*shape):
        return torch.arange(torch.Size(shape).numel(), device=device).int().view(shape)

    def fp8(*shape):
        return new(*shape).to(E4M3)

    scale = {"k_scale": torch.rand(2, device=device) + 0.5}
    caches = {"key_cache": new(2, 2, 2, 32), "value_cache": new(2, 2, 2, 32)}
    rows = {**caches, "block_table": counting(n, 2) % 2, "seq_lens": counting(n) % 2 + 3}
    packed = {"k_pe": new(n, 16), "k_out": fp8(n, 2, 48), "v_out": fp8(n, 2, 32)}
    norm = {"states": new(n, 2, 64), "weight": new(64), "eps": 1e-6}
    attention = {"query": new(2, 2, 1, 32), "keys": new(2, 2, n, 32), "values": new(2, 2, n, 32)}
    return {
        "decode": (
            paged.paged_decode_attention,
            {"query": new(n, 2, 2, 32), **rows, **scale, "out": new(n, 2, 2, 32),
             "alibi_slopes": new(n, 2)},
        ),
        "ragged": (
            paged.paged_decode_attention,
            {"query": new(n, 2, 32), **rows, "cu_seqlens_q": counting(n + 1), "out": new(n, 2, 32)},
        ),
        "prompt": (
            paged.paged_decode_attention,
            {"query": new(n, 70, 2, 32), **rows, "table_rows": counting(n).flip(0)},
        ),
        "sparse": (
            paged.sparse_mla_attention,
            {"query": new(n, 2, 288), "cache": new(2, 2, 288), "slots": counting(n, 2) % 4, "scale": 0.1},
        ),
        "append": (
            paged.append_kv,
            {"key": new(n, 2, 2, 32), "value": new(n, 2, 2, 32), **caches, **scale,
             "slots": counting(n, 2)},
        ),
        "merge": (paged.merge_states, {"outputs": new(2, n, 2, 32), "lses": new(2, n, 2).float()}),
        "pack": (
            mla.mla_kv_pack_quantize_fp8,
            {"k_nope": new(n, 2, 32), "v": new(n, 2, 32), **packed, "k_scale_inv": scale["k_scale"]},
        ),
        "query": (
            mla.pack_query, {"q_nope": new(n, 2, 32), "q_pe": new(n, 2, 16), "out": fp8(n, 2, 48)}
        ),
        "project": (
            mla.project_pack_fp8,
            {"latent": new(n, 64), "kv_b_weight": new(128, 64), **packed, "num_heads": 2,
             "nope_dim": 32},
        ),
        "write": (
            mla.write_latent_cache,
            {"latent": new(n, 32), "k_pe": new(n, 16), "cache": fp8(2, 2, 48), "slots": counting(n) + 1},
        ),
        "rotate": (
            mla.rotate_and_write_latent,
            {"q_pe": new(n, 2, 16), "latent": new(n, 32), "k_pe": new(n, 16), "out": new(n, 2, 16),
             "positions": counting(n) % 2, "cos_sin": new(2, 16), "cache": fp8(2, 2, 48),
             "slots": counting(n)},
        ),
        "gather": (
            mla.gather_latent_cache,
            {"cache": fp8(2, 2, 48), "block_table": counting(2, 2).flip(0) % 3 % 2,
             "cu_seqlens": counting(3), "total_tokens": n, "out": new(n, 48)},
        ),
        "norm": (exact.add_rmsnorm, {**norm, "residual": new(n, 2, 64)}),
        "activation": (exact.gated_activation, {"gate": new(n, 2, 64), "up": new(n, 2, 64)}),
        # Here Triton compiles anew for a size of 1 and for multiples of 16.
        "columns": (exact.gated_activation, {"gate": new(2, n), "up": new(2, n)}),
        "rotary": (
            exact.rotary_pair,
            {"query": new(2, 2, n, 32), "key": new(2, 2, n, 32), "position": counting(2, n) % 2,
             "cos": new(2, 32), "sin": new(2, 32)},
        ),
        "attention": (exact.decode_attention, {**attention, "allowed": new(2, n) > -1}),
        "linear": (exact.linear, {"states": new(n % 8 + 1, 2, 64)[:n], "weight": new(2, 64), "splits": 1}),
    }  # fmt: skip


NAMES = list(calls("cpu"))


def tensors_of(arguments):
    return {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}


def written_by(name, arguments):
    caches = {
        "append": ("key_cache", "value_cache"),
        "write": ("cache",),
        "rotate": ("cache",),
    }.get(name, ())
    return [arguments[key] for key in (*WRITTEN, *caches) if key in arguments]


def assert_same_outcome(name, op, arguments, change):
    """`change` maps copies of the tensors to others with the same values."""
    outcomes = []
    for transform in (dict, change):
        copies = {key: x.clone() for key, x in tensors_of(arguments).items()}
        given = {**arguments, **transform(copies)}
        result = op(**given)
        outcomes.append(written_by(name, given) or (result if type(result) is tuple else [result]))
    for expected, actual in zip(*outcomes, strict=True):
        assert_same_bits(getattr(actual, "elem", actual), expected)


@pytest.mark.parametrize("name", NAMES)
def test_strides_past_32_bits(device, name):
    op, arguments = calls(device)[name]
    stride = 2**31 + 4096
    # The views interleave in one pool. On a CPU its gaps are never touched, so they are free.
    itemsize = max(
        x.itemsize for x in tensors_of(arguments).values() if x.dim() > 1 or x.is_floating_point()
    )
    pool = torch.empty(itemsize * stride + 2**20, dtype=torch.uint8, device=device)

    def widen(axis, tensors):
        for place, (key, x) in enumerate(tensors.items()):
            any_last_stride = key in ("k_scale", "k_scale_inv", "lses", "position")
            if axis < x.dim() - (not any_last_stride) and x.shape[axis] == 2:
                strides = [stride if a == axis else step for a, step in enumerate(x.stride())]
                start = (place + 1) * 2**15 // x.itemsize
                tensors[key] = pool.view(x.dtype).as_strided(x.shape, strides, start).copy_(x)
        return tensors

    for axis in range(3):
        assert_same_outcome(name, op, arguments, lambda tensors, axis=axis: widen(axis, tensors))
    pool.untyped_storage().resize_(0)
    torch.cuda.empty_cache()  # workers share the card


@pytest.mark.parametrize("name", NAMES)
def test_results_of_collectives_are_unwrapped(device, name):
    op, arguments = calls(device)[name]
    for key in tensors_of(arguments):
        op(**arguments), op(**arguments)  # the quick test must tell the wrapper apart too

        def wrap(tensors, key=key):
            return {**tensors, key: AsyncCollectiveTensor(tensors[key])}

        assert_same_outcome(name, op, arguments, wrap)


@pytest.mark.parametrize("name", NAMES)
def test_tensors_with_no_memory_are_refused(device, name):
    op, arguments = calls(device)[name]
    for key, tensor in tensors_of(arguments).items():
        op(**arguments), op(**arguments)
        freed = tensor.clone()
        freed.untyped_storage().resize_(0)  # as FSDP leaves a parameter
        with pytest.raises(TypeError, match=f"^{key} is a Tensor with no memory of its own"):
            op(**{**arguments, key: freed})


def test_tensors_of_a_transform_are_refused(device):
    with pytest.raises(TypeError, match="gate is a Tensor with no memory of its own"):
        torch.vmap(exact.gated_activation)(normal(device, 2, 8), normal(device, 2, 8))


@pytest.mark.parametrize("name", NAMES)
def test_written_tensors_alone_get_a_new_version(device, name):
    op, arguments = calls(device)[name]
    tensors = {key: x.clone() for key, x in tensors_of(arguments).items()}
    written = {id(x) for x in written_by(name, tensors)}
    for _ in range(4):
        before = [x._version for x in tensors.values()]
        op(**{**arguments, **tensors})
        changed = [
            x._version > version for x, version in zip(tensors.values(), before, strict=True)
        ]
        assert changed == [id(x) in written for x in tensors.values()]


def test_autograd_notices_an_overwritten_output(device):
    op, arguments = calls(device)["ragged"]
    loss = (torch.ones_like(arguments["out"], requires_grad=True) * arguments["out"]).sum()
    op(**arguments)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def launches_of(op, arguments):
    """What reaches the driver, with each pointer as the name of its tensor."""
    names = {x.data_ptr(): key for key, x in tensors_of(arguments).items()}

    def plain(value):
        value = value.data_ptr() if isinstance(value, torch.Tensor) else value
        return names.get(value, "allocated") if type(value) is int and value > 2**20 else value

    with record_launches() as launches:
        op(**arguments)
    return [(variant, grid, [*map(plain, values)]) for variant, grid, values in launches]


def replays_and_fresh_plans():
    runtimes = [package._runtime for package in (paged, mla, exact)]
    sizes = [1, 2, 3, *range(14, 50), 127, 128, 129, 255, 256, 257, 300, 301, 640, 1000, 1001]
    batches = [calls("cpu", n) for n in sizes]
    for name in NAMES:
        replayed = [launches_of(*batch[name]) for batch in batches]
        repeated = [[launches_of(*batch[name]) for _ in range(3)][-1] for batch in batches]
        fresh = []
        for batch in batches:
            for runtime in runtimes:
                runtime.operator.forget_plans()
            fresh.append(launches_of(*batch[name]))
        assert all(fresh)
        for n, *outcomes in zip(sizes, replayed, repeated, fresh, strict=True):
            assert all(a == b for a, b in itertools.pairwise(outcomes)), (name, n, outcomes)


@pytest.mark.host
def test_replayed_plans_launch_what_fresh_ones_do_through_triton():
    assert compile_without_gpu(replays_and_fresh_plans, 90)


def planning_for_many_sizes():
    planned = []
    for package in (paged, mla, exact):
        planning = package._runtime.planning
        planning.Recording = lambda make=planning.Recording: (planned.append(1), make())[1]
    counts = dict.fromkeys(NAMES, 0)
    for n in range(1, 600):
        for name, (op, arguments) in calls("cpu", n).items():
            op(**arguments)
            counts[name] += len(planned)
            planned.clear()
    assert 1 <= min(counts.values()) <= max(counts.values()) <= 16, counts


@pytest.mark.host
def test_new_sizes_are_seldom_planned():
    assert compile_without_gpu(planning_for_many_sizes, 90)
