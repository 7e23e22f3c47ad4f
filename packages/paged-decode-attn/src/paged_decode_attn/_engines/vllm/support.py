"""What the back ends refuse, beside what vLLM refuses for them by their flags."""

import dataclasses
import functools
from typing import Any

from vllm import envs

# The fields of a step that we read, or that say nothing of which keys a query sees.
_UNDERSTOOD = frozenset({
    "query_start_loc", "query_start_loc_cpu", "seq_lens", "seq_lens_cpu_upper_bound", "num_reqs",
    "num_actual_tokens", "max_query_len", "max_seq_len", "block_table_tensor", "slot_mapping",
    "causal", "positions", "is_prefilling", "req_idx", "logits_indices_padded",
    "num_logits_indices", "max_logits_per_req", "dcp_local_seq_lens", "dcp_local_seq_lens_cpu",
    "dcp_local_seq_lens_cpu_upper_bound",
    # For layers of other kinds.
    "encoder_seq_lens", "encoder_seq_lens_cpu", "mamba_prefill_checkpoints",
    "replayssm_decode_base_cpu",
})  # fmt: skip


def require_served(config: Any, attn_type: str, **options: object) -> None:
    """When a layer is made. None of its `options` may be set."""
    options["rswa_window"] = getattr(config.model_config, "rswa_window", None)
    found = [name for name, value in options.items() if value]
    if attn_type != "decoder":
        found.append(f"attn_type {attn_type}")
    # A rank's share of the keys is summed apart from the new tokens, wherever a chunk begins.
    if envs.VLLM_BATCH_INVARIANT and config.parallel_config.decode_context_parallel_size > 1:
        found.append("both VLLM_BATCH_INVARIANT and context parallelism")
    if found:
        raise ValueError(f"paged_decode_attn does not serve a layer with {', '.join(found)}")


def require_understood(step: Any) -> None:
    if not isinstance(step.causal, bool):
        raise ValueError("paged_decode_attn got rows that are causal beside some that are not")
    for name in _other_fields(step.__class__):
        value = getattr(step, name)
        if any(value.values()) if isinstance(value, dict) else _is_set(value):
            raise ValueError(f"paged_decode_attn does not serve a step with {name}")


def _is_set(value: object) -> bool:
    return value is not None and value is not False


@functools.cache
def _other_fields(kind: Any) -> list[str]:
    names = (field.name for field in dataclasses.fields(kind))
    return [name for name in names if name not in _UNDERSTOOD and not name.startswith("_")]
