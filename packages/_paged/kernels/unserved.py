"""The tokens of a ragged call that no attention kernel takes. A combine kernel fills them."""

import triton
import triton.language as tl

from .results import Output
from .rows import Batch, read_row, token_bounds
from .softmax import MINUS_INFINITY

_ROWS = tl.constexpr(32)


@triton.jit
def _fill(output: Output, tokens: tl.tuple, broken: tl.tensor, P: tl.constexpr) -> None:
    """A range of tokens gets the result of no key, or NaN."""
    HEADS: tl.constexpr = P.heads.kv_heads * P.heads.group
    channels = tl.arange(0, P.heads.value_block)
    for token in range(tokens[0], tokens[1], tokens[2]):
        wide = tl.cast(token, tl.int64)
        for head in range(HEADS):
            row = (
                output.out
                + wide * output.token_stride
                + tl.cast(head, tl.int64) * output.head_stride
            )
            values = tl.where(broken, float("nan"), 0.0)
            tl.store(row + channels, values, channels < P.value_format.channels)
            if P.lse:
                lse = tl.where(broken, float("nan"), MINUS_INFINITY)
                tl.store(output.lse + wide * HEADS + head, lse)


@triton.jit
def fill_unserved(
    batch: Batch,
    output: Output,
    program: tl.tensor,
    programs: tl.tensor,
    checks_tokens: tl.tensor,
    P: tl.constexpr,
) -> None:
    """Tokens of no row get zeros. With `checks_tokens`, rows with too many get NaN."""
    first = tl.load(batch.cu_seqlens_q, cache_modifier=".cg")
    last = tl.load(batch.cu_seqlens_q + batch.rows, cache_modifier=".cg")
    first, count = token_bounds(first, last, batch.tokens)
    _fill(output, (program, first, programs), False, P)
    _fill(output, (first + count + program, batch.tokens, programs), False, P)
    for start in range(program * _ROWS, batch.rows * checks_tokens, programs * _ROWS):
        block = read_row(batch, start + tl.arange(0, _ROWS), P, ".cg")
        if tl.max(block.tokens) > batch.most_tokens:
            for index in range(start, start + _ROWS):
                row = read_row(batch, tl.cast(index, tl.int32), P, ".cg")
                end = row.first_token + tl.where(row.tokens > batch.most_tokens, row.tokens, 0)
                _fill(output, (row.first_token, end, 1), (row.length > 0) | ~row.valid, P)
