"""Slots (`page * page_size + offset`) of a paged cache, in plain PyTorch."""

import torch


def validate_slots(slots: torch.Tensor, cache: torch.Tensor) -> None:
    """Raise for the first slot past the cache's end. This syncs."""
    capacity = cache.shape[0] * cache.shape[1]
    beyond = (slots.long() >= capacity).nonzero().tolist()
    if beyond:
        raise ValueError(
            f"slots is {int(slots[tuple(beyond[0])])} in row {beyond[0][0]}; "
            f"expected less than {capacity}, or a negative number to skip the token"
        )


def write_slots(cache: torch.Tensor, slots: torch.Tensor, rows: torch.Tensor) -> None:
    """Store `rows` at their slots, dropping those outside the cache."""
    pages, page_size = cache.shape[:2]
    kept = ((slots >= 0) & (slots.long() < pages * page_size)).nonzero()[:, 0]
    if cache.itemsize == 1:
        cache, rows = cache.view(torch.uint8), rows.view(torch.uint8)
    cache[slots[kept] // page_size, slots[kept] % page_size] = rows[kept]
