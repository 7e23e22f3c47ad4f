"""What a call needs of the card's memory, and how it shares out what is free."""

import bisect
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._model.batch import HeadSizes, StateSizes, stored_by_layer
from .._model.families import blocks_of
from .._ops.guess import BINS
from .._ops.joint_linear import MOST_ROWS
from .._ops.pages import PAGE
from .._runtime.integers import ceil_div, power_of_two_below
from .cache import PagedCache
from .scheduler import CHUNK_TOKENS, WINDOW_MARGIN

STEP_TOKENS = 1024  # far past where the weights' bytes stop to matter
MOST_WIDTH = 16  # of a row in a step: its token and its drafts
_PROCESSED = 8  # times the logits' memory, for top-p
_BOUNDLESS = 1 << 60


def free_bytes(device: torch.device) -> int:
    """With what PyTorch has cached, and within `set_per_process_memory_fraction`."""
    if device.type != "cuda":
        return _BOUNDLESS
    free, total = torch.cuda.mem_get_info(device)
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    reserved, allocated = (
        stats[x]["all"]["current"] for x in ("reserved_bytes", "allocated_bytes")
    )
    cap = int(torch.cuda.get_per_process_memory_fraction(device) * total)
    return max(min(cap, free + reserved) - allocated, 0)


def in_words(count: float) -> str:
    power = min(max(int(math.log2(count or 1)) // 10, 1), 3)
    return f"{count / 1024**power:.4g} {' KMG'[power]}iB"


def _experts_of(block: Any) -> list[tuple[Any, int]]:
    """Each layer of experts, with how many of them a token takes."""
    config = next(x.config for x in block.modules() if hasattr(x, "config"))
    taken = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", 0)
    return [(x.experts, taken) for x in block.modules() if hasattr(x, "experts")]


class Footprint:
    """One model's, in bytes."""

    def __init__(self, model: Any, cache: PagedCache) -> None:
        size, self.windows = model.dtype.itemsize, cache.windows
        self.page, self.states = [0] * len(self.windows), 0  # of each pool, and of a row
        largest = 0
        for pool, stored in zip(cache.pool_of, stored_by_layer(model), strict=False):
            if isinstance(stored, HeadSizes):
                own = PAGE * stored.heads * (stored.key_dim + stored.value_dim) * size
                self.page[pool], largest = self.page[pool] + own, max(largest, own)
            elif isinstance(stored, StateSizes):
                self.states += 2 * (size * math.prod(stored.recent) + 4 * math.prod(stored.memory))
        # Of the layers that keep every token.
        self.whole_page = self.page[self.windows.index(None)] if None in self.windows else 0
        # While the pages grow, one layer's old ones are held too, which are at most half as many.
        self.growth = 1 + largest / (2 * sum(self.page) or 1)
        self.token = size * max(map(_activations, blocks_of(model)))
        self.logits = 4 * (model.lm_head.out_features + BINS)
        self.head = size * model.lm_head.in_features * model.lm_head.out_features
        # The weights that a step reads once, and those that it reads for each token.
        self.blocks, self.dense, self.routed = len(blocks_of(model)), self.head, 0
        for block in blocks_of(model):
            self.dense += sum(x.nbytes for x in block.parameters())
            for experts, taken in _experts_of(block):
                self.dense -= (own := sum(x.nbytes for x in experts.parameters()))
                self.routed += own * taken // experts.num_experts

    def pages(self, rows: int, blocks: int, chunk: int) -> list[int]:
        """The most that each pool needs for so many rows with so many blocks in all."""
        return [
            min(blocks, rows * _row_pages(window) + ceil_div(chunk, PAGE)) if window else blocks
            for window in self.windows
        ]

    def of_pages(self, rows: int, blocks: int, chunk: int) -> int:
        counts = self.pages(rows, blocks, chunk)
        return sum(count * size for count, size in zip(counts, self.page, strict=True))

    def why_no_room(self, row: int, tokens: int, limit: int, free: int) -> str:
        now, at_most = (
            in_words(self.states + self.of_pages(1, ceil_div(count + 2, PAGE), PAGE))
            for count in (tokens, limit)
        )
        return (
            f"row {row} does not fit the card alone: its cache needs {now} for its {tokens} tokens, "
            f"and {at_most} if it reaches {limit}, beside the memory of a pass; {in_words(free)} are free"
        )

    def in_step(self, rows: int, tokens: int, steps: int) -> int:
        """The most that rows with so many `tokens` in all need if they run together."""
        blocks = (tokens + rows * steps) // PAGE + 2 * rows
        passing = min(tokens, CHUNK_TOKENS) * self.token + rows * _PROCESSED * self.logits
        return self.of_pages(rows, blocks, CHUNK_TOKENS) + rows * self.states + passing


def _row_pages(window: int) -> int:
    """A page is freed up to three steps late, and a row begins and ends within one."""
    return (window + WINDOW_MARGIN + 4 * MOST_WIDTH) // PAGE + 3


def _activations(block: Any) -> int:
    """About what a token holds in a block: each product, and something that is made from it."""
    dense = sum(x.out_features for x in block.modules() if isinstance(x, torch.nn.Linear))
    routed = (
        taken * sum(weight.shape[1:])
        for experts, taken in _experts_of(block)
        for weight in experts.parameters()
    )
    return 2 * (dense + sum(routed))


class Budget(NamedTuple):
    chunk: int  # tokens of a pass over prompts
    step_tokens: int
    seats: int
    pages: list[list[int]]  # of each pool of each model
    longest: int  # of a text that fits alone, with the drafts behind it


def share_out(
    room: int, models: Sequence[Footprint], rows: int, likely: Sequence[int], longest: int
) -> Budget:
    """For up to so many rows at once, of these `likely` lengths. The pages get most of the `room`."""
    token, logits, head = (max(getattr(x, n) for x in models) for n in ("token", "logits", "head"))
    chunk = min(max(power_of_two_below(room // (16 * token)), PAGE), CHUNK_TOKENS)
    # With more tokens, cuBLAS is tried on a weight as large as the head.
    most = STEP_TOKENS if 16 * head <= room else MOST_ROWS
    step_tokens = min(power_of_two_below(room // (16 * (token + logits))), most)
    passing = 2 * chunk * token + step_tokens * (token + logits) + 3 * head * (most > MOST_ROWS)
    for_rows = max(int((room - room // 32 - passing) / max(x.growth for x in models)), 0)
    usual, first = ceil_div(sum(likely), len(likely) * PAGE), ceil_div(max(likely), PAGE)
    states = sum(x.states for x in models)
    if block := sum(x.whole_page for x in models):
        longest = min(longest, for_rows // block * PAGE)
    seat = states + 5 * longest  # with its text and its entries of the table
    seats = max(min(rows, step_tokens, for_rows // (2 * seat + 1)), 1)

    def running(blocks: int) -> int:
        """The longest row is served first, so that it fits if it can."""
        return min(1 + ceil_div(max(blocks - first, 0), usual), seats)

    def need(blocks: int) -> int:
        return seats * seat + sum(x.of_pages(running(blocks), blocks, chunk) for x in models)

    wanted = range(1, seats * ceil_div(longest, PAGE) + 1)
    blocks = bisect.bisect_right(wanted, for_rows, key=need)
    pages = [x.pages(running(blocks), blocks, chunk) for x in models]
    longest = min(longest, blocks * PAGE)
    return Budget(chunk, step_tokens, seats, pages, longest)
