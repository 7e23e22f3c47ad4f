"""A step's arguments, from SGLang's own buffers. Nothing syncs, so a graph can record it all."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind

from ..steps import Step
from .support import require_plain_masks

Tensor = torch.Tensor


class Metadata(NamedTuple):
    step: Step
    tree_mask: Tensor | None = None
    # Sliding layers may have a pool of their own, which numbers its slots differently.
    window_step: Step | None = None
    window_slots: Tensor | None = None


def describe(
    runner: Any, batch: Any, masks: Tensor | None, longest: int | None, decoded: int
) -> Metadata:
    """`masks` is where the draft writes its trees. No prompt has more new tokens than `longest`."""
    require_plain_masks(batch)
    rows, mode, tree = batch.batch_size, batch.forward_mode, None
    # SGLang's table lists slots, which are pages of one token whatever its own page size.
    table, tokens = runner.req_to_token_pool.req_to_token, len(batch.out_cache_loc)
    step = Step(table, batch.seq_lens[:rows], table_rows=batch.req_pool_indices[:rows])
    if mode.is_decode():
        longest = 1
    elif mode.is_target_verify() and masks is not None:
        longest = batch.spec_info.num_tokens_per_req
        bounds = torch.arange(0, tokens + 1, longest, dtype=torch.int32, device=table.device)
        step = step._replace(seq_lens=step.seq_lens + longest)
        step = step.with_tokens(bounds[: rows + 1], tokens, longest, decoded)
        if batch.spec_info.topk > 1:  # else the tree is a chain
            tree = masks[: tokens * longest].view(tokens, longest)
    elif mode.is_extend_without_speculative():
        ends = batch.extend_seq_lens[:rows].cumsum(0, dtype=torch.int32)
        step = step.with_tokens(torch.nn.functional.pad(ends, (1, 0)), tokens, longest, decoded)
    else:
        raise ValueError(f"paged_decode_attn does not serve a {mode.name} step")
    if not runner.token_to_kv_pool.layer_router.routes_to(IdSpaceKind.SLIDING_WINDOW):
        return Metadata(step, tree)
    in_pool = functools.partial(runner.runner_ids.ids_in, IdSpaceKind.SLIDING_WINDOW)
    recent = _last_keys(step, runner.sliding_window_size + (longest or tokens), in_pool)
    return Metadata(step, tree, recent, in_pool(batch.out_cache_loc))


def _last_keys(step: Step, count: int, in_pool: Callable[[Tensor], Tensor]) -> Step:
    """The same step, with a table in which only so many last slots of each row are real."""
    width, lengths = step.block_table.shape[1], step.seq_lens[:, None]
    count = min(count, width)
    firsts = (lengths - count).clamp(min=0)
    # Past a row's end the table is stale, so such places repeat its last key.
    places = (firsts + torch.arange(count, device=lengths.device)).minimum(lengths - 1)
    slots = in_pool(step.block_table[torch.as_tensor(step.table_rows)[:, None], places].flatten())
    # A key's position decides the order of sums. So the rows overlap, each from where its key 0 would be.
    table = torch.nn.functional.pad(slots, (width, width)).unfold(0, width, 1)
    starts = torch.arange(width, width + len(slots), count, device=lengths.device) - firsts[:, 0]
    return step._replace(block_table=table, table_rows=starts)
