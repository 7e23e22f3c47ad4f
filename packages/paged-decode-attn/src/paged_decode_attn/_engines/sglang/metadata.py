"""A step's arguments, from SGLang's own buffers. Nothing syncs, so a graph can record it all."""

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
    recent = _last_keys(step, runner.sliding_window_size + (longest or tokens))
    read, written = (
        runner.runner_ids.ids_in(IdSpaceKind.SLIDING_WINDOW, slots.flatten()).view(slots.shape)
        for slots in (recent.block_table, batch.out_cache_loc)
    )
    return Metadata(step, tree, recent._replace(block_table=read), written)


def _last_keys(step: Step, count: int) -> Step:
    """The same step, with a table of only so many last slots of each row."""
    lengths = step.seq_lens.clamp(max=count)
    places = torch.arange(min(count, step.block_table.shape[1]), device=lengths.device)
    # Past a row's end the table is stale, so such places repeat its last key.
    places = (step.seq_lens - lengths)[:, None] + places.minimum(lengths[:, None] - 1)
    table = step.block_table[torch.as_tensor(step.table_rows)[:, None], places]
    return step._replace(block_table=table, seq_lens=lengths, table_rows=None)
