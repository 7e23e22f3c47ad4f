"""How keys and values reach the tensor cores, within the shared memory that a program has."""

from typing import NamedTuple

from ..._runtime.formats import NVFP4_BLOCK, CacheFormat
from ..._runtime.hardware import Hardware
from ..family import Work
from ..problem import Problem

LINE_BYTES = 128  # the widest row that shared memory swizzles
_LEAST_BOX_ROWS = 64  # smaller boxes take longer to start than to copy
_SMALL_BUFFERS, _RESULT_BYTES = 2 << 10, 16 << 10  # results change their layout in the latter


class Lane(NamedTuple):
    """The way of the keys, or of the values."""

    stored: CacheFormat
    line_bytes: int  # of a stored row, which lie together in shared memory
    box_rows: int  # of one copy by the tensor memory accelerator; 0 if threads copy
    stages: int  # that the dots read
    landings: int  # stages of stored bytes before those; 0 if the dots read what is stored
    lead: int  # so many tiles are requested ahead
    parts: int = 1  # the channels are dealt out to so many, as they are widened
    transposed: bool = False


class Pipeline(NamedTuple):
    key_lane: Lane
    value_lane: Lane
    fp8_dots: bool
    copying_registers: int  # of 504 for a thread of each group
    take_turns: bool  # at the tensor cores, or the two computing groups fall into step at each fold


def has_fp8_dots(problem: Problem) -> bool:
    """Decode rows widen an e4m3 query, so a batch-invariant prompt must too."""
    return problem.fp8_query and not problem.batch_invariant


def folds_on_chip(problem: Problem) -> bool:
    """Whether shared memory has room for a second copy of a task's sums."""
    return problem.heads.value_block <= 128


def pipeline_for(card: Hardware, problem: Problem, work: Work, fixed_pool: bool) -> Pipeline:
    """A descriptor holds its cache's address, so only a `fixed_pool` can come in boxes."""
    heads, tiling, fp8_dots = problem.heads, work.tiling, has_fp8_dots(problem)
    box_rows = work.run if fixed_pool and work.run >= _LEAST_BOX_ROWS else 0

    def lane(stored: CacheFormat, block: int, lead: int) -> Lane:
        line_bytes = min(_stored_bytes(stored, block), LINE_BYTES)
        return Lane(stored, line_bytes, box_rows, tiling.stages, 0, lead)

    # Values follow their keys by a step, which is the order in which they are needed.
    keys = lane(problem.key_format, heads.tail_block or heads.main_block, 1)
    values = lane(problem.value_format, heads.value_block, 0)
    if fp8_dots:
        keys = keys._replace(stages=3, lead=2)
        values = values._replace(stages=2, landings=2, lead=2, transposed=True)
    elif problem.key_format.element.bytes == 1:
        key_stages, landings = _room_to_widen(card, problem, work)
        keys = keys._replace(
            stages=key_stages, landings=landings, lead=landings, parts=tiling.parts
        )
        parts = tiling.parts if problem.value_format.block_scales else 1
        values = values._replace(stages=2, landings=landings, lead=landings, parts=parts)
    converts = values.landings > 0
    return Pipeline(
        keys, values, fp8_dots, 88 if converts else 72, problem.batch_invariant and not converts
    )


def _stored_bytes(stored: CacheFormat, channels: int) -> int:
    return channels // 2 if stored.block_scales else channels * stored.element.bytes


def _room_to_widen(card: Hardware, problem: Problem, work: Work) -> tuple[int, int]:
    """The keys' stages, and each lane's landings."""
    heads, queries, keys = problem.heads, work.tiling.queries, work.tiling.keys
    key_channels = heads.main_block + heads.tail_block
    channels = key_channels + heads.value_block
    folds = problem.batch_invariant and folds_on_chip(problem)
    room = card.shared_memory - _SMALL_BUFFERS - 2 * (queries * key_channels + 2 * keys * channels)
    room -= 4 * queries * heads.value_block if folds else _RESULT_BYTES
    landing = keys * _stored_bytes(problem.key_format, channels)
    if problem.key_format.block_scales:
        landing += keys * channels // NVFP4_BLOCK
    return 2 if landing <= room else 1, 2 if 2 * landing <= room else 1
