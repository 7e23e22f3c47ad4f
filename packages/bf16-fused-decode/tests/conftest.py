import contextlib

import pytest
import torch
from torch.nn.functional import linear, rms_norm, silu, softplus

from bf16_fused_decode import reference
from bf16_fused_decode._engine import memory, runner
from bf16_fused_decode._model import base_ops, invariant, op_checks
from bf16_fused_decode._ops import cache_write, chained_linear, delta_net, norm, pages
from bf16_fused_decode._paged import operator as paged
from kernel_testing import assert_close_to_float64, assert_same_bits, chained_dots, share_differing


@pytest.fixture(scope="session")
def assert_like_eager(device):
    """Equal bits where the order of each sum is known to be eager's; else a rare last bit.

    The orders are those of an H100's or H200's libraries. `known_order=False` marks a shape for
    which cuBLAS takes another kernel.
    """
    on_hopper = device.type == "cuda" and torch.cuda.get_device_capability() == (9, 0)

    def compare(actual, expected, known_order=True):
        if on_hopper and known_order:
            assert_same_bits(actual, expected, any_nan=True)
            return
        # One flipped score or weight moves a whole head, by less than a last place of its size.
        size = expected.double().nan_to_num(posinf=0, neginf=0).abs().amax(-1, keepdim=True)
        atol = 2 * torch.finfo(actual.dtype).eps * size
        assert_close_to_float64(actual, expected.double(), atol=atol)
        # A missing rounding point changes a quarter of the outputs or more.
        assert share_differing(actual, expected) < 0.1

    return compare


@pytest.fixture
def _exact_ops(device, monkeypatch):
    """The interpreter's sums are numpy's, so there the tests of the loop run the model's own ops."""
    if device.type == "cpu":
        monkeypatch.setattr(op_checks.OpChecks, "_passes", lambda *_, **__: False)
        monkeypatch.setattr(op_checks.OpChecks, "one_chain", lambda *_, **__: False)
        monkeypatch.setattr(cache_write.cache_write_op, "run", write_plainly)
        monkeypatch.setattr(pages.read_op, "run", read_plainly)


def read_plainly(call):
    entries, _, ends, _ = call.spans[:, :, None].long()
    length = call.is_token.shape[1]
    slots = (ends - length).clamp(min=call.skipped) + torch.arange(length)
    places, within = entries + slots.minimum(ends - 1).clamp(min=0) // 16, slots % 16
    holes = call.holes[places].masked_fill(slots >= ends, -1)
    call.is_token.copy_(holes >> within & 1 == 0)
    live = holes != -1 if call.with_padding else call.is_token != 0
    for source, out in ((call.keys, call.keys_out), (call.values, call.values_out)):
        found = source[call.table[places], :, within]
        out.copy_(found.masked_fill(~live[:, :, None, None], 0).transpose(1, 2))


def write_plainly(call):
    dim, rotated = call.keys.shape[3], call.cos.shape[2]

    def turned(states, gains, eps):
        heads = states.unflatten(2, (-1, dim))
        if gains is not None:
            heads = reference.rmsnorm(heads, gains, eps, style=call.norm_style)
        part, rest = heads[..., :rotated], heads[..., rotated:]
        swapped = torch.cat([-part[..., rotated // 2 :], part[..., : rotated // 2]], -1)
        part = part * call.cos[:, :, None] + swapped * call.sin[:, :, None]
        return torch.cat([part.to(heads.dtype), rest], -1)

    call.query_out.copy_(turned(call.query, call.query_gains, call.query_eps).flatten(2))
    places = call.slots // 16, slice(None), call.slots % 16
    call.keys[places] = turned(call.key, call.key_gains, call.key_eps).flatten(0, 1)
    call.values[places] = call.value.unflatten(2, (-1, call.values.shape[3])).flatten(0, 1)


@pytest.fixture
def _plain_norms_and_rotary(device, monkeypatch):
    """Their kernels have a program for each token, which is most of the interpreter's time."""
    if device.type == "cpu":
        monkeypatch.setattr(norm.norm_op, "run", norm._run_reference)
        monkeypatch.setattr(cache_write.cache_write_op, "run", write_plainly)
        monkeypatch.setattr(pages.read_op, "run", read_plainly)


def attend_plainly(call):
    out = paged.reference.paged_decode_attention(
        call.query.double(), call.key_cache, call.value_cache, call.block_table,
        call.seq_lens, scale=call.scale, cu_seqlens_q=call.cu_seqlens_q, table_rows=call.table_rows,
        window=call.window or None, softcap=call.softcap or None, sinks=call.sinks,
    )  # fmt: skip
    call.out.copy_(out.float())  # or float64's last bit would decide the ties of an even mean


@pytest.fixture
def _plain_sums(device, monkeypatch):
    """For the invariant mode. In float64, the order of a sum does not show."""

    def product(states, weight, bias, dtype, _=None):
        return (states.double() @ weight.double().T + (0 if bias is None else bias)).to(dtype)

    def experts(_, module, *given):
        return module(*given)

    if device.type == "cpu":
        monkeypatch.setattr(chained_linear, "chained_product", product)
        monkeypatch.setattr(base_ops, "chained_product", product)
        monkeypatch.setattr(base_ops, "MOST_ROWS", 0)
        monkeypatch.setattr(invariant.InvariantOps, "mixture", experts)
        monkeypatch.setattr(invariant.InvariantOps, "activate", base_ops.EagerOps.activate)
        monkeypatch.setattr(paged.attention_op, "run", attend_plainly)


def mix_plainly(call):
    """In float64 within a token, so that the order of a sum does not show."""
    bounds = range(len(call.sources) + 1) if call.bounds is None else call.bounds.tolist()
    parts, group = (call.query, call.key, call.value), call.value.shape[2]
    channels = torch.cat([x.flatten(1) for x in parts], 1)
    call.out.zero_()
    steps = softplus(call.steps.flatten(1).double() + call.step_biases)
    decays, rates = (-call.log_decays.double().exp() * steps).exp(), call.rates.double().sigmoid()
    for row, (source, target) in enumerate(zip(call.sources, call.targets, strict=True)):
        recent, state = (
            x[source] if source >= 0 else torch.zeros_like(x[0]) for x in (call.recent, call.memory)
        )
        for token in range(bounds[row], bounds[row + 1]):
            recent = torch.cat([recent[:, 1:], channels[token, :, None]], 1)
            convolved = silu((recent.double() * call.taps).sum(1)).split(
                [x[0].numel() for x in parts]
            )
            query, key, value = (
                x.view(-1, y.shape[-1], 1) for x, y in zip(convolved, parts, strict=True)
            )
            query, key = (
                (x / (x.mT @ x + 1e-6).sqrt()).repeat_interleave(group, 0) for x in (query, key)
            )
            state = state * decays[token, :, None, None]
            state = (
                state + key * (value.mT - key.mT @ state) * rates[token].view(-1, 1, 1)
            ).float()
            read = (query.mT @ state.double())[:, 0] / query.shape[1] ** 0.5
            normed = rms_norm(read, call.gains.shape, call.gains.double(), call.eps)
            call.out[token] = normed.flatten() * silu(call.gate[token].double().flatten())
        if target >= 0:
            call.recent[target], call.memory[target] = recent, state


@pytest.fixture
def _plain_delta_nets(device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(delta_net.delta_net_op, "run", mix_plainly)


@pytest.fixture
def _checked_anywhere(device, monkeypatch):
    """No search finds the order of a CPU's products, so there a trial of ours could pass by luck."""

    def joint(states, weights, biases, _, activation, downs):
        parts = [linear(states, *layer) for layer in zip(weights, biases, strict=True)]
        if activation:
            return reference.gated_activation(*parts, activation=activation)
        return torch.cat(parts, -1)

    monkeypatch.setattr(op_checks, "checks_orders", lambda _: True)
    if device.type == "cpu":
        monkeypatch.setattr(base_ops, "joint_linear", joint)


@pytest.fixture
def _chained_dots(device):
    with chained_dots() if device.type == "cpu" else contextlib.nullcontext():
        yield


class RunsAtLaunch:
    """A graph's stand-in, for the interpreter."""

    def __init__(self, step, *_):
        self._step = step

    def launch(self):
        self.result = self._step()

    def join(self):
        pass


@pytest.fixture
def captures(device, monkeypatch):
    """One item for each graph that the engine makes, on a CPU too."""
    made, kind = [], runner.CudaGraph if device.type == "cuda" else RunsAtLaunch
    monkeypatch.setattr(runner, "has_graphs", lambda _: True)
    monkeypatch.setattr(runner, "CudaGraph", lambda *given: (made.append(1), kind(*given))[1])
    return made


@pytest.fixture
def _plain_invariant_ops(_plain_norms_and_rotary, _plain_sums, _plain_delta_nets):
    """For tests of the invariant mode's loops."""


@pytest.fixture
def leave_free(monkeypatch):
    """Sets the card's free bytes. A small model's passes would dwarf its cache, so they count little."""

    def with_small_passes(self, *given, usual=memory.Footprint.__init__):
        usual(self, *given)
        self.token = self.logits = self.head = 64

    monkeypatch.setattr(memory.Footprint, "__init__", with_small_passes)
    return lambda count: monkeypatch.setattr(memory, "free_bytes", lambda _: count)
