"""Whole calls beside what the promise holds them to. A model passes one before it is served."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from .._any_model.trial_call import trial_settings
from .._compat import caches, compat
from .._compat.masks import windows_kept
from .._compat.request import NOT_FINITE, Unsupported
from .._model import op_checks
from .._model.rotary_tables import tables_branch
from .._model.support import why_not_finite
from .._runtime.integers import ceil_div
from .generate import generate_with
from .runners import Runners, require_finite_weights, require_own_sums

Tensor = torch.Tensor
_STEPS = 3  # one that checks the ops, one that is captured, and a replay
_SHORT_TEXT = [[0, 0, 1, 2], [4, 3, 2, 1]]
_MOST_POSITIONS = "max_position_embeddings", "max_target_positions"
_SEGMENT, _LONGEST = 1024, 8448  # each size of attention's first segments divides the former


class Turn(NamedTuple):
    """The logits of a prefill and of each step."""

    ours: Sequence[Tensor]
    theirs: Sequence[Tensor]
    eager_ops: Sequence[str]


def turns(model: Any, runners: Runners, text: Tensor, mask: Tensor, steps: int) -> Iterator[Turn]:
    """Each goes on from the cache that the one before it returned, if the model's can be carried."""
    copy, ours_kept, theirs_kept = runners.copy.model, None, None
    keyword, afresh = compat.cache_name(copy), not runners.carries_cache
    while True:
        given = {"inputs": text, "attention_mask": mask}
        with trial_settings(copy, steps + 1):
            # A call that asks for log-probabilities returns no cache.
            ours, runner = generate_with(model, runners, {**given, keyword: ours_kept}, afresh)
            if runner.length is None:
                raise Unsupported(NOT_FINITE)
            text, ours_kept = ours.sequences, ours.get(compat.cache_keyword())
            mask = torch.nn.functional.pad(mask, (0, steps + 1), value=1)
            if runners.invariant:  # each row passes alone and whole
                rows = (row[flags != 0][None, :-1] for row, flags in zip(text, mask, strict=True))
                scorer = copy if runners.copy.weights.sharded else model  # it takes no collective
                passes = [scorer(row, logits_to_keep=steps + 1, use_cache=False) for row in rows]
                theirs = torch.cat([x.logits[:, -steps - 1 :] for x in passes]).float().unbind(1)
            else:
                if theirs_kept is None or afresh:
                    theirs_kept = caches.empty_static(copy, runner.length)
                theirs = copy.generate(**given, **{keyword: theirs_kept}).logits
        yield Turn(ours.logits, theirs, runner.eager_ops)


def require_self_check(model: Any, runners: Runners) -> None:
    """A model whose fused step fails it runs its own, which rehearses each graph."""
    if runners.self_check is None:
        runners.self_check = (_verdict(model, runners),)
    if cause := runners.self_check[0]:
        raise Unsupported(cause)


def _verdict(model: Any, runners: Runners) -> str | None:
    untested = compat.version() > compat.NEWEST_TESTED
    if own_sums := bool(runners.invariant and runners.not_fused):
        require_own_sums(model, runners.copy)
    needed = untested or own_sums or not runners.not_fused
    if not (op_checks.checks_orders(model.device) and needed):
        return None
    # What a change of transformers' interfaces raises.
    changes = (AttributeError, ImportError, KeyError, TypeError) if untested else ()
    try:
        text = _long_text(runners.copy.model) if own_sums else _SHORT_TEXT
        if _agrees(model, runners, text, 2 if untested or own_sums else 1):
            return None
        cause = "its logits differ"
    except Unsupported as refusal:
        if not own_sums:
            raise
        require_finite_weights(runners.copy.model)
        return str(refusal)  # so its calls run through the forward pass, which is proven
    except changes as change:
        cause = f"{type(change).__name__}: {change}"
    if runners.invariant:
        cause = why_not_finite(runners.copy.model) or f"a trial call failed ({cause})"
        raise ValueError(f"the model cannot be invariant: {cause}")
    require_finite_weights(runners.copy.model)
    if runners.not_fused:
        return "transformers {}.{} failed a trial call ({})".format(*compat.version(), cause)
    runners.not_fused = "a whole fused step differs from the model's"
    if not (verdict := _verdict(model, runners)):
        warnings.warn(f"{runners.not_fused}, so its own step runs; see verify()", stacklevel=2)
    return verdict


def _long_text(model: Any) -> list[list[int]]:
    """One row's steps cross the edge of a segment of attention's sums, past every window.

    The other is padded, and crosses the edge of the shortest window.
    """
    config = model.config.get_text_config()
    limits = (getattr(config, name, None) or _LONGEST for name in _MOST_POSITIONS)
    most = min(*limits, _LONGEST) - 2 * (_STEPS + 1)
    kept = windows_kept(caches.empty_static(model, _LONGEST))
    windows = [window for window in kept if window and window < most]
    edge = min(ceil_div(max(windows, default=1), _SEGMENT) * _SEGMENT, most)
    tokens = [1 + 7 * place % min(config.vocab_size - 1, 101) for place in range(edge - 2)]
    padding = len(tokens) - max(min([*windows, edge // 2]) - 2, 1)
    return [tokens, [0] * padding + tokens[padding:]]


@torch.no_grad()
def _agrees(model: Any, runners: Runners, rows: list[list[int]], count: int) -> bool:
    text = torch.tensor(rows, device=model.device)
    with _keeping_rotary_state(runners.copy.model):
        compared = zip(
            range(count), turns(model, runners, text, (text != 0).long(), _STEPS), strict=False
        )
        return all(all(map(torch.equal, turn.ours, turn.theirs)) for _, turn in compared)


@contextlib.contextmanager
def _keeping_rotary_state(model: Any) -> Iterator[None]:
    """Dynamic rotary modules remember the positions that they saw. A trial must leave no trace."""
    states = [
        (
            module,
            dict(vars(module)),
            dict(module.named_buffers(recurse=False, remove_duplicate=False)),
        )
        for module in filter(tables_branch, model.modules())
    ]
    try:
        yield
    finally:
        for module, attributes, buffers in states:
            vars(module).clear()
            vars(module).update(attributes)
            for name, buffer in buffers.items():
                setattr(module, name, buffer)
