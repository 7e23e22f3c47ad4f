"""A short run of an engine on a tiny model, and its distance from transformers."""

import random
from pathlib import Path
from typing import Any

import torch

from .jobs import Job, log_probability_error, run_engine

MOST_ERROR, MOST_FP8_ERROR = 2, 10  # times bf16's own error; a dropped key costs about 50
_MIXED = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 2.0,
    "original_max_position_embeddings": 256,
}
# Changes to the small models that give each a feature of attention, in a form that engines load.
_CHANGES: dict[str, dict[str, Any]] = {
    "bloom": {"head_dim": None},
    "deepseek_v3": {
        **{"kv_lora_rank": 256, "q_lora_rank": 32, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64},
        **{"v_head_dim": 128, "num_key_value_heads": 4, "head_dim": 64, "first_k_dense_replace": 2},
        "moe_layer_freq": 1,
        "rope_parameters": {**_YARN, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "gemma4_text": {
        **{"num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 16},
        **{"layer_types": ["sliding_attention", "full_attention"] * 2, "global_head_dim": 32},
        **{"hidden_size_per_layer_input": 0},
    },
    "gemma2": {"hidden_act": "gelu_pytorch_tanh"},
    "granite_swa": {**_MIXED, "attention_multiplier": 0.18},
}


def engine_model(kind: str, **changes: Any) -> Any:
    from ..inputs.models import small_model

    changes = {"max_position_embeddings": 512, **_CHANGES.get(kind, {}), **changes}
    return small_model(kind, "cpu", **changes)


def serve(
    engine: str,
    model: Any,
    folder: Path,
    device: torch.device,
    options: dict[str, Any],
    rounds: list[list[list[int]]] | None = None,
    new_tokens: int = 5,
    **job: Any,
) -> tuple[float, dict[str, Any]]:
    """The error and the report. Unless `rounds` are given, the last prompt hits the prefix cache."""
    model.save_pretrained(folder / "model")
    prompts = [random.choices(range(1, 300), k=length) for length in (1, 17, 70)]
    rounds = rounds or [prompts, [[*prompts[2][:50], 5, 6, 5, 6, 5]]]
    report = run_engine(
        engine, Job(str(folder / "model"), rounds, new_tokens, device.type, options, **job), folder
    )
    if not report["seen"].get("calls"):
        raise AssertionError(f"{engine} never called our attention")
    if report["compiled"]:
        raise AssertionError(f"{report['compiled']} compiled while {engine} was serving")
    # Four bits alone would cost as much as a dropped key.
    storage = "nvfp4" if options.get("kv_cache_dtype") == "nvfp4" else None
    return log_probability_error(model, report["rows"], storage), report
