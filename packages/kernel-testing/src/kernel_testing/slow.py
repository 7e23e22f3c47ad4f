"""Parameters of which a CPU runs only a few, unless it is given `--slow`."""

from collections.abc import Iterable
from typing import Any

import pytest


def slow_but(values: Iterable[Any], *quick: Any) -> list[Any]:
    return [pytest.param(x, marks=() if x in quick else pytest.mark.slow) for x in values]
