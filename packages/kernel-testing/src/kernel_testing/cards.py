"""The cards that the packages support, and a way to make CPU tensors stand in for one."""

import contextlib
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple


class Card(NamedTuple):
    arch: int
    multiprocessors: int
    shared_memory: int


CARDS = {
    80: Card(80, 108, 163 * 1024),  # A100
    89: Card(89, 142, 99 * 1024),  # L40S
    90: Card(90, 132, 227 * 1024),  # H100
    100: Card(100, 148, 227 * 1024),  # B200
}


@contextlib.contextmanager
def stand_in_card(card: Card | None) -> Iterator[None]:
    """Make the imported kernel packages treat CPU tensors as on `card`; None is their reference."""
    modules = [m for name, m in list(sys.modules.items()) if name.endswith("._runtime.hardware")]
    before = [module.stand_in for module in modules]
    try:
        for module in modules:
            _assign(module, card and module.Hardware(*card))
        yield
    finally:
        for module, hardware in zip(modules, before, strict=True):
            _assign(module, hardware)


def _assign(module: ModuleType, hardware: object) -> None:
    vars(module)["stand_in"] = hardware
    sys.modules[f"{module.__package__}.operator"].forget_prepared()
