"""The launch that joins the pieces of split rows, whichever family left them."""

from typing import NamedTuple

from .._runtime.integers import ceil_div
from .._runtime.launch import Kernel, Launch
from .family import Work
from .problem import Problem
from .schedule import SplitSchedule

_COMBINE = Kernel(".kernels.combine", "combine_pieces", __package__)


class _Block(NamedTuple):
    """What a program reads at a time."""

    pieces: int
    queries: int
    channels: int
    warps: int
    registers: int | None = None  # told of none, ptxas 13 saves some by loading in two rounds


# Programs are few and small, so that all of them can wait beside the attention kernel's.
_MANY_QUERIES = _Block(4, 4, 128, 1)
_FEW_PIECES = _Block(8, 1, 128, 1, 128)
_SOME_PIECES = _Block(32, 1, 32, 1)
_MANY_PIECES = _Block(256, 1, 16, 4)
# Nothing fits beside a kernel that fills the multiprocessors, and MLA's states are many megabytes.
_BULKY = [_Block(4, 4, 512, 4), _Block(16, 1, 512, 4), _Block(64, 1, 128, 4), _Block(128, 1, 64, 4)]
# A fold from the left keeps all of a channel's pieces in one thread.
_SHORT_FOLD, _LONG_FOLD = _Block(8, 1, 128, 1), _Block(32, 1, 32, 1)
_LONG_BULKY_FOLD = _Block(32, 1, 128, 4)


def combine_launch(
    problem: Problem, work: Work, schedule: SplitSchedule, shared: dict[str, int], fills: int
) -> Launch:
    """`shared` holds the integers that the attention launch before it got too."""
    heads, workers = problem.heads, schedule.workers
    rows, tokens = shared["rows"] or 1, shared["tokens"]
    block = _block(problem, work, ceil_div(workers, rows))
    channels = min(block.channels, heads.value_block)
    usual_tokens = ceil_div(tokens, rows) if problem.ragged else tokens
    queries = min(min(usual_tokens, shared["most_tokens"]) * heads.group, work.tiling.queries)
    by_row = rows <= workers
    grid = (
        ceil_div(queries, block.queries) * heads.value_block // channels,
        heads.kv_heads * schedule.query_tiles,
        rows if by_row else workers,
    )
    return Launch(
        _COMBINE, grid, **shared, workers=workers, fills=fills, P=problem, W=work,
        BY_ROW=by_row, PIECES=block.pieces, QUERIES=block.queries, CHANNELS=channels,
        num_warps=block.warps, num_stages=1, maxnreg=block.registers,
        launch_pdl=work.dependent_launch, enable_fp_fusion=not problem.batch_invariant,
    )  # fmt: skip


def _block(problem: Problem, work: Work, usual_pieces: int) -> _Block:
    bulky = problem.heads.values_in_keys and work.tiling.queries >= 64
    if problem.batch_invariant:
        if bulky:
            return _BULKY[0] if usual_pieces <= 8 else _LONG_BULKY_FOLD
        return _SHORT_FOLD if usual_pieces <= 8 else _LONG_FOLD
    if bulky:
        return next((block for block in _BULKY if usual_pieces <= block.pieces + 2), _BULKY[-1])
    if usual_pieces < 4 and work.tiling.queries > 8:
        return _MANY_QUERIES
    if usual_pieces <= 8:
        return _FEW_PIECES
    return _SOME_PIECES if usual_pieces <= 64 else _MANY_PIECES
