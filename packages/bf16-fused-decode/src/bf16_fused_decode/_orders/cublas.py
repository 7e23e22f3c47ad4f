"""Find by experiment how `F.linear` cuts its sum and where it adds its bias."""

import functools
from typing import NamedTuple

import torch

from .._joint_linear import joint_linear
from .._runtime.integers import ceil_div
from .._runtime.spec import Spec
from .cancelling import cancel_along, seeded_normal

Tensor = torch.Tensor
_MOST_SPLITS = 32
_ORDINARY_OUTPUTS = 1 << 14  # compared after a match, to check the roundings as well as the order


class LinearOrder(NamedTuple):
    splits: int
    late_bias: bool = False  # added to the rounded product, as ATen does for some views


class _Layout(NamedTuple):
    """Strides and alignment choose among ATen's paths and among cuBLAS's kernels."""

    shape: torch.Size
    strides: tuple[int, ...]
    misalignment: int

    def holding(self, values: Tensor) -> Tensor:
        extent = Spec("trial", self.shape, self.strides, values.dtype).extent
        memory = values.new_empty((self.misalignment + extent) // values.itemsize)
        view = memory.as_strided(self.shape, self.strides, self.misalignment // values.itemsize)
        distinct = tuple(slice(None if stride else 1) for stride in self.strides)
        view[distinct] = values[distinct]
        return view


def find_order(states: Tensor, weight: Tensor, bias: Tensor | None) -> LinearOrder | None:
    if not states.is_cuda or states.numel() == 0 or weight.numel() == 0:
        return LinearOrder(1)
    dtype = states.dtype
    layouts = [
        None if t is None else (t.shape, t.stride(), t.data_ptr() & 15)
        for t in (states, weight, bias)
    ]
    # ATen flattens a view's rows for a weight that takes gradients, even while autograd is off.
    return _search(*layouts, weight.requires_grad, dtype, states.device, blas_settings(dtype))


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


@functools.cache
def _search(
    states_layout: tuple,
    weight_layout: tuple,
    bias_layout: tuple | None,
    trainable: bool,
    dtype: torch.dtype,
    device: torch.device,
    _settings: object,
) -> LinearOrder | None:
    of_states, of_weight = _Layout(*states_layout), _Layout(*weight_layout)
    shape, (width, depth) = of_states.shape, of_weight.shape
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"linear met states of shape {list(shape)} and strides {list(of_states.strides)} for the "
            "first time while a CUDA graph was being captured; expected one call before the "
            "capture, or an explicit `splits`"
        )
    if depth > 1 and (of_states.strides[-1], of_weight.strides[-1]) != (1, 1):
        return None

    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cuda", enabled=False):
        normal = seeded_normal(dtype, device)
        weight, cancelling = normal(width, depth), normal(shape)
        cancel_along(-1, cancelling, weight)
        weight = of_weight.holding(weight).detach().requires_grad_(trainable)
        small_bias = bias = None
        if bias_layout:
            small_bias, bias = (_Layout(*bias_layout).holding(n * normal(width)) for n in (1e-4, 1))
        repeats = min(ceil_div(_ORDINARY_OUTPUTS, width * shape[:-1].numel()), 16)
        trials = [(cancelling, small_bias), *[(normal(shape), bias) for _ in range(repeats)]]
        expected = [
            torch.nn.functional.linear(of_states.holding(states), weight, bias)
            for states, bias in trials
        ]

        def matches(order: LinearOrder) -> bool:
            return all(
                torch.equal(
                    joint_linear(
                        states, [weight], [bias], [order.splits], late_bias=order.late_bias
                    ),
                    result,
                )
                for (states, bias), result in zip(trials, expected, strict=True)
            )

        chunks = {ceil_div(depth, 64 * splits): splits for splits in range(_MOST_SPLITS, 0, -1)}
        orders = [
            LinearOrder(splits, late_bias)
            for late_bias in ((False, True) if bias_layout else (False,))
            for splits in sorted(chunks.values())
        ]
        return next(filter(matches, orders), None)
