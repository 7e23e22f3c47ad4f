"""Record what a function does with some integers, and replay it quickly on others.

Planning a call takes about 100 us of plain Python, and an engine's sizes change at every step. So a
planner runs on `Size`s, which note its arithmetic and the outcome of each comparison. The notes
become one flat function, which is right for all sizes with the same outcomes.

A `Size` is no `int`, so its value cannot slip by unnoted. Whatever needs the value itself, such as
`range` or a hash, pins it: the replay then serves that value alone.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])
# Operands that change nothing, and so need no line.
_NEUTRAL_LEFT, _NEUTRAL_RIGHT = {"+": 0, "*": 1}, {"+": 0, "-": 0, "*": 1, "//": 1}


class Recording:
    def __init__(self) -> None:
        self._lines: list[str | Size] = []  # a size stands for the test of its range
        self._sizes: dict[str, Size] = {}
        self._constants: dict[str, Any] = {}

    def input(self, index: int, value: int) -> Any:
        """Stands for `numbers[index]` of a replay."""
        return self.define(f"numbers[{index}]", value)

    def define(self, expression: str, value: Any) -> "Size":
        if expression not in self._sizes:
            size = self._sizes[expression] = Size(self, f"size_{len(self._sizes)}", value)
            self._lines += f"{size.name} = {expression}", size
        return self._sizes[expression]

    def require(self, condition: str, outcome: bool) -> bool:
        self._lines.append(f"if {'not ' if outcome else ''}{condition}: return None")
        return outcome

    def spell(self, value: Any) -> str:
        """Source code for a size, a constant, or plain tuples of both."""
        if isinstance(value, Size):
            return value.name
        if type(value) is tuple:
            return f"({''.join(f'{self.spell(part)}, ' for part in value)})"
        if type(value) is int:
            return f"({value})"
        name = f"constant_{len(self._constants)}"
        self._constants[name] = value
        return name

    def replay(self, result: tuple[Any, ...]) -> Callable[[Sequence[int]], Any]:
        """A function of `numbers` that gives `result` for them, or None if an outcome differs."""
        lines = [line if isinstance(line, str) else _range_test(line) for line in self._lines]
        body = [*dict.fromkeys(filter(None, lines)), f"return {self.spell(result)}"]
        scope = dict(self._constants)
        exec("\n    ".join(["def replay(numbers):", *body]), scope)
        return scope["replay"]


def _range_test(size: "Size") -> str:
    least = f"{size.least} <= " if size.least > -math.inf else ""
    most = f" <= {size.most}" if size.most < math.inf else ""
    return f"if not {least}{size.name}{most}: return None" if least or most else ""


def _arithmetic(symbol: str, function: Callable[[int, int], int]) -> tuple[Any, Any]:
    def apply(left: Any, right: Any) -> Any:
        if not (isinstance(left, (int, Size)) and isinstance(right, (int, Size))):
            return NotImplemented
        recording = next(side.recording for side in (left, right) if isinstance(side, Size))
        for size, other, neutral in ((left, right, _NEUTRAL_RIGHT), (right, left, _NEUTRAL_LEFT)):
            if type(other) is int and other == neutral.get(symbol):
                return size
        expression = f"{recording.spell(left)} {symbol} {recording.spell(right)}"
        return recording.define(expression, function(_value(left), _value(right)))

    return apply, lambda right, left: apply(left, right)


def _comparison(symbol: str, function: Callable[[int, int], bool]) -> Any:
    def compare(left: "Size", right: Any) -> Any:
        if not isinstance(right, (int, float, Size)):
            return NotImplemented
        outcome = function(left.value, _value(right))
        if type(right) is int and left.narrow(function, right):
            return outcome
        condition = f"{left.name} {symbol} {left.recording.spell(right)}"
        return left.recording.require(condition, outcome)

    return compare


class Size:
    def __init__(self, recording: Recording, name: str, value: Any) -> None:
        self.recording, self.name, self.value = recording, name, value
        self.least, self.most = -math.inf, math.inf

    def narrow(self, compare: Callable[[Any, int], bool], number: int) -> bool:
        """Keep the range in which `compare` comes out as now, so that one test serves for many."""
        if type(self.value) is not int:
            return False
        outcome = compare(self.value, number)
        for edge in (number - 1, number, number + 1):
            if compare(edge, number) != outcome:
                if edge < self.value:
                    self.least = max(self.least, edge + 1)
                else:
                    self.most = min(self.most, edge - 1)
        return True

    __add__, __radd__ = _arithmetic("+", operator.add)
    __sub__, __rsub__ = _arithmetic("-", operator.sub)
    __mul__, __rmul__ = _arithmetic("*", operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic("//", operator.floordiv)
    __mod__, __rmod__ = _arithmetic("%", operator.mod)
    __lshift__, __rlshift__ = _arithmetic("<<", operator.lshift)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)

    def __neg__(self) -> "Size":
        return 0 - self

    def bit_length(self) -> "Size":
        return self.recording.define(f"{self.name}.bit_length()", self.value.bit_length())

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        return pinned(self)

    def __hash__(self) -> int:
        return hash(pinned(self))

    def __repr__(self) -> str:
        """For error messages alone: it does not pin."""
        return repr(self.value)


def pinned(value: Any) -> Any:
    """`value` with plain numbers for its sizes, also inside tuples."""
    if isinstance(value, Size):
        value.recording.require(f"{value.name} == {value.recording.spell(value.value)}", True)
        return value.value
    if isinstance(value, tuple):
        return tuple.__new__(type(value), map(pinned, value))
    return value


def has_sizes(value: Any) -> bool:
    return any(map(has_sizes, value)) if isinstance(value, tuple) else isinstance(value, Size)


def replayed(function: Function) -> Function:
    """For a pure function of numbers that would pin them: a replay calls it again instead."""

    @functools.wraps(function)
    def call(*numbers: Any) -> Any:
        result = function(*map(_value, numbers))
        for number in numbers:
            if isinstance(number, Size):
                spell = number.recording.spell
                return number.recording.define(f"{spell(function)}{spell(numbers)}", result)
        return result

    return call  # type: ignore[return-value]


def _value(number: Any) -> Any:
    return number.value if isinstance(number, Size) else number
