"""The exact kernels give a row in pages the bits that they give it in a padded, dense cache."""

import random

import pytest
import torch

from bf16_fused_decode._model import attending
from bf16_fused_decode._model.attending import AttentionOptions, Causal, Window
from bf16_fused_decode._model.batch import Layer
from bf16_fused_decode._ops import heuristics
from bf16_fused_decode._ops.pages import NO_PAGE, PAGE, Pages, Rows, read_pages
from bf16_fused_decode._runtime.operator import forget_plans
from kernel_testing import assert_same_bits, capture

pytestmark = pytest.mark.usefixtures("_chained_dots")
OPTIONS = AttentionOptions(None, 0.3, None, None, False, object)
DIM = 32


def padded_batch(device, slots):
    """Rows with no padding, with padding on the left, and with some inside too."""
    is_token = torch.ones(3, slots, dtype=torch.bool, device=device)
    is_token[1:, : slots * 2 // 3 + 1] = False
    is_token[2, -9:-4] = False
    return *torch.randn(2, 3, 1, slots, DIM, device=device).bfloat16(), is_token


def in_pages(keys, values, is_token, length, window=None):
    """Shuffled, with NaN wherever there is no token."""
    (rows, slots), device = is_token.shape, keys.device
    blocks = -(-slots // PAGE)
    memory = keys.new_full((rows * blocks + 1, 2, 1, PAGE, DIM), torch.nan)
    table = 1 + torch.randperm(rows * blocks, device=device).int().view(rows, blocks)
    owners, places = is_token.nonzero(as_tuple=True)
    for part, source in enumerate((keys, values)):
        memory[table[owners, places // PAGE], part, :, places % PAGE] = source[owners, :, places]
    padding = torch.nn.functional.pad(~is_token, (0, -slots % PAGE)).view(-1, PAGE)
    holes = (padding.int() << torch.arange(PAGE, device=device)).sum(1).int()
    holes[padding.all(1)] = NO_PAGE
    firsts = is_token.int().argmax(1).tolist()
    spans = table.new_tensor(
        [range(0, rows * blocks, blocks), firsts, [slots] * rows, [length] * rows]
    )
    address = torch.tensor([memory.data_ptr(), len(memory)], device=device)
    found = Rows(table.flatten(), holes, spans, holes, None, max(slots, 4096))
    return Layer(Pages(*memory.unbind(1), address), found, window), memory


def static(tensor, axis, length):
    """As a static layer of that length holds it."""
    kept = tensor.narrow(axis, max(tensor.shape[axis] - length, 0), min(tensor.shape[axis], length))
    return torch.cat([kept, torch.zeros_like(kept).narrow(axis, 0, 1).repeat_interleave(
        length - kept.shape[axis], axis)], axis)  # fmt: skip


@pytest.fixture(params=[False, True], ids=["few rows", "many rows"])
def _either_launch(request, monkeypatch):
    monkeypatch.setattr(heuristics, "fills_card", lambda *_: request.param)
    forget_plans()
    yield
    forget_plans()


@pytest.mark.parametrize(
    ("slots", "length", "window"),
    [(77, 256, None), (333, 512, None), (333, 512, 104), (701, 1024, 320), (1700, 2304, None)]
    + [
        pytest.param(*x, marks=pytest.mark.gpu) for x in [(9000, 10240, None), (17001, 18432, None)]
    ],
)
@pytest.mark.usefixtures("_either_launch")
def test_a_step(device, slots, length, window):
    keys, values, is_token = padded_batch(device, slots)
    layer, _ = in_pages(keys, values, is_token, length, window)
    query, held = 2 * torch.randn(3, 2, 1, DIM, device=device).bfloat16(), window or length
    dense, allowed = (static(keys, 2, held), static(values, 2, held)), static(is_token, 1, held)
    expected = attending.fused_token(OPTIONS, query, dense, Window(allowed))
    assert_same_bits(attending.paged_token(OPTIONS, query, layer, held), expected)
    *read, seen = read_pages(layer.pages, layer.rows, held)
    assert torch.equal(seen != 0, allowed)
    for found, whole in zip(read, dense, strict=True):
        assert torch.equal(found, whole * allowed[:, None, :, None])


@pytest.mark.parametrize(("length", "window"), [(256, 256), (2304, 70)])
def test_chunks_of_prompts(device, length, window):
    slots = 230
    keys, values, is_token = padded_batch(device, slots)
    query = 2 * torch.randn(3, 2, slots, DIM, device=device).bfloat16()
    causal = Causal(is_token.int(), 0, window, length)
    expected = attending.fused_prompt(OPTIONS, query, (keys, values), causal)
    layer, _ = in_pages(keys, values, is_token, length)
    chunks = [slice(random.randrange(99), 201), slice(154, 230), slice(227, 229)]
    layer.rows.spans[2] = layer.rows.spans.new_tensor([chunk.stop for chunk in chunks])
    counts = layer.rows.spans.new_tensor([0, *(chunk.stop - chunk.start for chunk in chunks)])
    rows = layer.rows._replace(bounds=counts.cumsum(0).int())
    *cache, seen = read_pages(layer.pages, rows, slots)
    flat = torch.cat([query[row, :, chunk] for row, chunk in enumerate(chunks)], 1)[None]
    causal = Causal(seen, 0, window, length)
    found = attending.fused_prompt(OPTIONS, flat, cache, causal, (rows, 0, slots))
    assert_same_bits(found[0], torch.cat([expected[n, chunk] for n, chunk in enumerate(chunks)]))


@pytest.mark.gpu
def test_a_graph_follows_its_pages_to_another_place(device):
    layer, memory = in_pages(*padded_batch(device, 333), 512)
    query = torch.randn(3, 2, 1, DIM, device=device).bfloat16()
    graph, out = capture(lambda: attending.paged_token(OPTIONS, query, layer, 512))
    expected, moved = attending.paged_token(OPTIONS, query, layer, 512), memory.clone()
    memory.fill_(torch.nan)
    layer.pages.address[0] = moved.data_ptr()
    graph.replay()
    assert_same_bits(out, expected)
