"""Find by experiment how `F.linear` cuts its sum and where it adds its bias."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..._runtime.integers import ceil_div
from ..._runtime.spec import Spec
from ..joint_linear import joint_linear
from ..matmul import chained_matmul
from .cancelling import cancel_along, seeded_normal

Tensor = torch.Tensor
_MOST_SPLITS = 32
_ORDINARY_OUTPUTS = 1 << 14  # compared after a match, to check the roundings as well as the order
_TELLING_OUTPUTS = 1 << 18  # without cancelling data, a wrong order changes one in thousands
_LARGEST_COPY = 32 << 20  # bytes of a weight; a trial of its own takes three times as many
BEST_ALIGNMENT = 256  # bytes; less may change which kernel cuBLAS picks
_DISTINCT_ROWS = 256


class LinearOrder(NamedTuple):
    splits: int
    late_bias: bool = False  # added to the rounded product, as ATen does for some views


_found: dict[tuple[object, ...], LinearOrder | None] = {}


def find_order(states: Tensor, weight: Tensor, bias: Tensor | None) -> LinearOrder | None:
    if not states.is_cuda or states.numel() == 0 or weight.numel() == 0:
        return LinearOrder(1)
    # Strides and alignment choose among ATen's paths and among cuBLAS's kernels.
    layouts = [
        None if t is None else (t.shape, t.stride(), t.data_ptr() & 15)
        for t in (states, weight, bias)
    ]
    # ATen flattens a view's rows for a weight that takes gradients, even while autograd is off.
    key = (*layouts, weight.requires_grad, states.dtype, states.device, blas_settings(states.dtype))
    if key not in _found:
        _found[key] = _search(states, weight, bias)
    return _found[key]


def cublas_has_one_chain(rows: int, weight: Tensor, bias: Tensor | None) -> bool:
    """For so many contiguous rows, at the best alignment. It takes as much memory as their product."""
    tensors = [x for x in (weight, bias) if x is not None]
    if not all(x.is_contiguous() and x.data_ptr() % BEST_ALIGNMENT == 0 for x in tensors):
        return False
    like = weight.dtype, weight.device, blas_settings(weight.dtype)
    return _has_one_chain(rows, *weight.shape, bias is not None, *like)


@functools.lru_cache(4096)
@torch.no_grad()
def _has_one_chain(
    rows: int, width: int, depth: int, biased: bool, dtype: torch.dtype, device: torch.device,
    _settings: object,
) -> bool:  # fmt: skip
    """Every output is compared, as cuBLAS may split the sums of only some tiles."""
    normal = seeded_normal(dtype, device)
    distinct, weight = normal(_DISTINCT_ROWS, depth), normal(width, depth)
    cancel_along(-1, distinct, weight)
    bias, repeats = 1e-4 * normal(width) if biased else None, ceil_div(rows, _DISTINCT_ROWS)
    expected = chained_matmul(distinct, weight, bias, dtype)
    with torch.autocast(device.type, enabled=False):
        found = torch.nn.functional.linear(distinct.repeat(repeats, 1)[:rows], weight, bias)
    whole, rest = found.tensor_split([(repeats - 1) * _DISTINCT_ROWS])
    # In place, as the result may be far larger than all that the call itself needs.
    differs = whole.view(repeats - 1, *expected.shape).sub_(expected).any()
    return not (differs | rest.sub_(expected[: len(rest)]).any())


def blas_settings(dtype: torch.dtype) -> tuple[object, ...]:
    """The switches that change which kernels cuBLAS picks for `dtype`."""
    matmul, library = torch.backends.cuda.matmul, torch.backends.cuda.preferred_blas_library()
    if dtype == torch.bfloat16:
        reduction = matmul.allow_bf16_reduced_precision_reduction
        return library, reduction, matmul.allow_bf16_reduced_precision_reduction_split_k
    if dtype == torch.float16:
        reduction = matmul.allow_fp16_reduced_precision_reduction
        split = matmul.allow_fp16_reduced_precision_reduction_split_k
        return library, reduction, split, matmul.allow_fp16_accumulation
    return library, matmul.fp32_precision


def _search(states: Tensor, weight: Tensor, bias: Tensor | None) -> LinearOrder | None:
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"linear met states of shape {list(states.shape)} and strides {list(states.stride())} for "
            "the first time while a CUDA graph was being captured; expected one call before the "
            "capture, or an explicit `splits`"
        )
    width, depth = weight.shape
    if depth > 1 and (states.stride(-1), weight.stride(-1)) != (1, 1):
        return None
    chunks = {ceil_div(depth, 64 * splits): splits for splits in range(_MOST_SPLITS, 0, -1)}
    orders = [
        LinearOrder(splits, late_bias)
        for late_bias in ((False,) if bias is None else (False, True))
        for splits in sorted(chunks.values())
    ]
    normal, outputs = seeded_normal(states.dtype, states.device), width * states.shape[:-1].numel()

    def matching(
        weight: Tensor, trials: list[tuple[Tensor, Tensor | None]]
    ) -> Iterator[LinearOrder]:
        expected = [torch.nn.functional.linear(_laid_out(x, states), weight, b) for x, b in trials]
        for order in orders:
            splits, late = [order.splits], order.late_bias
            ours = (joint_linear(x, [weight], [b], splits, late_bias=late) for x, b in trials)
            if all(map(torch.equal, ours, expected)):
                yield order

    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cuda", enabled=False):
        small_bias = None if bias is None else _laid_out(1e-4 * normal(width), bias)
        large_bias = None if bias is None else _laid_out(normal(width), bias)
        if weight.nbytes > _LARGEST_COPY:
            # Its own values must do, if they leave one order alone. Zeros, say, would not.
            repeats = min(ceil_div(_TELLING_OUTPUTS, outputs), 128)
            found = list(
                matching(weight, [(normal(states.shape), large_bias) for _ in range(repeats)])
            )
            if len(found) == 1:
                return found[0]
        values, cancelling = normal(width, depth), normal(states.shape)
        cancel_along(-1, cancelling, values)
        values = _laid_out(values, weight).detach().requires_grad_(weight.requires_grad)
        repeats = min(ceil_div(_ORDINARY_OUTPUTS, outputs), 16)
        ordinary = [(normal(states.shape), large_bias) for _ in range(repeats)]
        return next(matching(values, [(cancelling, small_bias), *ordinary]), None)


def _laid_out(values: Tensor, like: Tensor) -> Tensor:
    skipped = (like.data_ptr() & 15) // like.itemsize
    extent = Spec("trial", like.shape, like.stride(), like.dtype).extent // like.itemsize
    view = values.new_empty(skipped + extent).as_strided(like.shape, like.stride(), skipped)
    distinct = tuple(slice(None if stride else 1) for stride in like.stride())
    view[distinct] = values[distinct]
    return view
