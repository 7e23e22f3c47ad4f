"""What the back end refuses: as SGLang starts, wherever that can be known."""

import inspect
from typing import Any

from sglang.srt.configs.model_config import is_deepseek_dsa
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.runtime_context import get_exec, get_parallel

from ..._paged.call import MOST_TREE_TOKENS
from ..._runtime.spec import HALF_DTYPES

_CACHE_DTYPES = ("auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2")
# These write a tree's mask in the form that the back end asks for.
_SPECULATION = ("NONE", "EAGLE", "EAGLE3", "STANDALONE")
_LAYER_KINDS = ("DECODER", "DECODER_BIDIRECTIONAL", "ENCODER_ONLY")
# The options of a layer that we follow, that the layer applies itself, or that only tune a kernel.
_UNDERSTOOD = frozenset({
    "num_heads", "head_dim", "scaling", "num_kv_heads", "layer_id", "logit_cap", "v_head_dim",
    "sliding_window_size", "attn_type", "quant_config", "use_irope", "prefix",
    "use_prefill_attention_wrapper", "graph_layer_id", "rotary_emb", "allow_fused_kv_store",
    "rope_output_dtype", "num_splits", "pack_gqa",
})  # fmt: skip
# The fields of a batch that change which keys a query sees.
_OTHER_MASKS = (
    "bidir_blocks",
    "cross_attention_custom_mask",
    "multi_item_delimiter_indices",
    "ragged_verify_layout",
)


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
        "a diffusion model": settings.dllm.dllm_algorithm is not None,
        "cross-attention": model.is_encoder_decoder,
        "chunked local attention": model.attention_chunk_size is not None,
        "a window that keeps the prompt (prefill_aware_swa)": runner.prefill_aware_swa,
        "sparse attention with an indexer": is_deepseek_dsa(model.hf_config),
    }  # fmt: skip
    found = [name for name, present in obstacles.items() if present]
    _refuse(found + [f"a layer with {name}" for name in unserved_options(runner.model)])


def unserved_options(model: Any) -> list[str]:
    """An option that we do not know must have its default in each layer."""
    parameters = inspect.signature(RadixAttention).parameters
    defaults = {name: parameters[name].default for name in parameters.keys() - _UNDERSTOOD}
    found: set[str] = set()
    for layer in model.modules():
        if isinstance(layer, RadixAttention):
            found.update(n for n, usual in defaults.items() if getattr(layer, n, usual) != usual)
            if layer.xai_temperature_len > 0:
                found.add("xai_temperature_len")
            if layer.attn_type.name not in _LAYER_KINDS:
                found.add(f"attn_type {layer.attn_type.name}")
    return sorted(found)


def require_plain_masks(batch: Any) -> None:
    _refuse([f"a step with {n}" for n in _OTHER_MASKS if getattr(batch, n, None) is not None])


def require_no_keywords(given: dict[str, Any]) -> None:
    _refuse([f"a layer with {n}" for n, x in given.items() if x is not None and x is not False])


def _refuse(found: list[str]) -> None:
    if found:
        raise ValueError(f"paged_decode_attn does not serve {', or '.join(found)}")
