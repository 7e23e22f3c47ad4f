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
    if pages == 0 or len(slots) == 0:
        return
    if cache.itemsize == 1:
        cache, rows = cache.view(torch.uint8), rows.view(torch.uint8)
    # A boolean index would sync. Instead, each dropped token repeats a write that does no harm:
    # the first kept token's or, if none is kept, what slot 0 already holds.
    kept = (slots >= 0) & (slots.long() < pages * page_size)
    tokens = torch.where(kept, torch.arange(len(slots), device=slots.device), kept.int().argmax())
    targets = slots[tokens] * kept.any()
    contents = torch.where(kept.any(), rows[tokens], cache[0, 0])
    cache[targets // page_size, targets % page_size] = contents
