"""What the back end refuses when SGLang starts."""

from typing import Any

from sglang.srt.configs.model_config import is_deepseek_dsa
from sglang.srt.runtime_context import get_exec, get_parallel

from ..._attention.call import MOST_TREE_TOKENS
from ..._runtime.spec import HALF_DTYPES

_CACHE_DTYPES = ("auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2")
# These write a tree's mask in the form that the back end asks for.
_SPECULATION = ("NONE", "EAGLE", "EAGLE3", "STANDALONE")


def require_served(runner: Any, decoded: int) -> None:
    model, settings, speculation = runner.model_config, get_exec(), runner.spec_algorithm.name
    obstacles = {
        "a draft model; name its back end with --speculative-draft-attention-backend": runner.is_draft_worker,
        f"--speculative-algorithm {speculation}": speculation not in _SPECULATION,
        f"more than {MOST_TREE_TOKENS} draft tokens": decoded > MOST_TREE_TOKENS,
        f"--dtype {model.dtype}": model.dtype not in HALF_DTYPES,
        f"--kv-cache-dtype {runner.kv_cache_dtype_str}": runner.kv_cache_dtype_str not in _CACHE_DTYPES,
        "a unified memory pool": runner.runner_ids.is_translating,
        "context parallelism": max(get_parallel().attn_dcp_size, get_parallel().attn_cp_size) > 1,
        "--enable-deterministic-inference": settings.deterministic.enable_deterministic_inference,
        "a diffusion model": settings.dllm.dllm_algorithm is not None,
        "cross-attention": model.is_encoder_decoder,
        "chunked local attention": model.attention_chunk_size is not None,
        "sparse attention with an indexer": is_deepseek_dsa(model.hf_config),
    }  # fmt: skip
    if found := [name for name, present in obstacles.items() if present]:
        raise ValueError(f"paged_decode_attn does not serve {', or '.join(found)}")
