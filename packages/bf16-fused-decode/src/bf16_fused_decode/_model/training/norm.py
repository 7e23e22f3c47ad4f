"""An RMS norm that sums each row as it would a row alone."""

from typing import Any

import torch

from ..._compat.modules import stand_in
from ..._ops import reference
from ..._ops.chained_linear import DTYPE
from ..._ops.gradients import with_gradient_of
from ..._ops.norm import LARGEST_SIZE, STYLES
from ..._runtime.wrappers import class_of
from ..base_ops import fused_norm, norm_eps, norm_weight
from .orders import ours

Tensor = torch.Tensor
_styles: dict[object, str | None] = {}


@ours
def norm(style: str, module: Any, states: Tensor) -> Tensor:
    require_half("a norm", states)
    eps = norm_eps(module)

    def plain(states: Tensor, weight: Tensor) -> Tensor:
        return torch.rms_norm(states, weight.shape, weight + 1 if style == "gemma" else weight, eps)

    return with_gradient_of(
        plain,
        lambda states, weight: fused_norm(states, None, weight, eps, style, eager_rows=0)[0],
        states if states.stride(-1) == 1 else states.contiguous(),
        norm_weight(module, states).to(DTYPE),
    )


def require_half(receiver: str, states: Tensor) -> None:
    if states.dtype != DTYPE:
        raise ValueError(
            f"{receiver} got states in {states.dtype}; the invariant mode expects bfloat16, "
            "so FSDP's param_dtype must be that or None"
        )


def norm_style(module: Any) -> str | None:
    """That of our kernel's which has the bits of the module's own code, if one has."""
    own, kind = vars(module), class_of(module)
    if not isinstance(own.get("eps", own.get("variance_epsilon")), float):
        return None
    shapes = {name: tuple(x.shape) for name, x in module.state_dict(keep_vars=True).items()}
    shape = shapes.pop("weight", ())
    code = getattr(kind.forward, "__code__", None)
    fits = len(shape) == 1 and 0 < shape[0] <= LARGEST_SIZE
    if shapes or not (fits and code and code.co_argcount == 2):
        return None
    key = kind, shape, *[x for x in own.values() if type(x) in (bool, int, float, str)]
    if key not in _styles:
        _styles[key] = _style_by_trial(module, shape[0])
    return _styles[key]


@torch.no_grad()
def _style_by_trial(module: Any, size: int) -> str | None:
    """On the CPU, where the same ops give the same bits. Small rows show where `eps` goes."""
    seeded, eps = torch.Generator().manual_seed(0), norm_eps(module)
    values = torch.randn(65, size, generator=seeded, device="cpu")
    values[1:] *= torch.logspace(-5, 2, 64, device="cpu")[:, None]
    weight, states = values[0].to(DTYPE), values[None, 1:].to(DTYPE)
    with torch.autocast("cpu", enabled=False):
        try:
            found = class_of(module).forward(stand_in(module, weight=weight), states)
        except (IndexError, RuntimeError, ValueError):  # it takes states of another shape
            return None
        results = {style: reference.rmsnorm(states, weight, eps, style=style) for style in STYLES}
    same = (style for style, x in results.items() if x.dtype == found.dtype and x.equal(found))
    return next(same, None)
