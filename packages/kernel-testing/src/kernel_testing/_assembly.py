"""The interpreter refuses inline assembly. Stand in for the few pieces that the kernels use."""

import operator
import re
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_WIDEN_BYTE = re.compile(r"cvt\.rn\.f16x2\.(e4m3|e5m2)x2 \$0, (low|high|picked);")
_PACKED = re.compile(r"\{ \.reg \.b32 t; (.*mul\.rn\.f16x2 .*); \}")
_INSTRUCTIONS: dict[str, Any] = {
    "and.b32": operator.and_,
    "not.b32": operator.invert,
    "add.u32": operator.add,
    "mad.lo.u32": lambda a, b, c: a * b + c,
    "shr.u32": operator.rshift,
    "mul.rn.f16x2": lambda a, b: (a.view(np.float16) * b.view(np.float16)).view(np.uint32),
}


def _run_packed(program: str, values: Any) -> Any:
    """Follow the text itself, with two 16-bit elements in each register."""
    registers = {f"${n}": x.data.flatten().view(np.uint32) for n, x in enumerate(values, 1)}
    for line in program.split("; "):
        name, target, *sources = line.replace(",", "").split()
        operands = (registers[x] if x in registers else np.uint32(int(x, 0)) for x in sources)
        registers[target] = _INSTRUCTIONS[name](*operands)
    return TensorHandle(registers["$0"].view(np.float16).reshape(values[0].data.shape), tl.float16)


def _flushed(numbers: Any) -> Any:
    subnormal = np.abs(numbers.data) < np.finfo(np.float32).tiny
    return TensorHandle(np.where(subnormal, numbers.data * 0, numbers.data), tl.float32)


def mend() -> None:
    refuse = InterpreterBuilder.create_inline_asm

    def run(builder: Any, text: str, constraints: str, values: Any, *rest: Any) -> Any:
        if "prefetch" in text:
            result = values[-1]  # unused, but of the right shape
        elif text == "mov.b32 $0, $1;":
            result = values[0]
        elif text.startswith("mul.rn.ftz.f32"):
            result = _flushed(builder.create_fmul(*map(_flushed, values)))
        elif found := _WIDEN_BYTE.search(text):
            place = values[1].data if found[2] == "picked" else int(found[2] == "high")
            encoded = (values[0].data >> 8 * place).astype(np.uint8)
            dtype = tl.float8e5 if found[1] == "e5m2" else tl.float8e4nv
            result = builder.create_fp_to_fp(TensorHandle(encoded, dtype), tl.float16, None)
        elif found := _PACKED.fullmatch(text):
            result = _run_packed(found[1], values)
        else:
            return refuse(builder, text, constraints, values, *rest)
        return SimpleNamespace(get_result=lambda _: result)

    InterpreterBuilder.create_inline_asm = run
