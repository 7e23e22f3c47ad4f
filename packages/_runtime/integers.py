"""Integer helpers for heuristics, which must import without Triton."""


def ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + (divisor - 1)) // divisor


def power_of_two_above(number: int) -> int:
    """The smallest power of two that is at least `number`."""
    return 1 << max(number - 1, 0).bit_length()


def power_of_two_below(number: int) -> int:
    """The largest power of two that is at most `number`, and at least 1."""
    return 1 << (max(number, 1).bit_length() - 1)
