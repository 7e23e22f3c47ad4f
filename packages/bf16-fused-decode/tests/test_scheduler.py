"""The scheduler, with a dictionary in place of the cache."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bf16_fused_decode._engine.scheduler import WINDOW_MARGIN, Scheduler
from bf16_fused_decode._engine.sequence import Sequence
from bf16_fused_decode._ops.delta_net import NO_STATE
from bf16_fused_decode._ops.pages import PAGE

pytestmark = pytest.mark.host


def scheduler_for(prompts, windows, has_states=False):
    """Token 0 is padding."""
    scheduler = Scheduler(windows, has_states)
    for row, prompt in enumerate(prompts):
        is_token = bytes(map(bool, prompt))
        scheduler.add(Sequence(row, is_token, is_token, 0), prompt)
    return scheduler


class Cache:
    """A slot holds the text up to its token, which is all that a real key depends on."""

    def __init__(self, scheduler, prompts, windows):
        self.scheduler, self.windows, self.computed = scheduler, windows, 0
        self.texts, self.table, self.slots = [list(x) for x in prompts], {}, {}

    def places(self, row, slots):
        for pool, window in enumerate(self.windows):
            for slot in slots(window):
                if self.texts[row][slot]:
                    page, holes = self.table[pool, row, slot // PAGE]
                    assert page and not holes >> slot % PAGE & 1
                    yield (pool, page, slot % PAGE), hash(tuple(self.texts[row][: slot + 1]))

    def run(self, chunks):
        for pool, row, block, page, holes in self.scheduler.entries:
            self.table[pool, row, block] = page, holes
        self.scheduler.entries.clear()
        for sequence, begin, end, *_ in chunks:
            text = self.texts[sequence.row]
            text += [9 + sequence.row] * (end - len(text))
            assert all(text[begin:end]), "no padding is computed"
            self.computed += end - begin
            self.slots.update(self.places(sequence.row, lambda _, b=begin, e=end: range(b, e)))
        for sequence, begin, end, *_ in chunks:

            def seen(window, begin=begin, end=end):
                return range(max(begin + 1 - (window or end), 0), end)

            assert all(self.slots[place] == key for place, key in self.places(sequence.row, seen))


@st.composite
def related_prompts(draw):
    runs = st.lists(st.tuples(st.integers(0, 2), st.integers(1, 90)), max_size=3)
    stems = draw(st.lists(runs, min_size=1, max_size=2))
    parts = draw(st.lists(st.tuples(st.sampled_from(stems), runs), min_size=1, max_size=5))
    return [[x for x, count in stem + own for _ in range(count)] + [1] for stem, own in parts]


@settings(max_examples=60)
@given(
    related_prompts(),
    st.sampled_from([[None], [20], [5, None]]),
    st.integers(7, 400),
    st.lists(st.integers(0, 40), min_size=5, max_size=5),
)
def test_every_token_finds_the_keys_of_its_own_text(prompts, windows, budget, answers):
    scheduler = scheduler_for(prompts, windows)
    cache = Cache(scheduler, prompts, windows)
    while chunks := scheduler.next_prompts(budget):
        assert sum(end - begin for _, begin, end, *_ in chunks) <= budget
        cache.run(chunks)
    assert [x.cached for x in scheduler.running.values()] == list(map(len, prompts))
    for step in range(max(answers) + 1):
        scheduler.drop(row for row, count in enumerate(answers) if count == step)
        cache.run(scheduler.next_step())
    assert [pool.held for pool in scheduler.pools] == [0] * len(windows)


@settings(max_examples=60)
@given(related_prompts(), st.integers(7, 400), st.lists(st.integers(0, 9), min_size=5, max_size=5))
def test_every_chunk_goes_on_from_the_state_of_its_own_text(prompts, budget, answers):
    prompts = [[token + 1 for token in prompt] for prompt in prompts]  # such rows have no padding
    scheduler = scheduler_for(prompts, [None], has_states=True)
    cache, states = Cache(scheduler, prompts, [None]), {NO_STATE: []}

    def run(chunks):
        cache.run(chunks)
        targets = {chunk.target for chunk in chunks}
        assert len(targets) == len(chunks)
        assert not targets & {NO_STATE, 0, *[chunk.source for chunk in chunks]}
        for sequence, begin, end, source, target in chunks:
            assert states[source] == cache.texts[sequence.row][:begin]
            states[target] = cache.texts[sequence.row][:end]
        return chunks

    while run(scheduler.next_prompts(budget)):
        pass
    assert [x.cached for x in scheduler.running.values()] == list(map(len, prompts))
    for step in range(max(answers) + 1):
        scheduler.drop(row for row, count in enumerate(answers) if count == step)
        run(scheduler.next_step())
    assert scheduler.states.held == 0
    assert scheduler.states.size <= 1 + 2 * len(prompts)


def test_samples_of_a_prompt_compute_and_store_it_once():
    prompts = [[0] * 40 + list(range(1, 301))] * 8
    scheduler = scheduler_for(prompts, [None])
    cache = Cache(scheduler, prompts, [None])
    cache.run(scheduler.next_prompts())
    assert cache.computed == 300 + 7 * (340 % PAGE)
    assert scheduler.pools[0].size == 1 + (340 // PAGE - 40 // PAGE) + 8


def test_a_window_and_finished_rows_give_their_pages_to_others():
    scheduler = scheduler_for([[1] * 3000, [2] * 10], [64, None])
    while scheduler.next_prompts(256):
        pass
    assert scheduler.pools[0].size <= (256 + 64 + WINDOW_MARGIN) // PAGE + 3
    sizes = [pool.size for pool in scheduler.pools]
    scheduler.drop([0])
    for _ in range(2900):
        scheduler.next_step()
    assert [pool.size for pool in scheduler.pools] == sizes
