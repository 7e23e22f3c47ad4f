"""A replay gives what the recorded function would, or declines."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mla_fp8_pack._runtime.integers import ceil_div, power_of_two_above, power_of_two_below
from mla_fp8_pack._runtime.symbolic import Recording, replayed

pytestmark = pytest.mark.host
STEPS = [
    lambda a, b: a + b,
    lambda a, b: 3 - a - -b,
    lambda a, b: math.prod([a, b, 2]) % 97,
    lambda a, b: ceil_div(a, b or 1),
    lambda a, b: 50 // (a or 1) + 50 % (b or 7),
    lambda a, b: power_of_two_above(a) + power_of_two_below(b),
    min,
    max,
    lambda a, b: sorted([a, b, 4])[1],
    lambda a, b: int((a, 1) == (b, 1)) + (a != "B") + (a in (2, 3)),
    lambda a, b: len(range(a % 5)) + {0: 4}.get(b % 2, 9),
    lambda a, b: math.gcd(a, 12) + (b <= 2.5),
    replayed(lambda a, b: int(math.hypot(a, b))),
]
NUMBERS = st.tuples(*[st.integers(-3, 9)] * 3)
PROGRAMS = st.lists(st.tuples(st.sampled_from(STEPS), *[st.integers(0, 9)] * 2), max_size=4)


def evaluate(program, numbers):
    values = list(numbers)
    for step, first, second in program:
        values.append(step(values[first % len(values)], values[second % len(values)]))
    return tuple(values)


def record(program, numbers):
    recording = Recording()
    sizes = [recording.input(index, number) for index, number in enumerate(numbers)]
    return recording.replay(evaluate(program, sizes))


@settings(max_examples=400)
@given(PROGRAMS, NUMBERS, st.lists(NUMBERS, min_size=10, max_size=10))
def test_replay_is_right_or_declines(program, recorded, others):
    replay = record(program, recorded)
    assert replay(recorded) == evaluate(program, recorded)
    for numbers in others:
        assert replay(numbers) in (None, evaluate(program, numbers))


def test_arithmetic_serves_any_size_and_a_branch_serves_its_side():
    replay = record([(ceil_div, 0, 1), (min, 3, 2)], (100, 8, 64))
    assert replay((300, 7, 50)) == (300, 7, 50, 43, 43)
    assert replay((900, 7, 50)) is None
