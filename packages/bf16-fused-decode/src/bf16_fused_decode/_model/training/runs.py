"""A pass's tokens without their padding, text after text."""

import functools
from typing import NamedTuple

import torch
from torch.nn.functional import pad

Tensor = torch.Tensor


class Group(NamedTuple):
    """Texts with as many cached tokens and about as many new ones. Each repeats its last to fill up."""

    rows: Tensor  # [texts]
    tokens: Tensor  # [texts, new], among the new tokens
    keys: Tensor  # [texts, cached + new], among all tokens


class Runs:
    """Of the texts that have new tokens. `new` and `whole` are their lengths, without and with the cache.

    It takes each token's row and column, and all its tensors on the CPU.
    """

    def __init__(
        self, like: Tensor, past: int, owners: Tensor, columns: Tensor, new: Tensor, whole: Tensor
    ) -> None:
        self._device, self._new, self._whole = like.device, new, whole
        self._owners, self._columns = owners, columns
        self._shape, self._places = like.shape[:2], dict[tuple[int, int], Tensor | slice]()
        self.most_new, self.most_whole = (max(x.tolist(), default=0) for x in (new, whole))
        self.is_even = bool(((new == self.most_new) & (whole == self.most_whole)).all())
        bounds, key_bounds = (pad(x.cumsum(0), (1, 0)) for x in (new, whole))
        rows = owners[key_bounds[:-1]]
        # A text that another follows in its row has -1 here.
        last_rows = rows.masked_fill(rows.diff(append=rows[-1:] + 1) == 0, -1)
        self.bounds, self.key_bounds, self.lengths, self.rows, self.last_rows = (
            x.to(like.device, torch.int32) for x in (bounds, key_bounds, whole, rows, last_rows)
        )
        self._tokens = self._on_device((owners * like.shape[1] + columns - past)[columns >= past])

    def _on_device(self, places: Tensor) -> Tensor | slice:
        """A slice copies nothing, and serves a packed row."""
        from_start = places.equal(torch.arange(len(places), device="cpu"))
        return slice(len(places)) if from_start else places.to(self._device)

    def new_tokens(self, padded: Tensor) -> Tensor:
        """From `[B, T, ...]`."""
        return _taken(padded, self._tokens)

    def all_tokens(self, padded: Tensor, dropped: int) -> Tensor:
        """From a cache's `[B, slots, ...]`. Its first slot stands for those that it has `dropped`."""
        if (key := (padded.shape[1], dropped)) not in self._places:
            places = self._owners * padded.shape[1] + (self._columns - dropped).clamp(min=0)
            self._places[key] = self._on_device(places)
        return _taken(padded, self._places[key])

    def padded(self, tokens: Tensor) -> Tensor:
        """`[B, T, ...]` again, with zeros for padding."""
        if len(tokens) < self._shape.numel():
            whole = tokens.new_zeros(self._shape.numel(), *tokens.shape[1:])
            whole[self._tokens] = tokens
            tokens = whole
        return tokens.unflatten(0, self._shape)

    @functools.cached_property
    def groups(self) -> tuple[list[Group], Tensor]:
        """For code that takes only even batches; and each new token's place among the groups'."""
        new, whole = self._new, self._whole
        kinds: dict[tuple[int, int], list[int]] = {}
        for text, (count, length) in enumerate(zip(new.tolist(), whole.tolist(), strict=True)):
            kinds.setdefault((length - count, count.bit_length()), []).append(text)
        groups, sources, taken = [], new.new_empty(int(new.sum())), 0
        for members in kinds.values():
            tokens, keys = _filled_up(new, members), _filled_up(whole, members)
            served = (tokens.diff(prepend=tokens[:, :1] - 1) > 0).flatten().nonzero()[:, 0]
            sources[tokens.flatten()[served]] = taken + served
            taken += tokens.numel()
            parts = self._owners[keys[:, 0]], tokens, keys
            groups.append(Group(*[x.to(self._device) for x in parts]))
        return groups, sources.to(self._device)


def picked(values: Tensor, places: Tensor) -> Tensor:
    """`values[places]`, with a quicker backward pass."""
    return values.index_select(0, places.flatten()).unflatten(0, places.shape)


def _taken(padded: Tensor, places: Tensor | slice) -> Tensor:
    flat = padded.flatten(0, 1)
    return flat[places] if isinstance(places, slice) else flat.index_select(0, places)


def _filled_up(lengths: Tensor, members: list[int]) -> Tensor:
    steps = torch.arange(int(lengths[members].max()), device="cpu")
    firsts = lengths.cumsum(0) - lengths
    return firsts[members, None] + steps.minimum(lengths[members, None] - 1)
