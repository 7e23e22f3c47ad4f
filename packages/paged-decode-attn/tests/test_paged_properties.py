"""Random shapes, layouts and combinations of options, against float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import seed as hypothesis_seed
from hypothesis import strategies as st

from kernel_testing.inputs.paged import LAYOUTS, make_paged_inputs, share_prefixes
from paged_decode_attn._paged.choice import forced


@st.composite
def cases(draw, aligned):
    def pick(*choices):
        return draw(st.sampled_from(choices))

    lengths = draw(st.lists(st.integers(-1, 700), min_size=1, max_size=5))
    ragged = [pick(1, 0, 2, 7, 40) for _ in lengths]
    kv_heads, group = pick(2, 1, 3), pick(4, 1, 7, 16)
    head_dim, value_dim = pick(
        (64, 64), (128, 128), (48, 16) if aligned else (40, 24), (96, 64), (192, 128)
    )
    shape = {
        "heads": kv_heads * group,
        "kv_heads": kv_heads,
        "head_dim": head_dim,
        "value_dim": value_dim,
        "page_size": pick(16, 1, 5, 128),
        "tokens": pick(None, ragged, 3, 20),
        "dtype": pick(torch.bfloat16, torch.float16),
        "cache_dtype": pick(None, torch.float8_e4m3fn, torch.float8_e5m2),
        "index_dtype": pick(torch.int32, torch.int64),
        "layout": pick(*LAYOUTS, "mla"),
        "flat_table": pick(False, True),
        "window": pick(None, 3, 150),
        "table_width": pick(0, 500),
    }
    options = {
        "scale": pick(None, 0.2, -0.1),
        "softcap": pick(None, 4.0),
        "lookahead": pick(0, 0, 2, 1000),
        "batch_invariant": pick(False, True),
        "new_tokens_cached": pick(True, True, False),
    }
    tensors = {"sinks": kv_heads * group, "alibi_slopes": kv_heads * group}
    tensors.update(k_scale=kv_heads, v_scale=kv_heads)
    sizes = {name: n for name, n in tensors.items() if pick(False, True)}
    # Pages behind a window hold nothing that another row could share.
    prefix = pick(None, None, 1, 130) if shape["window"] is None else None
    return lengths, shape, options, sizes, (pick(False, False, True), prefix, pick(None, 40))


@pytest.mark.parametrize(
    ("batch", "family"), [*enumerate([None] * 6 + 2 * ["split", "hopper", "prompt"])]
)
def test_options_combine(device, check, needs_family, batch, family, pytestconfig):
    needs_family(family)
    seed = 100 * pytestconfig.getoption("--seed") + batch

    @hypothesis_seed(seed)
    @settings(max_examples=6 if device.type == "cuda" else 4, derandomize=False, database=None)
    @given(cases(aligned=family == "hopper"))
    def run(case):
        lengths, shape, options, sizes, (tree, prefix, most) = case
        tensors = {name: torch.rand(size, device=device) / 2 + 0.25 for name, size in sizes.items()}
        inputs = make_paged_inputs(lengths, device, **shape)
        if tree:
            leading = inputs.query.shape[:-2] if shape["tokens"] else (1,)
            width = 40 if "cu_seqlens_q" in inputs.options else leading[-1]
            options.update(tree_mask=torch.rand(*leading, width, device=device) < 0.6, lookahead=0)
        if prefix:
            share_prefixes(inputs, [0, len(lengths)], [prefix])
        check(inputs, **options, **tensors, max_query_len=most, validate=True)

    with forced(family):
        run()
