"""What differs between the versions of vLLM, from 0.26 on, and what both back ends share."""

from typing import Any

import torch

try:
    from vllm.v1.attention.ops.dcp import cp_lse_ag_out_rs as merge_across_ranks
except ImportError:
    from vllm.v1.attention.ops.common import cp_lse_ag_out_rs as merge_across_ranks

__all__ = [
    "FLAT_CACHE_DTYPES",
    "FP8_DTYPES",
    "decoded_tokens",
    "finds_prefixes",
    "merge_across_ranks",
]
FP8_DTYPES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
FLAT_CACHE_DTYPES = ["auto", "float16", "bfloat16", *FP8_DTYPES]


def decoded_tokens(config: Any) -> int:
    """The usual new tokens of a decode row."""
    return 1 + (getattr(config.speculative_config, "num_speculative_tokens", None) or 0)


def finds_prefixes(config: Any) -> bool:
    """Whether vLLM tells of a prefix that all rows share. Newer versions never do."""
    return not getattr(config.model_config, "disable_cascade_attn", True)
