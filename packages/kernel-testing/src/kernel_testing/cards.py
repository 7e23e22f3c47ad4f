"""The cards that the packages support, and a way to make CPU tensors stand in for one."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import NamedTuple


class Card(NamedTuple):
    arch: int
    multiprocessors: int
    shared_memory: int


CARDS = {
    80: Card(80, 108, 163 * 1024),  # A100
    86: Card(86, 82, 99 * 1024),  # RTX 3090
    89: Card(89, 142, 99 * 1024),  # L40S
    90: Card(90, 132, 227 * 1024),  # H100
    100: Card(100, 148, 227 * 1024),  # B200
    120: Card(120, 170, 99 * 1024),  # RTX 5090
}
# An H100's code paths, with so few multiprocessors that the interpreter stays quick.
SMALL_HOPPER = CARDS[90]._replace(multiprocessors=4)


def stand_in_card(card: Card | None) -> contextlib.AbstractContextManager[None]:
    """Make the imported kernel packages treat CPU tensors as on `card`; None is their reference."""
    return _setting("stand_in", lambda hardware: card and hardware.Hardware(*card))


def software_fp8(forced: bool = True) -> contextlib.AbstractContextManager[None]:
    """Make the imported kernel packages convert FP8 as they do before sm_90."""
    return _setting("software_fp8", lambda _: forced)


@contextlib.contextmanager
def _setting(name: str, value_for: Callable[[ModuleType], object]) -> Iterator[None]:
    def assign(hardware: ModuleType, value: object) -> None:
        setattr(hardware, name, value)
        sys.modules[f"{hardware.__package__}.operator"].forget_plans()

    loaded = [m for path, m in list(sys.modules.items()) if path.endswith("._runtime.hardware")]
    with contextlib.ExitStack() as undo:
        for hardware in loaded:
            undo.callback(assign, hardware, getattr(hardware, name))
            assign(hardware, value_for(hardware))
        yield
