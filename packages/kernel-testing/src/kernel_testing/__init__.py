"""What the kernel packages test and benchmark with. Importing it does not import Triton."""

from .cards import CARDS, software_fp8, stand_in_card
from .compare import assert_close_to_float64, assert_same_bits, share_differing
from .compilation import CompiledKernel, compile_without_gpu, count_compiles, record_launches
from .interpreter import chained_dots, use_interpreter
from .memory import Guarded, every_value, poisoned, sparse_view
from .serving import assert_serves, capture, compile_whole, unusual_defaults

__version__ = "0.1.0"
__all__ = [
    "CARDS",
    "CompiledKernel",
    "Guarded",
    "assert_close_to_float64",
    "assert_same_bits",
    "assert_serves",
    "capture",
    "chained_dots",
    "compile_whole",
    "compile_without_gpu",
    "count_compiles",
    "every_value",
    "poisoned",
    "record_launches",
    "share_differing",
    "software_fp8",
    "sparse_view",
    "stand_in_card",
    "unusual_defaults",
    "use_interpreter",
]
