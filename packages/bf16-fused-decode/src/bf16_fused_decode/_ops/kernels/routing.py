"""What lies around the experts' products: the choice among them, and the sum of their results."""

import triton
import triton.language as tl

from ..._runtime.device.dependent_launch import let_next_start, wait_for_previous
from .exact import fold_by_halves
from .softmax import MINUS_INFINITY, softmax_in_registers

_SORTED = tl.constexpr(32)


@triton.jit
def _sorted_as_aten(keys: tl.tensor, items: tl.tensor) -> tl.tuple:
    """Descending, by ATen's bitonic network, which decides the order of ties. Item -1 is padding."""
    places = tl.arange(0, _SORTED)
    for level in tl.static_range(1, 6):
        for shift in tl.static_range(level - 1, -1, -1):
            partners, first = places ^ (1 << shift), places & (1 << shift) == 0
            other_keys, other_items = tl.gather(keys, partners, 0), tl.gather(items, partners, 0)
            greater = tl.where(first, keys > other_keys, other_keys > keys)
            first_item, second_item = (
                tl.where(first, items, other_items),
                tl.where(first, other_items, items),
            )
            in_order = (greater & (first_item >= 0)) | (second_item < 0)
            swaps = in_order == (places & (1 << level) != 0)
            keys, items = tl.where(swaps, other_keys, keys), tl.where(swaps, other_items, items)
    return keys, items


@triton.jit
def choose_experts(
    logits,
    weights,
    chosen,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    TOP: tl.constexpr,
    NORMALISED: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """For one contiguous row: a softmax, its `TOP` largest as `topk` gives them, and their shares."""
    row, experts, places = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.arange(0, _SORTED)
    let_next_start(DEPENDENT)
    wait_for_previous(DEPENDENT)
    scores = tl.load(logits + row * EXPERTS + experts, experts < EXPERTS, other=MINUS_INFINITY)
    shares = softmax_in_registers(
        scores.to(tl.float32)[None, :], None, EXPERTS, tl.float32
    ).reshape(BLOCK)
    # As integers they keep their order, and a warp finds their maximum in one instruction.
    left = tl.where(experts < EXPERTS, shares.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1)
    keys, items = tl.zeros([_SORTED], tl.int32), tl.full([_SORTED], -1, tl.int32)
    for place in tl.static_range(TOP):
        key = tl.max(left)
        item = tl.min(tl.where(left == key, experts, BLOCK))
        keys, items = tl.where(places == place, key, keys), tl.where(places == place, item, items)
        left = tl.where(experts == item, -1, left)
    # ATen first gathers those above the least by index, and then those equal to it.
    turns = tl.where(places < TOP, items + tl.where(keys == key, BLOCK, 0), 2 * BLOCK + places)
    ranks = places * 0
    for place in tl.static_range(TOP):
        ranks += (tl.gather(turns, places * 0 + place, 0) < turns).to(tl.int32)
    sources = places
    for place in tl.static_range(TOP):
        sources = tl.where(tl.gather(ranks, places * 0 + place, 0) == places, place, sources)
    keys, items = _sorted_as_aten(tl.gather(keys, sources, 0), tl.gather(items, sources, 0))
    top = tl.where(places < TOP, keys.to(tl.float32, bitcast=True), 0.0)
    if NORMALISED:
        top = tl.div_rn(top, fold_by_halves(top[None, :]))
    tl.store(weights + row * TOP + places, top, places < TOP)
    tl.store(chosen + row * TOP + places, items, places < TOP)


@triton.jit
def sum_experts(
    results, out, width: int, TOP: tl.constexpr, BLOCK: tl.constexpr, DEPENDENT: tl.constexpr
) -> None:
    """Over the middle axis of contiguous `[rows, TOP, width]`, as ATen does: in four sums."""
    blocks = tl.cdiv(width, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    let_next_start(DEPENDENT)
    wait_for_previous(DEPENDENT)
    total = tl.zeros([BLOCK], tl.float32)
    for lane in tl.static_range(min(TOP, 4)):
        part = tl.zeros([BLOCK], tl.float32)
        for place in tl.static_range(lane, TOP, 4):
            part += tl.load(results + (row * TOP + place) * width + columns, columns < width).to(
                tl.float32
            )
        total += part
    tl.store(out + row * width + columns, total, columns < width)
