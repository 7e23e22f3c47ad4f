"""The kernels of a gated delta net."""

import itertools

import pytest
import torch
from torch.nn import functional

from bf16_fused_decode._model.batch import StateLayer
from bf16_fused_decode._model.delta_net import Inputs, mix
from bf16_fused_decode._ops.delta_net import NO_STATE, Moves, States
from kernel_testing import assert_close_to_float64, assert_same_bits

EPS = 1e-6
# Key heads, value heads for each, the two head sizes, and the taps.
SHAPES = [(1, 2, 32, 16, 4), (2, 1, 48, 48, 3)]


class Net:
    def __init__(self, device, shape, tokens):
        heads, group, dim, value_dim, taps = shape

        def normal(*size):
            return torch.randn(size, device=device).bfloat16()

        channels = heads * (2 * dim + group * value_dim)
        # Views with gaps, as a joint projection leaves them.
        self.inputs = Inputs(
            *normal(tokens, heads, 2, dim).unbind(2),
            *normal(tokens, 2, heads, group, value_dim).unbind(1),
            *(3 * normal(tokens, heads, group, 2)).unbind(3),
        )
        values = heads * group
        self.weights = [
            normal(channels, taps),
            normal(values) - 2,
            normal(values),
            normal(value_dim),
        ]
        self.states = States(normal(6, channels, taps), normal(6, values, dim, value_dim).float())

    def run(self, tokens, sources, targets, bounds=None):
        given = [
            x and self.weights[0].new_tensor(x, dtype=torch.int32)
            for x in (sources, targets, bounds)
        ]
        layer = StateLayer(self.states, Moves(*given))
        return mix([x[tokens] for x in self.inputs], self.weights, EPS, layer)

    def in_float64(self, tokens, source):
        """The results, and the states after them."""
        query, key, value, gate, steps, rates = (x[tokens].double() for x in self.inputs)
        taps, log_decays, biases, gains = (x.double() for x in self.weights)
        recent, memory = (x[source].double() * (source != NO_STATE) for x in self.states[:2])
        parts, group, results = (query, key, value), value.shape[2], []
        for place, new in enumerate(torch.cat([x.flatten(1) for x in parts], 1)):
            recent = torch.cat([recent[:, 1:], new[:, None]], 1)
            convolved = functional.silu((recent * taps).sum(1)).split([x[0].numel() for x in parts])
            q, k, v = (x.view(-1, like.shape[-1]) for x, like in zip(convolved, parts, strict=True))
            q, k = (
                (x / (x.square().sum(1, True) + EPS).sqrt()).repeat_interleave(group, 0)
                for x in (q, k)
            )
            decay = (-log_decays.exp() * functional.softplus(steps[place].flatten() + biases)).exp()
            memory = memory * decay[:, None, None]
            change = (v - torch.einsum("hk,hkv->hv", k, memory)) * rates[place].sigmoid().view(
                -1, 1
            )
            memory = memory + k[:, :, None] * change[:, None]
            read = torch.einsum("hk,hkv->hv", q, memory) / q.shape[1] ** 0.5
            normed = functional.rms_norm(read, gains.shape, gains, EPS)
            results.append(normed.flatten() * functional.silu(gate[place].flatten()))
        return torch.stack(results), recent, memory


def shapes_and_tokens(device):
    return [(shape, 12) for shape in SHAPES] + [((16, 2, 128, 128, 4), 700)] * (
        device.type == "cuda"
    )


def test_results_and_states_are_the_recurrences(device):
    for shape, tokens in shapes_and_tokens(device):
        net, bounds, sources = Net(device, shape, tokens), [0, 2, 2, tokens], [1, 0, NO_STATE]
        rows = [(slice(0, 2), 1, 4), (slice(2, tokens), NO_STATE, 3)]
        expected, before = [net.in_float64(*row[:2]) for row in rows], net.states.memory.clone()
        found = net.run(slice(None), sources, [4, 5, 3], bounds)
        for (part, _, target), (results, recent, memory) in zip(rows, expected, strict=True):
            assert_close_to_float64(found[part], results, atol=1e-4)
            assert_same_bits(net.states.recent[target], recent.bfloat16())
            assert (net.states.memory[target] - memory).abs().max() < 1e-5 * memory.abs().max()
        assert_same_bits(net.states.memory[:3], before[:3])
        assert_same_bits(net.states.memory[5], before[0])  # a row without tokens


def test_chunks_and_steps_have_the_bits_of_a_whole_text(device):
    for shape, tokens in shapes_and_tokens(device):
        net = Net(device, shape, tokens)
        whole = net.run(slice(None), [NO_STATE], [5], [0, tokens])
        cuts, source = [0, 1, 3, 4, tokens - 2, tokens - 1, tokens], NO_STATE
        for number, (begin, end) in enumerate(itertools.pairwise(cuts)):
            if end - begin == 1:  # a step, beside an idle row
                part = net.run([0, begin], [NO_STATE, source], [NO_STATE, number % 2])[1:]
            else:
                part = net.run(slice(begin, end), [source], [number % 2], [0, end - begin])
            assert_same_bits(part, whole[begin:end])
            source = number % 2
        assert_same_bits(net.states.memory[source], net.states.memory[5])


def test_an_odd_head_size_is_refused(device):
    with pytest.raises(ValueError, match="heads of 24 and 16; expected multiples of 16"):
        Net(device, (1, 1, 24, 16, 4), 1).run([0], [0], [1])
