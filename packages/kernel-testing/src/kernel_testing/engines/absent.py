"""Let an engine import libraries that it needs only on a GPU or for images, and that are not there."""

import importlib.abc
import importlib.machinery
import importlib.util
import sys
from types import ModuleType
from typing import Any


class _Unusable(type):
    """A name from such a library. It can be a base class or an annotation, but a call fails."""

    def __getattr__(cls, name: str) -> Any:
        return _member(cls.__name__, name)

    def __call__(cls, *_: Any, **__: Any) -> Any:
        raise RuntimeError(f"{cls.__name__} was called, but its library is absent")


def _member(owner: str, name: str) -> type:
    if name.startswith("__"):
        raise AttributeError(name)
    return _Unusable(f"{owner}.{name}", (), {})


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, names: list[str]) -> None:
        self._names = names

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        absent = name.partition(".")[0] in self._names
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if absent else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = lambda name: _member(module.__name__, name)


def allow_absent(*names: str) -> None:
    sys.meta_path.append(_Finder([name for name in names if not importlib.util.find_spec(name)]))


def load_sglang_plugins() -> None:
    from transformers.utils import is_torchvision_available

    is_torchvision_available()  # which remembers the true answer
    allow_absent("torchvision", "vllm")
    from sglang.srt.plugins import load_plugins

    load_plugins()
