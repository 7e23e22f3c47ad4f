"""Where the texts of a padded or packed batch lie."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from .runs import Runs

Tensor = torch.Tensor


class Texts(NamedTuple):
    positions: Tensor  # [B, T], of each new token in its text
    slots: int  # of a row, cached and new
    has_gaps: bool  # padding within a text
    runs: Callable[[], Runs]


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
    if given is not None and not any(given.equal(count[is_new]) for count in (places, columns)):
        raise ValueError("the invariant mode expects position_ids that count each text from 0")
    counted = torch.zeros_like(real, dtype=torch.long).index_put_((owners, columns), places)
    has_gaps = bool(((columns.diff(prepend=columns[:1]) > 1) & ~begins).any())

    def runs() -> Runs:
        new = texts[is_new].bincount(minlength=len(firsts))
        goes_on, whole = new > 0, texts.bincount()
        kept = goes_on[texts]
        return Runs(own, past, owners[kept], columns[kept], new[goes_on], whole[goes_on])

    own = counted[:, past:].to(like.device)
    return Texts(own, slots, has_gaps, functools.cache(runs))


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
