"""Where the texts of a padded or packed batch lie."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from .runs import Runs, find_runs

Tensor = torch.Tensor


class Group(NamedTuple):
    """Texts with as many cached tokens and about as many new ones. Each repeats its last to fill up."""

    rows: Tensor  # [texts, 1]
    slots: Tensor  # [texts, cached + new]
    cached: int


class Texts(NamedTuple):
    positions: Tensor  # [B, T], of each new token in its text
    slots: int  # of a row, cached and new
    has_gaps: bool  # padding within a text
    runs: Callable[[], Runs]
    groups: list[Group] | None = None  # None if each row is one new text from its first slot on
    sources: Tensor | None = (
        None  # [B * T]: 0 for padding, else 1 + a place among the groups' tokens
    )


class Step(NamedTuple):
    """One new token in each row of a static cache. It stands for the mask, and lies on the device."""

    columns: Tensor  # [B, most]: of each token of a row's text
    lengths: Tensor  # [B]: of the texts, with the new token
    slots: Tensor  # of a row, cached and new


def find_texts(
    like: Tensor,
    past: int,
    mask: Tensor | None,
    positions: Tensor | None,
    packed: Tensor | None = None,
) -> Texts:
    """For new tokens `like [B, T, ...]`.

    A packed text begins where `packed [B, T]` changes or, without it, where a position does not rise.
    """
    rows, slots = len(like), past + like.shape[1]
    if mask is not None and getattr(mask, "shape", None) != (rows, slots):
        raise ValueError(f"the invariant mode expects an attention_mask of shape [{rows}, {slots}]")
    real = (
        torch.ones(rows, slots, dtype=torch.bool, device="cpu") if mask is None else mask.cpu() != 0
    )
    # From here on, a tensor has an entry for each real token.
    owners, columns = real.nonzero(as_tuple=True)
    is_new, begins = columns >= past, owners.diff(prepend=owners[:1] - 1) > 0
    if packed is not None:
        numbers = packed[owners, columns]
        begins |= numbers.diff(prepend=numbers[:1]) != 0
    given = None
    if positions is not None:
        given = positions.cpu().expand(rows, -1)[owners[is_new], columns[is_new] - past]
        if past == 0 and packed is None:
            begins |= given.diff(prepend=given[:1]) <= 0
    firsts, texts = begins.nonzero()[:, 0], begins.cumsum(0) - 1
    places = torch.arange(len(owners), device="cpu") - firsts[texts]
    if given is not None and not any(given.equal(own[is_new]) for own in (places, columns)):
        raise ValueError("the invariant mode expects position_ids that count each text from 0")
    counted = torch.zeros_like(real, dtype=torch.long).index_put_((owners, columns), places)
    has_gaps = bool(((columns.diff(prepend=columns[:1]) > 1) & ~begins).any())
    new_places = (owners * (slots - past) + columns - past)[is_new]
    runs = functools.partial(find_runs, like.shape[:2], like.device, new_places, texts[is_new])
    found = Texts(counted[:, past:].to(like.device), slots, has_gaps, functools.cache(runs))
    if past == 0 and places.equal(columns):
        return found

    lengths = texts.bincount()
    cached = texts[~is_new].bincount(minlength=len(lengths))
    kinds: dict[tuple[int, int], list[int]] = {}
    for text, (old, new) in enumerate(
        zip(cached.tolist(), (lengths - cached).tolist(), strict=True)
    ):
        if new:
            kinds.setdefault((old, new.bit_length()), []).append(text)
    groups, sources, taken = [], torch.zeros_like(counted), 1
    for (old, _), members in kinds.items():
        steps, ends = (
            torch.arange(int(lengths[members].max()), device="cpu"),
            lengths[members, None],
        )
        tokens = firsts[members, None] + steps.minimum(ends - 1)
        groups.append(
            Group(owners[tokens[:, :1]].to(like.device), columns[tokens].to(like.device), old)
        )
        served = (steps < ends)[:, old:].flatten().nonzero()[:, 0]
        new_tokens = tokens[:, old:].flatten()
        sources[owners[new_tokens[served]], columns[new_tokens[served]]] = taken + served
        taken += len(new_tokens)
    return found._replace(groups=groups, sources=sources[:, past:].flatten().to(like.device))


def require_one_text(texts: Texts, is_token: Tensor) -> None:
    """In each row, for `generate`. `is_token` is on the CPU."""
    if not torch.equal(texts.positions[:, -1].cpu() + 1, is_token.sum(1) * is_token[:, -1]):
        raise ValueError("the invariant mode expects each row to be one text, padded on the left")


def dropped_slots(texts: Texts, keys: int) -> int:
    """How many first slots are gone from a sliding layer that holds so many `keys`."""
    dropped = max(texts.slots - keys, 0)
    if dropped and texts.has_gaps:
        raise ValueError(
            "a text has padding inside, and a sliding cache has dropped keys for it; "
            "the invariant mode expects padding at the ends of such a text"
        )
    return dropped
