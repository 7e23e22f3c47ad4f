"""The two computing groups may take turns at the tensor cores."""

from .gluon import constexpr_function, gl, jit


@constexpr_function
def _at_barrier(verb: str, half: int) -> str:
    """Triton's own barriers have the first few numbers."""
    return (
        f"{{ .reg .pred p; setp.ne.b32 p, $1, 0; @p bar.{verb} {8 + half}, 256; mov.b32 $0, 0; }}"
    )


@jit
def await_turn(HALF: gl.constexpr, both: gl.tensor) -> None:
    """If `both` groups have queries."""
    TEXT: gl.constexpr = _at_barrier("sync", HALF)
    gl.inline_asm_elementwise(TEXT, "=r,r", [both.to(gl.int32)], gl.int32, is_pure=False, pack=1)


@jit
def pass_turn(HALF: gl.constexpr, both: gl.tensor) -> None:
    TEXT: gl.constexpr = _at_barrier("arrive", 1 - HALF)
    gl.inline_asm_elementwise(TEXT, "=r,r", [both.to(gl.int32)], gl.int32, is_pure=False, pack=1)
