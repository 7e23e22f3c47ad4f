"""Run attention launches and their merges over one scratch buffer."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import torch

from ._runtime.launch import Launch

# What `torch.cuda.caching_allocator_alloc` and `_delete` call. A tensor costs three times as much.
_allocate: Any = getattr(torch._C, "_cuda_cudaCachingAllocator_raw_alloc", None)
_free: Any = getattr(torch._C, "_cuda_cudaCachingAllocator_raw_delete", None)


class SplitLaunches:
    """Each step is an attention launch and its merge, if it has one. Both take the scratch first.

    The scratch is freed at the return, in stream order. A graph's pool keeps it for the replays.
    """

    def __init__(
        self,
        steps: list[tuple[Launch, Launch | None]],
        scratch_words: int,
        merge_arguments: Sequence[int],
    ) -> None:
        self._steps, self._scratch_words = steps, scratch_words
        self._for_merge = itemgetter(*merge_arguments)
        self._first = steps[0][0]
        self.takes_addresses = False

    def __call__(self, *arguments: Any) -> None:
        if not self.takes_addresses:
            self._run_on_tensors(arguments)
            return
        stream = self._first.current_stream()
        scratch = _allocate(4 * self._scratch_words, stream)
        try:
            for attention, merge in self._steps:
                attention.repeat(stream, (scratch, *arguments))
                if merge:
                    merge.repeat(stream, (scratch, *self._for_merge(arguments)))
        finally:
            _free(scratch)

    def _run_on_tensors(self, arguments: tuple[Any, ...]) -> None:
        scratch = arguments[0].new_empty(self._scratch_words, dtype=torch.float32)
        for attention, merge in self._steps:
            attention(scratch, *arguments)
            if merge:
                merge(scratch, *self._for_merge(arguments))
        self.takes_addresses = bool(
            self._first.takes_addresses and scratch.is_cuda and _allocate and _free
        )
