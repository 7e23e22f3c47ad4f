"""The hub's kernels, which transformers puts in place of some modules' own code as it loads a model.

Our promises are against the modules' own code, so our passes leave these out.
"""

import types
from collections.abc import Callable
from typing import Any

from .._runtime.wrappers import class_of

_FUNCTIONS = "_kernel_funcs"  # a module's stand-ins for the plain functions that it calls


def hub_forward(module: Any) -> Callable[..., Any] | None:
    """The `forward` of a layer from the hub, if that is what the module runs."""
    own = vars(module)
    if "_kernel_repo" not in own or not isinstance(forward := own.get("forward"), types.MethodType):
        return None
    # Another class may have no code of its own, and a plain function is the user's later choice.
    known = class_of(module).__module__.startswith(("transformers.", "torch."))
    return forward.__func__ if known and forward.__qualname__.endswith(".forward") else None


def own_functions(module: Any) -> dict[str, Any]:
    """The attributes with which a module calls its own functions."""
    if _FUNCTIONS not in vars(module):
        return {}
    return {_FUNCTIONS: {name: type(x)() for name, x in vars(module)[_FUNCTIONS].items()}}
