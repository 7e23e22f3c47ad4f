"""A few tiny passes which show that a model outside the fused families sums only in our orders.

Equal bits in a sample would not show that, so a guard sees every op. The sample shows the coarse
faults: tokens that mix outside attention, and positions that are not the text's.
"""

import math
from typing import Any

import torch

from ..._compat import compat
from ..._compat.masks import windows_kept
from ..._compat.modules import in_mode
from .. import op_checks
from ..support import source_of_noise, why_not_finite
from . import attention
from .guard import Guard, Suspect

Tensor = torch.Tensor
_TEXT, _BEFORE = 14, 9  # so the guarded passes have 23 and 13 columns, as no model's axes have
_MOST_ROUNDING = 0.05  # of the logits' size, in the interpreter
# How transformers' code fails on inputs or masks that it does not expect.
_FAILURES = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


@torch.no_grad()
def require_proof(copy: Any) -> None:
    """Of an eager copy that has our forward passes."""
    windows: dict[int | None, int | None] = {}

    def observe(module: Any, window: int | None, *call: Any) -> None:
        if (index := getattr(module, "layer_idx", None)) not in windows:
            attention.require_like_eager(module, *call)
        windows[index] = window

    with torch.random.fork_rng([]), attention.observed(observe):
        if cause := _why_unproven(copy, windows):
            raise ValueError(f"the model cannot be invariant: {why_not_finite(copy) or cause}")


def _why_unproven(copy: Any, windows: dict[int | None, int | None]) -> str | None:
    """The passes fill in each layer's window."""
    from transformers import DynamicCache

    vocabulary = copy.get_input_embeddings().num_embeddings
    both = torch.arange(3, 3 + _BEFORE + _TEXT, device=copy.device)[None] % vocabulary
    text, columns = both[:, _BEFORE:], torch.arange(_BEFORE + _TEXT, device=copy.device)
    places = torch.where(columns < _BEFORE, columns, columns - _BEFORE)
    # The text comes after another in one row, and after padding in the next.
    mask = torch.stack([columns >= 0, columns >= _BEFORE]).long()
    layout = {"attention_mask": mask, "position_ids": places * mask, "use_cache": False}
    with in_mode(copy, training=not any(map(source_of_noise, copy.modules()))):
        batch = _guarded(copy, both.repeat(2, 1), **layout).logits[:, _BEFORE:]
    if not _same(batch[0], batch[1]):
        return "its tokens mix outside attention"
    cache = DynamicCache(config=copy.config)
    cached = {compat.cache_name(copy): cache, "use_cache": True}
    with in_mode(copy, training=False):
        prompt = _guarded(copy, text[:, :-1], position_ids=columns[None, : _TEXT - 1], **cached)
        step = _guarded(copy, text[:, -1:], **cached)
        alone = copy(text, use_cache=False).logits[0]
    for index, kept in enumerate(windows_kept(cache)):
        if kept and kept < (windows.get(index, kept) or math.inf):
            return f"layer {index} of its cache keeps {kept} keys, and its mask shows more"
    if not _same(batch[1], torch.cat([prompt.logits, step.logits], 1)[0]):
        return "a token's logits follow from its column, or its cache, and not from its text alone"
    if not _same(batch[1], alone):
        return "its own positions do not count a text's tokens from 0"
    return None


def _guarded(copy: Any, tokens: Tensor, **inputs: Any) -> Any:
    guard = Guard(copy, tokens.shape[1])
    try:
        with guard.watching():
            output = copy(tokens, **inputs, return_dict=True)
        guard.require_clear(output.logits)
    except torch.OutOfMemoryError:
        raise
    except _FAILURES as failure:
        cause = str(failure).strip().partition("\n")[0]
        cause = cause if isinstance(failure, Suspect) else f"in {guard.place}, {cause}"
        raise ValueError(f"the model cannot be invariant: {cause}") from failure
    return output


def _same(found: Tensor, expected: Tensor) -> bool:
    if op_checks.checks_orders(found.device):
        return torch.equal(found, expected)
    return bool((found - expected).norm() <= _MOST_ROUNDING * expected.norm())
