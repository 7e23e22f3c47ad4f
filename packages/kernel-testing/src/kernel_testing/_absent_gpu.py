"""The process behind `compile_without_gpu`: a Triton driver for a card that is not there."""

import json
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from .cards import CARDS, stand_in_card
from .compilation import CompiledKernel, RecordedLaunch, launch_logs


class AbsentDriver:
    """Each card is a device of its own, numbered by its architecture, so each has its own cache."""

    def __init__(self, arch: int) -> None:
        self.arch = arch
        self.utils = self

    def get_current_device(self) -> int:
        return self.arch

    def get_current_stream(self, _: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"max_shared_mem": CARDS[device].shared_memory}

    def load_binary(self, *_: Any) -> tuple[int, ...]:
        return 1, 1, 0, 0, 1024

    def unload_module(self, _: int) -> None:
        """Nothing was loaded."""

    def launcher_cls(self, source: Any, _: Any) -> Any:
        def launch(*arguments: Any) -> None:
            for log in launch_logs:
                log.append(RecordedLaunch(source.hash(), arguments[:3], arguments[9:]))
            given = len(arguments) - 9  # the grid, the stream, two handles and three hooks lead
            if given != len(source.signature):
                raise TypeError(f"got {given} kernel arguments; expected {len(source.signature)}")

        return launch


def describe(arch: int, kernel: Any) -> CompiledKernel:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        Path(binary.name).write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    shared, ptx = kernel.metadata.shared, kernel.asm["ptx"]
    return CompiledKernel(
        arch, kernel.name, kernel.asm["ttgir"], ptx, shared, int(usage["REG"]), int(usage["STACK"])
    )


def main(path: str, function: str, report: str, *archs: str) -> None:
    calls = runpy.run_path(path)[function]
    compiled: list[CompiledKernel] = []
    compile_kernel = triton.compiler.compile

    def recording(*arguments: Any, **keywords: Any) -> Any:
        kernel = compile_kernel(*arguments, **keywords)
        compiled.append(describe(keywords["target"].arch, kernel))
        return kernel

    triton.compiler.compile = recording
    for arch in map(int, archs):
        triton.runtime.driver.set_active(AbsentDriver(arch))
        with stand_in_card(CARDS[arch]):
            calls()
    Path(report).write_text(json.dumps(compiled))


if __name__ == "__main__":
    main(*sys.argv[1:])
