"""The kernels that lay out a step, keep its tokens and look up drafts, beside plain Python."""

import random

import pytest
import torch

from bf16_fused_decode._ops import seats as ops
from bf16_fused_decode._ops.pages import PAGE
from kernel_testing import compile_without_gpu
from kernel_testing.slow import slow_but

ROOM = 2200  # more than two blocks of a search


def integers(device, values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def seated(device, texts, prompt_lengths):
    filled = [text + [99] * (ROOM - len(text)) for text in texts]
    origins = [[10 + seat, length] for seat, length in enumerate(prompt_lengths)]
    return ops.Seats(*(integers(device, x) for x in (filled, list(map(len, texts)), origins)))


def plain_drafts(texts, prompt_lengths, sources, longest, count):
    own, matches = texts[sources[0]], []
    for number, seat in enumerate(sources):
        for place in range(prompt_lengths[seat] if number else 0, len(texts[seat]) * (seat >= 0)):
            backs = range(1, min(longest, place, len(own)) + 1)
            run = next((n - 1 for n in backs if texts[seat][place - n] != own[-n]), len(backs))
            matches += [(run, -number, place)] * (run > 0)
    _, number, place = max(matches, default=(0, 0, len(own) - 1))
    return (texts[sources[-number]][place:] * count)[:count]


@pytest.mark.parametrize("seed", slow_but(range(8), 0, 1))
def test_drafts_follow_the_longest_match(device, seed):
    draw = random.Random(seed)
    lengths = [1, 2, draw.randint(3, 40), draw.randint(1025, 2100)]
    texts = [draw.choices(range(3 + seed), k=length) for length in lengths]
    prompts = [draw.randint(1, length) for length in lengths]
    sources = [[0, -1], [1, 2], [2, 3], [3, 2]]
    longest, count = draw.choice([2, 8, 15]), draw.randint(1, 16)
    seats = seated(device, texts, prompts)
    ops.look_up_op.run(ops.LookUp(*seats, integers(device, sources), count, longest))
    for text, own, found in zip(texts, sources, seats.texts.tolist(), strict=True):
        drafts = plain_drafts(texts, prompts, own, longest, count)
        assert found[: len(text) + count + 1] == [*text, *drafts, 99]


def test_a_row_keeps_its_tokens_up_to_a_wrong_draft_a_doubt_or_a_failure(device):
    seats = seated(device, [[7, 1, 2, 3]] * 6, [1] * 6)
    seats.lengths.fill_(1)
    chosen = [[1, 2, 3], [1, 5, 3], [5, 2, 3], [1, 2, 3], [1, 2, 3], [5, 2, 3]]
    uncertain, failed = torch.zeros(2, 6, 3, dtype=torch.bool, device=device)
    uncertain[3, 1] = uncertain[4, 0] = failed[4, 0] = uncertain[5, 1] = failed[5, 2] = True
    report, plan = integers(device, [[0] * 6] * 6), integers(device, [list(range(6))] * 3)
    tokens = integers(device, chosen).long()
    ops.keep_op.run(ops.Keep(*seats[:2], plan, tokens, uncertain, failed, report, 3))
    assert report[:, :3].tolist() == [
        *([3, 3, 0], [2, 1, 0], [1, 0, 0], [1, 3, ops.DOUBTFUL], [0, 3, ops.FAILED], [1, 0, 0])
    ]
    assert report[:, 3:].tolist() == chosen and not failed.any()
    assert seats.lengths.tolist() == [4, 3, 2, 2, 1, 2]
    assert seats.texts[:3, :5].tolist() == [[7, 1, 2, 3, 99], [7, 1, 5, 3, 99], [7, 5, 2, 3, 99]]


def laid_out(device):
    seats = seated(device, [list(range(20)), list(range(50, 65))], [4, 15])
    table = torch.arange(2 * 2 * 8, dtype=torch.int32, device=device).view(2, 2, 8)
    plan, latest = integers(device, [[1, 0, -1], [5, 6, -1], [7, 8, -1]]), [[0, 41], [0, 42]]
    shapes = (3, 3), (9, 2), (12,), (24,), (16,), (8,)
    tokens, *others = (torch.zeros(x, dtype=torch.int32, device=device) for x in shapes)
    latest = integers(device, latest).long()
    return ops.LayOut(*seats, plan, latest, table, tokens.long(), *others, 4, 0)


def test_a_step_is_laid_out_from_the_texts(device):
    ops.lay_out_op.run(call := laid_out(device))
    assert call.tokens.tolist() == [[64, 99, 41], [19, 99, 42], [0, 0, 0]]
    assert (call.texts[1, 16], call.texts[0, 21]) == (41, 42)
    assert call.positions[:6].tolist() == [14, 15, 16, 19, 20, 21]
    assert call.counters[:6].tolist() == [[11, 0], [11, 1], [11, 2], [10, 16], [10, 17], [10, 18]]
    slots = [4 * PAGE + 14, 4 * PAGE + 15, 5 * PAGE, PAGE + 3, PAGE + 4, PAGE + 5]
    assert call.slots[:9].tolist() == [*slots, 0, 1, 2]
    assert call.slots[12:18].tolist() == [slot + 16 * PAGE for slot in slots]
    assert call.spans.view(4, 4)[:3, :3].tolist() == [[4, 0, 0], [0, 0, 0], [17, 22, 0]]
    assert call.states.view(2, 4)[:, :3].tolist() == [[5, 6, -1], [7, 8, -1]]


def every_kernel():
    ops.lay_out_op.run(call := laid_out("cpu"))
    ops.look_up_op.run(ops.LookUp(call.texts, call.lengths, call.origins, call.plan, 4, 8))
    flags, report = torch.zeros(2, 9, dtype=torch.bool), call.plan.new_empty(3, 6)
    ops.keep_op.run(ops.Keep(call.texts, call.lengths, call.plan, call.tokens, *flags, report, 2))


@pytest.mark.host
@pytest.mark.slow
def test_the_kernels_compile(arch):
    assert [kernel.spilled_bytes for kernel in compile_without_gpu(every_kernel, arch)] == [0] * 4
