"""Rows with many new tokens on Hopper: one group of warps copies, and two keep the tensor cores busy."""

import functools
import warnings

from ..._runtime.hardware import Hardware
from ..._runtime.launch import Kernel
from ..._runtime.plan import Plan
from ..._runtime.spec import Spec
from ..call import Attention
from ..checks import LONGEST_ROW
from ..family import Tiling, TokenRange, Work
from ..problem import Problem
from ..task_list import task_list_plan
from .boxes import PageBoxes
from .pipeline import Lane, folds_on_chip, has_fp8_dots, pipeline_for

KNOWN_TRITON = ("3.6", "3.7", "3.8", "3.9")  # Gluon is experimental, and changes between them
_ATTENTION = Kernel(".kernels.attention", "hopper_attention", __package__)
LINE_CHANNELS = 64  # shared memory is swizzled in rows of 128 bytes
THREAD_REGISTERS = 168  # three groups of 128 threads have a multiprocessor to themselves


@functools.cache
def _has_gluon() -> bool:
    import triton

    if triton.knobs.runtime.interpret:
        return False
    known = ".".join(triton.__version__.split(".")[:2]) in KNOWN_TRITON
    if not known:
        warnings.warn(
            f"paged_decode_attn's Hopper kernels need Triton {KNOWN_TRITON[0]} to {KNOWN_TRITON[-1]}; "
            f"with {triton.__version__}, prompts and MLA take slower ones",
            RuntimeWarning,
            stacklevel=2,
        )
    return known


def runs_gluon(card: Hardware, problem: Problem) -> bool:
    return card.arch == 90 and problem.aligned and _has_gluon()


def fits_hopper(problem: Problem) -> bool:
    return max(problem.key_format.channels, problem.heads.value_block) <= 256


def hopper_keys(problem: Problem) -> int:
    """A thread holds 128 sums of the widest head, which leaves registers for 64 keys."""
    heads = in_whole_lines(problem).heads
    tail = heads.tail_block if problem.batch_invariant else 0  # whose room the fold takes
    return 128 if heads.main_block + tail + heads.value_block <= 256 else 64


class HopperFamily:
    name, has_task_list = "hopper", True

    def serves(self, card: Hardware, problem: Problem) -> int:
        whole = not (problem.sparse or problem.rope_apart)
        if problem.key_format.block_scales:  # a copy to shared memory moves four bytes or more
            whole &= problem.key_format.scales_in_words and problem.value_format.scales_in_words
        return LONGEST_ROW if fits_hopper(problem) and whole and runs_gluon(card, problem) else 0

    suits = serves

    def overlaps(self, problem: Problem) -> bool:
        """Widening would hold decode rows under the memory's speed."""
        return problem.key_format.element.bytes == 2 or has_fp8_dots(problem)

    def tiling(self, card: Hardware, problem: Problem, queries: int | None, rows: int) -> Tiling:
        heads, order = in_whole_lines(problem).heads, problem.order
        keys, parts = (order.keys, order.parts) if order else (hopper_keys(problem), 1)
        if problem.key_format.block_scales:
            parts = 4  # a word's channels are widened apart
        stage_bytes = 2 * keys * (heads.main_block + heads.tail_block + heads.value_block)
        stages = 3 if stage_bytes <= (32 if order else 48) << 10 else 2
        return Tiling(128, keys, 4, stages, 1, False, 0, parts)

    def plan(
        self,
        card: Hardware,
        problem: Problem,
        work: Work,
        token_range: TokenRange,
        call: Attention[Spec],
    ) -> Plan:
        fixed_pool = not (call.pool_address or call.key_cache.empty)
        pipeline = pipeline_for(card, in_whole_lines(problem), work, fixed_pool)
        problem, work = for_gluon(problem, work)
        return task_list_plan(
            card, problem, work._replace(run=pipeline.key_lane.box_rows or 1), token_range, call,
            _ATTENTION, H=pipeline, key_boxes=_boxes("key_cache", pipeline.key_lane),
            value_boxes=_boxes("value_cache", pipeline.value_lane), maxnreg=THREAD_REGISTERS,
        )  # fmt: skip


def _boxes(name: str, lane: Lane) -> PageBoxes | None:
    line = lane.line_bytes // lane.stored.element.bytes
    return PageBoxes(name, (1, 1, lane.box_rows, line)) if lane.box_rows else None


def for_gluon(problem: Problem, work: Work) -> tuple[Problem, Work]:
    """Where each key has its own address, a tile may start anywhere."""
    problem = in_whole_lines(problem)
    in_scratch = problem.batch_invariant and not folds_on_chip(problem)
    fold_words = work.tiling.queries * problem.heads.value_block if in_scratch else 0
    return problem, work._replace(run=1, fold_words=fold_words)


def in_whole_lines(problem: Problem) -> Problem:
    heads = problem.heads
    main, tail = max(heads.main_block, LINE_CHANNELS), heads.tail_block and LINE_CHANNELS
    if problem.key_format.channels <= main:
        tail = 0
    elif main == tail:
        main, tail = 2 * main, 0
    value = max(heads.value_block, LINE_CHANNELS)
    shared = heads.values_in_keys and main == value
    return problem._replace(
        heads=heads._replace(
            values_in_keys=shared, main_block=main, tail_block=tail, value_block=value
        )
    )
