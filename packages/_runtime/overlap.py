"""Whether strided views share a byte. Interleaved views of one pool usually do not."""

import functools
from collections import Counter

from .spec import Spec

_SEARCH_STEPS = 10_000  # ordinary views need a handful; past this, assume an overlap


def overlaps_itself(view: Spec) -> bool:
    """True unless each axis steps past all the finer ones, as in any slice or permutation."""
    reach = 0
    for stride, size in sorted(zip(view.strides, view.shape, strict=True)):
        if size > 1:
            if stride <= reach:
                return not view.empty
            reach += (size - 1) * stride
    return False


@functools.lru_cache(maxsize=256)
def views_overlap(first: Spec, second: Spec, distance: int) -> bool:
    """Whether the views meet when `second` starts `distance` bytes after `first`."""
    if first.empty or second.empty:
        return False
    # Counted back from its last byte, the second view's offsets add to the first's. So the views
    # meet if the distance to that byte is a sum of strides, each used a bounded number of times.
    uses: Counter[int] = Counter()
    for view in (first, second):
        uses[1] += view.dtype.itemsize - 1
        for size, stride in zip(view.shape, view.strides, strict=True):
            uses[stride * view.dtype.itemsize] += size - 1
    steps = sorted((stride, count) for stride, count in uses.items() if stride and count)
    remainders = {distance + second.extent - 1}
    while steps:
        stride, count = steps.pop()
        finer_reach = sum(finer * times for finer, times in steps)
        candidates = [
            (rest, range(max(0, -((finer_reach - rest) // stride)), min(count, rest // stride) + 1))
            for rest in remainders
        ]
        if sum(len(choices) for _, choices in candidates) > _SEARCH_STEPS:
            return True
        remainders = {rest - times * stride for rest, choices in candidates for times in choices}
    return 0 in remainders
