"""Comparisons whose failures say where and by how much."""

import torch

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SHOWN = 5


def assert_same_bits(
    actual: torch.Tensor, expected: torch.Tensor, *, any_nan: bool = False
) -> None:
    """Equal bits, signed zeros included. `any_nan` lets NaNs of different payloads match."""
    differs = _differing(actual, expected, any_nan)
    if differs.any():
        steps = (_in_value_order(actual) - _in_value_order(expected)).abs() * differs
        _fail(f"by up to {int(steps.max())} ulp", differs, steps, actual, expected)


def share_differing(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The share of elements whose bits differ. All NaNs count as equal."""
    return float(_differing(actual, expected, any_nan=True).sum()) / max(actual.numel(), 1)


def assert_close_to_float64(
    actual: torch.Tensor,
    exact: torch.Tensor,
    *,
    ulps: float = 1.0,
    atol: float | torch.Tensor = 0.0,
) -> None:
    """Within `atol` plus `ulps` last places of `actual`'s dtype. NaN and infinity must match."""
    if exact.dtype != torch.float64 or actual.shape != exact.shape:
        raise AssertionError(
            f"got {list(actual.shape)} to compare with {exact.dtype} {list(exact.shape)}; "
            "expected float64 of the same shape"
        )
    wide, exact = actual.double(), exact.to(actual.device)
    limits = torch.finfo(actual.dtype)
    last_place = limits.eps * torch.exp2(exact.abs().clamp(min=limits.tiny).log2().floor())
    excess = (wide - exact).abs() / (ulps * last_place + atol)
    matches = (wide == exact) | (wide.isnan() & exact.isnan())
    excess = excess.nan_to_num(nan=torch.inf, posinf=torch.inf).masked_fill(matches, 0)
    if (excess > 1).any():
        _fail(f"by up to {float(excess.max()):.3g}x the tolerance", excess > 1, excess, wide, exact)


def _differing(actual: torch.Tensor, expected: torch.Tensor, any_nan: bool) -> torch.Tensor:
    if actual.shape != expected.shape or actual.dtype != expected.dtype:
        raise AssertionError(
            f"got {actual.dtype} {list(actual.shape)}, "
            f"expected {expected.dtype} {list(expected.shape)}"
        )
    integers = _INTEGERS[actual.itemsize]
    differs = actual.view(integers) != expected.view(integers)
    if any_nan and actual.is_floating_point():
        differs &= ~(actual.float().isnan() & expected.float().isnan())
    return differs


def _in_value_order(tensor: torch.Tensor) -> torch.Tensor:
    """Integers that differ by one between neighbouring values."""
    if not tensor.is_floating_point():
        return tensor.long()
    bits = tensor.view(_INTEGERS[tensor.itemsize])
    return torch.where(bits < 0, torch.iinfo(bits.dtype).min - bits.long(), bits.long())


def _fail(
    how_much: str,
    wrong: torch.Tensor,
    badness: torch.Tensor,
    actual: torch.Tensor,
    expected: torch.Tensor,
) -> None:
    count = int(wrong.sum())
    lines = [f"{count} of {wrong.numel()} elements differ, {how_much}; the worst:"]
    for place in wrong.nonzero()[badness[wrong].topk(min(count, _SHOWN)).indices].tolist():
        got, wanted = (tensor[tuple(place)].double().item() for tensor in (actual, expected))
        lines.append(f"  at {place}: got {got!r}, expected {wanted!r}")
    raise AssertionError("\n".join(lines))
