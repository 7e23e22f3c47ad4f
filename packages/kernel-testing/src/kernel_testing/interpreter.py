"""Turn on Triton's interpreter, mended so that a CPU run tests what a GPU would compute."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock


def use_interpreter(checked_modules: str = "") -> None:
    """Call before a kernel package is imported. Later calls do nothing.

    Roundings become the GPU's, and an access outside the launch's tensors raises. `tl.dot` sums
    in float64. The order of `tl.sum`, and the last bit of `exp` and its kin, stay the CPU's.
    Accesses are checked in the kernels of modules whose names start with `checked_modules`.
    """
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime import interpreter

    from . import _arithmetic, _assembly, _bounds, _shortcuts

    if getattr(interpreter, "computes_like_gpu", False):
        return
    _arithmetic.mend()
    _assembly.mend()
    _shortcuts.remember_types()
    # Its overflow checks cannot fail without `debug`, yet triple the cost of integer arithmetic.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    _bounds.check_accesses(checked_modules)
    _mend_calls(interpreter)
    _keep_named_tuples()
    interpreter.computes_like_gpu = True


def _mend_calls(interpreter: Any) -> None:
    from triton.language.extra import cuda
    from triton.runtime.jit import JITFunction

    from ._shortcuts import take_shortcuts

    patch_language = interpreter._patch_lang
    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        # Newer numpy refuses int() of a one-element array, which breaks run-time loop bounds.
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    @functools.cache
    def patches() -> dict[tuple[Any, str], Any]:
        import triton.language as tl

        stub = type(patch_language)(patch_language.__code__, {"tl": tl, "core": tl.core})
        scope = patch_language(stub)
        take_shortcuts(scope)
        made = {(owner, name): getattr(owner, name) for owner, name, _ in scope._changes}
        scope.restore()
        return made

    def patch_whole_language(_: Any) -> Any:
        scope = interpreter._LangPatchScope()
        for (owner, name), patch in patches().items():
            scope.set_attr(owner, name, patch)
        return scope

    # Triton patches the language again at each call of a helper, which is most of a run's time.
    interpreter._patch_lang = patch_whole_language
    interpreter._patch_lang_tensor = patch_tensor_index
    interpreter.InterpretedFunction.__call__ = lambda self, *a, **k: self.rewrite()(*a, **k)

    # If Triton was imported earlier, its own library (tl.sum and so on) was set up for compiling.
    interpreted = functools.cache(interpreter.InterpretedFunction)
    JITFunction.__call__ = lambda self, *a, **k: interpreted(self.fn)(*a, **k)

    # Programs run in order, so there is nothing to wait for.
    cuda.gdc_wait = cuda.gdc_launch_dependents = lambda: None


def _keep_named_tuples() -> None:
    """Triton 3.6 gives a constexpr function a plain tuple for one, unless it comes as a constexpr."""
    from triton.language import constexpr
    from triton.runtime.jit import ConstexprFunction

    call = ConstexprFunction.__call__

    def with_constexprs(function: Any, *arguments: Any, **keywords: Any) -> Any:
        kept = (constexpr(x) if hasattr(x, "_fields") else x for x in arguments)
        return call(function, *kept, **keywords)

    ConstexprFunction.__call__ = with_constexprs


@contextlib.contextmanager
def chained_dots() -> Iterator[None]:
    """Make the interpreter's dots add 16 products at a time and in order, as tensor cores do.

    The sums keep only 12 bits, so that another order, or a term in another step, shows in bf16.
    """
    from triton.runtime.interpreter import InterpreterBuilder

    from ._arithmetic import chained_dot

    with mock.patch.object(InterpreterBuilder, "create_dot", chained_dot):
        yield
