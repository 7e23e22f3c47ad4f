import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernel_testing import CARDS
from paged_decode_attn import heuristics
from paged_decode_attn._runtime.hardware import Hardware

pytestmark = pytest.mark.host


@settings(max_examples=300)
@given(
    card=st.sampled_from([Hardware(*card) for card in CARDS.values()]),
    shape=st.sampled_from(
        [(8, 4, 128, 128), (1, 8, 128, 128), (32, 1, 256, 256), (4, 16, 64, 64), (1, 128, 576, 512)]
    ),
    rows=st.integers(1, 5000),
    tokens=st.integers(1, 8),
    longest=st.integers(0, 2**29),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_scratch_is_bounded_at_any_batch_and_length(card, shape, rows, tokens, longest, flags):
    fp8, ragged, invariant = flags
    heads = heuristics.describe_heads(*shape, fp8, values_in_keys=shape[2] == 576)
    tiling = heuristics.row_independent_tiling(card, heads, invariant)
    variant = heuristics.Variant(*[None] * len(heuristics.Variant._fields))._replace(
        heads=heads,
        tiling=tiling,
        ragged=ragged,
        batch_invariant=invariant,
        split_tokens=heuristics.split_tokens(heads, tiling),
        invariant_pieces=heuristics.workers_for(card, heads, tiling, heads.group),
    )
    plan = heuristics.split_plan(card, variant, rows, tokens * rows if ragged else tokens, longest)
    assert 0 < 4 * plan.scratch_words <= heuristics.SCRATCH_BYTES < 64e6
    assert min(plan.workers, plan.rows_per_launch, plan.merge_blocks) >= 1
