"""A pass's new tokens without their padding, text after text, for layers that keep a state."""

from typing import NamedTuple

import torch

Tensor = torch.Tensor


class Runs(NamedTuple):
    places: Tensor | None  # of the tokens among the `B * T`; None if there is no padding
    bounds: Tensor  # int32, of each text's tokens
    rows: Tensor  # int32, of each text
    last_rows: Tensor  # the same, but -1 for a text that another follows in its row
    # Texts of about one length: their rows, and their tokens, with the last one repeated to fill up.
    # There are none if all texts are as long.
    groups: list[tuple[Tensor, Tensor]]
    sources: Tensor  # each token's place among the groups'


def find_runs(shape: torch.Size, device: torch.device, places: Tensor, texts: Tensor) -> Runs:
    """For new tokens `[B, T]`. Each real one has its place and its text, on the CPU."""
    lengths = texts.unique_consecutive(return_counts=True)[1]
    bounds = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    rows = places[bounds[:-1]] // shape[1]
    last_rows = rows.masked_fill(rows.diff(append=rows[-1:] + 1) == 0, -1)
    groups, sources, taken = [], torch.empty_like(places), 0
    sizes = torch.frexp(lengths.double()).exponent
    for size in sizes.unique() if len(lengths.unique()) > 1 else ():
        members = (sizes == size).nonzero()
        steps = torch.arange(int(lengths[members].max()), device="cpu")
        tokens = bounds[members] + steps.minimum(lengths[members] - 1)
        served = (steps < lengths[members]).flatten().nonzero()[:, 0]
        sources[tokens.flatten()[served]] = taken + served
        groups.append((rows[members[:, 0]].to(device), tokens.to(device)))
        taken += tokens.numel()
    bounds, rows, last_rows = (x.to(device, torch.int32) for x in (bounds, rows, last_rows))
    padded = len(places) < shape.numel()
    kept = places.to(device) if padded else None
    return Runs(kept, bounds, rows, last_rows, groups, sources.to(device))
