"""Compile a package's kernels for any card with no GPU present, and count compiles."""

import contextlib
import inspect
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple


class CompiledKernel(NamedTuple):
    arch: int
    name: str
    ttgir: str
    ptx: str
    shared_memory: int
    registers: int
    spilled_bytes: int


class RecordedLaunch(NamedTuple):
    variant: str  # differs between any two compiled forms of a kernel
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]


launch_logs: list[list[RecordedLaunch]] = []


@contextlib.contextmanager
def record_launches() -> Iterator[list[RecordedLaunch]]:
    """Collect what reaches the driver, inside a function that `compile_without_gpu` runs."""
    launch_logs.append([])
    try:
        yield launch_logs[-1]
    finally:
        launch_logs.pop()


def compile_without_gpu(calls: Callable[[], object], *archs: int) -> list[CompiledKernel]:
    """The kernels that `calls`, a module-level function using CPU tensors, compiles on each card.

    It runs in a new process, where launches go through Triton's compiler and its shared memory
    check but execute nothing.
    """
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment.update(PYTHONPATH=os.pathsep.join(sys.path), CUDA_VISIBLE_DEVICES="")
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "kernels.json"
        arguments = [inspect.getfile(calls), calls.__name__, str(report), *map(str, archs)]
        finished = subprocess.run(
            [sys.executable, "-m", "kernel_testing._absent_gpu", *arguments],
            env=environment,
            capture_output=True,
            text=True,
        )
        if finished.returncode:
            raise AssertionError(f"{calls.__name__} failed:\n{finished.stderr[-6000:]}")
        return [CompiledKernel(*fields) for fields in json.loads(report.read_text())]


@contextlib.contextmanager
def count_compiles(package: str = "") -> Iterator[list[str]]:
    """Collect the name of each kernel variant that Triton builds, or loads from its disk cache."""
    from triton import knobs

    if knobs.runtime.interpret:
        raise RuntimeError("the interpreter compiles nothing; count inside compile_without_gpu")
    names: list[str] = []

    def record(*, fn: Any, **_: Any) -> None:
        if fn.module.startswith(package):
            names.append(fn.name)

    with knobs.runtime.scope():
        knobs.runtime.jit_post_compile_hook = record
        yield names
