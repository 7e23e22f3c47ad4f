"""The kernels compile and fit shared memory on every supported card. No GPU is needed."""

import collections
import random
import re

import pytest
import torch

from kernel_testing import CARDS, compile_without_gpu, count_compiles
from kernel_testing.inputs.latent import latent_tensors, make_latent_inputs, random_selection
from kernel_testing.inputs.paged import make_paged_inputs
from paged_decode_attn import (
    append_kv,
    merge_states,
    mla_attention,
    paged_decode_attention,
    sparse_mla_attention,
)
from paged_decode_attn._engines.steps import Step, WarmUp
from paged_decode_attn._paged.choice import forced

pytestmark = pytest.mark.host
MLA = {"heads": 16, "kv_heads": 1, "head_dim": 576, "value_dim": 512, "layout": "mla"}


def attend(options=None, lengths=(600, 600), **shape):
    inputs = make_paged_inputs(lengths, "cpu", **shape)
    paged_decode_attention(*inputs.tensors, **inputs.options, **(options or {}))
    return inputs


def widest_variants():
    attend()
    with forced("prompt"):
        attend(head_dim=256, tokens=[1, 40])
        attend(head_dim=512, tokens=40)
    attend(head_dim=512)
    groups = torch.tensor([0, 2]), torch.tensor([50])
    attend({"shared_prefix": groups, "tree_mask": torch.ones(2, 2).bool()}, tokens=2)
    attend(lengths=[1] * 300)
    with forced("split"):
        attend(**MLA)
    by_head = {"sinks": torch.ones(32), "alibi_slopes": torch.ones(32), "k_scale": torch.ones(8)}
    options = {**by_head, "softcap": 30.0, "return_lse": True, "batch_invariant": True}
    inputs = attend(
        options, cache_dtype=torch.float8_e4m3fn, tokens=[1, 2], window=50, flat_table=True
    )
    new = torch.zeros(2, 8, 128).bfloat16()
    append_kv(new, new, inputs.key_cache, inputs.value_cache, torch.arange(2), k_scale=0.5)
    merge_states(torch.zeros(2, 3, 8, 128).bfloat16(), torch.zeros(2, 3, 8))


def test_compiles_for(arch):
    kernels = compile_without_gpu(widest_variants, arch)
    assert {k.name for k in kernels} == {
        *("paged_attention", "combine_pieces", "write_task_list", "prompt_attention", "join_tasks"),
        *("pack_tree", "group_rows", "sum_row_blocks", "append", "merge_states"),
    }
    assert all(("griddepcontrol.wait" in k.ptx) == (arch >= 90) for k in kernels)
    assert "cp.async.cg" in kernels[0].ptx
    assert_few_spills(kernels, arch)
    assert_exponents_are_rounded(kernels)


def assert_exponents_are_rounded(kernels):
    """A product that fuses with the subtraction of its own rounding breaks on huge scores."""
    for kernel in kernels:
        lines = re.findall(r"^\s*([a-z]\w*)\S*\.f32\s+(%\w+), ([^;]+);", kernel.ptx, re.MULTILINE)
        # A register that two branches write fuses with nothing.
        writers = collections.Counter(result for _, result, _ in lines)
        made = {out: (name, terms.split(", ")) for name, out, terms in lines if writers[out] == 1}
        for exponent in (operands[0] for name, operands in made.values() if name == "ex2"):
            name, terms = made.get(exponent, (None, []))
            sources = [made[term][0] for term in terms if term in made]
            assert name != "fma", kernel.name
            assert name not in ("add", "sub") or "mul" not in sources, kernel.name


def assert_few_spills(kernels, arch):
    """None for the usual heads, which come first. The widest ones use every register."""
    assert kernels[0].spilled_bytes == 0
    assert max(kernel.spilled_bytes for kernel in kernels) <= (384 if arch <= 90 else 1024)


def few_and_many_invariant_rows():
    for rows in (1, 32):
        attend({"batch_invariant": True}, [600] * rows)


@pytest.mark.slow
def test_a_second_kernel_for_many_invariant_rows_fits_twice():
    kernels = compile_without_gpu(few_and_many_invariant_rows, 90)
    _, *second = (kernel for kernel in kernels if kernel.name == "paged_attention")
    assert all(2 * kernel.shared_memory <= CARDS[90].shared_memory for kernel in second)


def hopper_sizes():
    for head_dim, value_dim in ((64, 64), (192, 128), (256, 256)):
        attend(tokens=100, head_dim=head_dim, value_dim=value_dim)


def hopper_formats():
    attend(tokens=100, page_size=64, window=50)
    attend(tokens=100, cache_dtype=torch.uint8)
    query, *rest = make_paged_inputs(
        [600], "cpu", tokens=100, cache_dtype=torch.float8_e4m3fn
    ).tensors
    paged_decode_attention(query.to(torch.float8_e4m3fn), *rest)


@pytest.mark.slow
def test_hopper_family_has_boxes_and_fp8_dots_only_where_asked():
    kernels = [k for k in compile_without_gpu(hopper_formats, 90) if k.name == "hopper_attention"]
    assert ["cp.async.bulk.tensor" in k.ptx for k in kernels] == [True, False, False]
    assert [".f32.e4m3.e4m3" in k.ptx for k in kernels] == [False, False, True]
    assert ".f32.f16.f16" not in kernels[2].ptx
    for kernel in kernels:
        assert kernel.spilled_bytes <= 128
        assert_no_difference_is_clamped(kernel)


def assert_no_difference_is_clamped(kernel):
    """ptxas may fuse `max(a - b, c)` of uniform registers into an instruction without the minus."""
    differences = set(re.findall(r"\bsub\.s32\s+(%r\d+),", kernel.ptx))
    clamped = re.findall(r"\b(?:min|max)\.[su]32\s+%r\d+, (\S+), (\S+);", kernel.ptx)
    # Triton 3.9 writes ALiBi's distances, which differ in each thread, as `max(x, -x)`.
    negated = set(re.findall(r"\bneg\.s32\s+(%r\d+),", kernel.ptx))
    assert differences
    assert not differences & {x for terms in clamped if negated.isdisjoint(terms) for x in terms}


def hopper_options():
    attend(tokens=100)
    attend(tokens=100, cache_dtype=torch.float8_e4m3fn)
    by_head = {"sinks": torch.ones(7), "alibi_slopes": torch.ones(7), "k_scale": torch.ones(1)}
    options = {
        **by_head,
        "softcap": 30.0,
        "return_lse": True,
        "tree_mask": torch.ones(41, 40).bool(),
    }
    attend(
        options,
        tokens=[1, 40],
        window=50,
        flat_table=True,
        heads=7,
        kv_heads=1,
        head_dim=40,
        value_dim=24,
        page_size=3,
    )


@pytest.mark.parametrize(
    ("variants", "spills"),
    [
        (hopper_options, [128, 128, 1200]),
        pytest.param(hopper_sizes, [48] * 3, marks=pytest.mark.slow),
    ],
)
def test_hopper_family_keeps_its_sums_in_registers(variants, spills):
    """What spills is a task's constants, and never the inner loop's, unless every option is on."""
    kernels = [k for k in compile_without_gpu(variants, 90) if k.name == "hopper_attention"]
    for kernel, most in zip(kernels, spills, strict=True):
        assert kernel.spilled_bytes <= most
        assert "wgmma.mma_async" in kernel.ptx
        assert_no_difference_is_clamped(kernel)
        assert (kernel.registers, kernel.shared_memory <= CARDS[90].shared_memory) == (168, True)


def latent_variants():
    for storage, tokens in (("16-bit", 1), ("e4m3", 1), ("16-bit", 40), ("tiled", None)):
        inputs = make_latent_inputs([600, 600], "cpu", heads=64, storage=storage, tokens=tokens)
        mla_attention(*latent_tensors(inputs), **inputs.options)
    slots = random_selection(inputs, 64)
    sparse_mla_attention(*latent_tensors(inputs)[:2], slots, **inputs.options)


def test_latents_of_many_heads_fit(arch):
    kernels = [k for k in compile_without_gpu(latent_variants, arch) if "attention" in k.name]
    assert len(kernels) == 5
    assert all(kernel.name.startswith("latent_attention") == (arch == 90) for kernel in kernels)
    assert max(kernel.spilled_bytes for kernel in kernels) <= (192 if arch == 90 else 1024)
    assert_exponents_are_rounded(kernels)


def in_one_order():
    attend({"batch_invariant": True}, tokens=100)
    inputs = make_latent_inputs([600, 600], "cpu", heads=64)
    mla_attention(*latent_tensors(inputs), **inputs.options, batch_invariant=True)


def test_gluon_has_room_for_its_folds():
    kernels = [k for k in compile_without_gpu(in_one_order, 90) if "attention" in k.name]
    assert [k.name for k in kernels] == ["hopper_attention", "latent_attention_in_runs"]
    assert max(kernel.spilled_bytes for kernel in kernels) <= 384


def latents_with_no_rope():
    for storage in ("16-bit", "e4m3", "tiled"):
        inputs = make_latent_inputs([600, 600], "cpu", heads=64, storage=storage, rope=0)
        mla_attention(*latent_tensors(inputs), **inputs.options)


@pytest.mark.slow
def test_gluon_compiles_latents_with_no_rope():
    kernels = compile_without_gpu(latents_with_no_rope, 90)
    assert sum(kernel.name.startswith("latent_attention") for kernel in kernels) == 3


def fp8_caches():
    attend(cache_dtype=torch.float8_e4m3fn)
    attend(cache_dtype=torch.float8_e5m2, **MLA)


def test_fp8_tiles_are_pipelined_and_never_read_by_the_byte(arch):
    kernels = [k for k in compile_without_gpu(fp8_caches, arch) if k.name == "paged_attention"]
    assert len(kernels) == 2
    assert_few_spills(kernels, arch)
    for kernel in kernels:
        assert "cp.async.cg" in kernel.ptx
        assert not re.search(r"ld\.(shared|global)\S*\.[bu]8", kernel.ptx)


def changing_batches():
    with count_compiles() as names:
        for step, rows in enumerate([1, 2, 16, 33, 300, 1], start=1):
            inputs = make_paged_inputs(
                [17 * step] * rows, "cpu", table_width=16 // step, head_dim=32
            )
            scales = {"scale": 1 / step, "k_scale": float(step)}
            for _ in range(2):
                paged_decode_attention(*inputs.tensors, window=4**step // 4, **scales)
    assert names.count("paged_attention") == 1


def test_batches_lengths_and_scales_cause_no_compile():
    assert (
        len(compile_without_gpu(changing_batches, 90)) <= 5
    )  # attention, row blocks' sums, three merges


def an_engines_steps(**options):
    most_rows, decoded, draw = 600, 3, random.Random(0)
    heads = {"heads": 4, "kv_heads": 1, "head_dim": 64}
    _, keys, values, table, lengths = make_paged_inputs([9] * most_rows, "cpu", **heads).tensors
    queries = torch.zeros(20_000, 4, 64).bfloat16()

    def attend(query, step):
        paged_decode_attention(query, keys, values, **step._asdict(), **options)

    WarmUp(most_rows, decoded, True)(attend, queries, Step(table, lengths), keys)
    with count_compiles() as names:
        for _ in range(500):
            rows, prompts = round(most_rows ** draw.random()), draw.choice([0, 0, 1, 4])
            counts = draw.choices(draw.choice([[1], [decoded], [1, 2, decoded]]), k=rows)
            counts[:prompts] = [round(4000 ** draw.random()) for _ in counts[:prompts]]
            bounds, tokens = torch.tensor([0, *counts]).cumsum(0).int(), sum(counts)
            step = Step(table[:rows], lengths[:rows])
            step = step.with_tokens(bounds, tokens, draw.choice([max(counts), None]), decoded)
            attend(queries[:tokens], draw.choice([step, step.sharing(8)]))
    assert names == []


def invariant_steps():
    an_engines_steps(batch_invariant=True)


@pytest.mark.parametrize(
    "steps", [an_engines_steps, pytest.param(invariant_steps, marks=pytest.mark.slow)]
)
def test_nothing_compiles_once_an_engine_is_warm(steps):
    assert "hopper_attention" in {k.name for k in compile_without_gpu(steps, 90)}
