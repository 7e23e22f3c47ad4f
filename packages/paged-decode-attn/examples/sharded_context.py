"""Decode with the context sharded over ranks: `torchrun --nproc-per-node 2 sharded_context.py`.

Each rank attends to its own pages. The ranks then exchange one output and one LSE for each query,
whatever the context's length, and `merge_states` joins them.
"""

import os

import torch
import torch.distributed as dist

from paged_decode_attn import merge_states, paged_decode_attention

PAGE_SIZE, PAGES_PER_ROW, LENGTHS = 16, 24, [380, 7, 200]


def gathered(tensor: torch.Tensor) -> torch.Tensor:
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor)
    return torch.stack(parts)


def main() -> None:
    one_gpu_each = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = (
        torch.device("cuda", int(os.environ["LOCAL_RANK"])) if one_gpu_each else torch.device("cpu")
    )
    dist.init_process_group(
        "nccl" if one_gpu_each else "gloo", device_id=device if one_gpu_each else None
    )
    rank, ranks = dist.get_rank(), dist.get_world_size()

    # Every rank makes the whole context only so that it can check the result.
    torch.manual_seed(0)
    rows = len(LENGTHS)
    query = torch.randn(rows, 8, 64).to(device, torch.bfloat16)
    caches = torch.randn(2, rows * PAGES_PER_ROW, PAGE_SIZE, 2, 64).to(device, torch.bfloat16)
    table = torch.arange(rows * PAGES_PER_ROW, device=device).view(rows, -1)
    lengths = torch.tensor(LENGTHS, device=device)

    # A row's pages are dealt out in turn. Only its last page is partly full, so each shard is a row.
    columns = torch.arange(rank, PAGES_PER_ROW, ranks, device=device)
    own_keys, own_values = caches[:, table[:, columns].flatten()]
    own_table = torch.arange(len(own_keys), device=device).view(rows, -1)
    own_lengths = (lengths[:, None] - columns * PAGE_SIZE).clamp(0, PAGE_SIZE).sum(1)
    part, lse = paged_decode_attention(
        query, own_keys, own_values, own_table, own_lengths, return_lse=True
    )
    merged, _ = merge_states(gathered(part), gathered(lse))

    whole = paged_decode_attention(query, caches[0], caches[1], table, lengths)
    torch.testing.assert_close(merged, whole, atol=4e-3, rtol=1e-2)
    if rank == 0:
        print(
            f"{ranks} ranks on {device.type} agree with one, within {(merged - whole).abs().max():.1g}"
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
