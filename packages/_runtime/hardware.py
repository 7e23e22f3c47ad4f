"""What the launch heuristics know about the card that a tensor lives on."""

import functools
import os
import sys
import warnings
from typing import Any, NamedTuple

import torch

# Runs the older cards' FP8 conversions on any card, to test them.
software_fp8 = os.environ.get("DECODE_KERNELS_SOFTWARE_FP8") == "1"

_CPU = torch.device("cpu")


class Hardware(NamedTuple):
    arch: int  # 90 for compute capability 9.0
    multiprocessors: int
    shared_memory: int  # the most bytes that one program may use
    software_fp8: bool = False

    @property
    def dependent_launch(self) -> bool:
        return self.arch >= 90

    @property
    def exact_fp8_casts(self) -> bool:
        """sm_80 and sm_86 have no FP8 casts, and Triton before 3.9 rounds twice on sm_89."""
        return self.arch >= 90 and not self.software_fp8


# The card that CPU tensors stand in for; None sends them to the reference. The interpreter runs
# one program after another, so its card is small.
stand_in = Hardware(80, 4, 163 * 1024) if os.environ.get("TRITON_INTERPRET") == "1" else None


def hardware_for(device: torch.device) -> Hardware | None:
    """The card that runs kernels for `device`, or None where the PyTorch reference runs."""
    card = _stand_in_card() if device == _CPU else _read_card(device)
    return card._replace(software_fp8=True) if card and software_fp8 else card


def _stand_in_card() -> Hardware | None:
    interpreter = sys.modules.get("triton.runtime.interpreter")
    interpreting = stand_in is not None and os.environ.get("TRITON_INTERPRET") == "1"
    if interpreting and not getattr(interpreter, "computes_like_gpu", False):
        warnings.warn(
            "Triton's interpreter gives wrong bf16 and FP8 results as shipped; "
            "call kernel_testing.use_interpreter() first, or unset TRITON_INTERPRET",
            RuntimeWarning,
            stacklevel=2,
        )
    return stand_in


@functools.cache
def _read_card(device: torch.device) -> Hardware:
    if device.type != "cuda":
        raise ValueError(f"the tensors are on {device}; expected a CUDA device or the CPU")
    card: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip or card.major < 8:
        raise ValueError(f"the tensors are on a {card.name}; expected NVIDIA sm_80 or newer")
    return Hardware(
        10 * card.major + card.minor, card.multi_processor_count, card.shared_memory_per_block_optin
    )
