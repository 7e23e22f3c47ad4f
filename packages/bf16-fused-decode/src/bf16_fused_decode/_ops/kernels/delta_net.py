"""A gated delta net: the short convolution, the delta rule and the gated norm.

The rule is always its recurrence, token by token, and each sum's order is spelt out. So no tiling
and no cut of a text changes a bit.

A token's part of `work` is, in fp32: its queries, keys and values, then each value head's decay
and each one's rate. The rule writes its results over the values.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ..._runtime.device.dependent_launch import let_next_start, prefetch, wait_for_previous
from ..._runtime.device.relocation import relocated
from .exact import fold_by_halves

_LANES = tl.constexpr(8)  # a sum over a key is so many chains, which are then folded
_LEAST_SPAN = tl.constexpr(8)  # of tokens, so that only the first span reads the state
_PREFETCHED = tl.constexpr(8)  # tokens ahead
_L2_EPS = tl.constexpr(1e-6)


@triton.jit
def _tokens_of(bounds, row: tl.tensor) -> tl.tuple:
    """A row's first token, and how many it has."""
    if bounds is None:
        first, count = row, tl.full([], 1, tl.int32)
    else:
        first = tl.load(bounds + row)
        count = tl.load(bounds + row + 1) - first
    return first.to(tl.int64), count


@triton.jit
def _silu(values: tl.tensor) -> tl.tensor:
    return values * tl.sigmoid(values)


@triton.jit
def _sum_of_rows(terms: tl.tensor) -> tl.tensor:
    """Neighbours first, since a thread holds those."""
    if terms.shape[1] == 1:
        total = terms
    else:
        total = _sum_of_rows(tl.sum(terms.reshape(terms.shape[0], terms.shape[1] // 2, 2), 2))
    return total


@triton.jit
def _columns(tile: tl.tensor) -> tl.tuple:
    """Of `[1, channels, taps]`, which lie side by side in a thread's registers."""
    if tile.shape[2] == 1:
        columns = (tile.reshape(1, tile.shape[1]),)
    else:
        halves = tile.reshape(1, tile.shape[1], 2, tile.shape[2] // 2).permute(0, 1, 3, 2).split()
        columns = _columns(halves[0]) + _columns(halves[1])
    return columns


@triton.jit
def _input_at(place: tl.tensor, head: tl.tuple, TAPS: tl.constexpr) -> tl.tensor:
    """A head's channels at a place of the row's new tokens. Those before 0 come from its state."""
    inputs, stride, earlier, live = head
    found = tl.load(inputs + tl.cast(place, tl.int64) * stride, live & (place >= 0), other=0)
    for tap in tl.static_range(1, TAPS):
        found = tl.where(place == tap - TAPS, earlier[tap], found)
    return found


@triton.jit
def _convolve_head(
    inputs, stride: tl.tensor, channel: tl.tensor, shared: tl.tuple, DIM: tl.constexpr,
    SCALE: tl.constexpr, V: tl.constexpr,
) -> None:  # fmt: skip
    """With a `SCALE`, each result gets that length."""
    TAPS: tl.constexpr = V.taps
    taps, states, work, begin, end, count, source, target = shared
    own = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    inputs, channels, live = inputs + own, channel + own, own < DIM
    numbers = tl.arange(0, triton.next_power_of_2(TAPS))[None, None, :]
    cells, is_cell = channels[:, :, None] * TAPS + numbers, live[:, :, None] & (numbers < TAPS)
    weights = _columns(tl.load(taps + cells, is_cell, other=0).to(tl.float32))
    old = states + source * (V.channels * TAPS) + cells
    state = tl.load(old, is_cell & (source >= 0) & (begin == 0), other=0)
    head, window = (inputs, stride, _columns(state), live), ()
    for tap in tl.static_range(1, TAPS):
        window += (_input_at(begin - TAPS + tap, head, TAPS).to(tl.float32),)
    if begin == 0 and target >= 0:
        for tap in tl.static_range(TAPS):
            latest = _input_at(count - TAPS + tap, head, TAPS)[:, :, None]
            state = tl.where((numbers == tap) & (count > 0), latest, state)
        tl.store(states + target * (V.channels * TAPS) + cells, state, is_cell)
    for place in range(begin, end):
        new = tl.load(inputs + place * tl.cast(stride, tl.int64), live, other=0).to(tl.float32)
        total, later = new * weights[TAPS - 1], ()
        for tap in tl.static_range(TAPS - 1):
            total = tl.fma(window[tap], weights[tap], total)
            later += (new if tap == TAPS - 2 else window[(tap + 1) % (TAPS - 1)],)
        total, window = _silu(total), later
        if SCALE is not None:
            total *= libdevice.rsqrt(_sum_of_rows(total * total) + _L2_EPS) * SCALE
        tl.store(work + place * tl.full([], V.pitch, tl.int64) + channels, total, live)


@triton.jit
def _of_value_head(
    values, strides: tl.tuple, token: tl.tensor, head: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    return values + token * strides[0] + head // V.group * strides[1] + head % V.group * strides[2]


@triton.jit
def short_convolution(
    query, key, value, steps, rates, taps, log_decays, step_biases, recent, address, bounds,
    sources, targets, work, query_strides: tl.tuple, key_strides: tl.tuple, value_strides: tl.tuple,
    step_strides: tl.tuple, rate_strides: tl.tuple, V: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is rows, programs that share a row's tokens, and the heads of all three kinds."""
    row, head = tl.program_id(0), tl.program_id(2)
    let_next_start(DEPENDENT)
    wait_for_previous(DEPENDENT)
    first, count = _tokens_of(bounds, row)
    source, target = tl.load(sources + row).to(tl.int64), tl.load(targets + row).to(tl.int64)
    work += first * V.pitch
    span = tl.maximum(tl.cdiv(count, tl.num_programs(1)), _LEAST_SPAN)
    begin = first.to(tl.int32) * 0 if bounds is None else tl.program_id(1) * span
    end = tl.minimum(begin + span, count)
    if begin > 0 and begin >= end:
        return
    shared = taps, relocated(recent, recent, address)[0], work, begin, end, count, source, target
    if head < V.key_heads:
        inputs = query + first * query_strides[0] + head * query_strides[1]
        _convolve_head(inputs, query_strides[0], head * V.dim, shared, V.dim, V.dim**-0.5, V)
    elif head < 2 * V.key_heads:
        inputs = key + first * key_strides[0] + (head - V.key_heads) * key_strides[1]
        _convolve_head(inputs, key_strides[0], head * V.dim, shared, V.dim, 1.0, V)
    else:
        head -= 2 * V.key_heads
        inputs = _of_value_head(value, value_strides, first, head, V)
        channel = 2 * V.key_heads * V.dim + head * V.value_dim
        _convolve_head(inputs, value_strides[0], channel, shared, V.value_dim, None, V)
        bias = tl.load(step_biases + head).to(tl.float32)
        speed = libdevice.exp(tl.load(log_decays + head).to(tl.float32))
        for place in range(begin, end, 32):
            places = (place + tl.arange(0, 32)).to(tl.int64)
            live, gates = places < end, work + places * V.pitch + V.channels + head
            step = tl.load(_of_value_head(steps, step_strides, first + places, head, V), live)
            rate = tl.load(_of_value_head(rates, rate_strides, first + places, head, V), live)
            step = step.to(tl.float32) + bias
            softplus = tl.maximum(step, 0) + libdevice.log1p(libdevice.exp(-tl.abs(step)))
            tl.store(gates, libdevice.exp(-speed * softplus), live)
            tl.store(gates + V.key_heads * V.group, tl.sigmoid(rate.to(tl.float32)), live)


@triton.jit
def _by_link(vector, DIM: tl.constexpr) -> tl.tuple:
    """A query or a key as columns `[lanes, 1]`, one for each link of the chains."""
    links = ()
    for link in tl.static_range(0, DIM // _LANES, 2):
        pairs = tl.arange(0, _LANES)[:, None] * (DIM // _LANES) + link + tl.arange(0, 2)[None, :]
        even, odd = tl.load(vector + pairs).split()
        links += (even[:, None], odd[:, None])
    return links


@triton.jit
def _read(state: tl.tuple, vector: tl.tuple) -> tl.tensor:
    """The state's product with a query or a key."""
    total = state[0] * vector[0]
    for link in tl.static_range(1, len(state)):
        total = tl.fma(state[link], vector[link].broadcast_to(total.shape), total)
    return fold_by_halves(total.trans())[None, :]


@triton.jit
def _update_of(token, places: tl.tuple, V: tl.constexpr) -> tl.tuple:
    """A token's key, value, decay and rate."""
    key, values, gates = places
    rate = tl.load(token + gates + V.key_heads * V.group)
    return _by_link(token + key, V.dim), tl.load(token + values), tl.load(token + gates), rate


@triton.jit
def _lines_of(query: tl.tensor, value: tl.tensor, gates: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """An element in each cache line that a program reads of a token."""
    lanes = tl.arange(0, 32)
    lines = query + lanes // 8 % 2 * V.key_heads * V.dim + tl.minimum(lanes % 8 * 32, V.dim - 1)
    others = tl.where(lanes < 24, value, gates + lanes % 2 * V.key_heads * V.group)
    return tl.where(lanes < 16, lines, others)


@triton.jit
def delta_rule(
    memory, address, bounds, sources, targets, work, V: tl.constexpr, COLUMNS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """A warp keeps some columns of one head's state in its registers, for all of a row's tokens."""
    LINKS: tl.constexpr = V.dim // _LANES
    BLOCKS: tl.constexpr = V.value_dim // COLUMNS
    HEADS: tl.constexpr = V.key_heads * V.group
    SIZE: tl.constexpr = V.dim * V.value_dim
    row, head = tl.program_id(0) // (BLOCKS * HEADS), tl.program_id(0) // BLOCKS % HEADS
    column = tl.program_id(0) % BLOCKS * COLUMNS
    columns = tl.arange(0, COLUMNS)[None, :]
    first, count = _tokens_of(bounds, row)
    source, target = tl.load(sources + row).to(tl.int64), tl.load(targets + row).to(tl.int64)
    memory = relocated(memory, memory, None if address is None else address + 1)[0] + head * SIZE
    let_next_start(DEPENDENT)
    if DEPENDENT:
        rows = tl.arange(0, triton.next_power_of_2(V.dim))
        starts = memory + source * HEADS * SIZE + rows * V.value_dim + column
        prefetch(starts, (rows < V.dim) & (source >= 0))
    wait_for_previous(DEPENDENT)
    cells = tl.arange(0, _LANES)[:, None] * LINKS * V.value_dim + column + columns
    state = ()
    for link in tl.static_range(LINKS):
        old = memory + source * HEADS * SIZE + link * V.value_dim + cells
        state += (tl.load(old, source >= 0, other=0),)

    query, first_value = (
        head // V.group * V.dim,
        2 * V.key_heads * V.dim + head * V.value_dim + column,
    )
    values = first_value + columns
    places = query + V.key_heads * V.dim, values, V.channels + head
    token = work + first * V.pitch
    lines = _lines_of(query, first_value, V.channels + head, V)
    if count > 0:
        coming = _update_of(token, places, V)
        for place in range(count):
            key, value, decay, rate = coming
            queries = _by_link(token + query, V.dim)
            if bounds is not None:  # even the L2 takes as long as a token's arithmetic
                ahead = tl.minimum(place + _PREFETCHED, count - 1) - place
                if DEPENDENT:
                    prefetch(token + ahead * V.pitch + lines, lines >= 0)
                coming = _update_of(token + tl.where(place + 1 < count, V.pitch, 0), places, V)
            change = ((value - decay * _read(state, key)) * rate).broadcast_to(cells.shape)
            updated = ()
            for link in tl.static_range(LINKS):
                updated += (
                    tl.fma(key[link].broadcast_to(cells.shape), change, state[link] * decay),
                )
            state = updated
            tl.store(token + values, _read(state, queries))
            token += V.pitch
    for link in tl.static_range(LINKS):
        new = memory + target * HEADS * SIZE + link * V.value_dim + cells
        tl.store(new, state[link], target >= 0)


@triton.jit(do_not_specialize=["tokens"])
def gated_norm(
    work, gate, gains, out, eps: float, tokens: int, gate_strides: tl.tuple, V: tl.constexpr,
    ROWS: tl.constexpr, DEPENDENT: tl.constexpr,
) -> None:  # fmt: skip
    """Each of a program's `ROWS` is one value head of one token."""
    HEADS: tl.constexpr = V.key_heads * V.group
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head = rows // HEADS, rows % HEADS
    channels = tl.arange(0, triton.next_power_of_2(V.value_dim))[None, :]
    live = (token < tokens) & (channels < V.value_dim)
    let_next_start(DEPENDENT)
    wait_for_previous(DEPENDENT)
    mixed = work + token * V.pitch + 2 * V.key_heads * V.dim + head * V.value_dim
    values = tl.load(mixed + channels, live, other=0)
    gates = tl.load(_of_value_head(gate, gate_strides, token, head, V) + channels, live)
    weights = tl.load(gains + channels, channels < V.value_dim).to(tl.float32)
    inverse = libdevice.rsqrt(_sum_of_rows(values * values) * (1 / V.value_dim) + eps)
    result = values * inverse * weights * _silu(gates.to(tl.float32))
    tl.store(out + rows * V.value_dim + channels, result, live)
