"""Adding LoRA's updates to the base layers' results."""

import triton
import triton.language as tl

from ..._runtime.device.dependent_launch import let_next_start, prefetch, wait_for_previous
from .activation import gated
from .exact import rounded


@triton.jit
def _added(result: tl.tensor, update: tl.tensor, scaling: tl.tensor) -> tl.tensor:
    scaled = rounded(update.to(tl.float32) * scaling, update.dtype)
    return (result.to(tl.float32) + scaled).to(result.dtype)


@triton.jit
def _updated(
    base, update, scaling: tl.tensor, row: tl.tensor, columns: tl.tensor, width: tl.tensor
) -> tl.tensor:
    result = tl.load(base + columns, columns < width)
    if update is not None:
        result = _added(result, tl.load(update + row * width + columns, columns < width), scaling)
    return result


@triton.jit
def add_updates(
    base, update_0, update_1, update_2, out, scaling_0: float, scaling_1: float, scaling_2: float,
    width_0: int, width_1: int, width_2: int,
    ACTIVATION: tl.constexpr, BLOCK: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """Up to three layers side by side or, with an `ACTIVATION`, two as gate and up."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    start = row * (width_0 + width_1 + width_2)
    let_next_start(DEPENDENT)
    wait_for_previous(DEPENDENT)
    first = _updated(base + start, update_0, scaling_0, row, columns, width_0)
    second = _updated(base + start + width_0, update_1, scaling_1, row, columns, width_1)
    if ACTIVATION is None:
        third = _updated(
            base + start + width_0 + width_1, update_2, scaling_2, row, columns, width_2
        )
        tl.store(out + start + columns, first, columns < width_0)
        tl.store(out + start + width_0 + columns, second, columns < width_1)
        tl.store(out + start + width_0 + width_1 + columns, third, columns < width_2)
    else:
        tl.store(out + row * width_0 + columns, gated(first, second, ACTIVATION), columns < width_0)


@triton.jit(do_not_specialize=["rows"])
def add_low_rank(
    base, update_0, update_1, update_2, out, scaling_0: float, scaling_1: float, scaling_2: float,
    rows: int, width_0: int, width_1: int, width_2: int,
    RANK: tl.constexpr, RANK_BLOCK: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """The same from each adapter's second weight. A row of `base` ends in their first products."""
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    numbers = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[None, :]
    depth, live = tl.arange(0, RANK_BLOCK)[:, None], numbers < rows
    ups, scalings = (update_0, update_1, update_2), (scaling_0, scaling_1, scaling_2)
    widths, total = (width_0, width_1, width_2), width_0 + width_1 + width_2
    adapters = (update_0 is not None) + (update_1 is not None) + (update_2 is not None)
    base += numbers * (total + RANK * adapters)
    # The down projection follows a gate. Started early, its programs crowd onto few multiprocessors.
    let_next_start(DEPENDENT and ACTIVATION is None)
    for part in tl.static_range(3):
        if DEPENDENT and ups[part] is not None:
            prefetch(ups[part] + columns * RANK, columns < widths[part])
    wait_for_previous(DEPENDENT)
    lows, first, results = base + total + depth, 0, ()
    for part in tl.static_range(3):
        result = tl.load(base + first + columns, live & (columns < widths[part]), other=0)
        if ups[part] is not None:
            inside = (columns < widths[part]) & (tl.trans(depth) < RANK)
            weights = tl.load(ups[part] + columns * RANK + tl.trans(depth), inside, other=0)
            update = tl.dot(weights, tl.load(lows, live & (depth < RANK), other=0))
            result = _added(result, update.to(result.dtype), scalings[part])
            lows += RANK
        results += (result,)
        first += widths[part]
    if ACTIVATION is None:
        out += numbers * total + columns
        for part in tl.static_range(3):
            tl.store(out, results[part], live & (columns < widths[part]))
            out += widths[part]
    else:
        result = gated(results[0], results[1], ACTIVATION)  # type: ignore[misc]
        tl.store(out + numbers * width_0 + columns, result, live & (columns < width_0))
